"""What the daemon tells, as plain objects."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from kernq.errors import Error

if TYPE_CHECKING:
    import numpy as np
    from google.protobuf.message import Message
    from numpy.typing import NDArray

Record = TypeVar("Record", "Report", "Device", "Limits", "JobInfo", "Usage")


@dataclass(frozen=True, kw_only=True)
class Report:
    """How a job went."""

    device: str
    slices: int
    longest_slice_seconds: float
    device_seconds: float
    queue_seconds: float
    local_size: tuple[int, ...]
    """Of the last launch."""
    notes: list[str]
    output: str = field(default="", repr=False)
    """What the kernels printed."""
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict, repr=False, compare=False)
    """A detached job's results, by parameter name."""


@dataclass(frozen=True)
class Event:
    kind: Literal[
        "queued", "waiting", "started", "progress", "warning", "output", "finished", "failed"
    ]
    fraction: float = 0.0
    """How much of the job was done by then."""
    text: str = ""
    """The device for "queued", what was printed for "output", and otherwise a remark."""
    error: Error | None = None


@dataclass(frozen=True, kw_only=True)
class Device:
    id: str
    name: str
    is_gpu: bool
    driver: str
    memory: int
    max_allocation: int
    compute_units: int
    max_group_size: int
    local_memory: int
    fp64: bool
    languages: list[str]
    missing_languages: dict[str, str]
    """Why each of the others does not run here."""
    trouble: str
    """Why it takes no jobs just now. Empty if it is healthy."""
    memory_held: int
    memory_swapped: int = 0
    """Bytes of idle buffers that have moved from it to host memory."""
    jobs: int
    busy_seconds: float


@dataclass(frozen=True, kw_only=True)
class Parameter:
    name: str
    type: str
    """As it might be declared, such as "const float*"."""
    passing: Literal["value", "global", "local", "unknown"]
    writable: bool
    size: int
    """Bytes in the value, or in one element behind a pointer. Zero if that is not known."""
    dtype: str
    """NumPy's name for one lane of that. Empty if there is none."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The limits of a kernel as it was built for a device."""

    device: str
    max_group_size: int
    group_multiple: int
    local_bytes: int
    registers: int
    required_local_size: tuple[int, ...]
    why_whole: str
    """Why it must run whole. Empty if it can be sliced."""
    why_no_pause: str = ""
    """Why its work-groups cannot pause in their loops. Empty if they can, or have no need to."""


@dataclass(frozen=True, kw_only=True)
class JobInfo:
    """A job, running or past. Times are seconds since the Unix epoch."""

    id: str
    user: str
    state: Literal["queued", "running", "finished", "failed", "cancelled", "interrupted"]
    device: str
    kernel: str
    detached: bool
    submitted: float
    ended: float | None
    fraction: float
    device_seconds: float
    reason: str


@dataclass(frozen=True, kw_only=True)
class Usage:
    user: str
    admin: bool
    jobs: int
    failed_jobs: int
    device_seconds: float
    unfinished_jobs: int
    device_memory: int
    swap_memory: int = 0
    result_bytes: int
    quotas: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class BufferInfo:
    """A kept buffer."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    nbytes: int
    device: str
    saved: float
    """When it was last written to the daemon's disk, in seconds since the Unix epoch."""
    state: Literal["saved", "changed", "behind"]
    """It is "behind" if changes were lost before they were saved."""


def from_message(kind: type[Record], message: Message) -> Record:
    """Copy the fields of the same names."""
    values: dict[str, Any] = {}
    for declared in fields(kind):
        name, annotation = declared.name, str(declared.type)
        value = getattr(message, name)
        if annotation.endswith("None") and not message.HasField(name):
            value = None
        for container in (tuple, list, dict):
            if annotation.startswith(container.__name__):
                value = container(value)
        values[name] = value
    return kind(**values)
