"""Has a job's client upload or download some of its arrays, and waits until it has."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple

from kernq.errors import Error, Reason
from kernqd.daemon.jobs import events
from kernqd.daemon.jobs.buffers import Buffer
from kernqd.daemon.jobs.holdings import Holdings
from kernqd.daemon.jobs.job import Job
from kernqd.daemon.state.results import StoredArray

_LOOK_SECONDS = 0.002

_numbers = itertools.count()


class Extent(NamedTuple):
    """Some bytes of one of the job's arrays, and where they are kept."""

    array: int
    array_offset: int
    size: int
    holder: Buffer | StoredArray
    offset: int = 0


@dataclass(eq=False)
class Transfer:
    holders: dict[str, Buffer | StoredArray]
    parts: list[events.Part]
    done: asyncio.Event = field(default_factory=asyncio.Event)


class Exchange:
    """Each transfer has ids of its own, so that a late copy cannot land in the wrong tile."""

    def __init__(self, job: Job, holdings: Holdings) -> None:
        self._job, self._holdings = job, holdings
        self._transfers: set[Transfer] = set()

    def offer(self, extents: Iterable[Extent]) -> Transfer:
        transfer = Transfer({}, [])
        for extent in extents:
            id = f"{self._job.id}/{next(_numbers)}"
            transfer.holders[id] = extent.holder
            transfer.parts.append(events.Part(*extent[:3], id, extent.offset))
        self._holdings.offered |= transfer.holders
        self._transfers.add(transfer)
        return transfer

    def ask(
        self, kind: Callable[[list[events.Part]], events.Event], extents: Iterable[Extent]
    ) -> Transfer:
        transfer = self.offer(extents)
        if transfer.parts:
            self._job.expected[self._job.emit(kind(transfer.parts))] = transfer.done
        else:
            transfer.done.set()
        return transfer

    async def wait(self, transfer: Transfer) -> None:
        """Wait until the client has done, and no copy of its is under way any more."""
        since = monotonic()
        while not transfer.done.is_set():
            with contextlib.suppress(TimeoutError):
                # Python 3.11's `wait_for` would swallow a cancel that came together with `done`.
                async with asyncio.timeout(self._patience(since)):
                    await transfer.done.wait()
        self._withdraw(transfer)
        for holder in transfer.holders.values():
            while holder.uses:  # noqa: ASYNC110 (only a client that misbehaves gets here)
                await asyncio.sleep(min(_LOOK_SECONDS, self._patience(since)))

    def close(self) -> None:
        for transfer in list(self._transfers):
            self._withdraw(transfer)

    def _patience(self, since: float) -> float:
        touched = [
            holder.touched for transfer in self._transfers for holder in transfer.holders.values()
        ]
        transfers = self._holdings.transfers
        if (left := transfers.patience(max([since, *touched]))) <= 0:
            most = transfers.stall_seconds()
            raise Error(
                Reason.CANCELLED, f"The client moved none of the job's data for {most:g} s."
            )
        return left

    def _withdraw(self, transfer: Transfer) -> None:
        self._transfers.discard(transfer)
        for id in transfer.holders:
            self._holdings.offered.pop(id, None)
