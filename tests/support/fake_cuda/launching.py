"""Runs a kernel's Python twin block by block, as the slicing pass has the machine code do it."""

import math
import struct
import time
from typing import NamedTuple

import numpy as np

from kernqd.protocol import marks, ptx_slice
from tests.support.fake_cuda import UNITS, WAVE
from tests.support.fake_cuda.device import DriverError, gpu


class Block(NamedTuple):
    """What a twin knows of its place. It does the work of all the block's threads at once."""

    index: tuple  # blockIdx
    grid: tuple  # gridDim
    ids: np.ndarray  # `blockIdx * blockDim + threadIdx` of each thread but padding: x, y, z
    shared_bytes: int
    cooperative: bool
    ahead: int  # how much more is queued in its stream

    @property
    def x(self):
        return self.ids[0]


class Slice(NamedTuple):
    origin: tuple
    grid: tuple
    end: tuple | None = None
    marks: int = 0
    deadline: int = 0

    @classmethod
    def of(cls, data):
        """Read the parameter at the offsets that the pass uses."""

        def field(kind, offset):
            return struct.unpack_from(f"<{kind}", data, offset)

        return cls(
            field("3I", ptx_slice.ORIGIN),
            field("3I", ptx_slice.GROUPS),
            field("3Q", ptx_slice.END) if any(field("I", ptx_slice.IS_PADDED)) else None,
            *field("Q", ptx_slice.MARKS),
            *field("Q", ptx_slice.DEADLINE),
        )


def stamp(deadline, nanoseconds):
    (at,), (span,) = struct.unpack("<Q", deadline), struct.unpack("<Q", nanoseconds)
    gpu.memory.at(at, 8).view(np.uint64)[0] = gpu.clock + span


def run(twin, values, place, boxes, threads, **facts):
    """Start the blocks in waves. Those of a wave that share a unit add up their times."""
    arguments = twin.arguments(values)
    thread_ids = np.indices(threads[::-1]).reshape(3, -1)[::-1]
    due = int(gpu.memory.at(place.deadline, 8).view(np.uint64)[0]) if place.deadline else math.inf
    gpu.launches += 1
    for first in range(0, count := math.prod(boxes), WAVE):
        busy = [0.0] * UNITS
        for number in range(first, min(first + WAVE, count)):
            if number and gpu.clock >= due:
                gpu.pinned.at(place.marks + marks.ANY, 1)[0] = 1
                gpu.pinned.at(place.marks + marks.FIRST_GROUP + number, 1)[0] = 1
                continue
            index = np.add(np.unravel_index(number, boxes, order="F"), place.origin)
            ids = (index * threads)[:, None] + thread_ids
            if place.end:
                ids = ids[:, (ids < np.array(place.end)[:, None]).all(axis=0)]
            try:
                block = Block(tuple(index), place.grid, ids, **facts)
                busy[number % UNITS] += twin.function(block, *arguments) or 0
            except IndexError:
                raise DriverError("ILLEGAL_ADDRESS") from None
        if seconds := max(busy):
            gpu.clock += int(seconds * 1e9)
            time.sleep(seconds)
