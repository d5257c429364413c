"""The commands that move bytes: within the device, within the program, and between the two."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernq._buffer import Buffer
from kernq.exec.device import CHUNK, Device
from kernq.exec.memory import Allocation
from kernq.exec.peer import Bytes, Peer
from kernq.exec.timeline import Event


class Place(NamedTuple):
    """An offset in an allocation, or without one an address in the program."""

    allocation: Allocation | None
    at: int

    def on_device(self, device: Device, size: int, writes: bool) -> Buffer:
        assert self.allocation is not None
        device.use(self.allocation, self.at, size, writes)
        return self.allocation.view(self.at, size)


class Rectangle(NamedTuple):
    """Rows of bytes that start at a place."""

    place: Place
    region: tuple[int, ...]  # bytes in a row, rows in a slice, and slices
    row_pitch: int
    slice_pitch: int

    @property
    def extent(self) -> int:
        width, rows, slices = self.region
        return (slices - 1) * self.slice_pitch + (rows - 1) * self.row_pitch + width

    @property
    def size(self) -> int:
        return math.prod(self.region)

    def starts(self) -> NDArray[np.int64]:
        _, rows, slices = self.region
        firsts = self.place.at + np.arange(slices) * self.slice_pitch
        return np.ravel(firsts[:, None] + np.arange(rows) * self.row_pitch)

    def within(self, data: Bytes) -> Bytes:
        strides = (self.slice_pitch, self.row_pitch, 1)
        return np.lib.stride_tricks.as_strided(data, self.region[::-1], strides)


def copy(peer: Peer, source: Place, target: Place, size: int) -> Event:
    """What goes to the program ends its round, since a later command may read it there."""
    if not size:
        return Event()
    return Event(partial(_copy, peer, source, target, size), ends_round=not target.allocation)


def fill(peer: Peer, target: Place, size: int, pattern: bytes) -> Event:
    return Event(partial(_fill, peer, target, size, pattern) if size else None)


def copy_rectangle(peer: Peer, source: Rectangle, target: Rectangle) -> Event:
    if source.extent == target.extent == source.size:
        return copy(peer, source.place, target.place, source.size)
    return Event(partial(_copy_rectangle, peer, source, target))


def in_turn(*steps: Event) -> Event:
    """Make one command of several. Only the last may deliver to the program."""

    def run(device: Device) -> None:
        for step in steps:
            if step.action:
                step.action(device)

    return Event(run, steps[-1].ends_round)


def _copy(peer: Peer, source: Place, target: Place, size: int, device: Device) -> None:
    if source.allocation:
        view = source.on_device(device, size, writes=False)
        if target.allocation:
            device.copy(view, target.on_device(device, size, writes=True))
        else:
            device.deliver(view, lambda at, data: peer.store(target.at + at, data))
        return
    into = target.on_device(device, size, writes=True) if target.allocation else None
    for at in range(0, size, CHUNK):
        data = peer.load(source.at + at, np.empty(min(CHUNK, size - at), np.uint8))
        if into is None:
            peer.store(target.at + at, data)
        else:
            device.write(into[at : at + CHUNK], data)


def _fill(peer: Peer, target: Place, size: int, pattern: bytes, device: Device) -> None:
    if allocation := target.allocation:
        device.use(allocation, target.at, size, writes=True)
        device.fill(allocation.view(target.at, size, np.dtype(f"V{len(pattern)}")), pattern)
        return
    data = np.tile(np.frombuffer(pattern, np.uint8), min(size, CHUNK) // len(pattern))
    for at in range(0, size, data.size):
        peer.store(target.at + at, data[: size - at])


def _copy_rectangle(peer: Peer, source: Rectangle, target: Rectangle, device: Device) -> None:
    """Go by way of the host, in one transfer a side: a command for each row would cost more."""
    rows = np.empty(source.region[::-1], np.uint8)
    if source.place.allocation:
        rows[...] = source.within(device.read(source.place.on_device(device, source.extent, False)))
    else:
        peer.move_rows(source.starts(), rows, writes=False)
    if target.place.allocation:
        whole = device.read(view := target.place.on_device(device, target.extent, writes=True))
        target.within(whole)[...] = rows
        device.write(view, whole)
    else:
        peer.move_rows(target.starts(), rows, writes=True)
