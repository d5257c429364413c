"""What the host and a kernel that can pause inside its work-groups agree on.

A work-item counts its loops' turns in *fuel*, of which a unit is about one instruction. When that
runs out it looks at the time, and either takes new fuel or saves what is live and ends. It makes
at least one turn in each slice, whatever its fuel.

Paused groups are kept in the *room*, which is device memory that starts as zeros:

    owners   a u32 for each slot: 0 if it is free, or the key of the group that is saved in it
    orders   a u32 for each group of the slice, x fastest: FRESH, LEAVE, or FIRST_SLOT + its slot
    owners and orders again, for a slice that is queued behind one that uses the first
    slots    each laid out as its pass sees fit

A group's key is `first_key` plus its number within the slice. To pause for the first time it
claims a slot by compare-and-swap on the owners, trying them all in an order that depends only on
the group, so that all its work-items find the same one. If none is free it runs on. A group that
has paused sets its mark to `marks.PAUSED`, and sets `marks.ANY`. The host frees the slots of groups
that have ended, and does not clear them. In PTX, a group that has ended may be told to go on from
its slot, and then does nothing.

In SPIR-V a kernel may have a *short form*: a second entry point, without the last two parameters,
that never pauses. The kernel sets `marks.SHORT` if no group of the launch would use up its fuel.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from msgspec import Struct

FRESH, LEAVE, FIRST_SLOT = range(3)

TAKEN = 0xFFFF_FFFF
"""The host writes this for the owner of a slot that is in use. No key is near it."""

SHORT_SUFFIX = "__kernq_short"  # after the kernel's symbol

MAX_FUEL = 1 << 30
MAX_ORDERS = 1 << 16
ALIGNMENT = 16  # of a slot, and of each local-memory argument's part in it
_LOCAL_PADDING = 128  # which a back end may put before such an argument


class Field(IntEnum):
    """The u64 lanes of the last parameter. In SPIR-V the room is a parameter just before it."""

    FUEL = 0  # from 1 to MAX_FUEL
    LOOKS = 1  # If set, pause at this look at the time, even if it is early. SPIR-V takes it as 1.
    SLOTS = 2  # how many there are; with none, the kernel never pauses
    FIRST_KEY = 3
    ORDERS = 4  # their offset in the room; 0 if every group is fresh
    FIRST_SLOT = 5  # its offset in the room
    SLOT_BYTES = 6
    EXTRA = 7  # in PTX the room's address; in SPIR-V, from here on, each local argument's size


LANES = 16
LAYOUT = struct.Struct(f"<{LANES}Q")
MAX_LOCAL_ARGUMENTS = LANES - Field.EXTRA


class Frame(Struct, frozen=True):
    """Describes what a kernel that can pause saves."""

    item_bytes: int  # for each work-item
    group_bytes: int  # for each group, with the local memory that the kernel declares
    portable: bool  # it holds no address, so it fits wherever the kernel's arguments then lie
    tied: tuple[int, ...] = ()  # the parameters that, even so, must keep their values
    scratch_bytes: int = 0  # local memory that it needs after the launch's own, or it never pauses
    reads_clock: bool = False  # so a loop may end though its turns change nothing
    has_short_form: bool = False

    def slot_bytes(self, group_size: int, local_sizes: Sequence[int]) -> int:
        """`local_sizes` are those of the local memory that the launch asks for."""
        local = (size + _LOCAL_PADDING for size in local_sizes if size)
        return sum(map(aligned, (self.group_bytes, self.item_bytes * group_size, *local)))


class RoomLayout(NamedTuple):
    groups: int  # in the whole launch
    slots: int
    slot_bytes: int

    @classmethod
    def ample(cls, groups: int, wave: int, slot_bytes: int) -> RoomLayout:
        """Make room for two slices in flight. A slice's first group starts however late it is."""
        return cls(groups, min(groups, 2 * wave + 2), slot_bytes)

    @property
    def orders(self) -> int:
        return 4 * self.slots

    @property
    def table_bytes(self) -> int:
        return aligned(self.orders + 4 * min(self.groups, MAX_ORDERS))

    @property
    def size(self) -> int:
        return self.offset_of(self.slots)

    def offset_of(self, slot: int) -> int:
        return 2 * self.table_bytes + slot * self.slot_bytes

    def within(self, size: int) -> RoomLayout:
        """Keep as many slots as fit in `size` bytes."""
        fitting = max(0, size - self.offset_of(0)) // self.slot_bytes
        return self if fitting >= self.slots else self._replace(slots=fitting)


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT
