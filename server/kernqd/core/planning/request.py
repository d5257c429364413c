"""A job as the user asked for it, in plain objects."""

from __future__ import annotations

import math
from collections.abc import Sequence

from msgspec import Struct

from kernq.errors import Error, invalid

_KIND_NAMES = {"i": "int", "u": "uint", "f": "float", "c": "complex"}


class Field(Struct, frozen=True):
    name: str
    offset: int  # in bytes, from the start of the record
    layout: Layout


class Layout(Struct, frozen=True, omit_defaults=True):
    kind: str  # NumPy's letter: i, u, f, c, b, or V for records
    item_size: int
    shape: tuple[int, ...]
    fields: tuple[Field, ...] = ()  # of a record, if the client lists them

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        return self.item_size * self.count

    @property
    def dtype(self) -> str:
        if self.kind in _KIND_NAMES:
            return f"{_KIND_NAMES[self.kind]}{8 * self.item_size}"
        return "bool" if self.kind == "b" else f"{self.item_size}-byte records"


class Array(Struct, frozen=True):
    """Device memory that lives as long as the job."""

    layout: Layout
    upload: bool
    download: bool
    inline: bool
    tiled: bool = False
    halo: int = 0
    name: str = ""
    description: str = ""
    on_host: bool = False


class Value(Struct, frozen=True):
    layout: Layout
    data: bytes


class Local(Struct, frozen=True):
    layout: Layout


class Region(Struct, frozen=True):
    """Device memory: all or part of a slot. The job's arrays come first, and then its buffers."""

    slot: int
    layout: Layout
    offset: int = 0


class Table(Struct, frozen=True):
    rows: tuple[Region, ...]


Argument = int | float | Value | Region | Table | Local | None


class LaunchPart(Struct, frozen=True):
    """A range of work-items along the slowest dimension, for a launch that many devices share."""

    start: int
    stop: int
    local_size: tuple[int, ...]  # for which the launch was cut; empty while that is being decided


class LaunchRequest(Struct, frozen=True):
    program_id: str
    kernel: str
    arguments: tuple[Argument, ...]
    global_size: tuple[int, ...]
    local_size: tuple[int, ...] = ()
    shared_bytes: int = 0
    whole: bool = False
    checked: bool = False
    clear: tuple[int, ...] = ()  # slots to fill with zeros first
    global_offset: tuple[int, ...] = ()
    scalars: tuple[int, ...] = ()  # the `Value`s among the arguments that each request gives anew
    part: LaunchPart | None = None
    untyped: bool = False
    placements: tuple[tuple[Region, int], ...] = ()  # each with its address, or 0
    real: tuple[int, int] = (0, 0)  # the start and stop of the real addresses that pass the checks


class Fill(Struct, frozen=True):
    target: Region
    value: bytes


class Copy(Struct, frozen=True):
    source: Region
    target: Region


Step = LaunchRequest | Fill | Copy


class Script(Struct, frozen=True):
    """What stays the same when a job is sent again: its distinct steps, and its arrays' types."""

    steps: tuple[Step, ...]
    arrays: tuple[Array, ...]
    buffer_ids: tuple[str, ...]
    footprint: int = 0  # about how much of the daemon's memory it takes


class Request(Struct, frozen=True):
    """One batch of a job: which of a script's steps to run, and on what."""

    order: list[int]
    scalars: bytes = b""
    data: list[Sequence[bytes | memoryview]] = []  # each inline input in chunks, if in no window
    window: int = 0
    last: bool = True
    dry_run: bool = False
    detach: bool = False
    quiet: bool = False
    time_limit: float | None = None
    spent: float = 0.0  # of that, by the same queue's earlier jobs
    chunked: bool = False
    label: str = ""
    message: bytes = b""  # a detached job as it came, from which a later daemon admits it again


def malformed(what: str) -> Error:
    return invalid(f"The request is malformed: {what}.")
