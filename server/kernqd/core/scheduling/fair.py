"""Shares one device's time between users by weight, and between a user's jobs equally.

Each user has a clock that advances by device time over weight; whoever's clock is furthest behind
goes next. A user runs one job at a time. When several users' jobs overlap, the time is split
evenly between them, so the charges add up to the time that the device was busy.
"""

from __future__ import annotations

import bisect
import math
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

_QUANTUM_SLICES = 4
"""A long job keeps its turn until it is this many slices ahead of its share."""

_CREDIT_QUANTA = 2
"""How far behind an idle user may come back: enough to go first, too little to save up."""

_BUSY_GAP = 0.02
_BUSY_CREDIT = 1.0
"""A user who comes back within `_BUSY_GAP` was never idle, and keeps up to this many seconds."""

_ANTICIPATION = 0.005
"""The longest that the device is kept for a user who is owed time and is between two jobs."""

_HANDOVER = 0.003
"""The most of a turn that is put down to messages and wake-ups, and not charged."""

_CLOCK = attrgetter("clock")


@dataclass(eq=False, slots=True)
class Ticket:
    """One job's place in the schedule."""

    user: str
    charged: float = 0.0  # seconds of device time, over all its turns
    clock: float = 0.0  # among its user's jobs
    fresh: bool = True  # it has not had a turn
    since: float = 0.0  # when its turn began
    charged_before: float = 0.0  # this turn
    recalled: float | None = None  # when it was asked to give the turn back


@dataclass(eq=False, slots=True)
class _User:
    weight: float
    clock: float = -math.inf
    job_clock: float = 0.0
    waiting: list[Ticket] = field(default_factory=list)  # by their clocks
    running: Ticket | None = None
    holds: int = 0
    left: float = -math.inf  # when its last turn ended
    expected_until: float = -math.inf

    @property
    def wants(self) -> bool:
        return bool(self.waiting) and not self.holds


class Decision(NamedTuple):
    grant: list[Ticket]
    recall: list[Ticket]
    again: float | None  # when to decide again, if nothing happens first


class FairShare:
    """Tell it what happened, then call `decide` and do as it says."""

    def __init__(self, slice_seconds: float) -> None:
        self._slice = min(max(slice_seconds, 0.005), 0.1)
        self._quantum = _QUANTUM_SLICES * self._slice
        self._users: dict[str, _User] = {}
        self._present: list[_User] = []  # those who run, wait or are expected
        self._running = 0
        self._floor = 0.0
        self._now = 0.0
        self.busy_seconds = 0.0

    def enqueue(self, ticket: Ticket, weight: float, now: float) -> None:
        self.advance(now)
        user = self._user(ticket.user)
        user.weight = weight
        if not user.waiting and not user.running:
            self._arrive(user, now)
        ticket.clock = max(ticket.clock, user.job_clock)
        bisect.insort(user.waiting, ticket, key=_CLOCK)

    def leave(self, ticket: Ticket, now: float, used: float = math.inf) -> None:
        """The job's turn has ended, or it no longer waits for one.

        `used` is how long its worker says that the turn kept the device busy.
        """
        self.advance(now)
        user = self._users[ticket.user]
        if user.running is ticket:
            self._refund(user, ticket, now - ticket.since, used)
            self._running -= 1
            user.running, user.left, ticket.recalled = None, now, None
            user.expected_until = now + min(now - ticket.since, _ANTICIPATION)
        elif ticket in user.waiting:
            user.waiting.remove(ticket)

    def hold(self, name: str) -> None:
        """Keep this user off the device until `unhold`."""
        self._user(name).holds += 1

    def unhold(self, name: str, now: float) -> None:
        self.advance(now)
        user = self._users[name]
        user.holds -= 1
        if user.wants:
            self._arrive(user, now)

    def is_running(self, name: str) -> bool:
        return name in self._users and self._users[name].running is not None

    def advance(self, now: float) -> None:
        """Charge the running jobs up to `now`."""
        elapsed, self._now = now - self._now, now
        if not elapsed:
            return
        floor = math.inf
        self.busy_seconds += elapsed if self._running else 0.0
        for user in self._present:
            if ticket := user.running:
                share = elapsed / self._running
                user.clock += share / user.weight
                ticket.charged += share
                user.job_clock = ticket.clock = ticket.clock + share
                if user.waiting:
                    user.job_clock = min(ticket.clock, user.waiting[0].clock)
            if user.clock < floor and (ticket or user.wants):
                floor = user.clock
        if self._floor < floor < math.inf:
            self._floor = floor

    def decide(self, now: float) -> Decision:
        self.advance(now)
        grant, recall = [], []
        for user in self._present.copy():
            if ticket := user.running:
                if ticket.recalled is None and self._must_yield(user, now):
                    recall.append(ticket)
            elif not user.waiting and user.expected_until <= now:
                self._present.remove(user)
        for ticket in recall:
            ticket.recalled = now
        for user in sorted(self._present, key=_CLOCK):
            if not user.running and user.wants and self._may_start(user, now):
                user.running = chosen = user.waiting.pop(0)
                chosen.since, chosen.fresh, chosen.charged_before = now, False, chosen.charged
                self._running += 1
                grant.append(chosen)
        return Decision(grant, recall, self._next_look(now))

    def _refund(self, user: _User, ticket: Ticket, held: float, used: float) -> None:
        """Forgive the handing over, which would tax short jobs. A liar gains little by it."""
        if held / 2 <= used < held:
            share = (ticket.charged - ticket.charged_before) / held
            refund = min(held - used, _HANDOVER) * share
            ticket.charged -= refund
            user.clock -= refund / user.weight

    def _user(self, name: str) -> _User:
        return self._users.get(name) or self._users.setdefault(name, _User(1.0))

    def _arrive(self, user: _User, now: float) -> None:
        busy = now - user.left < _BUSY_GAP
        credit = _BUSY_CREDIT if busy else _CREDIT_QUANTA * self._quantum
        rivals = [other.weight for other in self._present if other is not user]
        user.clock = max(user.clock, self._floor - credit / min(rivals, default=user.weight))
        if user not in self._present:
            self._present.append(user)

    def _lead(self, user: _User, other: _User) -> float:
        """The seconds of device time that `user` has had beyond its share beside `other`."""
        return (user.clock - other.clock) * user.weight

    def _must_yield(self, user: _User, now: float) -> bool:
        ticket = user.running
        assert ticket is not None
        if user.holds:
            return True
        if now - ticket.since < self._slice:
            return False
        if any(
            ticket.clock - other.clock > (0 if other.fresh else self._quantum)
            for other in user.waiting
        ):
            return True
        for other in self._present:
            if other is user or not (other.running or other.wants):
                continue
            if self._lead(user, other) > self._quantum:
                return True
            # Two long jobs have come to overlap: the one that is ahead makes way.
            rival = other.running
            long = rival and rival.recalled is None and now - rival.since >= self._slice
            if long and user.clock > other.clock:
                return True
        return False

    def _may_start(self, user: _User, now: float) -> bool:
        ticket = user.waiting[0]
        for other in self._present:
            if other is user:
                continue
            lead = self._lead(user, other)
            if rival := other.running:
                # An overdue turn lapses, so that a hung kernel blocks nobody.
                lapsed = rival.recalled is not None and now - rival.recalled > self._quantum
                # A new job may be short, so it is tried at once, unless its user is ahead.
                if not lapsed and not (ticket.fresh and lead <= 0):
                    return False
            # Two users' short jobs could otherwise overlap for ever, and keep out one who is owed.
            elif lead > self._quantum and (
                other.wants if other.waiting else other.expected_until > now
            ):
                return False
        return True

    def _next_look(self, now: float) -> float | None:
        jobs, wanted, look = self._running, False, now + self._slice / 2
        for user in self._present:
            if user.waiting:
                jobs, wanted = jobs + len(user.waiting), wanted or user.wants
            if not user.running and now < user.expected_until < look:
                look = user.expected_until
        return look if wanted or jobs > 1 else None
