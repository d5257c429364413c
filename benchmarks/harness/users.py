"""Those who share a device. Each is meant to live in a process of its own."""

import time
from collections import deque
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np

import kernq
from benchmarks.harness.kernels import GROUP, Served, direct, require, round_trip, small_job
from benchmarks.harness.processes import Remote
from benchmarks.harness.timing import calibrate, sleep_until, timed

LEAD = 0.02  # for every process to hear when to start

ROUNDS = 2000
_PERIOD = 0.05


@contextmanager
def two_users(bench, *weights):
    """Give two users of one daemon, and how many groups the device runs in a second."""
    with bench.daemon() as daemon:
        logins = [
            (bench.backend, daemon.tcp, daemon.user("add", name, "--weight", weight))
            for name, weight in zip(("ada", "bo"), weights, strict=True)
        ]
        with Remote(User, *logins[0]) as first, Remote(User, *logins[1]) as second:
            second.made.result()
            yield first, second, first.groups_a_second().result()


class Work(NamedTuple):
    groups: int
    seconds: float
    charged: float = 0

    @property
    def speed(self):
        return self.groups / self.seconds / 1e3


class PlainProcess:
    """One with the device's runtime to itself."""

    def __init__(self, backend, device=None):
        self._device = device or direct(backend)
        answers = np.arange(1, GROUP + 1, dtype=np.uint32)
        for _ in range(ROUNDS):
            answers ^= answers << 13
            answers ^= answers >> 17
            answers ^= answers << 5
        self._answers, self._tally = map(self._device.put, (answers, np.zeros(2, np.int32)))
        self._counted, self._small_job = 0, small_job(self._device)
        self._churn(1)
        for _ in range(20):
            round_trip(self._small_job)

    def groups_a_second(self):
        groups = calibrate(self._churn, 64, 0.15)
        return round(groups / self._churn(groups))

    def tick(self, start, stop):
        """Send a small job twenty times a second, and return how long each took."""
        times = []
        for moment in np.arange(start, stop - LEAD, _PERIOD):
            sleep_until(moment)
            times.append(round_trip(self._small_job))
        return times

    def keep_busy(self, groups, start, stop):
        self._newly_done()
        while time.monotonic() < stop:
            self._churn(groups)
        return Work(self._newly_done(), time.monotonic() - start)

    def _churn(self, groups):
        launch = self._device.launcher("churn", (groups * GROUP,), (GROUP,))
        return timed(launch, self._answers, self._tally, ROUNDS)

    def _newly_done(self):
        done, wrong = self._device.get(self._tally, np.int32).tolist()
        require(not wrong)
        before, self._counted = self._counted, done
        return done - before


class User(PlainProcess):
    def __init__(self, backend, address, token):
        super().__init__(backend, Served(backend, address, token))

    def keep_busy(self, groups, start, stop, jobs=1, kernel="churn"):
        """Keep so many jobs queued, and cancel them on time. The device counts what really ran."""
        client, queue = self._device.client, deque()
        sizes = {"global_size": groups * GROUP, "local_size": GROUP}
        step = self._device.program[kernel].step(self._answers, self._tally, ROUNDS, **sizes)
        self._newly_done()
        charged = client.usage()[0].device_seconds
        sleep_until(start)
        start = time.monotonic()
        while (left := stop - time.monotonic()) > 0:
            if len(queue) < jobs:
                queue.append(client.submit([step]))
                continue
            with suppress(kernq.StillRunning):
                queue[0].result(left)
                queue.popleft()
        for job in reversed(queue):
            job.cancel()
        for job in queue:
            try:
                job.result()
            except kernq.Error as error:
                if error.reason != "CANCELLED":
                    raise
        seconds = time.monotonic() - start
        return Work(self._newly_done(), seconds, client.usage()[0].device_seconds - charged)
