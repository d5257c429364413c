"""What the daemon and a worker say to each other, on their two channels.

The run channel loads kernels and runs jobs, one thing at a time. The memory channel answers each
request in order, whatever the other is doing. Bulk data passes through shared memory.
"""

from __future__ import annotations

import math
import struct

from msgspec import Struct

from kernq.errors import Error, Reason
from kernq.wire.protocol import CHUNK_BYTES, SCRIPT_INLINE_BYTES
from kernqd.protocol.framing import Failed, Message
from kernqd.protocol.hardware import DeviceInfo, KernelLimits
from kernqd.protocol.pausing import Frame
from kernqd.protocol.plan import Step
from kernqd.protocol.signature import Signature

# The shared memory starts with the first and the last step that are on the device, which tell the
# daemon where a worker was when it died. Then come the staging buffers for bulk data, and the
# inline arrays of the job that is just starting or ending.
POSITION = struct.Struct("II")
STAGING_BUFFERS = 8
STAGING_BYTES = CHUNK_BYTES
_FIRST_STAGING = 4096
INLINE_START = _FIRST_STAGING + STAGING_BUFFERS * STAGING_BYTES
SHARED_BYTES = INLINE_START + SCRIPT_INLINE_BYTES

SLICE_BOUNDS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.08, 0.2, 1.0, math.inf)
"""Slices are counted under the first of these lengths, in seconds, that they do not exceed."""


def staging_span(number: int, size: int) -> slice:
    start = _FIRST_STAGING + number * STAGING_BYTES
    return slice(start, start + size)


def unfit(why: str) -> Error:
    """The error that sends a detached job back to the point before its latest checkpoint."""
    return Error(Reason.INTERNAL, why, unfit=1)


class Open(Message, frozen=True):
    device: DeviceInfo
    slice_seconds: float
    beat_seconds: float
    max_allocation: int


class Load(Message, frozen=True):
    module: str
    image: bytes
    sliceable: bool
    kernels: tuple[Signature, ...]
    frames: dict[str, Frame]
    stateful: bool


class Unload(Message, frozen=True):
    module: str


class Expose(Message, frozen=True):
    """Give a module's global variable a handle, as if it had been allocated."""

    handle: int
    module: str
    symbol: str
    size: int


class Inline(Struct, frozen=True, array_like=True):
    """An array that comes and goes with its job, through shared memory."""

    offset: int
    size: int
    upload: bool
    download: bool
    on_host: bool  # Only copies name it, so it needs no device memory.


class Start(Message, frozen=True):
    """Begin a run: some of a job's steps, with all that they need in place."""

    run: int
    kernels: tuple[tuple[str, str], ...]  # module and symbol
    slots: tuple[Inline | int, ...]  # or the handle of an allocation
    steps: list[Step]
    order: list[int]  # indices into `steps`
    scalars: bytes  # the `Launch.scalars` of each in turn
    window: int  # where the inline arrays are; 0 for the daemon's own shared memory
    watched: tuple[int, ...]  # the slots whose guards to check at the end
    watchdog_seconds: float
    room_bytes: int = 0  # the device memory that paused groups may take
    state: int = 0  # the handle of what `SaveRun` once gave, if the run is to go on from there


class Resume(Message, frozen=True):
    run: int


class Pause(Message, frozen=True):
    """End the turn after the slices in flight. It may arrive when the turn is already over."""


class Drop(Message, frozen=True):
    """Forget a paused run."""

    run: int


RunRequest = Open | Load | Unload | Expose | Start | Resume | Pause | Drop


class Done(Message, frozen=True):
    pass


class Loaded(Message, frozen=True):
    limits: dict[str, KernelLimits]  # by symbol


class Beat(Message, frozen=True):
    """Slices are still ending."""

    fraction: float
    group_seconds: float = 0.0  # how long the oldest paused group has run


class Paused(Message, frozen=True):
    fraction: float
    group_seconds: float = 0.0


class Finished(Message, frozen=True):
    slices: dict[int, int]  # how many there were, by index into `SLICE_BOUNDS`
    longest_slice_seconds: float
    busy_seconds: float
    overruns: dict[int, int]  # by slot, the offset of a write that fell outside it


RunReply = Done | Loaded | Beat | Paused | Finished | Failed


class Allocate(Message, frozen=True):
    handle: int
    size: int
    zeros: bool  # Without them it may hold anything that this worker once had.
    grain: int = 0  # It is made of parts of this size, which can leave and keep their addresses.


class Move(Message, frozen=True):
    """Keep a buffer's first bytes on the device, and the rest in host memory.

    One without a grain moves whole, and comes back at another address.
    """

    handle: int
    on_device: int
    size: int  # the bytes that travel


class Snapshot(Message, frozen=True):
    """Copy some of a buffer to host memory, under a new handle."""

    handle: int
    source: int
    offset: int
    size: int


class Locate(Message, frozen=True):
    """Ask for the address, which is 0 for memory that is split."""

    handle: int


class FindPointers(Message, frozen=True):
    """Ask whether the memory holds the address of any array here."""

    handle: int


class SaveRun(Message, frozen=True):
    """Put a paused run's state in host memory under a new handle, and ask for its size."""

    handle: int
    run: int


class StageRun(Message, frozen=True):
    """Allocate host memory for such a state."""

    handle: int
    size: int


class Number(Message, frozen=True):
    value: int


class Free(Message, frozen=True):
    handle: int


class Transfer(Message, frozen=True):
    handle: int
    offset: int
    size: int
    staging: int
    to_device: bool


class Attach(Message, frozen=True):
    """Map a client's window. Its descriptor waits on the socket that is kept for them."""

    window: int


class Detach(Message, frozen=True):
    window: int


class CopyWindow(Message, frozen=True):
    handle: int
    offset: int
    size: int
    window: int
    window_offset: int
    to_device: bool


MemoryRequest = (
    Allocate
    | Move
    | Snapshot
    | Locate
    | FindPointers
    | SaveRun
    | StageRun
    | Free
    | Transfer
    | Attach
    | Detach
    | CopyWindow
)
MemoryReply = Done | Number | Failed
