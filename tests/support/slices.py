"""Drives a back end directly, with no daemon: build a kernel, then launch boxes of its groups."""

import itertools
from collections import deque

import numpy as np
import pytest

from kernq.errors import Error
from kernqd.compiler.assemblers import assemble
from kernqd.compiler.ir import passes_for
from kernqd.compiler.languages import language_named
from kernqd.protocol.source import Instance, Source
from kernqd.worker.devices.interface import SLICES_IN_FLIGHT, Grid, backend_named

ORIGIN = (0, 0, 0)


class Bench:
    """The best device of one back end, opened."""

    def __init__(self, backend, language):
        self.backend, self.language = backend_named(backend), language
        self.info = self.backend.discover()[0]
        self.device = self.backend.open_device(self.info)

    @classmethod
    def or_skip(cls, backend, language):
        try:
            return cls(backend, language)
        except ModuleNotFoundError as error:
            pytest.skip(f"needs {error.name}")
        except Error as error:
            if error.reason != "UNAVAILABLE":
                raise
            pytest.skip(f"needs a {backend} device: {error.message}")

    def translate(self, text, language=None, instances=()):
        language = language or self.language
        source = Source(language, text.encode(), instances=tuple(map(Instance, instances)))
        return language_named(language).translate(source, self.info)

    def load(self, translation, names, sliceable=True):
        """Return a module of these kernels, and then each of them."""
        passes = passes_for(self.info.form)
        signatures = [{each.name: each for each in translation.kernels}[name] for name in names]
        original = passes.isolate(translation.code, [each.symbol for each in signatures])
        code = passes.make_sliceable(original) if sliceable else original
        module = self.device.load(assemble(self.info, code, original), sliceable)
        return module, *map(module.kernel, signatures)

    def kernel(self, text, language=None, sliceable=True):
        """Build the kernel named `k`."""
        return self.load(self.translate(text, language), ["k"], sliceable)[1]

    def zeros(self, count):
        memory = self.device.allocate(4 * count)
        memory.fill(0, 4 * count, 0)
        return memory

    def upload(self, array):
        memory = self.device.allocate(array.nbytes)
        memory.write(0, memoryview(array.tobytes()))
        return memory


def fetch(memory, *shape, dtype=np.uint32):
    array = np.empty(shape, dtype)
    memory.read(0, memoryview(array.reshape(-1).view(np.uint8)))
    return array


def grid_of(groups, local, global_size=None, shared_bytes=0):
    size = global_size or tuple(g * n for g, n in zip(groups, local, strict=True))
    return Grid(size, local, groups, 3, shared_bytes)


def boxes_of(groups, box):
    """Tile the groups: the origin and size of each box."""
    origins = itertools.product(*(range(0, g, b) for g, b in zip(groups, box, strict=True)))
    return [
        (origin, tuple(min(b, g - o) for b, g, o in zip(box, groups, origin, strict=True)))
        for origin in origins
    ]


def run_boxes(launch, boxes, budget=60.0):
    flying = deque()
    for origin, size in boxes:
        flying.append(launch.start(origin, size, budget))
        if len(flying) == SLICES_IN_FLIGHT:
            assert flying.popleft().wait().size == 0
    for piece in flying:
        assert piece.wait().size == 0


def run_in_boxes(launch, groups, box, budget=60.0):
    run_boxes(launch, boxes_of(groups, box), budget)
