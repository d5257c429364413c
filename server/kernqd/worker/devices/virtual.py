"""The host's side of virtual addresses: which memory stands behind each pointer, and faults."""

from __future__ import annotations

from dataclasses import dataclass

from kernq.errors import Error, Reason
from kernq.wire.addressing import CELL_BITS, CELLS
from kernqd.protocol import addresses
from kernqd.protocol.addresses import ALIGNMENT, ENTRY, RECORD, AccessKind
from kernqd.protocol.signature import Triple
from kernqd.worker.devices.interface import Device, Memory
from kernqd.worker.devices.split import SplitMemory

_ONE_PART = 63  # a shift that leaves nothing of any offset


@dataclass(frozen=True, slots=True)
class Permission:
    """The bytes of a buffer that a kernel may read, and those among them that it may write."""

    readable: range
    writable: range
    of_whole: bool = False  # The memory holds the whole buffer, and not only these bytes.

    def __post_init__(self) -> None:
        readable, writable = self.readable, self.writable
        if not 0 <= readable.start <= readable.stop or (
            writable and not readable.start <= writable.start <= writable.stop <= readable.stop
        ):
            raise ValueError(f"{writable} and {readable} make no window")

    @classmethod
    def whole(cls, size: int, writable: bool = True) -> Permission:
        return cls(range(size), range(size if writable else 0))

    @property
    def origin(self) -> int:
        """The buffer's byte `i` is kept at `i - origin` in its memory, so that it stays aligned."""
        return 0 if self.of_whole else self.readable.start - self.readable.start % ALIGNMENT

    @property
    def room(self) -> int:
        """How much memory it takes."""
        return self.readable.stop - self.origin


@dataclass(frozen=True, slots=True)
class Fault:
    """The first access that was not carried out."""

    kind: AccessKind
    buffer: int | None  # counted from 0 in the order of mapping; None if the pointer is no buffer
    offset: int  # in bytes, from the start of the whole buffer; without a buffer, the address
    size: int
    work_item: Triple


def pack(pointer: int) -> bytes:
    """Return a pointer as an `Argument`, or as an item of a pointer table."""
    return pointer.to_bytes(8, "little")


class AddressSpace:
    """The buffers that some launches can reach. It does not own their memory.

    Nothing may be mapped while a slice that uses the table is in flight. After a fault,
    kernels that are given this table end at once.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._entries: list[bytes] = []
        self._table: Memory | None = None
        self._uploaded = 0
        self._tag_shift = addresses.OFFSET_BITS
        self._others = bytes(ENTRY.size)

    def map(self, memory: Memory | None, window: Permission) -> int:
        """Return the pointer to a new buffer's byte 0. An empty window needs no memory."""
        number = len(self._entries)
        if number == addresses.MAX_BUFFERS:
            raise Error(
                Reason.MEMORY_LIMIT,
                f"A launch with checked, split or tiled memory can have {number:,} arrays and "
                "table rows at most. Join short rows into one array, and pass their offsets.",
                max_buffers=number,
            )
        self._entries.append(_entry(addresses.pointer(number), memory, window))
        return addresses.pointer(number)

    @property
    def table(self) -> Memory:
        """The kernel's last argument. After another `map` it is another, and must be bound anew."""
        count = len(self._entries)
        if self._table is None or self._uploaded != count:
            head = self._read_record().ljust(addresses.COUNT, b"\0") + pack(count)
            head = head.ljust(addresses.TAG_SHIFT, b"\0") + pack(self._tag_shift)
            image = b"".join([head.ljust(addresses.ENTRIES, b"\0"), *self._entries, self._others])
            table = self._device.allocate(len(image))
            self._free_table()
            self._table, self._uploaded = table, count
            table.write(0, memoryview(image))
        return self._table

    def fault(self) -> Fault | None:
        """Read the record. None is final only once no slice is in flight."""
        if not RECORD.unpack(self._read_record())[0]:
            return None
        # The first reading may have overtaken a running kernel's writes.
        kind, address, size, x, y, z = RECORD.unpack(self._read_record())
        number, offset = addresses.locate(address)
        if 0 <= number < self._uploaded:
            return Fault(AccessKind(kind), number, offset, size, (x, y, z))
        return Fault(AccessKind(kind), None, address, size, (x, y, z))

    def free(self) -> None:
        self._free_table()

    def _free_table(self) -> None:
        table, self._table = self._table, None
        if table is not None:
            table.free()

    def _read_record(self) -> bytes:
        record = bytearray(RECORD.size)
        if self._table is not None:
            self._table.read(0, memoryview(record))
        return bytes(record)


class PlacedSpace(AddressSpace):
    """An address space in which the client says where each buffer lies."""

    def __init__(self, device: Device, real: range) -> None:
        """An address in `real` stands for itself, unless it is in a cell that has been given."""
        super().__init__(device)
        self._tag_shift = CELL_BITS
        self._parts: Memory | None = None
        if real:
            # A base of zero is taken for memory in parts, so the one part is given a start.
            start = addresses.NULL_BYTES
            window = (real.start, len(real))
            self._parts = device.allocate(8)
            self._parts.write(0, memoryview(pack(start)))
            self._others = ENTRY.pack(*window, *window, start, 0, _ONE_PART, self._parts.address)

    def place(self, memory: Memory, span: range, address: int) -> None:
        entry = _entry(address - span.start, memory, Permission(span, span, of_whole=True))
        first, last = ((at >> CELL_BITS) - CELLS.start for at in (address, address + len(span)))
        self._entries += [bytes(ENTRY.size)] * (last + 1 - len(self._entries))
        self._entries[first : last + 1] = [entry] * (last + 1 - first)

    def free(self) -> None:
        super().free()
        parts, self._parts = self._parts, None
        if parts:
            parts.free()


def _entry(zero: int, memory: Memory | None, window: Permission) -> bytes:
    readable, writable = window.readable, window.writable
    if not readable:
        return bytes(ENTRY.size)
    if readable.stop > addresses.MAX_BUFFER_BYTES:
        raise Error(
            Reason.MEMORY_LIMIT,
            f"A checked, split or tiled array can have {addresses.MAX_BUFFER_BYTES >> 30} GiB at "
            "most. Send it as several arrays.",
            requested=readable.stop,
        )
    if memory is None or (isinstance(memory, SplitMemory) and memory.size < window.room):
        raise ValueError(f"the window needs {window.room} bytes of memory")
    if not isinstance(memory, SplitMemory):
        place = (memory.address, _ONE_PART, 0)
    elif len(memory.parts) == 1:
        place = (memory.parts[0].address, _ONE_PART, 0)
    else:
        place = (0, memory.part_size.bit_length() - 1, memory.directory.address)
    windows = (zero + readable.start, len(readable), zero + writable.start, len(writable))
    return ENTRY.pack(*windows, zero + window.origin, *place)
