"""Keeps the account of one device's memory, and decides who must wait for some."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection

from kernq.errors import Error, Reason
from kernq.wire.units import show_size
from kernqd.core.scheduling.claims import BufferClaim, Claim, Host, Move, cover

__all__ = ["Claim", "MemoryLedger"]

_SMALL_SHARE = 1 / 256  # Claims up to this share of the device may pass larger ones that wait.

Settled = list[tuple[Claim, Error | None]]


class MemoryLedger:
    """A claim waits only for memory that running jobs will release, or that buffers can give up.

    Otherwise it is refused. Bytes on the host still count against their user's quota, so all of one
    user's buffers fit the device together. A `Swapper` decides what moves.
    """

    def __init__(self, capacity: int, host: Host | None = None) -> None:
        """Without a `host` no buffer moves."""
        self.capacity, self.host = capacity, host
        self.held: Counter[str] = Counter()
        self.on_host: Counter[str] = Counter()
        self.waiting: list[Claim] = []
        self.blocked: list[Claim] = []
        """Those of the waiting that have their turn, and lack only room or their own buffers."""
        self.passing: set[Claim] = set()
        """The granted claims that are not lasting."""
        self.moves: dict[str, Move] = {}
        """Those under way. A user has one at a time."""
        self.yielding: Collection[BufferClaim] = ()
        """Buffers that no new job may take hold of, since they are to leave."""
        self.favoured: Collection[str] = ()
        """Users whose claims wait behind nobody else's."""
        self._lasting: Counter[str] = Counter()
        self._granted: set[Claim] = set()
        self._buffers: defaultdict[str, dict[BufferClaim, None]] = defaultdict(dict)

    @property
    def free(self) -> int:
        return self.capacity - self.held.total()

    def room(self, user: str, quota: int) -> int:
        """The most that this user could have once running jobs have ended, if nothing moved."""
        return min(quota - self._own(user), self.capacity - self._lasting.total())

    def room_beside(self, claim: Claim, enough: int) -> int:
        """The most that the claim could grow by, with buffers moved until that is `enough`."""
        room = self.capacity - self._lasting.total() - self.wanted(claim)
        room += self.yielded(claim, enough - room) if room < enough else 0
        return min(room, claim.quota - self._own(claim.user) - claim.size)

    def needed_by(self, claim: Claim) -> Collection[BufferClaim]:
        if claim.follows is None:
            return claim.needs
        buffers = self._buffers[claim.user]
        return {*claim.needs, *(b for b in buffers if b.exposed and b.space == claim.follows)}

    def away(self, claim: Claim) -> list[BufferClaim]:
        """Return the buffers that must come back before the claim is granted."""
        return [b for b in self.needed_by(claim) if b.on_host] if self.on_host[claim.user] else []

    def wanted(self, claim: Claim) -> int:
        """The free bytes that it takes to grant the claim."""
        return claim.size + sum(buffer.size - buffer.on_device for buffer in self.away(claim))

    def movable(self, but: str) -> list[BufferClaim]:
        """Return the buffers of all users `but` one that could leave, least recently used first."""
        others = (buffers for user, buffers in self._buffers.items() if user != but)
        found = [b for buffers in others for b in buffers if b.movable and b.at_rest]
        return sorted(found, key=lambda b: b.last_used() if b.last_used else float("inf"))

    def yielded(self, claim: Claim, shortfall: int) -> int:
        """The bytes that others' buffers could give up for the claim, once they are idle."""
        if not self.host:
            return 0
        moves = (move for user, move in self.moves.items() if user != claim.user)
        moving = sum(abs(move.gain) for move in moves if move.buffer.lasting)
        returning = sum(buffer.on_host for buffer in self.away(claim))
        chosen = cover(shortfall - moving, self.movable(claim.user), self.host, returning)
        return moving + sum(chosen.values())

    def refusal(self, claim: Claim) -> Error | None:
        """Explain why this claim would not fit even if no job were running."""
        own, here = self._own(claim.user), self._lasting[claim.user]
        others = self._lasting.total() - here
        beside = own if claim.lasting else here + self.wanted(claim) - claim.size
        if (shortfall := beside + others + claim.size - self.capacity) > 0:
            others -= self.yielded(claim, shortfall)
        fits = beside + others + claim.size <= self.capacity
        over_quota = claim.size and own + claim.size > claim.quota
        if over_quota and (fits or claim.quota < self.capacity - others):
            bound = f"your device_memory limit is {show_size(claim.quota)}"
            return self._refuse(claim, claim.quota, bound)
        return None if fits else self._no_room(claim, others)

    def add(self, claim: Claim) -> None:
        self.waiting.append(claim)

    def take(self, claim: Claim) -> bool:
        """Grant a claim if that takes no wait and passes nobody, and tell whether it was."""
        if self.waiting and (claim.size or self._must_yield(claim)):
            return False
        if claim.size and (self._over_quota(claim) or claim.size > self.free):
            return False
        if self.away(claim):
            return False
        self._grant(claim)
        return True

    def take_some(self, claim: Claim) -> None:
        """Grant as much of a claim as is free just now, which may be nothing, and shrink it."""
        claim.size = max(0, min(claim.size, self._quota_left(claim), self.free))
        self._grant(claim)

    def fade(self, claim: Claim) -> None:
        """Note that a lasting claim is on its way back, so that others may wait for it."""
        if claim.lasting and claim in self._granted:
            self._lasting[claim.user] -= size_on_device(claim)
            self.passing.add(claim)
        claim.lasting = False

    def remove(self, claim: Claim) -> None:
        """Give back a claim, whether it was granted, is waiting, or was refused."""
        if claim in self._granted:
            self._granted.remove(claim)
            self.passing.discard(claim)
            self._count(claim, -size_on_device(claim))
            if isinstance(claim, BufferClaim):
                del self._buffers[claim.user][claim]
                self._count_on_host(claim, -claim.on_host)
                if (move := self.moves.get(claim.user)) and move.buffer is claim:
                    del self.moves[claim.user]
        elif claim in self.waiting:
            self.waiting.remove(claim)

    def begin_move(self, move: Move) -> None:
        """Take the room where the bytes are going."""
        self.moves[move.buffer.user] = move
        self._shift(move.buffer, max(move.gain, 0), max(-move.gain, 0))

    def end_move(self, move: Move, error: Error | None = None) -> Settled:
        """Give up the room where they were. Whoever waits for bytes that cannot come is refused."""
        buffer = move.buffer
        if self.moves.get(buffer.user) is not move:
            return []
        del self.moves[buffer.user]
        gain = -move.gain if error else move.gain
        self._shift(buffer, min(gain, 0), min(-gain, 0))
        if not error:
            return []
        buffer.stuck |= move.gain < 0
        refused = [claim for claim in self.waiting if buffer in self.away(claim)]
        self.waiting = [claim for claim in self.waiting if claim not in refused]
        return [(claim, Error(error.reason, error.message, **error.details)) for claim in refused]

    def settle(self) -> Settled:
        """Grant or refuse the waiting claims that can be, oldest first."""
        settled: Settled = []
        self.blocked = []
        blocked_users: set[str] = set()
        for claim in list(self.waiting):
            refusal = self.refusal(claim)
            if refusal is None:
                in_line = claim.user in blocked_users or (
                    bool(self.blocked) and claim.user not in self.favoured
                )
                # Someone who waits for their own quota holds up nobody else.
                if self._over_quota(claim) or (in_line and not self._may_pass(claim)):
                    blocked_users.add(claim.user)
                    continue
                if self.blocked and self._must_yield(claim):
                    continue
                if claim.size + claim.headroom > self.free or self.away(claim):
                    blocked_users.add(claim.user)
                    self.blocked.append(claim)
                    continue
                self._grant(claim)
            self.waiting.remove(claim)
            settled.append((claim, refusal))
        if any(claim.lasting and not refusal for claim, refusal in settled):
            settled += self.settle()  # An earlier claim may now have no room for good.
        return settled

    def break_deadlock(self) -> Settled:
        """Refuse the first claim, if all that could come back is freed buffers that wait too."""
        if not self.waiting or not self.passing <= {b for c in self.waiting for b in c.needs}:
            return []
        claim = self.waiting.pop(0)
        return [(claim, self._no_room(claim, self.held.total() - self.held[claim.user]))]

    def _may_pass(self, claim: Claim) -> bool:
        """One with a freed buffer may, since those ahead of it may be waiting for just that."""
        small = self.wanted(claim) <= _SMALL_SHARE * min(self.capacity, claim.quota)
        return small or not all(buffer.lasting for buffer in claim.needs)

    def _must_yield(self, claim: Claim) -> bool:
        return bool(self.yielding) and any(b in self.yielding for b in self.needed_by(claim))

    def _over_quota(self, claim: Claim) -> bool:
        return claim.size > max(0, self._quota_left(claim))

    def _quota_left(self, claim: Claim) -> int:
        return claim.quota - self.held[claim.user] - self._absent(claim.user, lasting_only=False)

    def _own(self, user: str) -> int:
        return self._lasting[user] + self._absent(user, lasting_only=True)

    def _absent(self, user: str, lasting_only: bool) -> int:
        if not self.on_host[user]:
            return 0
        buffers = self._buffers[user]
        return sum(b.size - b.on_device for b in buffers if b.lasting or not lasting_only)

    def _no_room(self, claim: Claim, others: int) -> Error:
        bound = f"the device has {show_size(self.capacity)}"
        if others:
            bound += f", of which others hold {show_size(others)}"
        held_back = sum(buffer.at_rest for buffer in self.movable(claim.user))
        could_help = self.host and others - held_back + self._own(claim.user) + claim.size
        cure = (
            "\nThe host has no room for their buffers. Try later, or ask the admin to raise "
            "swap_memory."
            if could_help and could_help <= self.capacity
            else ""
        )
        return self._refuse(claim, self.capacity - others, bound, cure)

    def _refuse(self, claim: Claim, limit: int, bound: str, cure: str = "") -> Error:
        own, needed = self._own(claim.user), self.wanted(claim)
        back = " to bring back its buffers from the host" if needed > claim.size else ""
        advice = f" Your buffers hold {show_size(own)}: free some." if own else ""
        return Error(
            Reason.MEMORY_LIMIT,
            f"This needs {show_size(needed)} of device memory{back}, and {bound}.{advice}{cure}",
            needed=needed,
            limit=limit,
            held=own,
        )

    def _grant(self, claim: Claim) -> None:
        self._granted.add(claim)
        if not claim.lasting:
            self.passing.add(claim)
        if isinstance(claim, BufferClaim):
            claim.on_device = claim.size
            self._buffers[claim.user][claim] = None
        self._count(claim, claim.size)

    def _shift(self, buffer: BufferClaim, on_device: int, on_host: int) -> None:
        buffer.on_device += on_device
        self._count(buffer, on_device)
        self._count_on_host(buffer, on_host)

    def _count_on_host(self, buffer: BufferClaim, size: int) -> None:
        buffer.on_host += size
        self.on_host[buffer.user] += size

    def _count(self, claim: Claim, size: int) -> None:
        self.held[claim.user] += size
        if claim.lasting:
            self._lasting[claim.user] += size


def size_on_device(claim: Claim) -> int:
    return claim.on_device if isinstance(claim, BufferClaim) else claim.size
