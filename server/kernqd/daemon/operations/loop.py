"""The daemon's event loop, which polls between short jobs in place of sleeping."""

from __future__ import annotations

import asyncio
import math
import os
import selectors
from time import monotonic

from kernq.wire import polling

Events = list[tuple[selectors.SelectorKey, int]]

_SHORT_SECONDS = 0.001


class _Selector(selectors.EpollSelector):
    def __init__(self) -> None:
        super().__init__()
        self.poll_until = 0.0
        self._poller = polling.Poller()

    def select(self, timeout: float | None = None) -> Events:
        select = super().select
        if timeout == 0:
            return select(0)
        due = monotonic() + (math.inf if timeout is None else timeout)
        events: Events = []

        def look() -> bool:
            events.extend(select(0))
            return bool(events) or monotonic() >= due

        def block() -> bool:
            while monotonic() < self.poll_until:
                if look():
                    return bool(events)
                os.sched_yield()
            events.extend(select(None if timeout is None else due - monotonic()))
            return bool(events)

        self._poller.wait(look, block)
        return events


class Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._polling = _Selector()
        self._has_two_cores = len(os.sched_getaffinity(0)) > 1
        self._was_short = False
        super().__init__(self._polling)

    def note_job(self, seconds: float) -> None:
        """Poll through the next job after two short ones, even on a host with no cores to spare.

        Client, daemon and worker then take turns, so two cores leave one for polling.
        """
        was_short, self._was_short = self._was_short, seconds < _SHORT_SECONDS
        if was_short and self._was_short and self._has_two_cores:
            self._polling.poll_until = monotonic() + 2 * _SHORT_SECONDS
