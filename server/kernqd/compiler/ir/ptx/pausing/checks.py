"""Gives each loop that may be long a place at which it looks at the time."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from kernqd.compiler.ir import flow
from kernqd.compiler.ir.ptx.pausing import runtime, uniform
from kernqd.compiler.ir.ptx.pausing.barriers import Barriers
from kernqd.compiler.ir.ptx.pausing.blocks import Block, Body, uses
from kernqd.compiler.ir.ptx.pausing.counting import Count, Sum, Turn, fuel_of
from kernqd.compiler.ir.ptx.pausing.runtime import FUEL, K
from kernqd.compiler.ir.ptx.reader import read_statements
from kernqd.compiler.ir.ptx.syntax import Instruction, Statement
from kernqd.protocol.pausing import Field

# A strip counts its turns by itself, and the loop round it is charged this for each that begins.
_STRIP_FUEL = 1024
# With these, no sum of a strip's steps wraps round.
_MAX_STRIP = 1 << 14
_MAX_STEP = 1 << 16
_MAX_TURN_FUEL = 1 << 24
_UNROLLED_SIZE = 20  # The assembler seldom unrolls a loop of more instructions.


class Look(NamedTuple):
    """A place at which a thread looks at the time."""

    block: int
    resumed: int  # the block that follows
    together: bool  # the whole block of threads decides as one


class Loops:
    """The loops of a body, and which of them need a check."""

    def __init__(self, body: Body) -> None:
        self._body, jumps = body, body.jumps()
        dominators = flow.Dominators(jumps, body.entry)
        self._fuel: dict[flow.Loop, int] = {}  # for a turn
        self._whole: dict[flow.Loop, int] = {}  # for all the turns, as the loop round it counts
        self._sizes: dict[flow.Loop, int] = {}  # in instructions
        self._counts: dict[flow.Loop, Count] = {}
        self._innermost: list[flow.Loop] = []
        self.long: list[flow.Loop] = []
        self.in_step = True
        """After `add_checks`, whether a block's threads all come to the same barriers."""
        for loop in reversed(flow.loops(jumps, dominators)):
            self._judge(loop, Turn(body, loop, dominators))

    def uniform_counter(self, parameters: Set[str]) -> str:
        """Name the register that `uniform` is about, if any. Ask before `add_checks`."""
        if len(self.long) != 1 or not (count := self._counts.get(self.long[0])):
            return ""
        return uniform.uniform_counter(self._body, self.long[0], count, parameters)

    def add_checks(self) -> list[Look]:
        body, looks = self._body, []
        barriers, self._live = Barriers(body), body.live()
        self.in_step = not barriers.may_differ()
        together = [
            loop for loop in self._innermost if self.in_step and barriers.begins_each_turn(loop)
        ]
        for loop in self.long:
            add = self._cut_into_strips if loop in self._counts else self._count_down
            look = body.add(Block([]))
            resumed = (self._count_together if loop in together else add)(loop, look)
            body.blocks[look].targets = [resumed]
            looks.append(Look(look, resumed, loop in together))
        return looks

    def _judge(self, loop: flow.Loop, turn: Turn) -> None:
        blocks = map(self._body.blocks.__getitem__, loop.own_blocks)
        code = [each for block in blocks for each in block.instructions()]
        fuel, self._sizes[loop] = 1 + sum(map(fuel_of, code)), len(code)
        fuel = self._fuel[loop] = fuel + sum(self._whole[child] for child in loop.children)
        is_innermost = not any(child in self.long for child in loop.children)
        if is_innermost and (turns := turn.most_turns()) and turns * fuel <= flow.SHORT_LOOP:
            self._whole[loop] = turns * fuel
            return
        self.long.append(loop)
        self._whole[loop] = max(_STRIP_FUEL, fuel) if is_innermost else 0
        self._innermost += [loop] * is_innermost
        if is_innermost and len(loop.latches) == 1:
            latch = self._body.blocks[loop.latches[0]]
            counts = turn.counts(loop.latches[0]) if loop.head in latch.targets else ()
            if count := next(filter(_can_be_cut, counts), None):
                self._counts[loop] = count

    def _count_together(self, loop: flow.Loop, look: int) -> int:
        """All the block's threads make the same turns, so they can count them and pause as one.

        A barrier before the loop finds those who have paused earlier. The loop's own need not.
        """
        body, left = self._body, self._body.register(".b32")
        strip = self._begin_strips(loop)
        body.blocks[strip].add(f"ld.param.u32 {left}, {runtime.field(Field.FUEL)};")
        meeting = body.add(Block(read_statements("bar.sync 0;"), [strip]), before=strip)
        body.redirect(body.blocks.keys() - {meeting}, strip, meeting)
        self._count_down(loop, look, left)
        return strip

    def _begin_strips(self, loop: flow.Loop) -> int:
        """Add a block that every way into the loop leads through."""
        outside = self._body.blocks.keys() - loop.blocks
        strip = self._body.add(Block([], [loop.head]), before=loop.head)
        self._body.redirect(outside, loop.head, strip)
        return strip

    def _count_down(self, loop: flow.Loop, look: int, left: str = FUEL) -> int:
        body, head = self._body, loop.head
        spend = f"sub.s32 {left}, {left}, {min(self._fuel[loop], _MAX_TURN_FUEL)};"
        for number in self._latches(loop):
            latch, going = body.blocks[number], body.register(".pred")
            if not latch.predicate or latch.targets == [head, head]:
                again = Block([], [head, look], going)
                again.add(f"{spend} setp.gt.s32 {going}, {left}, 0;")
                body.redirect([number], head, body.add(again, after=number))
                continue
            # One jump serves the loop's own condition and the fuel.
            own = "!" * (latch.targets[0] != head) + latch.predicate
            latch.add(f"{spend} setp.gt.and.s32 {going}, {left}, 0, {own};")
            self._end_turn(number, head, going, look)
        return head

    def _latches(self, loop: flow.Loop) -> list[int]:
        """An inner loop that jumps straight to this one's head does so from a new block by now."""
        jumps = self._body.jumps()
        within = flow.Dominators(jumps, self._body.entry)
        return [n for n, to in jumps.items() if loop.head in to and within.dominates(loop.head, n)]

    def _end_turn(self, number: int, head: int, going: str, look: int) -> Block:
        """Go round at once if `going`. If not, leave as before, or go round by way of `look`."""
        latch = self._body.blocks[number]
        targets = [look if target == head else target for target in latch.targets]
        slow = self._body.add(Block([], targets, latch.predicate), after=number)
        latch.targets, latch.predicate = [head, slow], going
        return self._body.blocks[slow]

    def _cut_into_strips(self, loop: flow.Loop, look: int) -> int:
        """The turns within a strip are as they were, so that the assembler still unrolls them."""
        body, count, fuel = self._body, self._counts[loop], self._fuel[loop]
        stop, going = body.register(f".b{count.type[2:]}"), body.register(".pred")
        strip = self._begin_strips(loop)
        if _ends_by_mask(count) and self._sizes[loop] > _UNROLLED_SIZE:
            body.blocks[strip].add(_mask_of_strip(count, stop, fuel))
            low = f"{K}a{count.type[2:]}"
            test = f"and.b{count.type[2:]} {low}, {count.register}, {stop};"
            order, operands = ".ne", f"{low}, 0"
        else:
            body.blocks[strip].add(_stop_of_strip(count, stop, fuel))
            order = {".le": ".lt", ".ge": ".gt"}.get(count.order, count.order)
            test, operands = "", f"{count.register}, {stop}"
        order = order if count.sense else {".lt": ".ge", ".gt": ".le", ".ne": ".eq"}[order]
        test += f"setp{order}{count.type} {going}, {operands};"

        # Each instruction of the loop's condition gets a twin, which goes by the strip's end.
        self._put_before(count.logic[0], loop, read_statements(test))
        for before, original in pairwise(count.logic):
            sources = [
                (going,) if each == before.operands[0] else each for each in original.operands[1:]
            ]
            twin = replace(original, operands=((going := body.register(".pred"),), *sources))
            self._put_before(original, loop, [twin])
        latch = body.blocks[number := loop.latches[0]]
        is_on_false = latch.targets[0] != loop.head
        slow = self._end_turn(number, loop.head, going, look)
        if is_on_false:
            latch.targets.reverse()
        for original in reversed(count.logic):
            self._sink(original, loop, count, slow)
        return strip

    def _put_before(
        self, instruction: Instruction, loop: flow.Loop, added: list[Statement]
    ) -> None:
        found = (self._body.blocks[number].statements for number in loop.blocks)
        statements = next(each for each in found if instruction in each)
        at = statements.index(instruction)
        statements[at:at] = added

    def _sink(self, instruction: Instruction, loop: flow.Loop, count: Count, slow: Block) -> None:
        """Move what the loop no longer needs to the end of a strip. The assembler would not."""
        (read, (result,)), blocks = uses(instruction), map(self._body.blocks.get, loop.blocks)
        latch = self._body.blocks[loop.latches[0]]
        if instruction not in latch.statements or result in self._live[loop.head]:
            return
        for block in filter(None, blocks):
            if result == block.predicate or any(result in uses(i)[0] for i in block.instructions()):
                return
        later = latch.statements[latch.statements.index(instruction) :]
        written = {name for i in later if isinstance(i, Instruction) for name in uses(i)[1]}
        if not (stale := written.intersection(read)):
            moved: list[Statement] = [instruction]
        elif stale == {count.register} and instruction is count.logic[0]:
            moved = _compare_a_step_back(count)
        else:
            return
        latch.statements.remove(instruction)
        slow.statements[:0] = moved


def _compare_a_step_back(count: Count) -> list[Statement]:
    """Make the comparison of a turn after its end, when the counter has moved on."""
    bits, comparison = count.type[2:], count.logic[0]
    earlier, step = f"{K}a{bits}", f"{K}b{bits}"
    text = _total(bits, earlier, count.compared.root, count.compared)
    text += f"{_total(bits, step, '0', count.step)} sub.s{bits} {earlier}, {earlier}, {step};"
    operands = ((earlier,) if each == (count.register,) else each for each in comparison.operands)
    return [*read_statements(text), replace(comparison, operands=tuple(operands))]


def _total(bits: str, target: str, start: str, terms: Sum) -> str:
    addends = (str(terms.constant), *terms.invariants)
    sums = "".join(f"add.s{bits} {target}, {target}, {each};" for each in addends)
    return f"mov.b{bits} {target}, {start}; {sums}"


def _can_be_cut(count: Count) -> bool:
    step = count.step
    if not (step.exact and count.compared.exact):
        return False
    if step.invariants:
        return count.order != ".ne"
    directions = {".lt": 1, ".le": 1, ".gt": -1, ".ge": -1, ".ne": step.constant}
    return abs(step.constant) <= _MAX_STEP and step.constant * directions[count.order] > 0


def _ends_by_mask(count: Count) -> bool:
    """A counter that runs to zero can end a strip by its low bits, which costs no register."""
    step = abs(count.step.constant)
    return count.order == ".ne" and count.bound == "0" and step.bit_count() == 1


def _mask_of_strip(count: Count, mask: str, fuel: int) -> str:
    bits, step = count.type[2:], abs(count.step.constant)
    return f"""
        ld.param.u{bits} {mask}, {runtime.field(Field.FUEL)};
        shr.u{bits} {mask}, {mask}, {fuel.bit_length()};
        min.u{bits} {mask}, {mask}, {_MAX_STRIP};
        or.b{bits} {mask}, {mask}, 1;
        bfind.u{bits} {K}a32, {mask};
        shl.b{bits} {mask}, {step}, {K}a32;
        sub.u{bits} {mask}, {mask}, {step};
    """


def _stop_of_strip(count: Count, stop: str, fuel: int) -> str:
    """Put in `stop` the counter's value in a strip's last turn, or the bound if that is sooner."""
    bits = count.type[2:]
    first, span, turns = f"{K}a{bits}", f"{K}b{bits}", f"{K}c{bits}"
    text = f"""
        ld.param.u{bits} {turns}, {runtime.field(Field.FUEL)};
        shr.u{bits} {turns}, {turns}, {fuel.bit_length()};
        min.u{bits} {turns}, {turns}, {_MAX_STRIP};
        {_total(bits, first, count.compared.root, count.compared)}
    """
    if count.order != ".ne":
        nearer = "min" if count.order in (".lt", ".le") else "max"
        return f"""{text}
            {_total(bits, span, "0", count.step)}
            mad.lo.s{bits} {span}, {span}, {turns}, {first};
            {nearer}{count.type} {stop}, {span}, {count.bound};
        """
    rising = count.step.constant > 0
    ends = (count.bound, first) if rising else (first, count.bound)
    return f"""{text}
        sub.s{bits} {span}, {ends[0]}, {ends[1]};
        mul.lo.s{bits} {turns}, {turns}, {abs(count.step.constant)};
        min.u{bits} {span}, {span}, {turns};
        {"add" if rising else "sub"}.s{bits} {stop}, {first}, {span};
    """
