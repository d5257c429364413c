"""Kernels whose work-groups outlast many slices, beside the same launched directly."""

import math
import os

import numpy as np

from benchmarks.harness.kernels import GROUP, Served, direct, require
from benchmarks.harness.timing import calibrate, interleave, timed
from kernqd.settings import Settings

_DATA = 1 << 20
_PIECES = 50  # as many as a second has slices


def measure(bench):
    wave = bench.pick(sycl=os.cpu_count(), cuda=132 * 8) * GROUP
    side, limit = bench.pick(sycl=32, cuda=512), bench.pick(sycl=1.10, cuda=1.05)
    cases = [
        ("A million items of trigonometry", "trigonometry", (_DATA,), (GROUP,), limit),
        ("A grid-stride loop in one wave", "grid_stride", (wave,), (GROUP,), limit),
        ("1,024 long chains", "chains", (1024,), (GROUP,), limit),
        ("A tiled product, long inner dimension", "long_product", (side, side), (16, 16), limit),
        ("Mandelbrot samples in one wave", "mandelbrot", (wave,), (GROUP,), 1.15),
    ]
    private = direct(bench.backend)
    with bench.daemon() as daemon, Served(bench.backend, daemon.address) as served:
        for title, *case in cases:
            with bench.attempt(title):
                _compare(bench, served, private, title, *case)


class _Trial:
    def __init__(self, device, kernel, size, group):
        self._device, self._data = device, device.empty(_DATA)
        self._out = device.empty(math.prod(size))
        device.launcher("generate", (_DATA,), (GROUP,))(self._data)
        self._launch, self.reports = device.launcher(kernel, size, group), []

    def __call__(self, turns):
        return timed(lambda: self.reports.append(self._launch(self._data, self._out, turns)))

    def result(self):
        return self._device.get(self._out, np.float32)


def _compare(bench, served, private, title, kernel, size, group, at_most):
    ours, theirs = (_Trial(device, kernel, size, group) for device in (served, private))
    turns = calibrate(theirs, 1, bench.pick(sycl=1.0, cuda=1.0, quick=0.1))
    ours(1)
    contenders = {"ours": lambda: ours(turns), "theirs": lambda: theirs(turns)}
    pieces, cut = min(turns, _PIECES), _Trial(private, kernel, size, group)
    if bench.backend == "sycl":  # A CPU's threads sleep between launches, and may wake elsewhere.
        scale = turns / (turns // pieces * pieces)
        contenders["cut"] = lambda: scale * sum(cut(turns // pieces) for _ in range(pieces))
    times = interleave(contenders, bench.pick(sycl=15, cuda=3, quick=1))
    require(np.allclose(ours.result(), theirs.result(), rtol=1e-3, atol=1e-3))
    note = f"{turns:,} turns, {ours.reports[-1].slices} slices"
    beside = bench.runtime, times["theirs"]
    bench.record(title, "s", times["ours"], *beside, at_most=at_most, note=note)
    if "cut" in times:
        bench.record(f"{title}: the floor, {pieces} direct launches", "s", times["cut"], *beside)
    longest = max(report.longest_slice_seconds for report in ours.reports[1:])
    target = "slice_seconds", [Settings().slice_seconds]
    bench.record(f"{title}: the longest slice", "ms", [longest], *target, at_most=2.5)
