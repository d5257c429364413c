"""Carries out the fair-share schedule of one device, by the daemon's own clock."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections import defaultdict
from collections.abc import AsyncIterator
from time import monotonic
from typing import Protocol

from kernqd.core.scheduling.fair import FairShare, Ticket

TICK_SECONDS = 0.1

# A longer gap between two ticks means that the daemon itself stood still: it was stopped, swapped
# out or suspended. No job is charged or blamed for the rest of such a gap.
_LONGEST_GAP = 3 * TICK_SECONDS


class Contender(Protocol):
    def on_granted(self) -> None: ...

    def on_recalled(self) -> None: ...

    def on_tick(self) -> None: ...


class Turns:
    def __init__(self, slice_seconds: float) -> None:
        self._schedule = FairShare(slice_seconds)
        self._contenders: dict[Ticket, Contender] = {}
        self._stepping_aside: dict[str, asyncio.Event] = {}
        self._aside_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._timer: asyncio.TimerHandle | None = None
        self._next_look = math.inf
        self._ticking = False
        self._clock, self._read_at = 0.0, monotonic()

    def request(self, ticket: Ticket, weight: float, contender: Contender) -> None:
        """Ask for a turn, which may be granted before this returns. Call `leave` in any case."""
        self._contenders[ticket] = contender
        if not self._ticking:
            self._ticking = True
            asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)
        self._schedule.enqueue(ticket, weight, now := self._now())
        self._decide(now)

    def leave(self, ticket: Ticket, used: float = math.inf) -> float:
        """End a turn or the wait for one. Return what the job is charged, before any refund."""
        del self._contenders[ticket]
        self._schedule.advance(now := self._now())
        charged = ticket.charged
        self._schedule.leave(ticket, now, used)
        if ticket.user in self._stepping_aside and not self._schedule.is_running(ticket.user):
            self._stepping_aside[ticket.user].set()
        if self._contenders:
            self._decide(now)
        return charged

    def charged(self, ticket: Ticket) -> float:
        """The job's seconds of device time, up to this moment."""
        self._schedule.advance(self._now())
        return ticket.charged

    @property
    def busy_seconds(self) -> float:
        self._schedule.advance(self._now())
        return self._schedule.busy_seconds

    def is_sound(self) -> bool:
        """Run the scheduler, and see that it keeps nobody waiting with nothing to wake it."""
        if self._timer:
            self._timer.cancel()
        self._look()
        waiting = {t.user for t in self._contenders if not self._schedule.is_running(t.user)}
        return self._timer is not None or waiting <= self._stepping_aside.keys()

    @contextlib.asynccontextmanager
    async def aside(self, user: str) -> AsyncIterator[None]:
        """Keep a user's jobs off the device, and give the caller sole use of their worker."""
        async with self._aside_locks[user]:
            stopped = self._stepping_aside[user] = asyncio.Event()
            self._schedule.hold(user)
            try:
                self._decide()
                if self._schedule.is_running(user):
                    await stopped.wait()
                yield
            finally:
                del self._stepping_aside[user]
                self._schedule.unhold(user, self._now())
                self._decide()

    def _tick(self) -> None:
        self._ticking = bool(self._contenders)
        if self._ticking:
            asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)
        for contender in list(self._contenders.values()):
            contender.on_tick()

    def _now(self) -> float:
        then, self._read_at = self._read_at, monotonic()
        self._clock += min(self._read_at - then, _LONGEST_GAP)
        return self._clock

    def _decide(self, now: float | None = None) -> None:
        now = now or self._now()
        grant, recall, again = self._schedule.decide(now)
        # A timer that is due sooner is left alone: an early look does no harm, and costs less.
        if again is not None and again < self._next_look:
            if self._timer:
                self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_later(again - now, self._look)
            self._next_look = again
        # Last, since a contender may call back.
        news = [self._contenders[ticket].on_recalled for ticket in recall] if recall else []
        for ticket in grant:
            news.append(self._contenders[ticket].on_granted)
        for tell in news:
            tell()

    def _look(self) -> None:
        self._timer, self._next_look = None, math.inf
        self._decide()
