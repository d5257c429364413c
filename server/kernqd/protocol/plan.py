"""Steps that have passed every check, in the form that a worker runs."""

from __future__ import annotations

from msgspec import Struct

from kernqd.protocol.signature import Triple


class _Tagged(Struct, frozen=True, array_like=True, tag=True):
    pass


class View(_Tagged, frozen=True):
    """Some bytes of one of the job's slots of device memory."""

    slot: int
    offset: int
    size: int


class Pointers(_Tagged, frozen=True):
    rows: tuple[View, ...]


class LocalBytes(_Tagged, frozen=True):
    size: int


Bound = bytes | View | Pointers | LocalBytes | None
"""One parameter's value. Bytes are passed as they are, and None is a null pointer."""

Span = tuple[int, int]
"""From a start up to a stop."""


class Geometry(Struct, frozen=True, array_like=True):
    global_size: Triple
    local_size: Triple
    groups: Triple
    dimensions: int
    shared_bytes: int
    whole: bool
    global_offset: Triple = (0, 0, 0)  # added to global ids
    block_offset: Triple = (0, 0, 0)  # added to `blockIdx`, in kernels that have no global ids


class Resident(Struct, frozen=True, array_like=True):
    """The bytes of a tiled array that its slot holds just now."""

    slot: int
    readable: Span
    writable: Span


class Tile(Struct, frozen=True, array_like=True):
    groups: Span  # numbered with x fastest
    residents: tuple[Resident, ...]


class Placements(Struct, frozen=True, array_like=True):
    """Where a kernel that was built for virtual addresses finds memory, if the client says."""

    views: tuple[tuple[View, int], ...]  # each with its address
    real: tuple[int, int]  # the start and stop of the addresses that stand for themselves


class Launch(_Tagged, frozen=True):
    kernel: int  # an index into the job's kernels
    arguments: tuple[Bound, ...]
    geometry: Geometry
    clear: tuple[int, ...] = ()  # slots to fill with zeros first
    virtual: bool = False  # the kernel was built for virtual addresses
    tile: Tile | None = None  # run only this much
    scalars: tuple[int, ...] = ()  # the arguments whose bytes are given anew each time it runs
    placements: Placements | None = None
    numbered: bool = True  # its user knows it by its number among the steps, unlike a program's

    @property
    def local_sizes(self) -> list[int]:
        """The sizes of the local memory that the launch asks for."""
        asked = (each.size for each in self.arguments if isinstance(each, LocalBytes))
        return [self.geometry.shared_bytes, *asked]


class Fill(_Tagged, frozen=True):
    target: View
    value: bytes


class Copy(_Tagged, frozen=True):
    source: View
    target: View


Step = Launch | Fill | Copy
