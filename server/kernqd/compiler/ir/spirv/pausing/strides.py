"""Speeds up loops such as `for (i = local_id; i < limit; i += step)` in a short kernel.

A vectoriser masks each turn of such a loop, as it cannot see that they end together. Here a copy
first makes `limit / step` turns by a count that all share, and the loop itself then makes the last.
On a CPU that wins back more than it costs a short kernel to be able to pause.
"""

from __future__ import annotations

from kernqd.compiler.ir.flow import Loop
from kernqd.compiler.ir.spirv.graph import Blocks
from kernqd.compiler.ir.spirv.module import Instruction
from kernqd.compiler.ir.spirv.opcodes import Op
from kernqd.compiler.ir.spirv.pausing.body import Body, Decorations, incoming, phi_of
from kernqd.compiler.ir.spirv.pausing.bounds import Bounds, Count
from kernqd.compiler.ir.spirv.pausing.plan import Plan
from kernqd.compiler.ir.spirv.pausing.runs import BELOW, is_plain
from kernqd.compiler.ir.spirv.pausing.values import Values
from kernqd.compiler.ir.spirv.writer import Writer


def with_common_turns(body: Body, values: Values, plan: Plan, bounds: Bounds) -> Body | None:
    """Return the kernel with those copies, or None if it has no such loop.

    Every long loop's limit and step must follow from parameters and ids.
    """
    loops = [
        loop
        for loop in body.loops
        if loop in bounds
        and bounds.is_stride(bounds[loop])
        and bounds[loop].test in BELOW
        and plan.proven.is_uniform(bounds[loop].step, loop.head)
        and not plan.has_collective(loop)
        and not any(child in bounds for child in loop.children)
        and is_plain(body, values, loop, bounds[loop])
    ]
    if not loops:
        return None
    blocks = {
        label: [each for each in block if not body.is_stale_hint(each)]
        for label, block in body.blocks.items()
    }
    decorations = Decorations(body.module, body.builder)
    for loop in loops:
        _Peeler(body, loop, bounds[loop], decorations).peel(blocks)
    return body.with_blocks(body.with_blocks(blocks).blocks)  # which puts them in order


class _Peeler:
    def __init__(self, body: Body, loop: Loop, count: Count, decorations: Decorations) -> None:
        self._body, self._loop, self._count, self._decorations = body, loop, count, decorations
        self._code, self._type = Writer(body.builder), body.definitions[count.counter].type
        self._bits = body.type_of(count.counter).operands[0]

    def peel(self, blocks: Blocks) -> None:
        body, loop, count, new_id = self._body, self._loop, self._count, self._body.builder.new_id
        before, (latch,), join = body.preheader(loop), loop.latches, new_id()
        own = sorted(loop.blocks)
        names = {each.result: new_id() for label in own for each in blocks[label] if each.result}
        (after,) = (label for label in body.flow[count.block] if label not in loop.blocks)
        names[after] = join
        for label in own:
            blocks[names[label]] = self._decorations.renamed(blocks[label], names)

        turns, takes_part = self._turns()
        fork = Instruction(Op.BRANCH_CONDITIONAL, (takes_part, names[loop.head], join))
        blocks[before] = [*blocks[before][:-1], *self._code.body, fork]
        turn, following = new_id(), new_id()
        sources = ((before, self._number(count.is_late)), (names[latch], following))
        blocks[names[loop.head]].insert(1, phi_of(sources, self._type, turn))
        step = Instruction(Op.I_ADD, (turn, self._number(1)), self._type, following)
        blocks[names[latch]].insert(-1, step)
        test = body.definitions[count.comparison]._replace(result=new_id(), operands=(turn, turns))
        ways = (label for label in body.flow[count.block] if label != after)
        jump = Instruction(Op.BRANCH_CONDITIONAL, (test.result, names[next(ways)], join))
        last = blocks[names[count.block]]
        end = -2 if last[-2].op == Op.LOOP_MERGE else -1
        last[end:] = [test._replace(op=Op.U_LESS_THAN), *last[end:-1], jump]

        blocks[join] = [Instruction(Op.LABEL, result=join), Instruction(Op.BRANCH, (loop.head,))]
        for place, phi in enumerate(body.phis(loop.head), 1):
            first, again = incoming(phi)[before], incoming(phi)[latch]
            reached = again if count.is_late else phi.result
            sources = ((before, first), (names[count.block], names.get(reached, reached)))
            blocks[join].insert(1, start := phi_of(sources, phi.type, new_id()))
            sources = ((join, start.result), (latch, again))
            blocks[loop.head][place] = phi_of(sources, phi.type, phi.result)

    def _turns(self) -> tuple[int, int]:
        """Return how many turns the copy makes, and whether the work-item is sure to make them."""
        code, count, zero = self._code, self._count, self._number(0)
        limit, step = self._ahead(count.limit), self._ahead(count.step)
        if self._body.definitions[count.step].type != self._type:
            step = code.value(Op.U_CONVERT, self._type, step)
        rises = code.both(*(code.truth(count.test, zero, each) for each in (limit, step)))
        divisor = code.value(Op.SELECT, self._type, rises, step, self._number(1))
        turns = code.value(Op.U_DIV, self._type, limit, divisor)
        # A loop that is tested last makes one more in any case.
        late = self._number(count.is_late)
        is_enough = code.both(rises, code.less(late, turns))
        takes_part = code.both(is_enough, code.truth(count.test, count.start, step))
        return code.value(Op.I_SUB, self._type, turns, late), takes_part

    def _ahead(self, value: int) -> int:
        """Return a value for use before the loop. One that the loop computes is computed again."""
        body = self._body
        if body.home.get(value) not in self._loop.blocks:
            return value
        names = {each: self._ahead(each) for each in body.inputs(body.definitions[value])}
        names[value] = body.builder.new_id()
        self._code.body += self._decorations.renamed([body.definitions[value]], names)
        return names[value]

    def _number(self, value: int) -> int:
        return self._body.builder.integer(self._bits, value)
