"""Detached jobs that take a second or two, and whose results show any update made twice."""

import numpy as np

from tests.support import portable
from tests.support.daemon import eventually

ITEMS = 1 << 18
STEPS = 3


class Churning:
    """Some launches that each update the same array or buffer in place."""

    def __init__(self, gpu, seconds=1.5, items=ITEMS, steps=STEPS):
        self.churn, self.items, self.steps = portable.compile(gpu)["churn"], items, steps
        self.rounds = portable.rounds_for(self.churn, items, seconds / steps)
        self.first = np.arange(1, items + 1, dtype=np.uint32)

    def on(self, state):
        launch = self.churn.step(state, self.rounds, 0, global_size=self.items, local_size=64)
        return [launch] * self.steps

    def padded(self, size):
        """Return an array of so many bytes, of which the launches update only the start."""
        return np.pad(self.first, (0, size // 4 - self.items))

    def expected(self, jobs=1):
        state = self.first
        for _ in range(jobs * self.steps):
            state = portable.churned(state, self.rounds)
        return state


def until_done(job, fraction):
    """Wait until a job has done this much, and return how much that is."""

    def reached():
        last = job._follower.events[-1]
        assert not job.done(), last
        return last.kind == "progress" and last.fraction >= fraction and last.fraction

    return eventually(reached, 90)


def files(daemon, pattern):
    return sorted(daemon.state.glob(pattern))


def damage(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        byte = file.read(1)
        file.seek(-1, 1)
        file.write(bytes([byte[0] ^ 1]))


def kill_workers(daemon):
    """Return once the daemon knows of every death, the spare worker's too."""
    before, workers = len(daemon.events("worker died")), daemon.children("worker")
    for worker in workers:
        worker.kill()
    eventually(lambda: not any(worker.is_running() for worker in workers))
    eventually(lambda: daemon.events("worker died")[before:])


def assert_nothing_is_held(daemon, gpu):
    eventually(lambda: (gpu.usage()[0].result_bytes, gpu.usage()[0].device_memory) == (0, 0))
    eventually(lambda: not files(daemon, "*-1/*/*"))
