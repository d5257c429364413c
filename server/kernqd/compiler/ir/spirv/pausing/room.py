"""Writes the code with which a group deals with the room of `kernqd.protocol.pausing`.

A slot has the local memory that the kernel declares, then a frame for each work-item, and then the
local memory that is passed as arguments.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from kernqd.compiler.ir import UntranslatableError
from kernqd.compiler.ir.spirv.layout import Layout, round_up
from kernqd.compiler.ir.spirv.opcodes import Access, BuiltIn, Control, Op, Scope, Semantics, Storage
from kernqd.compiler.ir.spirv.pausing.body import Body
from kernqd.compiler.ir.spirv.pausing.frames import Variable
from kernqd.compiler.ir.spirv.pausing.state import Array, State
from kernqd.compiler.ir.spirv.writer import Library, Writer, parameter
from kernqd.protocol import marks, pausing
from kernqd.protocol.pausing import ALIGNMENT, Field, Frame

_MAX_ITEM_BYTES = 64 << 10


class Room:
    def __init__(
        self, code: Writer, body: Body, state: State, frame: Sequence[Variable], board: Array
    ) -> None:
        self._code, self._body, self._state = code, body, state
        self._local = [board, *state.local]
        builder = code.builder
        self._library = Library(builder)
        self.functions = self._library.functions
        self._bytes = code.pointer_type(code.byte)
        self.parameters = [
            parameter(builder, self._bytes),
            parameter(builder, builder.type(Op.TYPE_VECTOR, code.word, pausing.LANES)),
        ]
        self._room, self._fields = (each.result for each in self.parameters)
        self._marks = body.function.parameters[-1].result

        known = state.layouts | {builder.integer_type(n): Layout(n // 8, n // 8) for n in (32, 64)}
        self._frame = sorted(((v, known[v.type]) for v in frame), key=lambda v: -v[1].alignment)
        self._cell_bytes = sum(layout.size for _, layout in self._frame)
        self.frame = Frame(
            round_up(self._cell_bytes + sum(each.size for each in state.private), ALIGNMENT),
            round_up(sum(each.size for each in self._local), ALIGNMENT),
            state.portable,
        )
        if self.frame.item_bytes > _MAX_ITEM_BYTES:
            raise UntranslatableError(
                f"each work-item has over {_MAX_ITEM_BYTES >> 10} KiB of private memory"
            )
        if len(state.local_arguments) > pausing.MAX_LOCAL_ARGUMENTS:
            raise UntranslatableError(
                f"it has over {pausing.MAX_LOCAL_ARGUMENTS} arguments in local memory"
            )

    def field(self, field: int) -> int:
        return self._code.size(Op.COMPOSITE_EXTRACT, self._fields, field)

    def item(self) -> int:
        """Number the work-item within its group."""
        code = self._code
        extent = code.built_in(BuiltIn.WorkgroupSize)
        return code.linear(code.built_in(BuiltIn.LocalInvocationId), extent)

    def read_order(self, order: Variable) -> None:
        code = self._code
        order.set(code.number(pausing.FRESH))
        with code.when(code.negate(code.equals(orders := self.field(Field.ORDERS), 0))):
            word = self._word(orders, self._group())
            loaded = code.value(Op.LOAD, code.builder.integer_type(32), word, Access.ALIGNED, 4)
            order.set(code.size(Op.U_CONVERT, loaded))

    @contextmanager
    def when_late(self) -> Iterator[None]:
        code = self._code
        flag = self._at(self._marks, code.number(marks.STOP))
        stop = code.size(Op.U_CONVERT, code.value(Op.LOAD, code.byte, flag, Access.VOLATILE))
        reasons = code.size(Op.BITWISE_OR, stop, self.field(Field.LOOKS))
        with code.when(code.negate(code.equals(reasons, 0))):
            yield

    def claim(self, order: Variable) -> None:
        """If the group has no slot, try for one. If it then has one, mark it as paused."""
        code, builder = self._code, self._code.builder
        with code.when(code.equals(order.get(), pausing.FRESH)):
            key = code.add(self.field(Field.FIRST_KEY), self._group())
            numbers = ((code.word, each) for each in (self.field(Field.SLOTS), key))
            arguments = [(self._bytes, self._room), *numbers]
            # Intel's GPU compiler gives a kernel with a call only 8 lanes. For CPUs, see `calls`.
            order.set(self._library.call(code, _claim, code.word, arguments, Control.NONE, _claim))
        with code.when(code.negate(code.equals(order.get(), pausing.FRESH))):
            own = code.add(self._group(), code.number(marks.FIRST_GROUP))
            for offset, mark in ((own, marks.PAUSED), (code.number(marks.ANY), 1)):
                code.do(Op.STORE, self._at(self._marks, offset), builder.integer(8, mark))

    def mark_short(self) -> None:
        code = self._code
        with code.when(code.equals(self._group(), 0)):
            mark = self._at(self._marks, code.number(marks.SHORT))
            code.do(Op.STORE, mark, code.builder.integer(8, 1))

    def transfer(self, order: int, saves: bool) -> None:
        """Have the whole group copy its state to the slot that `order` names, or from it."""
        code, state = self._code, self._state
        slot = code.subtract(order, code.number(pausing.FIRST_SLOT))
        slot = code.size(Op.I_MUL, slot, self.field(Field.SLOT_BYTES))
        slot = self._at(self._room, code.add(slot, self.field(Field.FIRST_SLOT)))
        x, y, z = code.built_in(BuiltIn.WorkgroupSize)
        item, items = self.item(), code.size(Op.I_MUL, code.size(Op.I_MUL, x, y), z)

        def copy_local(pointer: int, type_id: int, place: int, size: int) -> None:
            pointer = self._as_bytes(pointer, type_id, Storage.WORKGROUP)
            with code.count(item, size, items) as index:
                local_bytes = code.pointer_type(code.byte, Storage.WORKGROUP)
                near = code.value(Op.PTR_ACCESS_CHAIN, local_bytes, pointer, index)
                far = self._at(place, index)
                target, source = (far, near) if saves else (near, far)
                code.do(Op.STORE, target, code.value(Op.LOAD, code.byte, source))

        def frame_of(item: int) -> int:
            before = code.size(Op.I_MUL, item, code.number(self.frame.item_bytes))
            return self._at(slot, code.add(before, code.number(self.frame.group_bytes)))

        self._transfer_frame(frame_of(item), saves)
        place = slot
        for pointer, type_id, size in self._local:
            copy_local(pointer, type_id, place, code.number(size))
            place = self._at(place, code.number(size))
        place = frame_of(items)
        for lane, pointer in enumerate(state.local_arguments, Field.EXTRA):
            type_id = self._body.definitions[pointer].type
            copy_local(pointer, type_id, place, size := self.field(lane))
            place = self._at(place, size)

    def _transfer_frame(self, frame: int, saves: bool) -> None:
        code, offset = self._code, 0
        for variable, (size, alignment) in self._frame:
            access = Access.ALIGNED, min(alignment, ALIGNMENT)
            place = self._at(frame, code.number(offset))
            if variable.type != code.byte:
                place = code.value(Op.BITCAST, code.pointer_type(variable.type), place)
            if saves:
                code.do(Op.STORE, place, variable.get(), *access)
            else:
                variable.set(code.value(Op.LOAD, variable.type, place, *access))
            offset += size
        for array in self._state.private:
            self._transfer_private(array, self._at(frame, code.number(offset)), saves)
            offset += array.size

    def _transfer_private(self, array: Array, place: int, saves: bool) -> None:
        """A vectoriser interleaves the work-items' arrays only if it sees nothing but elements."""
        code, body = self._code, self._body
        declared, lengths = body.definitions[body.definitions[array.type].operands[1]], []
        while declared.op == Op.TYPE_ARRAY:
            lengths.append(body.module.integer(declared.operands[1]) or 0)
            declared = body.definitions[declared.operands[0]]
        if declared.op not in (Op.TYPE_INT, Op.TYPE_FLOAT):
            near = self._as_bytes(array.pointer, array.type, Storage.FUNCTION)
            sides = (place, near) if saves else (near, place)
            if array.size:
                code.do(Op.COPY_MEMORY_SIZED, *sides, code.number(array.size))
            return
        element, zero, one = declared.result, code.number(0), code.number(1)
        if element != code.byte:
            place = code.value(Op.BITCAST, code.pointer_type(element), place)
        with ExitStack() as loops:
            indices = [loops.enter_context(code.count(zero, code.number(n), one)) for n in lengths]
            flat = zero
            for index, length in zip(indices, lengths, strict=True):
                flat = code.add(code.size(Op.I_MUL, flat, code.number(length)), index)
            near_type = code.pointer_type(element, Storage.FUNCTION)
            near = code.value(
                Op.IN_BOUNDS_PTR_ACCESS_CHAIN, near_type, array.pointer, zero, *indices
            )
            far = code.value(Op.PTR_ACCESS_CHAIN, code.pointer_type(element), place, flat)
            access = Access.VOLATILE | Access.ALIGNED, 1  # or the loop would become a memcpy
            if saves:
                code.do(Op.STORE, far, code.value(Op.LOAD, element, near), *access)
            else:
                code.do(Op.STORE, near, code.value(Op.LOAD, element, far, *access))

    def _group(self) -> int:
        code = self._code
        return code.linear(code.built_in(BuiltIn.WorkgroupId), code.built_in(BuiltIn.NumWorkgroups))

    def _at(self, pointer: int, offset: int) -> int:
        return self._code.value(Op.PTR_ACCESS_CHAIN, self._bytes, pointer, offset)

    def _word(self, offset: int, index: int) -> int:
        """Point into an array of 32-bit words in the room."""
        code = self._code
        at = self._at(self._room, code.add(offset, code.size(Op.I_MUL, index, code.number(4))))
        return code.value(Op.BITCAST, code.pointer_type(code.builder.integer_type(32)), at)

    def _as_bytes(self, pointer: int, type_id: int, storage: Storage) -> int:
        code = self._code
        return code.recast(pointer, type_id, code.pointer_type(code.byte, storage))


def _claim(code: Writer, room: int, slots: int, key: int) -> None:
    builder, narrow = code.builder, code.builder.integer_type(32)
    owners = code.value(Op.BITCAST, code.pointer_type(narrow), room)
    relaxed, free = builder.integer(32, Semantics.RELAXED), builder.integer(32, 0)
    swap = (relaxed, relaxed, code.value(Op.U_CONVERT, narrow, key), free)
    with code.count(code.number(0), slots, code.number(1)) as attempt:
        slot = code.size(Op.U_MOD, code.add(key, attempt), slots)
        owner = code.value(Op.PTR_ACCESS_CHAIN, code.pointer_type(narrow), owners, slot)
        scope = builder.integer(32, Scope.DEVICE)
        found = code.value(Op.ATOMIC_COMPARE_EXCHANGE, narrow, owner, scope, *swap)
        with code.when(code.truth(Op.I_EQUAL, found, free)):
            code.leave(code.word, code.add(slot, code.number(pausing.FIRST_SLOT)))
    code.leave(code.word, code.number(pausing.FRESH))
