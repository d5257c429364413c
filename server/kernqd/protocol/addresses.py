"""What the host and a kernel with virtual addresses agree on: pointers, the table, the fault.

The upper 24 bits of a virtual pointer are `FIRST_TAG` plus a buffer's number, and the lower 40 are
`BIAS` plus an offset. Such pointers lie between 2^57 and 2^59. That is above every real address,
even with five-level paging, and below the bits that Intel's GPUs rewrite in generic pointers.

A launch with placements has pointers that a host can use too. Their tags count the same way, above
only `CELL_BITS` of offset, and each cell that a buffer touches has a copy of its entry.
"""

from __future__ import annotations

import struct
from enum import IntEnum

from msgspec.structs import replace

from kernq.wire.addressing import CELLS
from kernqd.protocol.signature import DataType, Kind, Parameter, Passing, Signature

OFFSET_BITS = 40
FIRST_TAG, MAX_BUFFERS = CELLS.start, len(CELLS)
BIAS = 1 << 38
MAX_BUFFER_BYTES = (1 << OFFSET_BITS) - BIAS

ALIGNMENT = 128
"""Of the widest type. Real and virtual addresses agree modulo this, and seams fall on it."""

NULL_BYTES = 1 << 16
"""No device keeps anything below this address."""

EVERY_REAL = (NULL_BYTES, 1 << 63)

MAX_STRING_BYTES = 1024
"""Room, with the final zero, for a string that `printf` takes from a buffer."""


def pointer(number: int, offset: int = 0) -> int:
    return ((FIRST_TAG + number) << OFFSET_BITS) + BIAS + offset


def locate(address: int) -> tuple[int, int]:
    """Undo `pointer`. A real address gives a number that no buffer has."""
    tag, biased = divmod(address, 1 << OFFSET_BITS)
    return tag - FIRST_TAG, biased - BIAS


class AccessKind(IntEnum):
    """What a work-item was stopped from doing."""

    READ = 1
    WRITE = 2
    PRINT = 3  # a string longer than `MAX_STRING_BYTES`


class Record(IntEnum):
    """Byte offsets of the 64-bit words with which the table starts. All are zero until a fault."""

    KIND = 0  # written last
    ADDRESS = 8
    SIZE = 16
    WORK_ITEM = 24  # x, y, z
    CLAIM = 48  # 32 bits, taken by the one work-item that fills in the record
    ALARM = 56  # 32 bits, raised by every work-item that strays


RECORD = struct.Struct("<6Q16x")

COUNT = 128
"""Where the table holds the number of buffers, in a cache line that kernels never write."""

ZERO = 136
"""A word that is always zero, though no compiler can know it."""

TAG_SHIFT = 144
"""Where the table holds the number of bits below a pointer's tag."""

ENTRIES = 192
"""One entry for each buffer, and then one that stands for every other pointer."""


class Entry(IntEnum):
    """Byte offsets of the 64-bit words in an entry.

    With `at = address - ORIGIN`, a byte is in part `at >> SHIFT`, at the remainder.
    """

    READ_START = 0  # a virtual address
    READ_SIZE = 8
    WRITE_START = 16
    WRITE_SIZE = 24
    ORIGIN = 32  # the virtual address of the memory's first byte
    BASE = 40  # the real address of that byte; 0 if the memory is in several parts
    SHIFT = 48
    PARTS = 56  # the real address of a list of the parts' real addresses


ENTRY = struct.Struct("<8Q")

_TABLE = Parameter("", Passing.GLOBAL, DataType("void", Kind.UNKNOWN, 0), writable=True)


def window_fields(writes: bool) -> tuple[Entry, Entry]:
    return (Entry.WRITE_START, Entry.WRITE_SIZE) if writes else (Entry.READ_START, Entry.READ_SIZE)


def virtual_signature(signature: Signature) -> Signature:
    """Describe what `make_virtual` makes of a kernel: it takes the table last."""
    return replace(signature, parameters=(*signature.parameters, _TABLE))
