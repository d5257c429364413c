"""Carries out the account of one device's memory: claims, and the waits for them."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from kernq.errors import Error
from kernqd.core.scheduling.memory import Claim, MemoryLedger


class Allowance:
    def __init__(self, capacity: int, on_change: Callable[[str], None]) -> None:
        """`on_change` is told each user whose holding may have changed."""
        self.ledger = MemoryLedger(capacity)
        self._on_change = on_change
        self._waiting: dict[Claim, asyncio.Future[Error | None]] = {}

    async def reserve(self, claim: Claim, on_wait: Callable[[], None] = lambda: None) -> None:
        """Wait until the claim is granted. Call `give_back` afterwards, whatever happens."""
        settled = self._waiting[claim] = asyncio.get_running_loop().create_future()
        self.ledger.add(claim)
        self._settle()
        if not settled.done():
            on_wait()
        if refusal := await settled:
            raise refusal

    def reserve_now(self, claim: Claim) -> bool:
        """Grant the claim only if that takes no wait."""
        if granted := self.ledger.take(claim):
            self._on_change(claim.user)
        return granted

    def reserve_some(self, claim: Claim) -> None:
        self.ledger.take_some(claim)
        self._on_change(claim.user)

    def give_back(self, claim: Claim) -> None:
        self._waiting.pop(claim, None)
        self.ledger.remove(claim)
        self._on_change(claim.user)
        self._settle()

    def _settle(self) -> None:
        for claim, refusal in self.ledger.settle():
            self._on_change(claim.user)
            if not (settled := self._waiting.pop(claim)).done():
                settled.set_result(refusal)
