"""Gives each loop that may be long a place at which it looks at the time."""

from __future__ import annotations

from dataclasses import replace

from kernqd.compiler.ir import flow
from kernqd.compiler.ir.ptx.pausing import runtime
from kernqd.compiler.ir.ptx.pausing.blocks import Block, Body
from kernqd.compiler.ir.ptx.pausing.counting import Count, Sum, Turn, fuel_of
from kernqd.compiler.ir.ptx.pausing.runtime import FUEL, K
from kernqd.protocol.pausing import Field

# A strip counts its turns by itself, and the loop round it is charged this for each that begins.
_STRIP_FUEL = 1024
# With these, no sum of a strip's steps wraps round.
_MAX_STRIP = 1 << 14
_MAX_STEP = 1 << 16


class Loops:
    """The loops of a body, and which of them need a check."""

    def __init__(self, body: Body) -> None:
        self._body, jumps = body, body.jumps()
        dominators = flow.Dominators(jumps, body.entry)
        self._fuel: dict[flow.Loop, int] = {}  # for a turn
        self._whole: dict[flow.Loop, int] = {}  # for all the turns, as the loop round it counts
        self._counts: dict[flow.Loop, Count] = {}
        self.long: list[flow.Loop] = []
        for loop in reversed(flow.loops(jumps, dominators)):
            self._judge(loop, Turn(body, loop, dominators))

    def add_checks(self) -> dict[int, int]:
        """Return each block that looks at the time, with the block that goes on after it."""
        looks = {}
        for loop in self.long:
            add = self._cut_into_strips if loop in self._counts else self._count_down
            look = self._body.add(Block([]))
            looks[look] = add(loop, look)
            self._body.blocks[look].targets = [looks[look]]
        return looks

    def _judge(self, loop: flow.Loop, turn: Turn) -> None:
        blocks = map(self._body.blocks.__getitem__, loop.own_blocks)
        fuel = 1 + sum(fuel_of(each) for block in blocks for each in block.instructions())
        fuel = self._fuel[loop] = fuel + sum(self._whole[child] for child in loop.children)
        is_innermost = not any(child in self.long for child in loop.children)
        if is_innermost and (turns := turn.most_turns()) and turns * fuel <= flow.SHORT_LOOP:
            self._whole[loop] = turns * fuel
            return
        self.long.append(loop)
        self._whole[loop] = 0
        if is_innermost and len(loop.latches) == 1:
            latch = self._body.blocks[loop.latches[0]]
            counts = turn.counts(loop.latches[0]) if loop.head in latch.targets else ()
            if count := next(filter(_can_be_cut, counts), None):
                self._counts[loop], self._whole[loop] = count, max(_STRIP_FUEL, fuel)

    def _count_down(self, loop: flow.Loop, look: int) -> int:
        body, head, fuel = self._body, loop.head, min(self._fuel[loop], 1 << 24)
        spend = f"sub.s32 {FUEL}, {FUEL}, {fuel};"
        for number in self._latches(loop):
            latch, going = body.blocks[number], body.register(".pred")
            if not latch.predicate or latch.targets == [head, head]:
                again = Block([], [head, look], going)
                again.add(f"{spend} setp.gt.s32 {going}, {FUEL}, 0;")
                body.redirect([number], head, body.add(again, after=number))
                continue
            # One jump serves the loop's own condition and the fuel.
            own = "!" * (latch.targets[0] != head) + latch.predicate
            latch.add(f"{spend} setp.gt.and.s32 {going}, {FUEL}, 0, {own};")
            self._end_turn(number, head, going, look)
        return head

    def _latches(self, loop: flow.Loop) -> list[int]:
        """An inner loop that jumps straight to this one's head does so from a new block by now."""
        jumps = self._body.jumps()
        within = flow.Dominators(jumps, self._body.entry)
        return [n for n, to in jumps.items() if loop.head in to and within.dominates(loop.head, n)]

    def _end_turn(self, number: int, head: int, going: str, look: int) -> None:
        """Go round at once if `going`. If not, leave as before, or go round by way of `look`."""
        latch = self._body.blocks[number]
        targets = [look if target == head else target for target in latch.targets]
        slow = self._body.add(Block([], targets, latch.predicate), after=number)
        latch.targets, latch.predicate = [head, slow], going

    def _cut_into_strips(self, loop: flow.Loop, look: int) -> int:
        """The turns within a strip are as they were, so that the assembler still unrolls them."""
        body, count = self._body, self._counts[loop]
        stop = body.register(f".b{count.type[2:]}")
        outside = [number for number in body.blocks if number not in loop.blocks]
        strip = body.add(Block([], [loop.head]), before=loop.head)
        body.redirect(outside, loop.head, strip)
        body.blocks[strip].add(_stop_of_strip(count, stop, self._fuel[loop]))

        # Each instruction of the loop's condition gets a twin, which goes by the strip's end.
        order = {".le": ".lt", ".ge": ".gt"}.get(count.order, count.order)
        order = order if count.sense else {".lt": ".ge", ".gt": ".le", ".ne": ".eq"}[order]
        twins: dict[tuple[str, ...], tuple[str, ...]] = {}
        for original in count.logic:
            result, *sources = original.operands
            twin = replace(original, modifiers=(order, count.type))
            operands: list[tuple[str, ...]] = [(count.register,), (stop,)]
            if twins:
                twin, operands = original, [twins.get(each, each) for each in sources]
            twins[result] = (body.register(".pred"),)
            statements = next(
                s for n in loop.blocks if original in (s := body.blocks[n].statements)
            )
            twin = replace(twin, operands=(twins[result], *operands))
            statements.insert(statements.index(original) + 1, twin)
        latch = body.blocks[number := loop.latches[0]]
        is_on_false = latch.targets[0] != loop.head
        self._end_turn(number, loop.head, twins[(latch.predicate,)][0], look)
        if is_on_false:
            latch.targets.reverse()
        return strip


def _can_be_cut(count: Count) -> bool:
    step = count.step
    if step.invariants:
        return count.order != ".ne"
    directions = {".lt": 1, ".le": 1, ".gt": -1, ".ge": -1, ".ne": step.constant}
    return abs(step.constant) <= _MAX_STEP and step.constant * directions[count.order] > 0


def _stop_of_strip(count: Count, stop: str, fuel: int) -> str:
    """Put in `stop` the counter's value in a strip's last turn, or the bound if that is sooner."""
    bits = count.type[2:]
    first, span, turns = f"{K}a{bits}", f"{K}b{bits}", f"{K}c{bits}"

    def total(target: str, start: str, terms: Sum) -> str:
        addends = (str(terms.constant), *terms.invariants)
        sums = "".join(f"add.s{bits} {target}, {target}, {each};" for each in addends)
        return f"mov.b{bits} {target}, {start}; {sums}"

    text = f"""
        ld.param.u{bits} {turns}, {runtime.field(Field.FUEL)};
        shr.u{bits} {turns}, {turns}, {fuel.bit_length()};
        min.u{bits} {turns}, {turns}, {_MAX_STRIP};
        {total(first, count.compared.root, count.compared)}
    """
    if count.order != ".ne":
        nearer = "min" if count.order in (".lt", ".le") else "max"
        return f"""{text}
            {total(span, "0", count.step)}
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
