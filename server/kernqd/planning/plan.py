"""A launch that has passed every check, in the form that a worker runs."""

from __future__ import annotations

from msgspec import Struct

from kernqd.ir.signature import Triple


class LocalBytes(Struct, frozen=True, array_like=True):
    size: int


Bound = bytes | int | LocalBytes | None
"""One parameter's value: its own bytes, a slot of device memory, local memory, or null."""


class Geometry(Struct, frozen=True, array_like=True):
    global_size: Triple
    local_size: Triple
    groups: Triple
    dimensions: int
    shared_bytes: int
    whole: bool


class Step(Struct, frozen=True, array_like=True):
    kernel: int  # an index into the job's kernels
    arguments: tuple[Bound, ...]
    geometry: Geometry
    clear: tuple[int, ...] = ()  # slots to fill with zeros first
