"""Keeps the account of one device's memory, and decides who must wait for some."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from kernq.errors import Error, Reason
from kernq.wire.units import show_size

_SMALL_SHARE = 1 / 256  # Claims up to this share of the device may pass larger ones that wait.


@dataclass(eq=False, slots=True)
class Claim:
    user: str
    size: int
    quota: int  # the most that this user may hold
    lasting: bool  # held until the user lets go, like a buffer, and not just until a job ends


class MemoryLedger:
    """A claim waits only for memory that running jobs will release. Otherwise it is refused."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.held: Counter[str] = Counter()
        self._lasting: Counter[str] = Counter()
        self._granted: set[Claim] = set()
        self._waiting: list[Claim] = []

    def room(self, user: str, quota: int) -> int:
        """The most that this user could have once running jobs have ended."""
        return min(quota - self._lasting[user], self.capacity - self._lasting.total())

    def refusal(self, claim: Claim) -> Error | None:
        """Explain why this claim would not fit even if no job were running."""
        own = self._lasting[claim.user]
        others = self._lasting.total() - own
        if own + claim.size > claim.quota and claim.quota < self.capacity - others:
            limit, bound = claim.quota, f"your device_memory limit is {show_size(claim.quota)}"
        elif own + others + claim.size > self.capacity:
            limit, bound = self.capacity - others, f"the device has {show_size(self.capacity)}"
            if others:
                bound += f", of which others hold {show_size(others)}"
        else:
            return None
        advice = f" Your buffers hold {show_size(own)}: free some." if own else ""
        return Error(
            Reason.MEMORY_LIMIT,
            f"This needs {show_size(claim.size)} of device memory, and {bound}.{advice}",
            needed=claim.size,
            limit=limit,
            held=own,
        )

    def add(self, claim: Claim) -> None:
        self._waiting.append(claim)

    def take(self, claim: Claim) -> bool:
        """Grant a claim if there is room for it now and nobody waits, and tell whether it was."""
        if self._waiting or self.held[claim.user] + claim.size > claim.quota:
            return False
        if self.held.total() + claim.size > self.capacity:
            return False
        self._granted.add(claim)
        self._count(claim, claim.size)
        return True

    def take_some(self, claim: Claim) -> None:
        """Grant as much of a claim as is free just now, which may be nothing, and shrink it."""
        free = min(claim.quota - self.held[claim.user], self.capacity - self.held.total())
        claim.size = max(0, min(claim.size, free))
        self._granted.add(claim)
        self._count(claim, claim.size)

    def fade(self, claim: Claim) -> None:
        """Note that a lasting claim is on its way back, so that others may wait for it."""
        if claim.lasting and claim in self._granted:
            self._lasting[claim.user] -= claim.size
        claim.lasting = False

    def remove(self, claim: Claim) -> None:
        """Give back a claim, whether it was granted, is waiting, or was refused."""
        if claim in self._granted:
            self._granted.remove(claim)
            self._count(claim, -claim.size)
        elif claim in self._waiting:
            self._waiting.remove(claim)

    def settle(self) -> list[tuple[Claim, Error | None]]:
        """Grant or refuse the waiting claims that can be, oldest first."""
        settled: list[tuple[Claim, Error | None]] = []
        if not self._waiting:
            return settled
        blocked_users: set[str] = set()
        device_blocked = False
        for claim in list(self._waiting):
            refusal = self.refusal(claim)
            if refusal is None:
                over_quota = self.held[claim.user] + claim.size > claim.quota
                over_device = self.held.total() + claim.size > self.capacity
                small = claim.size <= _SMALL_SHARE * min(self.capacity, claim.quota)
                behind = (device_blocked or claim.user in blocked_users) and not small
                if over_quota or over_device or behind:
                    blocked_users.add(claim.user)
                    # Someone who waits for their own quota holds up nobody else.
                    device_blocked |= over_device and not over_quota
                    continue
                self._granted.add(claim)
                self._count(claim, claim.size)
            self._waiting.remove(claim)
            settled.append((claim, refusal))
        if any(claim.lasting and not refusal for claim, refusal in settled):
            settled += self.settle()  # An earlier claim may now have no room for good.
        return settled

    def _count(self, claim: Claim, size: int) -> None:
        self.held[claim.user] += size
        if claim.lasting:
            self._lasting[claim.user] += size
