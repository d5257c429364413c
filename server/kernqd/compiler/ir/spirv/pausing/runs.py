"""Lets a plainly counted loop pay for a *run* of turns in advance, so that no turn has a check.

The loop's own test then goes by the end of the run. If that is short of its limit, it stops there.
"""

from __future__ import annotations

from collections.abc import Callable

from kernqd.compiler.ir.flow import Loop
from kernqd.compiler.ir.spirv.opcodes import Op
from kernqd.compiler.ir.spirv.pausing.body import Body
from kernqd.compiler.ir.spirv.pausing.bounds import Bounds, Count
from kernqd.compiler.ir.spirv.pausing.frames import Variable
from kernqd.compiler.ir.spirv.pausing.plan import Party, Plan, Stop
from kernqd.compiler.ir.spirv.pausing.values import Values
from kernqd.compiler.ir.spirv.writer import Writer

_TESTS = (Op.S_LESS_THAN, Op.U_LESS_THAN, Op.I_NOT_EQUAL)

Reader = Callable[[int], int]


class Run:
    def __init__(self, code: Writer, body: Body, stop: Stop, count: Count) -> None:
        self.stop, self.count, self._code = stop, count, code
        self._type = body.definitions[count.counter].type
        self._bits = body.type_of(count.counter).operands[0]
        self._first = body.module.integer(count.start)
        self.end = Variable(code, self._type)
        self.gate = code.builder.new_id()
        """The block in which it begins, by whichever way the loop is entered."""

    def clear_sign(self, counter: Variable) -> None:
        """Show the driver, where it is so, that even a restored counter is not negative."""
        most = (1 << self._bits - 1) - 1
        if self.count.test == Op.S_LESS_THAN and self._first is not None and self._first < most:
            mask = self._code.builder.integer(self._bits, most)
            counter.set(self._code.value(Op.BITWISE_AND, self._type, counter.get(), mask))

    def begin(self, fuel: Variable, read: Reader) -> None:
        """Choose as many turns as the fuel pays for, and at least one."""
        code, count, narrow = self._code, self.count, fuel.type

        def own(op: int, *operands: int) -> int:
            return code.value(op, self._type, *operands)

        def number(value: int) -> int:
            return code.builder.integer(self._bits, value)

        def resized(value: int, type_id: int) -> int:
            return value if self._type == narrow else code.value(Op.U_CONVERT, type_id, value)

        zero, one, cost = (code.builder.integer(32, n) for n in (0, 1, self.stop.fuel))
        left, start, limit = fuel.get(), read(count.counter), read(count.limit)
        spare = code.value(Op.I_SUB, narrow, left, one)
        spare = code.value(
            Op.SELECT, narrow, code.truth(Op.S_GREATER_THAN, left, zero), spare, zero
        )
        turns = own(
            Op.I_ADD, resized(code.value(Op.U_DIV, narrow, spare, cost), self._type), number(1)
        )
        distance = own(Op.I_SUB, limit, start)
        if count.test != Op.I_NOT_EQUAL:
            is_short = code.truth(count.test, start, limit)
            distance = own(Op.SELECT, is_short, distance, number(count.is_late))
        # A counter that is tested late, and starts at its limit, goes all the way round.
        late = number(count.is_late)
        is_cut = code.less(own(Op.I_SUB, turns, late), own(Op.I_SUB, distance, late))
        self.end.set(own(Op.SELECT, is_cut, own(Op.I_ADD, start, turns), limit))
        made = resized(own(Op.SELECT, is_cut, turns, distance), narrow)
        fuel.set(code.value(Op.I_SUB, narrow, left, code.value(Op.I_MUL, narrow, made, cost)))

    def was_cut(self, read: Reader) -> int:
        return self._code.truth(Op.I_NOT_EQUAL, self.end.get(), read(self.count.limit))


def runs(code: Writer, body: Body, values: Values, plan: Plan, bounds: Bounds) -> dict[Loop, Run]:
    """Find the innermost loops that the whole group goes round together, counting up by one."""
    found = {}
    for stop in plan.stops.values():
        if not (loop := stop.loop) or stop.party != Party.GROUP or loop not in bounds:
            continue
        is_alone = loop.blocks & plan.stops.keys() == {loop.head} and not stop.is_meeting
        if is_alone and _is_plain(body, values, loop, count := bounds[loop]):
            found[loop] = Run(code, body, stop, count)
    return found


def _is_plain(body: Body, values: Values, loop: Loop, count: Count) -> bool:
    """Tell whether the counter alone ends the loop, and does so between two turns."""
    exits = [label for label in loop.blocks if not loop.blocks.issuperset(body.flow[label])]
    comparison, (latch,) = body.definitions[count.comparison], loop.latches
    if count.test not in _TESTS or count.subtracts or body.module.integer(count.step) != 1:
        return False
    if body.users[count.comparison] != [(count.block, body.blocks[count.block][-1])]:
        return False
    if exits != [count.block] or body.home[count.comparison] not in loop.blocks:
        return False
    if any(body.type_of(each) != body.type_of(count.counter) for each in comparison.operands):
        return False
    if count.is_late:
        return list(body.predecessors[latch]) == [count.block] and len(body.blocks[latch]) == 2
    # The head runs again after a stop, so it must do nothing.
    others = (each for each in body.blocks[loop.head][1:-1] if each != comparison)
    return count.block == loop.head and all(
        each.op in (Op.PHI, Op.LOOP_MERGE) or (each.result and values.is_fixed(each.result))
        for each in others
    )
