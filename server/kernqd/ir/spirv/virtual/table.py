"""The code with which a kernel consults the table, and records a fault."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from kernqd.ir import addresses
from kernqd.ir.addresses import Deed, Entry, Record
from kernqd.ir.origins import Reach
from kernqd.ir.spirv.opcodes import Access, BuiltIn, Op, Scope, Storage
from kernqd.ir.spirv.virtual.opcodes import Control, More, Semantics
from kernqd.ir.spirv.virtual.writer import Library, Writer

REFUSED, ACROSS_SEAM = 0, 1
"""What `Table.resolve` gives in place of a real address."""


class Shortcut(NamedTuple):
    """Values that describe a window in one allocation. Its size is 0 if there is no such window."""

    start: int
    size: int
    delta: int  # from virtual addresses to real ones


class Table:
    """The table as one function sees it. Addresses and sizes are ids of 64-bit integers."""

    def __init__(self, library: Library, code: Writer, pointer: int) -> None:
        self.library = library
        self.code = code
        self.pointer = pointer

    def call(
        self,
        key: object,
        returns: int,
        arguments: Sequence[tuple[int, int]],
        control: Control,
        write: Callable[..., None],
    ) -> int:
        """Call the function that `write(table, *parameters)` fills in."""

        def with_table(code: Writer, pointer: int, *parameters: int) -> None:
            write(Table(self.library, code, pointer), *parameters)

        code = self.code
        table = (code.pointer_type(code.byte), self.pointer)
        return self.library.call(code, key, returns, [table, *arguments], control, with_table)

    def words(self, *values: int) -> list[tuple[int, int]]:
        return [(self.code.word, value) for value in values]

    def shortcut(self, address: int, writes: bool) -> Shortcut:
        code, entry = self.code, self._entry(address)
        start, size = (code.read(entry, field) for field in addresses.window_fields(writes))
        base = code.read(entry, Entry.BASE)
        size = code.choose(code.equals(base, 0), code.number(0), size)
        return Shortcut(start, size, code.subtract(base, code.read(entry, Entry.ORIGIN)))

    def is_virtual(self, address: int) -> int:
        return self.code.less(self._number(address), self.code.number(addresses.MAX_BUFFERS))

    def resolve(self, address: int, size: int, writes: bool, reach: Reach) -> int:
        """Return the real address, or `ACROSS_SEAM`, or `REFUSED` with the fault recorded."""
        return self.call(
            ("resolve", writes, reach),
            self.code.word,
            self.words(address, size),
            Control.INLINE,
            lambda table, *parameters: table._resolve(*parameters, writes, reach),
        )

    def byte_at(self, address: int, writes: bool, reach: Reach, storage: int) -> int:
        """Point to one byte of a range that `resolve` has not refused."""
        code = self.code
        real = self.resolve(address, code.number(1), writes, reach)
        return code.pointer_to(real, code.pointer_type(code.byte, storage))

    def record(self, deed: Deed, address: int, size: int) -> None:
        code = self.code
        arguments = self.words(code.number(deed), address, size)
        work_item = self.words(*code.built_in(BuiltIn.GlobalInvocationId))
        self.call("record", code.void, arguments + work_item, Control.DONT_INLINE, Table._record)

    def alarm(self, volatile: bool = False) -> int:
        """Read the alarm, a 32-bit integer."""
        code = self.code
        at = code.field(self.pointer, Record.ALARM, 32)
        access = Access.ALIGNED | Access.VOLATILE * volatile
        return code.value(Op.LOAD, code.builder.integer_type(32), at, access, 4)

    def set_alarm(self, value: int) -> None:
        self.code.do(Op.STORE, self.code.field(self.pointer, Record.ALARM, 32), value)

    def _number(self, address: int) -> int:
        code = self.code
        tag = code.size(More.SHIFT_RIGHT, address, code.number(addresses.OFFSET_BITS))
        return code.subtract(tag, code.number(addresses.FIRST_TAG))

    def _entry(self, address: int) -> int:
        code, number = self.code, self._number(address)
        count = code.read(self.pointer, addresses.COUNT)
        index = code.choose(code.less(number, count), number, count)
        offset = code.size(Op.I_MUL, index, code.number(addresses.ENTRY.size))
        offset = code.add(offset, code.number(addresses.ENTRIES))
        return code.value(Op.PTR_ACCESS_CHAIN, code.pointer_type(code.byte), self.pointer, offset)

    def _resolve(self, address: int, size: int, writes: bool, reach: Reach) -> None:
        code = self.code
        if reach is Reach.EITHER:
            is_set = code.less(code.number(addresses.NULL_BYTES), address)
            with code.when(code.both(is_set, code.negate(self.is_virtual(address)))):
                code.leave(code.word, address)

        entry = self._entry(address)
        start, room = (code.read(entry, field) for field in addresses.window_fields(writes))
        with code.when(code.negate(code.fits(code.subtract(address, start), size, room))):
            self.record(Deed.WRITE if writes else Deed.READ, address, size)
            code.leave(code.word, code.number(REFUSED))

        at = code.subtract(address, code.read(entry, Entry.ORIGIN))
        base = code.read(entry, Entry.BASE)
        with code.when(code.negate(code.equals(base, 0))):
            code.leave(code.word, code.add(base, at))

        shift = code.read(entry, Entry.SHIFT)
        part_size = code.size(More.SHIFT_LEFT, code.number(1), shift)
        within = code.size(More.BITWISE_AND, at, code.subtract(part_size, code.number(1)))
        list_type = code.pointer_type(code.word, Storage.CROSS_WORKGROUP)
        parts = code.pointer_to(code.read(entry, Entry.PARTS), list_type)
        part = code.value(
            Op.PTR_ACCESS_CHAIN, list_type, parts, code.size(More.SHIFT_RIGHT, at, shift)
        )
        real = code.add(code.size(Op.LOAD, part, Access.ALIGNED, 8), within)
        code.leave(
            code.word,
            code.choose(code.fits(within, size, part_size), real, code.number(ACROSS_SEAM)),
        )

    def _record(self, deed: int, address: int, size: int, *work_item: int) -> None:
        code, builder = self.code, self.code.builder
        zero, one = builder.integer(32, 0), builder.integer(32, 1)
        device = builder.integer(32, Scope.DEVICE)
        with code.when(code.truth(More.I_EQUAL, self.alarm(), zero)):
            self.set_alarm(one)
            claim = code.field(self.pointer, Record.CLAIM, 32)
            exchange = (claim, device, builder.integer(32, Semantics.RELAXED), one)
            taken = code.value(More.ATOMIC_EXCHANGE, builder.integer_type(32), *exchange)
            with code.when(code.truth(More.I_EQUAL, taken, zero)):
                for place, value in enumerate((address, size, *work_item)):
                    code.do(Op.STORE, code.field(self.pointer, Record.ADDRESS + 8 * place), value)
                code.do(More.MEMORY_BARRIER, device, builder.integer(32, Semantics.ALL_MEMORY))
                code.do(Op.STORE, code.field(self.pointer, Record.DEED), deed)
        code.do(Op.RETURN)
