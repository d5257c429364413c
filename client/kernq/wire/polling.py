"""Waits that begin by polling, while that pays.

A core that sleeps wakes slowly and with cold caches, which more than doubles the time of a small
job on a large host. So a thread whose last wait was short polls through the start of its next.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from time import perf_counter
from typing import TypeVar

Result = TypeVar("Result")

POLL_SECONDS = 0.004

# Client, daemon and worker may all poll at once, and must leave room for real work.
HAS_SPARE_CORES = hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) >= 8


class Poller:
    def __init__(self, wanted: bool = True) -> None:
        self._wanted, self._pays = wanted and HAS_SPARE_CORES, False

    def wait(self, look: Callable[[], Result], block: Callable[[], Result]) -> Result:
        """Return the first true result of `look`, or else that of `block`.

        `look` must let other threads have the interpreter, as any system call does.
        """
        if not self._wanted:
            return block()
        give_up = perf_counter() + POLL_SECONDS
        while self._pays and perf_counter() < give_up:
            if result := look():
                return result
        result = block()
        self._pays = bool(result) and perf_counter() < give_up
        return result
