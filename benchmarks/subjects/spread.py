"""One launch through Dask on one daemon: beside `tiled=True`, and over ten times the data."""

import contextlib
import os
import warnings
from functools import partial
from pathlib import Path

import dask.array as da
import numpy as np

import kernq
import kernq.dask
from benchmarks.harness.kernels import Served, require
from benchmarks.harness.processes import resident_mib
from benchmarks.harness.timing import calibrate, interleave, timed
from tests.support import portable

_WIDTH = 4096
_BAND = 251  # rows after which the image repeats: a prime, so that no chunk's height is a multiple
_PARTS = 16


class Image:
    """An input and an output in two files, which Dask's workers read and write by themselves."""

    def __init__(self, folder, height, chunk_rows):
        self.shape, self.chunks = (height, _WIDTH), (chunk_rows, _WIDTH)
        self.source, self.target = (Path(folder, f"{name}-{height}") for name in ("in", "out"))
        self.band = np.random.default_rng(0).integers(1, 1000, (_BAND, _WIDTH), np.uint32)
        with self.source.open("wb") as file:
            for first in range(0, height, _BAND):
                self.band[: height - first].tofile(file)
        self.target.write_bytes(b"")
        os.truncate(self.target, self.source.stat().st_size)

    def mapped(self, path):
        return np.memmap(path, np.uint32, "r+", shape=self.shape)

    def lazy(self):
        rows, meta = da.arange(self.shape[0], chunks=self.chunks[0]), np.empty((0, 0), np.uint32)
        return rows.map_blocks(_load, self.source, new_axis=1, chunks=self.chunks, meta=meta)

    def store(self, result):
        rows = da.arange(self.shape[0], chunks=self.chunks[0])[:, None]
        da.map_blocks(_save, result, rows, self.target, chunks=(1, 1), dtype=bool).compute()

    def check(self, rounds):
        """Compare all but the two edge rows, and wipe the output for the next turn."""
        sums = self.band + np.roll(self.band, 1, 0) + np.roll(self.band, -1, 0)
        right = portable.churned(np.arange(3000, dtype=np.uint32), rounds)[sums]
        for first in range(1, self.shape[0] - 1, _BAND):
            rows = np.arange(first, min(first + _BAND, self.shape[0] - 1))
            require(np.array_equal(_load(rows, self.target), right[rows % _BAND]))
            _save(np.zeros((len(rows), _WIDTH), np.uint32), rows, self.target)


def _load(rows, path):
    offset = 4 * _WIDTH * int(rows[0])
    return np.fromfile(path, np.uint32, len(rows) * _WIDTH, offset=offset).reshape(-1, _WIDTH)


def _save(chunk, rows, path):
    with path.open("r+b") as file:
        file.seek(4 * _WIDTH * int(rows.flat[0]))
        chunk.tofile(file)
    return np.ones((1, 1), bool)


def measure(bench):
    with (
        bench.daemon() as daemon,
        Served(bench.backend, daemon.address) as served,
        kernq.dask.cluster([daemon.address]),
    ):
        kernel = served.program["blur_and_churn"]
        _growth(bench, kernel, daemon)
        _beside_tiles(bench, kernel)


def _launch(kernel, source, rounds):
    arrays, (height, width) = (kernq.In(source, halo=1), kernq.Out(source)), source.shape
    return kernq.dask.launch(kernel, *arrays, width, height, rounds, global_size=(width, height))[0]


def _beside_tiles(bench, kernel):
    height = bench.pick(sycl=4096, cuda=16_384, quick=256)
    image = Image(bench.scratch, height, height // _PARTS)
    source, target = image.mapped(image.source), image.mapped(image.target)

    def tiled(rounds):
        arrays = kernq.In(source, tiled=True, halo=1), kernq.Out(target, tiled=True)
        kernel.run(*arrays, _WIDTH, height, rounds, global_size=(_WIDTH, height))

    def by_files(rounds):
        image.store(_launch(kernel, image.lazy(), rounds))

    def by_the_client(rounds):
        lazy = da.from_array(np.asarray(source), image.chunks, name=False)
        with warnings.catch_warnings(action="ignore"):  # Dask says that the graph is large.
            target[:] = _launch(kernel, lazy, rounds).compute()

    def trial(way, rounds):
        seconds = timed(way, rounds)
        image.check(rounds)
        return seconds

    rounds = calibrate(partial(timed, tiled), 16, bench.pick(sycl=4, cuda=3.5, quick=0.1))
    ways = {way.__name__: partial(trial, way, rounds) for way in (tiled, by_files)}
    times = interleave(ways, bench.pick(sycl=5, cuda=2, quick=1))
    work, peer = f"A long launch over {source.nbytes >> 20} MiB through Dask", "`tiled=True`"
    beside = peer, times["tiled"]
    bench.record(f"{work}, file to file", "s", times["by_files"], *beside, at_most=1.15)
    bench.record(f"{work}, by way of the client", "s", [trial(by_the_client, rounds)], *beside)


def _growth(bench, kernel, daemon):
    chunk_rows = bench.pick(sycl=512, cuda=512, quick=16)
    small, large = (Image(bench.scratch, n * _PARTS * chunk_rows, chunk_rows) for n in (1, 10))
    small.store(_launch(kernel, small.lazy(), 1))
    small.check(1)  # The allocator keeps what this takes, so it must come before any sample.
    worker = max(daemon.children("worker"), key=lambda child: child.memory_info().rss)  # no spare
    pids = {"the client": os.getpid(), "the daemon": daemon.pid, "the daemon's worker": worker.pid}
    peaks = {(image, who): [] for image in (small, large) for who in pids}

    def trial(image):
        with contextlib.ExitStack() as stack:
            samples = {who: stack.enter_context(resident_mib(pid)) for who, pid in pids.items()}
            seconds = timed(lambda: image.store(_launch(kernel, image.lazy(), 1)))
        for who in pids:
            peaks[image, who].append(max(samples[who]))
        image.check(1)
        return seconds

    trial(small)
    contenders = {image: partial(trial, image) for image in (small, large)}
    times = interleave(contenders, bench.pick(sycl=3, cuda=1, quick=1))
    work = f"A stencil over {large.source.stat().st_size >> 20:,} MiB through Dask"
    peer = "a tenth of the data"
    bench.record(f"{work}, time", "s", times[large], peer, times[small], at_most=12)
    for who in pids:  # What the large run had made a process keep would count for later small ones.
        memory = peaks[large, who], peer, peaks[small, who][:2]
        bench.record(f"{work}, memory of {who}", "MiB", *memory, at_most=1.1)
