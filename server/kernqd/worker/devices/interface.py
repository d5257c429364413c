"""The handful of operations that make a back end. All policy lives above them.

Failures are `kernq.Error`s that say what happened in words: `MEMORY_LIMIT` when the device is
full, `INVALID_LAUNCH` when the driver refuses a launch and is unharmed, and `KERNEL_FAULT` when
the context can no longer be trusted, after which the worker ends.

A worker has two threads. One loads and launches. Both allocate, free, copy and fill, and neither
should have to wait for the other's work. Every call but a launch returns when it is done.
"""

from __future__ import annotations

import ctypes
import importlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol, cast

import numpy as np
from numpy.typing import NDArray

from kernqd.protocol.hardware import DeviceInfo, KernelLimits
from kernqd.protocol.pausing import MAX_FUEL, Frame, RoomLayout
from kernqd.protocol.signature import Signature, Triple

SLICES_IN_FLIGHT = 2
"""A slice is queued behind the running one, so that the device never waits for the host."""

MAX_STOPPABLE_GROUPS = 1 << 20
"""The most groups in a slice that has a time budget: each needs a byte for its mark."""


class Memory(Protocol):
    """One allocation on the device."""

    @property
    def address(self) -> int: ...

    def write(self, offset: int, data: memoryview) -> None: ...

    def read(self, offset: int, into: memoryview) -> None: ...

    def copy_from(self, offset: int, source: Memory, source_offset: int, size: int) -> None: ...

    def fill(self, offset: int, size: int, byte: int) -> None: ...

    def free(self) -> None: ...


class Divisible(Memory, Protocol):
    def part(self, offset: int, size: int) -> Memory:
        """Return some of its bytes as a memory of their own. Freeing that leaves the whole."""


@dataclass(frozen=True, slots=True)
class LocalMemory:
    size: int


@dataclass(frozen=True, slots=True)
class Interior:
    """A pointer into an allocation. SYCL drivers do not take one as plain bytes."""

    memory: Memory
    offset: int

    @property
    def address(self) -> int:
        return self.memory.address + self.offset


Argument = bytes | Memory | Interior | LocalMemory | None
"""One parameter's value: its own bytes, a pointer, local memory, or a null pointer."""

Rows = Sequence[Sequence[bytes]]


@dataclass(frozen=True, slots=True)
class Grid:
    """The whole launch. `groups * local_size` exceeds `global_size` where it has been padded."""

    global_size: Triple
    local_size: Triple
    groups: Triple
    dimensions: int
    shared_bytes: int = 0  # CUDA's dynamic shared memory
    global_offset: Triple = (0, 0, 0)  # added to global ids
    block_offset: Triple = (0, 0, 0)  # added to CUDA's `blockIdx`


@dataclass(frozen=True, slots=True)
class Pause:
    """Lets the groups of one slice pause: see `kernqd.protocol.pausing`."""

    room: Memory
    layout: RoomLayout
    first_key: int
    has_orders: bool
    fuel: int | None  # Groups pause after so much; without it, when the budget is spent.
    looks: int = 0  # If set, they pause at this look at the time, should that come sooner.
    base: int = 0  # The kernel is given the room from here on, where the slice's owners are.
    follows: bool = False  # It must not begin before the slice in flight has ended.

    def fields(self, timed_fuel: int) -> tuple[int, ...]:
        """Return the kernel's last parameter, up to `Field.EXTRA`."""
        layout = self.layout
        orders = layout.orders if self.has_orders else 0
        first_slot = layout.offset_of(0) - self.base
        places = (layout.slots, self.first_key, orders, first_slot, layout.slot_bytes)
        return (self.fuel or timed_fuel, 1 if self.fuel else self.looks, *places)


NO_PAUSE = (MAX_FUEL, 0, 0, 0, 0, 0, 0)
"""The same fields for a slice that must run to its end."""


class RunningSlice(Protocol):
    @property
    def paused(self) -> NDArray[np.intp]:
        """After `wait`, the groups that have paused, numbered in the same way."""

    def wait(self) -> NDArray[np.intp]:
        """Wait for the end, and return the groups that did not run, in ascending order.

        Groups are numbered from zero within the slice, x fastest. Whatever the slice printed has
        reached the C library's standard output by then. Slices are waited for oldest first.
        """


class DeviceLaunch(Protocol):
    """A kernel with its arguments, ready to be run in slices."""

    @property
    def wave(self) -> int:
        """How many of its groups the device runs at once."""

    def change(self, changes: Iterable[tuple[int, bytes]]) -> None:
        """Give some arguments new bytes, by position."""

    def start(
        self, origin: Triple, groups: Triple, budget: float | None, pause: Pause | None = None
    ) -> RunningSlice:
        """Queue a box of groups and return at once. Slices of one launch may overlap in time.

        Groups that have not started `budget` seconds after the slice could begin are left out.
        A slice that starts while no other is in flight runs behind all that `enqueue` has queued.
        """

    def enqueue(self, positions: Sequence[int], rows: Rows) -> None:
        """Queue all the groups, which do not pause, once for each row of these arguments' values.

        Launches that are queued so run in order. `Device.drain` must come before any copy.
        """


class Kernel(Protocol):
    @property
    def limits(self) -> KernelLimits: ...

    def bind(self, arguments: Sequence[Argument], grid: Grid) -> DeviceLaunch: ...


class DeviceModule(Protocol):
    checksum: int
    """Modules with the same one save their paused groups alike."""

    def kernel(self, signature: Signature, frame: Frame | None = None) -> Kernel: ...

    def variable(self, symbol: str) -> Memory:
        """Return a global variable's memory, or raise `UNSUPPORTED`. Freeing it does nothing."""

    def unload(self) -> None: ...


class Device(Protocol):
    """An open context."""

    def allocate(self, size: int) -> Divisible:
        """Return `size` bytes, at least one, that may hold anything."""

    def load(self, image: bytes, sliceable: bool) -> DeviceModule:
        """Load what the compiler made. If not `sliceable`, launches come in one piece."""

    def share(self, memory: memoryview) -> None:
        """Note that many copies will go from and to this host memory, until `unshare`."""

    def unshare(self, memory: memoryview) -> None: ...

    def drain(self) -> None:
        """Wait for all that `DeviceLaunch.enqueue` has queued."""


class Joined(Divisible, Protocol):
    def resize(self, size: int) -> None:
        """Back only the parts that hold its first `size` bytes. New parts may hold anything."""


class Joining(Protocol):
    """What a device offers besides, if it has `page_bytes`."""

    def allocate_joined(self, size: int, part: int) -> Joined:
        """Return `size` bytes at one address, made of allocations of at most `part` bytes."""


class Backend(Protocol):
    """What each back end's module offers."""

    def discover(self) -> list[DeviceInfo]:
        """List the devices, best first, or raise `UNAVAILABLE` to say why there are none."""

    def open_device(self, device: DeviceInfo) -> Device: ...


def backend_named(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"{__package__}.{name}"))


def host_address(view: memoryview) -> int:
    """Tell where some bytes of the host lie. There must be at least one."""
    if view.readonly:
        return np.frombuffer(view, np.uint8).ctypes.data
    return ctypes.addressof(ctypes.c_char.from_buffer(view))  # This way is four times as quick.
