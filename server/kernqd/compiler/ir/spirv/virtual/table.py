"""The code with which a kernel consults the table, and records a fault."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from kernqd.compiler.ir.origins import Reach
from kernqd.compiler.ir.spirv.opcodes import Access, BuiltIn, Control, Op, Scope, Semantics
from kernqd.compiler.ir.spirv.writer import Library, Writer
from kernqd.protocol import addresses
from kernqd.protocol.addresses import AccessKind, Entry, Record

TABLE_NAME = "__kernq_table"
"""The parameter's name, by which later passes know it."""

REFUSED, ACROSS_SEAM = 0, 1
"""What `Table.resolve` gives in place of a real address."""


class Shortcut(NamedTuple):
    """Values that describe the window of one buffer."""

    start: int
    size: int
    delta: int  # from virtual addresses to real ones; 0 if the memory is in several parts
    entry: int  # its offset in the table


class Table:
    """The table as one function sees it. Addresses and sizes are ids of 64-bit integers."""

    def __init__(
        self, library: Library, code: Writer, pointer: int, work_item: Sequence[int] = ()
    ) -> None:
        self.library = library
        self.code = code
        self.pointer = pointer
        self._work_item = work_item

    def call(
        self,
        key: object,
        returns: int,
        arguments: Sequence[tuple[int, int]],
        control: Control,
        write: Callable[..., None],
    ) -> int:
        """Call the function that `write(table, *parameters)` fills in."""
        code = self.code
        # Reading the id costs a function that is not inlined hundreds of bytes of arguments.
        work_item: Sequence[int] = ()
        if control == Control.DONT_INLINE:
            work_item = self._work_item or code.built_in(BuiltIn.GlobalInvocationId)

        def with_table(code: Writer, pointer: int, *rest: int) -> None:
            count = len(work_item)
            write(Table(self.library, code, pointer, rest[:count]), *rest[count:])

        arguments = [
            (code.pointer_type(code.byte), self.pointer),
            *self.words(*work_item),
            *arguments,
        ]
        return self.library.call(code, key, returns, arguments, control, with_table)

    @contextmanager
    def rarely(self) -> Iterator[None]:
        """Wrap code in a loop of one round.

        A CPU's vectoriser runs both sides of a branch under masks, but skips a loop that no lane
        enters.
        """
        code = self.code
        head, after = code.builder.new_id(), code.builder.new_id()
        code.do(Op.BRANCH, head)
        code.label(head)
        yield
        is_done = code.equals(code.read(self.pointer, addresses.ZERO), 0)
        code.do(Op.BRANCH_CONDITIONAL, is_done, after, head)
        code.label(after)

    def words(self, *values: int) -> list[tuple[int, int]]:
        return [(self.code.word, value) for value in values]

    def shortcut(self, address: int, writes: bool) -> Shortcut:
        code = self.code
        count, number = code.read(self.pointer, addresses.COUNT), self._number(address)
        index = code.choose(code.less(number, count), number, count)
        offset = code.size(Op.I_MUL, index, code.number(addresses.ENTRY.size))
        fields = (*addresses.window_fields(writes), Entry.ORIGIN, Entry.BASE)
        start, size, origin, base = self._read_entry(offset, *fields)
        delta = code.choose(code.equals(base, 0), base, code.subtract(base, origin))
        return Shortcut(start, size, delta, offset)

    def covers(self, shortcut: Shortcut, address: int, size: int) -> int:
        """Test whether an access lies in the window. One of no bytes never does."""
        # The limit does not depend on the address, so it is computed outside loops.
        code = self.code
        spare = code.subtract(size, code.number(1))
        limit = code.subtract(shortcut.size, spare)
        limit = code.choose(code.less(spare, shortcut.size), limit, code.number(0))
        return code.less(code.subtract(address, shortcut.start), limit)

    def real(self, shortcut: Shortcut, address: int, size: int) -> int:
        """Return the real address, or `ACROSS_SEAM`, of an access that the shortcut covers."""
        arguments = self.words(address, size, shortcut.delta, shortcut.entry)
        return self.call("real", self.code.word, arguments, Control.INLINE, Table._real)

    def is_virtual(self, address: int) -> int:
        return self.code.less(self._number(address), self.code.number(addresses.MAX_BUFFERS))

    def resolve(self, address: int, size: int, writes: bool, reach: Reach) -> int:
        """Return the real address, or `ACROSS_SEAM`, or `REFUSED` with the fault recorded."""
        return self.call(
            ("resolve", writes, reach),
            self.code.word,
            self.words(address, size),
            Control.DONT_INLINE,
            lambda table, *parameters: table._resolve(*parameters, writes, reach),
        )

    def byte_at(self, address: int, writes: bool, reach: Reach, storage: int) -> int:
        """Point to one byte of a range that `resolve` has not refused."""
        code = self.code
        real = self.resolve(address, code.number(1), writes, reach)
        return code.pointer_to(real, code.pointer_type(code.byte, storage))

    def record(self, kind: AccessKind, address: int, size: int) -> None:
        code = self.code
        arguments = self.words(code.number(kind), address, size)
        self.call("record", code.void, arguments, Control.DONT_INLINE, Table._record)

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
        tag = code.size(
            Op.SHIFT_RIGHT_LOGICAL, address, code.read(self.pointer, addresses.TAG_SHIFT)
        )
        return code.subtract(tag, code.number(addresses.FIRST_TAG))

    def _read_entry(self, offset: int, *fields: Entry) -> list[int]:
        code = self.code
        entry = code.value(Op.PTR_ACCESS_CHAIN, code.pointer_type(code.byte), self.pointer, offset)
        return [code.read(entry, addresses.ENTRIES + field) for field in fields]

    def _real(self, address: int, size: int, delta: int, entry: int) -> None:
        code, one = self.code, self.code.number(1)
        with code.when(code.negate(code.equals(delta, 0))):
            code.leave(code.word, code.add(address, delta))
        origin, shift, parts = self._read_entry(entry, Entry.ORIGIN, Entry.SHIFT, Entry.PARTS)
        at, part_size = code.subtract(address, origin), code.size(Op.SHIFT_LEFT_LOGICAL, one, shift)
        within = code.size(Op.BITWISE_AND, at, code.subtract(part_size, one))
        list_type, index = (
            code.pointer_type(code.word),
            code.size(Op.SHIFT_RIGHT_LOGICAL, at, shift),
        )
        part = code.value(Op.PTR_ACCESS_CHAIN, list_type, code.pointer_to(parts, list_type), index)
        real = code.add(code.size(Op.LOAD, part, Access.ALIGNED, 8), within)
        crosses = code.less(part_size, code.add(within, size))
        code.leave(code.word, code.choose(crosses, code.number(ACROSS_SEAM), real))

    def _resolve(self, address: int, size: int, writes: bool, reach: Reach) -> None:
        code = self.code
        if reach is Reach.EITHER:
            is_set = code.less(code.number(addresses.NULL_BYTES), address)
            with code.when(code.both(is_set, code.negate(self.is_virtual(address)))):
                code.leave(code.word, address)

        shortcut = self.shortcut(address, writes)
        with code.when(code.negate(self.covers(shortcut, address, size))):
            self.record(AccessKind.WRITE if writes else AccessKind.READ, address, size)
            code.leave(code.word, code.number(REFUSED))
        code.leave(code.word, self.real(shortcut, address, size))

    def _record(self, kind: int, address: int, size: int) -> None:
        code, builder = self.code, self.code.builder
        zero, one = builder.integer(32, 0), builder.integer(32, 1)
        device = builder.integer(32, Scope.DEVICE)
        with code.when(code.truth(Op.I_EQUAL, self.alarm(), zero)):
            self.set_alarm(one)
            claim = code.field(self.pointer, Record.CLAIM, 32)
            exchange = (claim, device, builder.integer(32, Semantics.RELAXED), one)
            taken = code.value(Op.ATOMIC_EXCHANGE, builder.integer_type(32), *exchange)
            with code.when(code.truth(Op.I_EQUAL, taken, zero)):
                for place, value in enumerate((address, size, *self._work_item)):
                    code.do(Op.STORE, code.field(self.pointer, Record.ADDRESS + 8 * place), value)
                code.do(Op.MEMORY_BARRIER, device, builder.integer(32, Semantics.ALL_MEMORY))
                code.do(Op.STORE, code.field(self.pointer, Record.KIND), kind)
        code.do(Op.RETURN)
