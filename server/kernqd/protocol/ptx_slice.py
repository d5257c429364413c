"""What the host and a sliceable PTX module agree on."""

from __future__ import annotations

import struct

PREFIX = "__kernq_"
"""Starts every name that a pass adds."""

STAMP_KERNEL = f"{PREFIX}stamp"
"""`(u64 *deadline, u64 nanoseconds)`: one thread sets a deadline by the device's own clock.

Only the device knows when a queued slice can begin, so this is queued just ahead of the slice.
"""

BEGIN = f"{PREFIX}begin"
"""The label at which a sliceable kernel's own code starts."""

OFFSET_REGISTERS = tuple(f"kernq_global_offset_{axis}" for axis in "xyz")
"""PTX has no global offset. Code that wants one sets these to zero, and slicing makes them true."""

BOX = f"{PREFIX}box"
LAYOUT = struct.Struct("<3I I 3I 4x 3Q 3Q Q Q")
"""The last parameter of every sliceable kernel. The offsets of its fields follow."""

ORIGIN = 0  # the `blockIdx` of the slice's first block: x, y, z
IS_PADDED = 12  # whether any thread lies beyond the global size
GROUPS = 16  # blocks in the whole launch
GLOBAL_OFFSET = 32
END = 56  # where the padding starts, as `blockIdx * blockDim + threadIdx`
MARKS = 80  # the address of the marks, as laid out in `kernqd.protocol.marks`
DEADLINE = 88  # the address of the deadline; null if the slice has no budget

PAUSE_LAYOUT = struct.Struct("<8Q")
"""The parameter that follows, in a kernel that can pause: see `kernqd.protocol.pausing.Field`."""


def read_offset(target: str, axis: int) -> str:
    """Return PTX that puts the global offset along an axis in a 64-bit register."""
    name = OFFSET_REGISTERS[axis]
    return f"{{ .reg .u64 {name}; mov.u64 {name}, 0; mov.u64 {target}, {name}; }}"
