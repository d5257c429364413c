"""Two users on one device: their shares, and a small job beside a long one."""

import time
from collections import deque
from contextlib import suppress
from typing import NamedTuple

import numpy as np

import kernq
from benchmarks.harness.kernels import GROUP, Served, direct, require, small_job
from benchmarks.harness.processes import Remote
from benchmarks.harness.timing import calibrate, sleep_until, timed
from benchmarks.subjects.small_jobs import round_trip

_ROUNDS = 2000
_PERIOD = 0.05
_LEAD = 0.02  # for every process to hear when to start

# Seconds a job and jobs in the queue, for the user of weight 1 and then the user of weight 3.
_MIXES = [((1, 1), (1, 1)), ((0.005, 100), (1, 1)), ((1, 4), (0.005, 4)), ((0.05, 1), (0.2, 100))]


def measure(bench):
    with bench.daemon() as daemon:
        logins = [
            (bench.backend, daemon.tcp, daemon.user("add", name, "--weight", weight))
            for name, weight in [("light", 1), ("heavy", 3)]
        ]
        with Remote(_User, *logins[0]) as light, Remote(_User, *logins[1]) as heavy:
            heavy.made.result()
            pace = light.groups_a_second().result()
            for mix in _MIXES:
                title = " against ".join(f"{jobs} of {seconds * 1e3:g} ms" for seconds, jobs in mix)
                with bench.attempt(title):
                    _shares(bench, title, [light, heavy], mix, pace)
            daemon.user("set", "heavy", "--weight", 1)
            with bench.attempt("A small job beside long kernels"):
                seconds, turns = bench.pick(sycl=(5, 3), cuda=(5, 2), quick=(0.5, 1))
                most, least = bench.pick(sycl=(30, None), cuda=(2, 0.9))
                _neighbours(bench, "kernq", light, heavy, pace, seconds, turns, most, least)
    if bench.backend == "cuda":
        with Remote(_Process, bench.backend) as small, Remote(_Process, bench.backend) as long:
            _neighbours(bench, "two plain processes", small, long, pace, 3, 1)


def _shares(bench, title, users, mix, pace):
    start = time.monotonic() + _LEAD
    stop = start + bench.pick(sycl=10, cuda=8, quick=1)
    runs = [
        user.keep_busy(round(pace * seconds), start, stop, jobs)
        for user, (seconds, jobs) in zip(users, mix, strict=True)
    ]
    groups, _, charges = zip(*(run.result() for run in runs), strict=True)
    for measure, (light, heavy) in {"work done": groups, "time charged": charges}.items():
        work, share = f"Weights 1 and 3, {title}: {measure}", 100 * light / (light + heavy)
        bench.record(work, "%", [share], "the fair share", [25], compare="distance", at_most=3)


def _neighbours(bench, way, small, long, pace, seconds, turns, most=None, least=None):
    small.made.result(), long.made.result()
    alone, beside, full, slowed = [], [], [], []
    for _ in range(turns):
        now = time.monotonic()
        alone += small.tick(now, now + seconds).result()
        now = time.monotonic()
        full.append(long.keep_busy(pace, now, now + 0.9).result().speed)
        now = time.monotonic()
        busy = long.keep_busy(pace, now, now + seconds)
        beside += small.tick(now + _LEAD, now + seconds).result()
        slowed.append(busy.result().speed)
    work = f"A small job beside long kernels, p99, {way}"
    bench.record(work, "ms", beside, "itself alone", alone, 99, compare="excess", at_most=most)
    work = f"Those long kernels' speed, {way}"
    bench.record(work, "groups/ms", slowed, "themselves alone", full, at_least=least)


class _Work(NamedTuple):
    groups: int
    seconds: float
    charged: float = 0

    @property
    def speed(self):
        return self.groups / self.seconds / 1e3


class _Process:
    """One with the device's runtime to itself."""

    def __init__(self, backend, device=None):
        self._device = device or direct(backend)
        answers = np.arange(1, GROUP + 1, dtype=np.uint32)
        for _ in range(_ROUNDS):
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
        for moment in np.arange(start, stop - _LEAD, _PERIOD):
            sleep_until(moment)
            times.append(round_trip(self._small_job))
        return times

    def keep_busy(self, groups, start, stop):
        self._newly_done()
        while time.monotonic() < stop:
            self._churn(groups)
        return _Work(self._newly_done(), time.monotonic() - start)

    def _churn(self, groups):
        launch = self._device.launcher("churn", (groups * GROUP,), (GROUP,))
        return timed(launch, self._answers, self._tally, _ROUNDS)

    def _newly_done(self):
        done, wrong = self._device.get(self._tally, np.int32).tolist()
        require(not wrong)
        before, self._counted = self._counted, done
        return done - before


class _User(_Process):
    def __init__(self, backend, address, token):
        super().__init__(backend, Served(backend, address, token))

    def keep_busy(self, groups, start, stop, jobs=1):
        """Keep so many jobs queued, and cancel them on time. The device counts what really ran."""
        client, queue = self._device.client, deque()
        sizes = {"global_size": groups * GROUP, "local_size": GROUP}
        step = self._device.program["churn"].step(self._answers, self._tally, _ROUNDS, **sizes)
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
        return _Work(self._newly_done(), seconds, client.usage()[0].device_seconds - charged)
