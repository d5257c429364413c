"""Carries out the account of one device's memory: claims, the waits for them, and moves."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial
from time import monotonic

import structlog

from kernq.errors import Error
from kernqd.core.scheduling.claims import BufferClaim, Claim, Host, Move
from kernqd.core.scheduling.memory import MemoryLedger, Settled
from kernqd.core.scheduling.swapping import Swapper

Mover = Callable[[int, int], asyncio.Future[bytes | Error]]
"""Takes the bytes of a buffer that are to be on the device, and the bytes that must travel."""

log = structlog.get_logger()


class Allowance:
    def __init__(self, capacity: int, host: Host, on_change: Callable[[str], None]) -> None:
        """`on_change` is told each user whose holding may have changed."""
        self.ledger = MemoryLedger(capacity, host)
        self._swapper = Swapper(self.ledger, host)
        self._on_change = on_change
        self._waiting: dict[Claim, asyncio.Future[Error | None]] = {}
        self._movers: dict[Claim, Mover] = {}
        self._timer: asyncio.TimerHandle | None = None

    async def reserve(self, claim: Claim, on_wait: Callable[[], None] = lambda: None) -> None:
        """Wait until the claim is granted. Call `give_back` afterwards, whatever happens."""
        settled = self._waiting[claim] = asyncio.get_running_loop().create_future()
        self.ledger.add(claim)
        self._decide()
        if not settled.done():
            on_wait()
        if refusal := await settled:
            raise refusal
        if claim.brought_back or claim.pushed_out:
            log.info("memory moved", user=claim.user, back=claim.brought_back, out=claim.pushed_out)

    def reserve_now(self, claim: Claim) -> bool:
        """Grant the claim only if that takes no wait."""
        if (granted := self.ledger.take(claim)) and claim.size:
            self._on_change(claim.user)
        return granted

    def reserve_some(self, claim: Claim) -> None:
        self.ledger.take_some(claim)
        self._on_change(claim.user)

    def let_move(self, buffer: BufferClaim, mover: Mover, last_used: Callable[[], float]) -> None:
        """Note that a buffer has been made, so that it can give way from now on."""
        self._movers[buffer], buffer.last_used = mover, last_used
        if self._waiting:
            self._decide()

    def give_back(self, claim: Claim) -> None:
        self.ledger.remove(claim)
        self._swapper.note_activity(claim.user, monotonic())
        if claim.size:
            self._on_change(claim.user)
        if isinstance(claim, BufferClaim):
            self._movers.pop(claim, None)
            claim.last_used = None
        if self._waiting:
            self._waiting.pop(claim, None)
            self._decide()

    def _decide(self) -> None:
        settled, moves, again = self._swapper.decide(now := monotonic())
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if again is not None:
            self._timer = asyncio.get_running_loop().call_later(again - now, self._decide)
        for move in moves:
            self._on_change(move.buffer.user)
            moving = self._movers[move.buffer](move.on_device, abs(move.gain))
            moving.add_done_callback(partial(self._on_moved, move))
        self._tell(settled)

    def _on_moved(self, move: Move, moving: asyncio.Future[bytes | Error]) -> None:
        outcome = moving.result()
        self._tell(self.ledger.end_move(move, outcome if isinstance(outcome, Error) else None))
        self._on_change(move.buffer.user)
        self._decide()

    def _tell(self, settled: Settled) -> None:
        for claim, refusal in settled:
            self._on_change(claim.user)
            if not (waiter := self._waiting.pop(claim)).done():
                waiter.set_result(refusal)
