"""Two users' shares of one device."""

import os
import time

from benchmarks.harness.users import LEAD, two_users

# Seconds a job and jobs in the queue, for the user of weight 1 and then the user of weight 3.
_MIXES = [((1, 1), (1, 1)), ((0.005, 100), (1, 1)), ((1, 4), (0.005, 4)), ((0.05, 1), (0.2, 100))]


def measure(bench):
    with two_users(bench, 1, 3) as (light, heavy, pace):
        for mix in _MIXES:
            title = " against ".join(f"{jobs} of {seconds * 1e3:g} ms" for seconds, jobs in mix)
            with bench.attempt(title):
                work = [(round(pace * seconds), jobs, "churn") for seconds, jobs in mix]
                _shares(bench, title, [light, heavy], work)
        wave = bench.pick(sycl=os.cpu_count(), cuda=132 * 8)
        _shares(bench, "one long wave each", [light, heavy], [(wave, 1, "churn_on")] * 2)


def _shares(bench, title, users, work):
    start = time.monotonic() + LEAD
    stop = start + bench.pick(sycl=10, cuda=6, quick=1)
    runs = [
        user.keep_busy(groups, start, stop, jobs, kernel)
        for user, (groups, jobs, kernel) in zip(users, work, strict=True)
    ]
    groups, _, charges = zip(*(run.result() for run in runs), strict=True)
    for measure, (light, heavy) in {"work done": groups, "time charged": charges}.items():
        row, share = f"Weights 1 and 3, {title}: {measure}", 100 * light / (light + heavy)
        bench.record(row, "%", [share], "the fair share", [25], compare="distance", at_most=3)
