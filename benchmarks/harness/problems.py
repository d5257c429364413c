"""Kernels with an input and an output on the device, at any size, and their right answers."""

import functools
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from benchmarks.harness.kernels import GROUP, require

_SAMPLES = 16
_WINDOW = 1 << 16


class Problem(NamedTuple):
    kernel: str
    inputs: int
    outputs: int
    scalars: tuple[int, ...]
    size: tuple[int, ...]
    group: tuple[int, ...]
    answer: Callable[[int], float]  # for one element of the output
    tolerance: float = 0


def values(places):
    """What the kernel `generate` puts there."""
    hashes = np.asarray(places).astype(np.uint32) * np.uint32(2654435761)
    return 1.0 + ((hashes ^ hashes >> 15) * np.uint32(2246822519) >> 29)


def product(n):
    def answer(i):
        k = np.arange(n)
        return values(i // n * n + k) @ values(n * n + k * n + i % n)

    return Problem("product", 2 * n * n, n * n, (n,), (n, n), (16, 16), answer)


def stencil(n, side):
    def answer(i):
        down, along = np.ogrid[:side, :side]
        return values((i // n + down) * (n + side) + i % n + along).sum()

    return Problem("stencil", (n + side) ** 2, n * n, (n, side), (n, n), (32, 8), answer)


def reduction(n):
    def answer(i):
        return values(i + np.arange(_WINDOW)).sum()

    return Problem("reduction", n + _WINDOW, n, (_WINDOW,), (n * GROUP,), (GROUP,), answer)


def nbody(n):
    @functools.cache
    def lattice():
        """The bodies stand on 512 points, so NumPy need only add up the pulls of those."""
        bodies = values(np.arange(4 * n)).reshape(n, 4)
        point = ((bodies[:, :3] - 1) @ [64, 8, 1]).astype(int)
        return 1 + np.indices((8, 8, 8)).reshape(3, -1).T, np.bincount(point, bodies[:, 3], 512)

    def answer(i):
        points, masses = lattice()
        apart = points - values(4 * i + np.arange(3))
        return np.linalg.norm(masses * ((apart**2).sum(1) + 1) ** -1.5 @ apart)

    # A million terms are added in single precision.
    return Problem("nbody", 4 * n, n, (n,), (n,), (GROUP,), answer, tolerance=0.02)


def triad(n):
    return Problem("triad", 2 * n, n, (n,), (n,), (GROUP,), lambda i: values([i, n + i]) @ [1, 2])


class Trial:
    """A problem, set up on a device. Calling it gives the seconds that the launches took."""

    def __init__(self, device, problem, times=1):
        self._device, self._problem, self._times = device, problem, times
        inputs = math.ceil(problem.inputs / GROUP) * GROUP
        self._input, self._output = device.empty(inputs), device.empty(problem.outputs)
        device.launcher("generate", (inputs,), (GROUP,))(self._input)
        self._launch = device.launcher(problem.kernel, problem.size, problem.group)
        self._found_zero = device.put(np.zeros(1, np.int32))
        self._wipe = device.launcher("wipe", (problem.outputs,), (GROUP,))
        self._wipe(self._output, device.put(np.zeros(1, np.int32)))
        places = np.linspace(0, problem.outputs - 1, _SAMPLES).astype(np.uint32)
        self._places, self._picked = device.put(places), device.empty(_SAMPLES)
        self._answers = [problem.answer(place) for place in places.tolist()]

    def __call__(self):
        arguments = self._input, self._output, *self._problem.scalars
        start = time.perf_counter()
        self.report = self._launch(*arguments, times=self._times)
        seconds = time.perf_counter() - start
        self._check()
        return seconds

    def device_seconds(self):
        self()
        return self.report.device_seconds

    def _check(self):
        device = self._device
        device.launcher("gather", (_SAMPLES,), (1,))(self._output, self._places, self._picked)
        picked = device.get(self._picked, np.float32)
        require(np.allclose(picked, self._answers, self._problem.tolerance, 0))
        self._wipe(self._output, self._found_zero)
        require(not device.get(self._found_zero, np.int32)[0], "result: some was never written")
