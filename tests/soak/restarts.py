"""The last lap: detached jobs and kept buffers, while the daemon is stopped, killed and started."""

import contextlib
import random
import signal
import threading
import time
import traceback

import numpy as np

import kernq
from tests.soak import gauges
from tests.soak.session import Tally
from tests.support import portable

_ITEMS, _ROUNDS = 1 << 15, 1 << 14


def lap(plan, daemon, tokens):
    """Each user keeps a detached job going. None that was accepted may fail, or be wrong."""
    tally, over, dice = Tally(), threading.Event(), random.Random(f"{plan.seed} restarts")
    daemon.reload(checkpoint_seconds=0.05)
    users = [_User(daemon.address, token, plan, over) for token in tokens]
    for user in users:
        user.start()
    for number in range(plan.restarts):
        if not all(gauges.settled(user.has_a_job_under_way) for user in users):
            tally.faults.append("A user's detached jobs do not get on.")
            break
        if workers := daemon.children("worker"):
            gauges.kill(dice.choice(workers))
            tally.mishaps["workers killed"] += 1
        time.sleep(dice.uniform(0, 0.3))
        sent = (signal.SIGKILL, signal.SIGTERM)[number % 2]
        daemon.restart(sent)
        tally.mishaps[f"restarts after {sent.name}"] += 1
    over.set()
    for user in users:
        user.join(plan.hang_seconds)
        tally.faults += [f"Detached job {user.job} hangs."] * user.is_alive()
        tally.add(user.tally)
    return tally


class _User(threading.Thread):
    """It updates a kept buffer and an array in place, job after job."""

    def __init__(self, address, token, plan, over):
        super().__init__(daemon=True)
        self.tally, self.job = Tally(), None
        self._address, self._token, self._plan, self._over = address, token, plan, over

    def has_a_job_under_way(self):
        return not self.is_alive() or (self.job and not self.job.done())

    def run(self):
        try:
            with kernq.connect(self._address, token=self._token) as gpu:
                self._work(gpu)
        except Exception:
            self.tally.faults.append(f"restarts: {traceback.format_exc()}")

    def _work(self, gpu):
        churn, state = portable.compile(gpu)["churn"], np.arange(1, _ITEMS + 1, dtype=np.uint32)
        kept, seen = gpu.to_device(state).keep("state"), {job.id for job in gpu.jobs()}

        def submit():
            """A submission that was cut off may yet have been accepted."""
            for info in gpu.jobs(ended=3):
                if info.detached and info.id not in seen:
                    return gpu.job(info.id)
            places = (kept, state.copy())
            steps = [churn.step(place, _ROUNDS, 0, global_size=_ITEMS) for place in places]
            return gpu.submit(steps, detach=True)

        while not self._over.is_set():
            self.job = self._patiently(submit)
            seen.add(id := self.job.id)
            state = portable.churned(state, _ROUNDS)
            report = self._patiently(lambda id=id: gpu.job(id).result())
            np.testing.assert_array_equal(report.arrays["state"], state)
            np.testing.assert_array_equal(self._patiently(kept.read), state)
            self._patiently(lambda id=id: gpu.delete_result(id))
            self.tally.checked["restarts"] += 1
        self._patiently(kept.free)

    def _patiently(self, call):
        """A call may be cut off. What a job has lost stays lost, and so fails in the end."""
        deadline = time.monotonic() + self._plan.hang_seconds / 2
        while time.monotonic() < deadline:
            with contextlib.suppress(kernq.Error):
                return call()
            time.sleep(0.1)
        return call()
