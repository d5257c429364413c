"""Runs kernels with virtual addresses on a back end, without a daemon."""

import functools
from dataclasses import dataclass

import numpy as np

from kernqd.compiler.assemblers import assemble
from kernqd.compiler.ir import passes_for
from kernqd.compiler.languages import language_named
from kernqd.protocol.addresses import virtual_signature
from kernqd.protocol.source import Source
from kernqd.worker.devices import split
from kernqd.worker.devices.interface import Grid
from kernqd.worker.devices.virtual import AddressSpace, Permission, pack
from tests.support import conformance
from tests.support.slices import Bench, boxes_of

UNLIMITED = 1 << 40


@functools.cache
def translation(info, language, name="addresses", options=()):
    headers = {"addresses.h": (conformance.KERNELS / "addresses.h").read_text()}
    text = conformance.source(language, name).encode()
    source = Source(language, text, headers=headers, options=options)
    return language_named(language).translate(source, info)


def as_bytes(array):
    return memoryview(array.reshape(-1).view(np.uint8))


def padded_grid(global_size, local_size, shared_bytes=0):
    size, local = ((*each, 1, 1)[:3] for each in (global_size, local_size))
    groups = tuple(-(-items // width) for items, width in zip(size, local, strict=True))
    return Grid(size, local, groups, len(global_size), shared_bytes)


class Rig(Bench):
    def __init__(self, backend, language):
        super().__init__(backend, language)
        self._kernels = {}

    def virtual(self, name, program="addresses", options=(), sliceable=True):
        key = (name, program, options, sliceable)
        if key not in self._kernels:
            made = translation(self.info, self.language, program, options)
            self._kernels[key] = self.build(made, name, sliceable)
        return self._kernels[key]

    def build(self, made, name, sliceable=True):
        (signature,) = (each for each in made.kernels if each.name == name)
        passes = passes_for(self.info.form)
        virtual = passes.make_virtual(passes.isolate(made.code, [signature.symbol]))
        code = passes.make_sliceable(virtual) if sliceable else virtual
        module = self.device.load(assemble(self.info, code, virtual), sliceable)
        return module.kernel(virtual_signature(signature))


@dataclass
class Job:
    """Arrays on the device, each in allocations of at most `max_allocation`."""

    rig: Rig
    max_allocation: int = UNLIMITED

    def __post_init__(self):
        self.space = AddressSpace(self.rig.device)
        self._arrays = []

    def allocate(self, size):
        return split.allocate(self.rig.device, size, self.max_allocation)

    def send(self, array, writable=True):
        memory = self.allocate(array.nbytes)
        memory.write(0, as_bytes(array))
        self._arrays.append((array, memory))
        return self.space.map(memory, Permission.whole(array.nbytes, writable))

    def argument(self, value):
        if isinstance(value, list):
            value = np.array([self.send(row) for row in value], np.uint64)
        if isinstance(value, np.ndarray):
            return pack(self.send(value))
        return value.tobytes() if isinstance(value, np.generic) else value

    def bind(self, kernel, arguments, grid):
        values = [self.argument(value) for value in arguments]
        return kernel.bind([*values, self.space.table], grid)

    def run(self, kernel, arguments, global_size, local_size=(32,), box=None, shared_bytes=0):
        """Run in boxes of groups, fill the arrays in place, and return the fault."""
        kernel = self.rig.virtual(kernel) if isinstance(kernel, str) else kernel
        grid = padded_grid(global_size, local_size, shared_bytes)
        launch = self.bind(kernel, arguments, grid)
        for origin, groups in boxes_of(grid.groups, box or grid.groups):
            assert launch.start(origin, groups, None).wait().size == 0
        fault = self.space.fault()
        for array, memory in self._arrays:
            memory.read(0, as_bytes(array))
            memory.free()
        self.space.free()
        return fault
