"""One icpx binary under `kernq exec`, beside the same binary on the CPU device itself."""

import os
import subprocess
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.harness.timing import interleave
from tests.support import programs

_DIRECT = "the same binary on its own"


def measure(bench):
    if bench.backend != "sycl" or not (icpx := programs.find_icpx()):
        raise ModuleNotFoundError(name="icpx with the CPU device")
    source = Path(__file__).parents[1] / "program.cpp"
    binary = programs.compile_sycl(source, Path(bench.scratch, "program"), "-O2")
    own = os.environ | {"OCL_ICD_FILENAMES": str(icpx.parents[1] / "lib/libintelocl.so")}

    # The program takes the daemon's spare worker, and the next takes a core while it starts.
    warming = bench.pick(sycl=2.5, cuda=2.5, quick=0)

    def direct(*words):
        command = [binary, *map(str, [*words, warming])]
        return _median(subprocess.check_output(command, env=own, text=True))

    with bench.daemon() as daemon:

        def served(*words):
            return _median(programs.run(daemon, [binary, *words, warming])[0])

        rounds, seconds = bench.pick(sycl=(3, 1), cuda=(3, 1), quick=(1, 0.05))
        items = int(seconds / direct("long", 1, 1 << 14) * 16) << 10
        side = bench.pick(sycl=2560, cuda=2560, quick=256)
        for work, words, most, count in [
            ("kernq exec: one-second kernels", ("long", 2, max(items, 1024)), 1.05, rounds),
            ("kernq exec: a stencil with int ids", ("stencil", 2, side), 1.05, rounds),
            ("kernq exec: a tiled product", ("product", 2, side), 1.05, rounds),
            ("kernq exec: 1,000 launches and one wait", ("many", 41, 1000), 3, 2 * rounds + 1),
        ]:
            ways = {"served": partial(served, *words), "direct": partial(direct, *words)}
            times = interleave(ways, count, warm=0)
            bench.record(work, "ms", times["served"], _DIRECT, times["direct"], at_most=most)
        large = bench.pick(sycl=1 << 30, cuda=1 << 30, quick=1 << 24)
        ways = {size: partial(served, "beside", 101, size) for size in (large, 1 << 20)}
        beside_large, beside_small = interleave(ways, rounds, warm=0).values()
        work = "kernq exec: a launch and wait beside 1 GiB of malloc_shared"
        bench.record(work, "µs", beside_large, "beside 1 MiB", beside_small, at_most=3)


def _median(output):
    return median(map(float, output.split()))
