"""What checkpoints cost a detached job with large arrays, and another user's small jobs."""

import time

import numpy as np

import kernq
from benchmarks.harness.kernels import GROUP, require
from benchmarks.harness.processes import Remote
from benchmarks.harness.users import ROUNDS, User
from kernq.wire.units import show_size
from kernqd.settings import Settings

_CHECKPOINTS = 3  # in a job that takes any
_NEVER = 1e6


class Detacher(User):
    def start(self, size, groups):
        """Return once a job has written `size` bytes, and is busy with its long kernel."""
        program, self._data = self._device.program, np.zeros(size // 4, np.int32)
        sizes = {"global_size": groups * GROUP, "local_size": GROUP}
        self._counts, self._groups = np.zeros(2, np.int32), groups
        steps = [
            program["add"].step(kernq.Out(self._data), 1, global_size=len(self._data)),
            program["churn"].step(self._answers.read(), self._counts, ROUNDS, **sizes),
        ]
        self._job = self._device.client.submit(steps, detach=True)
        self._events = (event for event in self._job.events() if event.kind == "progress")
        next(event for event in self._events if event.fraction >= 0.5)

    def run_seconds(self):
        """Wait for the last slice. Storing the results is no part of this."""
        began = time.monotonic()
        return [time.monotonic() - began for event in self._events if event.fraction < 1][-1]

    def check(self):
        """Return its device time."""
        report = self._job.result()
        require((self._data == 1).all() and self._counts.tolist() == [self._groups, 0])
        self._device.client.delete_result(self._job.id)
        return report.device_seconds


def measure(bench):
    size, seconds, turns = bench.pick(
        sycl=(1 << 30, 6, 2), cuda=(1 << 30, 6, 1), quick=(1 << 24, 1, 1)
    )
    default, shares, with_some, with_none = Settings().checkpoint_seconds, [], [], []
    with bench.daemon() as daemon:
        ada, bo = ((bench.backend, daemon.tcp, daemon.user("add", name)) for name in ("ada", "bo"))
        with Remote(Detacher, *ada) as long, Remote(User, *bo) as small:
            small.made.result()
            groups = round(long.groups_a_second().result() * seconds)

            def run(interval, latencies):
                daemon.reload(checkpoint_seconds=interval)
                long.start(size, groups).result()
                running = long.run_seconds()
                while not running.done():
                    now = time.monotonic()
                    latencies += small.tick(now, now + 0.5).result()
                return running.result(), long.check().result()

            for _ in range(turns):
                before = len(daemon.events("checkpoint"))
                plain, device_seconds = run(_NEVER, with_none)
                slowed, _ = run(device_seconds / (_CHECKPOINTS + 0.5), with_some)
                count = len(daemon.events("checkpoint")) - before
                require(count, "number of checkpoints")
                shares.append(100 * (slowed - plain) / count / default)
    work = f"Checkpoints of {show_size(size)}, as a share of the default {default:g} s"
    bench.record(work, "%", shares, compare="alone", at_most=2)
    work = "A small job beside frequent checkpoints, p99"
    bench.record(work, "ms", with_some, "beside none", with_none, 99, compare="excess", at_most=5)
