"""Where a paused run stands, as plain data that another worker can go on from.

A field that is not known may change what the others mean, so such a state is refused.
"""

from __future__ import annotations

from msgspec import Struct

from kernqd.core.scheduling.numbering import GroupNumbering
from kernqd.protocol.plan import Geometry, Span


class Unfit(Exception):
    """A saved run cannot go on in this worker. The text says why, as a clause."""


class SavedGroups(Struct, forbid_unknown_fields=True):
    build: int  # a checksum of the kernel's image
    numbers: list[int]
    seconds: float  # how long the oldest has run
    slots: memoryview  # in the order of `numbers`


class SavedLaunch(Struct, forbid_unknown_fields=True):
    geometry: Geometry
    todo: list[Span]  # the groups that have not begun
    done: int
    paused: SavedGroups | None
    numbering: GroupNumbering | None = None  # None is by whole rows


class SavedRun(Struct, forbid_unknown_fields=True):
    steps: int  # that are done
    scalars: int  # the bytes that those took
    within: (
        SavedLaunch | int | None
    )  # the next step, if it has begun; for a fill or copy, its bytes
