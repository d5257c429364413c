"""A stencil that streams through the device: four times the quota, and then ten times that."""

from functools import partial

import numpy as np

import kernq
from benchmarks.harness.kernels import Served, require
from benchmarks.harness.processes import resident_mib
from benchmarks.harness.timing import interleave, timed

_WIDTH = 4096
_BAND = 251  # rows after which the image repeats: a prime, so that no tile's height is a multiple


def measure(bench):
    quota = bench.pick(sycl=16 << 20, cuda=16 << 20, quick=2 << 20)
    rows = 4 * quota // (4 * _WIDTH)
    band = np.random.default_rng(0).integers(1, 1000, (_BAND, _WIDTH), np.int32)
    image = np.resize(band, (10 * rows, _WIDTH))
    out, peaks = np.ones_like(image), {rows: [], 10 * rows: []}

    def stream(height):
        arrays = kernq.In(image[:height], tiled=True, halo=1), kernq.Out(out[:height], tiled=True)
        launch = served.launcher("blur", (_WIDTH, height), (256, 1))
        with resident_mib(daemon.pid) as samples:
            seconds = timed(launch, *arrays, _WIDTH, height)
        peaks[height].append(max(samples))
        out[1:height] -= image[: height - 1]
        out[: height - 1] -= image[1:height]
        require(np.array_equal(out[:height], image[:height]))
        return seconds

    with (
        bench.daemon(device_memory=quota) as daemon,
        Served(bench.backend, daemon.tcp, daemon.user("add", "ada")) as served,
    ):
        stream(rows)
        contenders = {height: partial(stream, height) for height in peaks}
        times = interleave(contenders, bench.pick(sycl=3, cuda=1, quick=1))
    work, peer = f"A tiled stencil over {image.nbytes >> 20} MiB", "a tenth of the data"
    bench.record(f"{work}, time", "s", times[10 * rows], peer, times[rows], at_most=12)
    # Memory that the large job had made the daemon keep would count for a later small one too.
    small, large = peaks[rows][:2], peaks[10 * rows]
    bench.record(f"{work}, the daemon's memory", "MiB", large, peer, small, at_most=1.1)
