"""The daemon's event loop, which polls between short jobs in place of sleeping."""

from __future__ import annotations

import asyncio
import math
import selectors
from time import monotonic

from kernq.wire import polling

Events = list[tuple[selectors.SelectorKey, int]]


class _Selector(selectors.EpollSelector):
    def __init__(self) -> None:
        super().__init__()
        self._poller = polling.Poller(cores=polling.CORES_FOR_DAEMON)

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
            events.extend(select(None if timeout is None else due - monotonic()))
            return bool(events)

        self._poller.wait(look, block)
        return events


def new_loop() -> asyncio.AbstractEventLoop:
    return asyncio.SelectorEventLoop(_Selector())
