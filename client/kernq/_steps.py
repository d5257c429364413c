"""The things that a job can do."""

from __future__ import annotations

import array
import copy
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from kernq._arguments import Directed, Size, sizes
from kernq._memory import DeviceArray
from kernq._records import Parameter
from kernq._script import Form
from kernq.errors import Error, Reason, invalid
from kernq.session.pipeline import Resource
from kernq.session.session import Session
from kernq.v1 import program_pb2

_INVALID_LAUNCH = Reason.INVALID_LAUNCH


class Runnable(Protocol):
    """A `Kernel`, as steps and batches see it."""

    name: str
    parameters: tuple[Parameter, ...]
    _key: str  # Two kernels with one key are the same.
    _program_id: str
    _described: program_pb2.Kernel
    _resource: Resource | None  # its program's variables

    def _for(self, step: Launch, session: Session) -> Runnable:
        """Return the kernel that really runs this step, which must belong to `session`."""


class LaunchPart(NamedTuple):
    """The work-items of a launch that one job runs, along its slowest dimension."""

    start: int
    stop: int
    local_size: tuple[int, ...]  # for which the launch was cut


@dataclass(slots=True, eq=False, repr=False)  # Freezing it would double the cost of a step.
class Launch:
    """One launch of a kernel, made by `Kernel.step`."""

    kernel: Runnable
    arguments: tuple[Any, ...]
    global_size: tuple[int, ...]
    local_size: tuple[int, ...]
    shared_bytes: int
    split: bool
    checked: bool
    global_offset: tuple[int, ...] = ()
    _part: LaunchPart | None = None

    def __repr__(self) -> str:
        local = f", local_size={self.local_size}" if self.local_size else ""
        offset = f", global_offset={self.global_offset}" if self.global_offset else ""
        return f"<Launch of {self.kernel.name}, global_size={self.global_size}{local}{offset}>"


@dataclass(frozen=True, eq=False)
class Fill:
    """A step that sets every element of a buffer or an array."""

    target: Any
    value: Any

    def __post_init__(self) -> None:
        object.__setattr__(self, "value", captured(self.value, by_value=True))


@dataclass(frozen=True, eq=False)
class Copy:
    """A step that copies one buffer or array to another, on the device."""

    source: Any
    _: KW_ONLY
    to: Any


@dataclass(slots=True)
class Encoded:
    """A step as it travels. Whoever gives it keeps its buffers alive, and their uses in order."""

    form: Form
    scalars: bytes = b""
    size: int = 0  # of the form, where that may be large


Step = Launch | Fill | Copy


def captured(value: Any, by_value: bool) -> Any:
    """Copy what goes by value, and the lists of tables: a loop may change them for each step."""
    if type(value) in (int, float) or (type(value) is np.ndarray and not by_value):
        return value
    if isinstance(value, np.void) or (
        by_value and isinstance(value, np.ndarray | array.array | bytearray)
    ):
        return copy.deepcopy(value)
    if by_value and isinstance(value, list | tuple):
        items = [np.array(v) if isinstance(v, DeviceArray) else captured(v, True) for v in value]
        return tuple(items) if isinstance(value, tuple) else items  # To NumPy a tuple is a record.
    if isinstance(value, list):
        return value.copy()
    if (
        isinstance(value, Directed)
        and (inner := captured(value.array, by_value)) is not value.array
    ):
        return replace(value, array=inner)
    return value


def geometry(
    global_size: Size | None, local_size: Size | None, grid: Size | None, block: Size | None
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the global and local sizes, from either way of giving them."""
    reason = _INVALID_LAUNCH
    if (global_size is None) == (grid is None):
        raise Error(reason, "Give either global_size, in work-items, or grid and block.")
    if block is not None:
        if local_size is not None:
            raise Error(reason, "local_size and block are two names for one thing. Give one.")
        local_size = block
    local = () if local_size is None else sizes(local_size, "local_size", reason)
    if global_size is not None:
        return sizes(global_size, "global_size", reason), local
    if not local or grid is None:
        raise Error(reason, "grid counts blocks, so give block too.")
    groups = sizes(grid, "grid", reason)
    groups, local = (
        (*size, *[1] * (len(other) - len(size)))
        for size, other in [(groups, local), (local, groups)]
    )
    return sizes(map(int.__mul__, groups, local), "grid times block", reason), local


def in_order(
    kernel: str, names: list[str], positional: tuple[Any, ...], named: Mapping[str, Any]
) -> tuple[Any, ...]:
    """Put the arguments that were given by name in their places."""
    rest = names[len(positional) :]
    for name in named:
        if name not in rest:
            twice = name in names
            known = ", ".join(filter(None, names)) or "nameless, so give them by position"
            raise invalid(
                f"Argument '{name}' of kernel '{kernel}' is given twice."
                if twice
                else f"Kernel '{kernel}' has no parameter '{name}'. Its parameters are {known}.",
                kernel=kernel,
                argument=name,
            )
    if missing := [name for name in rest if name not in named]:
        raise invalid(f"Kernel '{kernel}' got no value for {', '.join(missing)}.", kernel=kernel)
    return (*positional, *(named[name] for name in rest))
