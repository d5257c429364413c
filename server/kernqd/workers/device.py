"""One device as the daemon shares it out: its workers, its memory and its time."""

from __future__ import annotations

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from kernq._units import show_size
from kernq.errors import Error, Reason
from kernqd.compiling.messages import Found
from kernqd.scheduling.memory import Claim, MemoryLedger
from kernqd.settings import Settings
from kernqd.users import User
from kernqd.workers.messages import Open
from kernqd.workers.modules import Modules
from kernqd.workers.turns import Turns
from kernqd.workers.worker import Worker

_PROGRESS_SECONDS = 0.09
_USABLE_SHARE = 0.95  # The rest is for kernels' code and stacks, and the driver's own needs.


@dataclass(eq=False)
class Seat:
    """A user's place on a device, for as long as one worker lives."""

    worker: Worker
    modules: Modules


class SharedDevice:
    def __init__(self, found: Found, settings: Settings) -> None:
        self.found, self.info = found, found.info
        self.max_allocation = min(
            settings.max_allocation or self.info.max_allocation, self.info.max_allocation
        )
        self.turns = Turns(settings.slice_seconds)
        self.ledger = MemoryLedger(int(self.info.memory * _USABLE_SHARE))
        self.jobs = 0
        self.beat_seconds = min(_PROGRESS_SECONDS, settings.watchdog_seconds / 10)
        self._settings = settings
        self._waiting: dict[Claim, asyncio.Future[Error | None]] = {}
        self._seats: dict[str, asyncio.Task[Seat | Error]] = {}
        self._exclusion: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._spare: asyncio.Task[Worker | Error] | None = None
        self._workers: set[Worker] = set()

    def keep_spare(self) -> None:
        """Have a worker ready, so that nobody waits for one to start."""
        self._spare = self._spare or asyncio.create_task(self._start_worker())

    async def seat(self, user: User) -> Seat:
        """Return the user's living worker, starting one if there is none."""
        while True:
            task = self._seats.get(user.name)
            if task is None:
                task = self._seats[user.name] = asyncio.create_task(self._new_seat(user.name))
            seat = task.result() if task.done() else await asyncio.shield(task)
            if isinstance(seat, Seat):
                if seat.worker.alive:
                    return seat
                await asyncio.shield(seat.worker.child.ended)  # Its memory is back only then.
            if self._seats.get(user.name) is task:
                del self._seats[user.name]
            if isinstance(seat, Error):
                raise seat

    def claim(self, user: User, size: int, lasting: bool) -> Claim:
        """Make a claim on memory, or raise `MEMORY_LIMIT` if no wait would make it fit."""
        claim = Claim(user.name, size, user.quotas.device_memory or self.ledger.capacity, lasting)
        if refusal := self.ledger.refusal(claim):
            raise refusal
        return claim

    def check_allocation(self, subject: str, size: int) -> None:
        if size > self.max_allocation:
            raise Error(
                Reason.MEMORY_LIMIT,
                f"{subject} has {show_size(size)}, and the largest single allocation on "
                f"{self.info.name} is {show_size(self.max_allocation)}.\n"
                "Cut it into several arrays.",
                needed=size,
                limit=self.max_allocation,
            )

    async def reserve(self, claim: Claim, on_wait: Callable[[], None] = lambda: None) -> None:
        """Wait until the claim is granted. Call `give_back` afterwards, whatever happens."""
        settled = self._waiting[claim] = asyncio.get_running_loop().create_future()
        self.ledger.add(claim)
        self._settle()
        if not settled.done():
            on_wait()
        if refusal := await settled:
            raise refusal

    def give_back(self, claim: Claim) -> None:
        self._waiting.pop(claim, None)
        self.ledger.remove(claim)
        self._settle()

    async def close(self) -> None:
        for task in (self._spare, *self._seats.values()):
            if task:
                task.cancel()
        workers = [worker for worker in self._workers if worker.child.pid]
        for worker in workers:
            worker.kill(Error(Reason.UNAVAILABLE, "The daemon is shutting down."))
        await asyncio.gather(*(worker.child.ended for worker in workers))

    def _settle(self) -> None:
        for claim, refusal in self.ledger.settle():
            if not (settled := self._waiting.pop(claim)).done():
                settled.set_result(refusal)

    async def _new_seat(self, user: str) -> Seat | Error:
        spare, self._spare = self._spare, None
        worker = await spare if spare else None
        if not isinstance(worker, Worker) or not worker.alive:
            worker = await self._start_worker()
        if isinstance(worker, Error):
            return worker
        self.keep_spare()
        load_seconds = max(self._settings.compile_seconds, 30)
        return Seat(worker, Modules(worker, lambda: self._exclusive(user), load_seconds))

    @contextlib.asynccontextmanager
    async def _exclusive(self, user: str) -> AsyncIterator[None]:
        async with self._exclusion[user], self.turns.aside(user):
            yield

    async def _start_worker(self) -> Worker | Error:
        worker = Worker(Open(self.info, self._settings.slice_seconds, self.beat_seconds))
        self._workers.add(worker)
        worker.when_dead(lambda: self._workers.discard(worker))
        try:
            await worker.start()
        except Error as error:
            return error
        return worker
