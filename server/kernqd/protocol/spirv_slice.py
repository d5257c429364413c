"""The two parameters that a sliceable kernel takes after its own.

The first is a `ulong16` that places the slice in the whole launch: one vector, since every argument
adds to the cost of a launch. The second points to the marks (`kernqd.protocol.marks`).
"""

from __future__ import annotations

import struct
from enum import IntEnum

from kernqd.protocol.signature import Triple

LANES = 16

_VECTOR = struct.Struct("<15Q8x")


class Field(IntEnum):
    """The lane that holds x. The next two hold y and z."""

    FIRST_ITEM = 0  # its global id: what exceeds FIRST_GROUP * local size is the global offset
    FIRST_GROUP = 3
    GROUPS = 6
    GLOBAL_SIZE = 9
    FULL_GROUPS = 12  # those with no padding in them


def pack(
    origin: Triple, local_size: Triple, groups: Triple, global_size: Triple, offset: Triple
) -> bytes:
    """Place the slice whose first group is `origin`. The sizes are those of the whole launch."""
    (x, y, z), (width, height, depth) = origin, local_size
    full = global_size[0] // width, global_size[1] // height, global_size[2] // depth
    first = x * width + offset[0], y * height + offset[1], z * depth + offset[2]
    return _VECTOR.pack(*first, x, y, z, *groups, *global_size, *full)
