"""Decides which buffers leave a full device, and when. Time is passed in.

Idle buffers of other users leave for the claim that has waited longest, and its own come back as
room appears. Nothing moves until all that the claim needs can. If it needs buffers that are busy,
new jobs are kept from them until they are idle.

A user for whom memory has moved gets a *tenure*, several times as long as the moving took. Their
buffers then stay for as long as they keep working, so busy users take turns and do not thrash.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from kernqd.core.scheduling.claims import STEP_BYTES, BufferClaim, Claim, Host, Move, cover
from kernqd.core.scheduling.memory import MemoryLedger, Settled, size_on_device

HEADROOM_SHARE = 1 / 16
"""Once buffers leave, this much of the device is cleared too, for users that no ledger knows."""

TENURE_FACTOR = 5
LEAST_TENURE = 2.0
PAUSE_SECONDS = 0.25
"""A user is not idle for a shorter pause than this. After slow moves it is longer."""


@dataclass(slots=True)
class _Tenure:
    until: float
    pause: float


@dataclass(slots=True)
class _Wait:
    since: float
    seniors: set[Claim]  # those that ran when it got its turn
    moving_since: float | None = None
    was_first: bool = False


class Decision(NamedTuple):
    settled: Settled
    moves: list[Move]  # They have begun in the ledger. End each there, and decide again.
    again: float | None  # when to decide again, if nothing else has happened


class Swapper:
    def __init__(self, ledger: MemoryLedger, host: Host) -> None:
        self._ledger, self._host = ledger, host
        self._tenures: dict[str, _Tenure] = {}
        self._waits: dict[Claim, _Wait] = {}
        self._active: dict[str, float] = {}
        self._wakes: list[float] = []

    def note_activity(self, user: str, now: float) -> None:
        self._active[user] = now

    def decide(self, now: float) -> Decision:
        ledger = self._ledger
        settled: Settled = []
        moves: list[Move] = []
        while True:
            ledger.favoured = self._in_tenure(now)
            settled += (news := ledger.settle())
            for claim, refusal in news:
                self._end_wait(claim, not refusal, now)
            self._waits = {c: wait for c, wait in self._waits.items() if c in ledger.waiting}
            before, self._wakes = ledger.yielding, []
            headroom = {claim: claim.headroom for claim in ledger.blocked}
            moves += self._plan(now)
            eased = any(claim.headroom < old for claim, old in headroom.items())
            if news or eased or any(buffer not in ledger.yielding for buffer in before):
                continue
            if ledger.moves or self._wakes or self._in_the_making():
                break
            if not (refused := ledger.break_deadlock()):
                break
            settled += refused
        return Decision(settled, moves, min(self._wakes, default=None))

    def _plan(self, now: float) -> list[Move]:
        """Serve the first claim that can be served. A later one takes nothing from an earlier."""
        ledger = self._ledger
        yielding: set[BufferClaim] = set()
        spared: set[BufferClaim] = set()
        ledger.yielding = yielding
        for claim in ledger.blocked:
            if claim not in self._waits:
                self._waits[claim] = _Wait(now, set(ledger.passing))
            wait, first = self._waits[claim], claim is ledger.blocked[0]
            candidates = self._candidates(claim, spared, now)
            victims, surplus = self._victims(claim, candidates, ledger.passing)
            had_headroom, claim.headroom = claim.headroom, 0
            if surplus >= 0:
                if victims or had_headroom:
                    victims = self._with_headroom(claim, candidates, victims)
                yielding.update(victims)
                wait.moving_since = now if wait.moving_since is None else wait.moving_since
                wait.was_first |= first
                return self._step(claim, victims)
            if first:
                # While an old job stands in its way, holding up new ones would gain nothing.
                seniors = wait.seniors & ledger.passing
                victims, surplus = self._victims(claim, candidates, seniors)
                yielding.update(victims if surplus >= 0 else ())
            spared.update(ledger.needed_by(claim))
        return []

    def _candidates(self, claim: Claim, spared: set[BufferClaim], now: float) -> list[BufferClaim]:
        """Return the buffers that may be asked to leave: the idle first, and the oldest of them."""
        if not (buffers := [b for b in self._ledger.movable(claim.user) if b not in spared]):
            return []
        active = dict(self._active)
        for buffer in buffers:
            used = buffer.last_used() if buffer.last_used else now
            active[buffer.user] = max(used, active.get(buffer.user, used))
        active |= {job.user: now for job in self._ledger.passing}
        since, protected = self._waits[claim].since, set()
        for user in {buffer.user for buffer in buffers}:
            tenure = self._tenures.get(user) or _Tenure(since, PAUSE_SECONDS)
            until = min(max(tenure.until, since + PAUSE_SECONDS), active[user] + tenure.pause)
            if until > now:
                protected.add(user)
                self._wakes.append(until)
        busy = self._held_by(self._ledger.passing)
        return sorted((b for b in buffers if b.user not in protected), key=busy.__contains__)

    def _victims(
        self, claim: Claim, candidates: list[BufferClaim], jobs: Collection[Claim], more: int = 0
    ) -> tuple[dict[BufferClaim, int], int]:
        """Choose what is to leave for the claim and `more` bytes to fit beside these jobs.

        Return also the bytes that the claim would leave free, which are negative if it cannot fit.
        """
        ledger = self._ledger
        ending = sum(size_on_device(job) for job in ledger.passing if job not in jobs)
        leaving = sum(max(0, -move.gain) for u, move in ledger.moves.items() if u != claim.user)
        shortfall = ledger.wanted(claim) - ledger.free - ending - leaving
        busy = self._held_by(jobs) if candidates else set()
        idle = (buffer for buffer in candidates if buffer.last_used and buffer not in busy)
        returning = sum(buffer.on_host for buffer in ledger.away(claim))
        victims = cover(shortfall + more, idle, self._host, returning)
        return victims, sum(victims.values()) - shortfall

    def _with_headroom(
        self, claim: Claim, candidates: list[BufferClaim], least: dict[BufferClaim, int]
    ) -> dict[BufferClaim, int]:
        """Take what headroom is to be had without moving any other large buffer whole."""
        most = int(HEADROOM_SHARE * self._ledger.capacity)
        candidates = [buffer for buffer in candidates if buffer in least or buffer.grain <= most]
        victims, surplus = self._victims(claim, candidates, self._ledger.passing, most)
        claim.headroom = max(0, min(most, surplus))
        return victims if surplus >= 0 else least

    def _step(self, claim: Claim, victims: dict[BufferClaim, int]) -> list[Move]:
        """Begin the next move each way."""
        ledger, moves = self._ledger, []
        free = ledger.free - claim.headroom
        for buffer in () if claim.user in ledger.moves else ledger.away(claim):
            reach = buffer.on_device + min(free, max(STEP_BYTES, buffer.grain))
            target = buffer.size if reach >= buffer.size else reach - reach % buffer.grain
            if target > buffer.on_device:
                moves.append(self._begin(buffer, target))
                claim.brought_back += moves[-1].gain
                break
        # If more left than came back, the host would have to hold both users' memory at once.
        if claim.user in ledger.moves and free - sum(move.gain for move in moves) > STEP_BYTES:
            return moves
        for buffer, size in victims.items():
            if buffer.user not in ledger.moves:
                target = max(0, buffer.on_device - min(size, STEP_BYTES))
                moves.append(self._begin(buffer, target - target % buffer.grain))
                claim.pushed_out -= moves[-1].gain
        return moves

    def _begin(self, buffer: BufferClaim, on_device: int) -> Move:
        self._ledger.begin_move(move := Move(buffer, on_device, on_device - buffer.on_device))
        return move

    def _end_wait(self, claim: Claim, granted: bool, now: float) -> None:
        """Only who had waited longest earns a tenure, so that nobody can renew one for ever."""
        wait = self._waits.pop(claim, None)
        if granted and wait and wait.moving_since is not None and wait.was_first:
            took = now - wait.moving_since
            old = self._tenures.get(claim.user, _Tenure(now, 0))
            until = max(max(old.until, now) + TENURE_FACTOR * took, now + LEAST_TENURE)
            self._tenures[claim.user] = _Tenure(until, max(PAUSE_SECONDS, took / TENURE_FACTOR))
            self._active[claim.user] = now

    def _in_tenure(self, now: float) -> Collection[str]:
        self._tenures = {user: t for user, t in self._tenures.items() if t.until > now}
        return self._tenures.keys()

    def _in_the_making(self) -> bool:
        """Tell whether a buffer that is still being made may yet give way."""
        blocked = self._ledger.blocked
        return any(not b.last_used for c in blocked[:1] for b in self._ledger.movable(c.user))

    def _held_by(self, jobs: Collection[Claim]) -> set[BufferClaim]:
        return {buffer for job in jobs for buffer in self._ledger.needed_by(job)}
