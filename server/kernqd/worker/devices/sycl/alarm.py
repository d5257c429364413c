"""Stops a slice when its time is up. SYCL kernels have no portable clock to do that themselves."""

from __future__ import annotations

import math
import threading
import time

from kernqd.worker.devices.marks import Marks


class Alarm:
    """Sets STOP in blocks of marks, each at its deadline, from a thread of its own."""

    def __init__(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._deadlines: dict[Marks, float] = {}
        self._wakes = math.inf
        threading.Thread(target=self._run, name="alarm", daemon=True).start()

    def set(self, marks: Marks, deadline: float) -> None:
        with self._changed:
            self._deadlines[marks] = deadline
            # Waking the thread costs as much as a small launch. If it is due to wake sooner
            # anyway it is left asleep, so a stream of short slices wakes it once a budget.
            if deadline < self._wakes:
                self._wakes = deadline
                self._changed.notify()

    def cancel(self, marks: Marks) -> None:
        """Once this returns, the marks are left alone."""
        with self._changed:
            self._deadlines.pop(marks, None)

    def _run(self) -> None:
        with self._changed:
            while True:
                now = time.monotonic()
                if now < self._wakes:
                    self._changed.wait(min(self._wakes - now, threading.TIMEOUT_MAX))
                    continue
                for marks in [marks for marks, due in self._deadlines.items() if due <= now]:
                    marks.set_stop(True)
                    del self._deadlines[marks]
                self._wakes = min(self._deadlines.values(), default=math.inf)
