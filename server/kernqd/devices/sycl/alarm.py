"""Stops a piece when its time is up. SYCL kernels have no portable clock to do that themselves."""

from __future__ import annotations

import math
import threading
import time

from kernqd.devices.marks import Marks


class Alarm:
    """Sets STOP in one block of marks at a deadline, from a thread of its own."""

    def __init__(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._marks: Marks | None = None
        self._deadline = math.inf
        threading.Thread(target=self._run, name="alarm", daemon=True).start()

    def set(self, marks: Marks, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with self._changed:
            # Waking the thread costs as much as a small launch. If it is due to wake sooner
            # anyway it is left asleep, so a stream of short pieces wakes it once a budget.
            if deadline < self._deadline:
                self._changed.notify()
            self._marks, self._deadline = marks, deadline

    def cancel(self) -> None:
        """Once this returns, the marks are left alone."""
        with self._changed:
            self._marks = None

    def _run(self) -> None:
        with self._changed:
            while True:
                remaining = self._deadline - time.monotonic()
                if remaining > 0:
                    self._changed.wait(min(remaining, threading.TIMEOUT_MAX))
                    continue
                if self._marks is not None:
                    self._marks.set_stop(True)
                self._marks, self._deadline = None, math.inf
