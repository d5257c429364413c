"""Writes the loop round a kernel, in which its group decides as one what to do next.

    for (next = fresh ? START : RESTORE;;) {
        run from `next`, if this work-item is of its party, to a stop or to the end;
        leader = the work-item at the earliest stop;    // or return, if all have ended
        the leader posts its stop and its shared values on a board in local memory, and,
            if the fuel has run out and the slice is late, a slot;
        if (there is a slot) { save; return; }
        next = the leader's stop;
    }

A driver can see that what is read from the board is the same in all work-items, and so keeps a
loop's counter out of its vectors. A work-item whose own values differ from the leader's waits for
a later round, so a wrong guess at what is shared costs only time.
"""

from __future__ import annotations

from enum import IntEnum

from kernqd.compiler.ir.flow import Loop
from kernqd.compiler.ir.spirv.module import Instruction
from kernqd.compiler.ir.spirv.opcodes import GroupOperation, Op, Scope, Semantics, Storage
from kernqd.compiler.ir.spirv.pausing.body import Body
from kernqd.compiler.ir.spirv.pausing.frames import Frames, Variable
from kernqd.compiler.ir.spirv.pausing.plan import Party, Phase, Plan
from kernqd.compiler.ir.spirv.pausing.room import Room
from kernqd.compiler.ir.spirv.pausing.state import Array, Cell, State
from kernqd.compiler.ir.spirv.writer import Writer
from kernqd.protocol import pausing
from kernqd.protocol.pausing import MAX_FUEL, Field

# These are beyond the number of any stop, and of any rank.
_HELD, ENDED = 0xFFFE, 0xFFFF
_START = 0
# A work-item's bid to lead is its rank, then the fuel that it has left, and then its number.
_RANK_SHIFT, _FUEL_SHIFT = 48, 16


class _Board(IntEnum):
    STOP = 0
    ORDER = 1  # the one that will resume the group, or FRESH if it goes on now
    FUEL = 2
    SHARED = 3


class Scheduler:
    def __init__(self, code: Writer, body: Body, plan: Plan, state: State, frames: Frames) -> None:
        self._code, self._plan, self._state, self._frames = code, plan, state, frames
        builder = code.builder
        self._narrow = narrow = builder.integer_type(32)
        self.stop = Variable(code, narrow)
        self._tanks = [*plan.nests, *plan.strips]
        self._order, self._following = Variable(code, code.word), Variable(code, narrow)
        self.fuel = {loop: Variable(code, narrow) for loop in (None, *self._tanks)}
        """The group's, and the work-item's own for each nest and strip."""
        self._polled = Variable(code, narrow)  # the last stop that was served, if it polls
        self._is_held = Variable(code, narrow)
        self.label = builder.new_id()
        """Where a work-item goes once it has filled its frame."""

        self._shared = [cell for cell in state.cells if cell.is_shared]
        places = _Board.SHARED + len(self._shared)
        length = code.number(places)
        board = code.pointer_type(builder.type(Op.TYPE_ARRAY, code.word, length), Storage.WORKGROUP)
        self._board = builder.new_id()
        builder.preamble.append(Instruction(Op.VARIABLE, (Storage.WORKGROUP,), board, self._board))
        self._frame = [self.stop, self._polled, self._is_held, *frames.cells.values()]
        self.room = Room(code, body, state, self._frame, Array(self._board, board, 8 * places))

    def read_order(self) -> None:
        self.room.read_order(self._order)
        with self._code.when(self._code.equals(self._order.get(), pausing.LEAVE)):
            self._code.do(Op.RETURN)

    def is_enough_for(self, needed: int) -> int:
        return self._code.less(needed, self.room.field(Field.FUEL))

    def cannot_pause(self, needed: int, is_common: bool) -> int:
        """Tell whether the group is fresh, and no work-item has `needed` more fuel than it gets."""
        code, is_fresh = self._code, self._code.equals(self._order.get(), pausing.FRESH)
        is_short = code.both(is_fresh, self.is_enough_for(needed))
        if is_common:
            return is_short
        return code.truth(Op.GROUP_ALL, self._small(Scope.WORKGROUP), is_short)

    def write(self, start: int, resumptions: dict[Phase, int]) -> None:
        """Go on from the kernel's first block. The labels are those of the code to run."""
        code, room, new_id = self._code, self.room, self._code.builder.new_id
        order, following = self._order, self._following
        for variable in self._frame:
            variable.clear()
        following.set(self.opaque(_START))
        self.fuel[None].set(self._full_fuel())
        with code.when(code.negate(code.equals(order.get(), pausing.FRESH))):
            room.transfer(order.get(), saves=False)
            self.barrier()
            following.set(self._narrowed(self._read(_Board.STOP)))

        top = new_id()
        code.do(Op.BRANCH, top)
        code.label(top)
        for loop in self._tanks:
            self.refill(loop)
        cases = [(s.number, label) for phase, label in resumptions.items() for s in phase.stops]
        code.do(Op.SWITCH, following.get(), start, *(word for case in cases for word in case))

        code.label(self.label)
        spent = self._spent()
        with code.when(code.truth(Op.I_EQUAL, self._elect(spent), room.item())):
            self._post(spent, order)
        self.barrier()
        with code.when(code.negate(code.equals(given := self._read(_Board.ORDER), pausing.FRESH))):
            room.transfer(given, saves=True)
            code.do(Op.RETURN)
        following.set(self._narrowed(self._read(_Board.STOP)))
        self.fuel[None].set(self._narrowed(self._read(_Board.FUEL)))
        code.do(Op.BRANCH, top)

    def refill(self, loop: Loop) -> None:
        self.fuel[loop].set(self._full_fuel())

    def charge_ahead(self, strip: Loop, needed: int) -> None:
        left = self._code.subtract(self.room.field(Field.FUEL), needed)
        self.fuel[strip].set(self._narrowed(left))

    def less_used(self, fuel: int, strip: Loop) -> int:
        """Take from some fuel, if any is left, what a strip has used."""
        code, narrow = self._code, self._narrow
        used = code.value(Op.I_SUB, narrow, self._full_fuel(), self.fuel[strip].get())
        self.refill(strip)
        is_left = code.truth(Op.S_GREATER_THAN, fuel, self._small(0))
        rest = code.value(Op.I_SUB, narrow, fuel, used)
        return code.value(Op.SELECT, narrow, is_left, rest, fuel)

    def destination(self, phase: Phase) -> int:
        """Give the stop from which a work-item that takes part goes on."""
        return self._narrowed(self._read(_Board.STOP)) if phase.in_lockstep else self.stop.get()

    def opaque(self, number: int) -> int:
        """Give a number that the driver cannot know.

        Otherwise it may jump straight to where the number leads, which is into the middle of a
        loop, and then refuse to vectorise what it has made.
        """
        code = self._code
        zero = code.size(Op.SHIFT_RIGHT_LOGICAL, self.room.field(Field.FUEL), code.number(32))
        return code.value(Op.I_ADD, self._narrow, self._narrowed(zero), self._small(number))

    def shared(self, cell: Cell) -> int:
        """Read the leader's value. It stays on the board until the whole group has stopped."""
        return self._read(_Board.SHARED + cell.place)

    def begin(self, phase: Phase) -> None:
        """What all work-items do as a round begins."""
        if phase.polls:
            self._polled.set(self._small(phase.stops[-1].number))
        elif any(each.polls for each in self._plan.phases):
            self._polled.clear()

    def takes_part(self, phase: Phase) -> int:
        code, stop, following = self._code, self.stop.get(), self._following.get()
        pairs = [
            (self._frames.cells[cell].get(), self.shared(cell))
            for cell, _ in self._state.kept[phase].values()
            if cell.is_shared
        ]
        if phase.in_lockstep:
            pairs.append((code.size(Op.U_CONVERT, stop), code.size(Op.U_CONVERT, following)))
        differences = code.size(Op.U_CONVERT, self._is_held.get())
        for pair in pairs:
            differences = code.size(Op.BITWISE_OR, differences, code.size(Op.BITWISE_XOR, *pair))
        # A driver that saw them to be equal might use the work-item's values for the board's.
        agrees = code.less(differences, code.size(Op.U_CONVERT, self.opaque(1)))
        place = code.value(Op.I_SUB, self._narrow, stop, self._small(phase.stops[0].number))
        return code.both(agrees, code.less(place, self._small(len(phase.stops))))

    def _spent(self) -> int:
        """Add up the fuel that the work-item has used in nests, as far as it matters."""
        code, total = self._code, self._code.number(0)
        for loop in self._tanks:
            left = code.size(Op.S_CONVERT, self.fuel[loop].get())
            total = code.add(total, code.subtract(self.room.field(Field.FUEL), left))
        most = code.number(MAX_FUEL)
        return code.choose(code.less(total, most), total, most)

    def _elect(self, spent: int) -> int:
        code = self._code
        if not self._plan.is_divided:
            self.barrier()  # so that nobody is still reading the board
            return code.number(0)
        rank = code.size(Op.U_CONVERT, self._rank())
        left = code.subtract(code.number(MAX_FUEL), spent)
        bid = self.room.item()
        for part, shift in ((rank, _RANK_SHIFT), (left, _FUEL_SHIFT)):
            bid = code.add(bid, code.size(Op.SHIFT_LEFT_LOGICAL, part, code.number(shift)))
        best = code.size(Op.GROUP_U_MIN, self._small(Scope.WORKGROUP), GroupOperation.REDUCE, bid)
        with code.when(code.negate(code.less(best, code.number(ENDED << _RANK_SHIFT)))):
            code.do(Op.RETURN)
        self.barrier()
        return code.size(Op.BITWISE_AND, best, code.number((1 << _FUEL_SHIFT) - 1))

    def _rank(self) -> int:
        """Stops are served in order, except that after one which polls the others get a turn."""
        code, narrow, stop = self._code, self._narrow, self.stop.get()
        stops = self._plan.stops.values()
        hurried = sum(each.party <= Party.SUB_GROUP for each in stops)
        rank = stop
        if any(phase.polls for phase in self._plan.phases):
            is_next = code.less(self._polled.get(), stop)
            is_next = code.both(is_next, code.less(stop, self._small(hurried + 1)))
            stays = code.truth(Op.LOGICAL_OR, is_next, code.less(self._small(len(stops)), stop))
            later = code.value(Op.I_ADD, narrow, stop, self._small(hurried))
            rank = code.value(Op.SELECT, narrow, stays, stop, later)
        if meetings := [each.number for each in stops if each.party == Party.SUB_GROUP]:
            sub_group = self._small(Scope.SUBGROUP)
            last = code.value(Op.GROUP_U_MIN, narrow, sub_group, GroupOperation.REDUCE, stop)
            place = code.value(Op.I_SUB, narrow, stop, self._small(min(meetings)))
            is_held = code.both(code.less(place, self._small(len(meetings))), code.less(last, stop))
            self._is_held.set(code.value(Op.SELECT, narrow, is_held, *map(self._small, (1, 0))))
            rank = code.value(Op.SELECT, narrow, is_held, self._small(_HELD), rank)
        return rank

    def _post(self, spent: int, order: Variable) -> None:
        code, room = self._code, self.room
        self._write(_Board.STOP, code.size(Op.U_CONVERT, self.stop.get()))
        for cell in self._shared:
            self._write(_Board.SHARED + cell.place, self._frames.cells[cell].get())
        left = code.subtract(code.size(Op.S_CONVERT, self.fuel[None].get()), spent)
        self._write(_Board.FUEL, left)
        self._write(_Board.ORDER, code.number(pausing.FRESH))
        with code.when(code.truth(Op.S_LESS_THAN_EQUAL, left, code.number(0))):
            self._write(_Board.FUEL, room.field(Field.FUEL))
            with room.when_late():
                room.read_order(order)
                room.claim(order)
                self._write(_Board.ORDER, order.get())

    def barrier(self) -> None:
        group = self._small(Scope.WORKGROUP)
        self._code.do(Op.CONTROL_BARRIER, group, group, self._small(Semantics.ALL_MEMORY))

    def _place(self, place: int) -> int:
        code = self._code
        pointer = code.pointer_type(code.word, Storage.WORKGROUP)
        return code.value(Op.IN_BOUNDS_ACCESS_CHAIN, pointer, self._board, code.number(place))

    def _read(self, place: int) -> int:
        return self._code.size(Op.LOAD, self._place(place))

    def _write(self, place: int, value: int) -> None:
        self._code.do(Op.STORE, self._place(place), value)

    def _full_fuel(self) -> int:
        return self._narrowed(self.room.field(Field.FUEL))

    def _narrowed(self, value: int) -> int:
        return self._code.value(Op.U_CONVERT, self._narrow, value)

    def _small(self, number: int) -> int:
        return self._code.builder.integer(32, number)
