"""Thousands of small launches as one job, beside a loop that launches and waits."""

import numpy as np

from benchmarks.harness.kernels import GROUP, SMALL, Served, direct, require
from benchmarks.harness.timing import interleave, timed

_STEPS = 4000


def measure(bench):
    private = direct(bench.backend)
    launch = private.launcher("add", (SMALL,), (GROUP,))

    def loop(data):
        for step in range(_STEPS):
            launch(data, step)

    def job(data):
        sizes = {"global_size": SMALL, "local_size": GROUP}
        served.client.run([add.step(data, step, **sizes) for step in range(_STEPS)])

    with bench.daemon() as daemon, Served(bench.backend, daemon.address) as served:
        add = served.program["add"]
        contenders = {"job": lambda: _time(served, job), "loop": lambda: _time(private, loop)}
        times = interleave(contenders, bench.pick(sycl=9, cuda=3, quick=1), warm=1)
    work, peer = f"{_STEPS:,} small steps as one job", f"a loop on {bench.runtime}"
    target = 1.5 if bench.backend == "sycl" else None
    bench.record(work, "ms", times["job"], peer, times["loop"], at_most=target)


def _time(device, run):
    data = device.put(np.zeros(SMALL, np.int32))
    seconds = timed(run, data)
    require((device.get(data, np.int32) == sum(range(_STEPS))).all())
    return seconds
