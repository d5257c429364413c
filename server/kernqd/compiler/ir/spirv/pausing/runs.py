"""Lets a plainly counted loop pay for a *run* of turns in advance, so that no turn has a check.

The loop's own test then goes by the end of the run. If that is short of its limit, it stops there.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

from kernqd.compiler.ir.flow import Loop
from kernqd.compiler.ir.spirv.module import Instruction
from kernqd.compiler.ir.spirv.opcodes import Op
from kernqd.compiler.ir.spirv.pausing.body import Body
from kernqd.compiler.ir.spirv.pausing.bounds import Bounds, Count
from kernqd.compiler.ir.spirv.pausing.frames import Variable
from kernqd.compiler.ir.spirv.pausing.plan import Party, Plan, Stop
from kernqd.compiler.ir.spirv.pausing.values import Values
from kernqd.compiler.ir.spirv.writer import Writer

BELOW = (Op.S_LESS_THAN, Op.U_LESS_THAN)

Reader = Callable[[int], int]


class Run(ABC):
    _PRICE = 1  # times the fuel of a turn

    def __init__(self, code: Writer, body: Body, stop: Stop, count: Count) -> None:
        self.stop, self.count, self._code, self._body = stop, count, code, body
        self._type = body.definitions[count.counter].type
        self._bits = body.type_of(count.counter).operands[0]
        self._narrow = code.builder.integer_type(32)
        self.end = Variable(code, self._type)
        """Where the counter stands if the run is cut short."""
        self.gate = code.builder.new_id()
        """The block in which it begins, by whichever way the loop is entered."""

    def begin(self, counter: Variable, fuel: Variable, read: Reader) -> None:
        """Choose as many turns as the fuel pays for, and at least one."""
        code, narrow = self._code, self._narrow
        price = self._PRICE * self.stop.fuel
        zero, one, cost = (code.builder.integer(32, n) for n in (0, 1, price))
        left = fuel.get()
        spare = code.value(Op.I_SUB, narrow, left, one)
        is_left = code.truth(Op.S_GREATER_THAN, left, zero)
        more = code.value(
            Op.U_DIV, narrow, code.value(Op.SELECT, narrow, is_left, spare, zero), cost
        )
        made = self._choose(counter, self._resized(more, self._type), read)
        spent = code.value(Op.I_MUL, narrow, self._resized(made, narrow), cost)
        fuel.set(code.value(Op.I_SUB, narrow, left, spent))

    @abstractmethod
    def test(self, comparison: Instruction, read: Reader) -> Instruction:
        """Return what takes the place of the loop's comparison."""

    @abstractmethod
    def was_cut(self, read: Reader) -> int:
        """Return whether the original loop would go on, now that the run has ended."""

    @abstractmethod
    def _choose(self, counter: Variable, more: int, read: Reader) -> int:
        """Set the end, for at most `more` turns after the first. Return how many there will be."""

    def _own(self, op: int, *operands: int) -> int:
        return self._code.value(op, self._type, *operands)

    def _number(self, value: int) -> int:
        return self._code.builder.integer(self._bits, value)

    def _resized(self, value: int, type_id: int) -> int:
        return value if self._bits == 32 else self._code.value(Op.U_CONVERT, type_id, value)


class _ByOne(Run):
    """The counter passes every number, so the run's end simply takes the place of the limit."""

    def test(self, comparison: Instruction, read: Reader) -> Instruction:
        return self._body.module.renamed(comparison, {read(self.count.limit): self.end.get()})

    def was_cut(self, read: Reader) -> int:
        return self._code.truth(Op.I_NOT_EQUAL, self.end.get(), read(self.count.limit))

    def _choose(self, counter: Variable, more: int, read: Reader) -> int:
        code, count, own = self._code, self.count, self._own
        self._clear_sign(counter)
        start, limit, late = counter.get(), read(count.limit), self._number(count.is_late)
        turns, distance = own(Op.I_ADD, more, self._number(1)), own(Op.I_SUB, limit, start)
        if count.test != Op.I_NOT_EQUAL:
            tested = own(Op.I_ADD, start, late) if count.is_late else start
            distance = own(Op.SELECT, code.truth(count.test, tested, limit), distance, late)
        # A counter that is tested late, and starts at its limit, goes all the way round.
        is_cut = code.less(own(Op.I_SUB, turns, late), own(Op.I_SUB, distance, late))
        self.end.set(own(Op.SELECT, is_cut, own(Op.I_ADD, start, turns), limit))
        return own(Op.SELECT, is_cut, turns, distance)

    def _clear_sign(self, counter: Variable) -> None:
        """Show the driver, where it is so, that even a restored counter is not negative."""
        first, most = self._body.module.integer(self.count.start), (1 << self._bits - 1) - 1
        if self.count.test == Op.S_LESS_THAN and first is not None and first < most:
            counter.set(self._own(Op.BITWISE_AND, counter.get(), self._number(most)))


class _ByStrides(Run):
    """The counter may stand still or wrap round, so the run counts turns that are sure to come."""

    # A CPU takes a few work-items at a time through a run, and the next must find their lines in
    # the cache. So these runs are half as long.
    _PRICE = 2

    def __init__(self, code: Writer, body: Body, stop: Stop, count: Count) -> None:
        super().__init__(code, body, stop, count)
        self._turn, self._turns = Variable(code, self._narrow), Variable(code, self._narrow)

    def test(self, comparison: Instruction, read: Reader) -> Instruction:
        code, turn, loop = self._code, self._turn.get(), self.stop.loop
        self._turn.set(code.value(Op.I_ADD, self._narrow, turn, code.builder.integer(32, 1)))
        assert loop
        stays = self._body.blocks[self.count.block][-1].operands[1] in loop.blocks
        op = Op.U_LESS_THAN if stays else Op.U_GREATER_THAN_EQUAL
        return comparison._replace(op=op, operands=(turn, self._turns.get()))

    def was_cut(self, read: Reader) -> int:
        return self._code.truth(self.count.test, self.end.get(), read(self.count.limit))

    def _choose(self, counter: Variable, more: int, read: Reader) -> int:
        code, count, own, one = self._code, self.count, self._own, self._number(1)
        start, limit, step = counter.get(), read(count.limit), read(count.step)
        if self._body.definitions[count.step].type != self._type:
            step = own(Op.U_CONVERT, step)
        divisor = own(Op.SELECT, code.less(step, one), one, step)
        sure = own(Op.U_DIV, own(Op.I_SUB, own(Op.I_SUB, limit, start), one), divisor)
        turns = own(Op.I_ADD, own(Op.SELECT, code.less(sure, more), sure, more), one)
        is_short = code.truth(count.test, start, limit)
        turns = own(Op.SELECT, is_short, turns, self._number(count.is_late))
        self.end.set(own(Op.I_ADD, start, own(Op.I_MUL, turns, step)))
        self._turn.set(code.builder.integer(32, count.is_late))
        self._turns.set(self._resized(turns, self._narrow))
        return turns


def runs(code: Writer, body: Body, values: Values, plan: Plan, bounds: Bounds) -> dict[Loop, Run]:
    """Find the innermost loops that count up, and in which all work-items have the same fuel."""
    found: dict[Loop, Run] = {}
    for stop in plan.stops.values():
        if not (loop := stop.loop) or loop not in bounds or stop.is_meeting:
            continue
        is_together = stop.party == Party.GROUP or plan.is_simple_nest(loop)
        is_alone = loop.blocks & plan.stops.keys() == {loop.head}
        if not (is_together and is_alone and is_plain(body, values, loop, count := bounds[loop])):
            continue
        if body.module.integer(count.step) == 1 and count.test in (*BELOW, Op.I_NOT_EQUAL):
            found[loop] = _ByOne(code, body, stop, count)
        elif count.test in BELOW and body.home[count.comparison] == count.block:
            found[loop] = _ByStrides(code, body, stop, count)
    return found


def is_plain(body: Body, values: Values, loop: Loop, count: Count) -> bool:
    """Tell whether the counter alone ends the loop, and does so between two turns."""
    exits = [label for label in loop.blocks if not loop.blocks.issuperset(body.flow[label])]
    comparison, (latch,) = body.definitions[count.comparison], loop.latches
    if body.users[count.comparison] != [(count.block, body.blocks[count.block][-1])]:
        return False
    if count.subtracts or exits != [count.block] or body.home[count.comparison] not in loop.blocks:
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
