"""Starts one device's workers, keeps a spare, and knows whether the device is healthy."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

import structlog

from kernq.errors import Error, Reason
from kernqd.core.scheduling.claims import Claim
from kernqd.daemon.workers.allowance import Allowance
from kernqd.daemon.workers.worker import Worker
from kernqd.protocol.work import Open

CONTEXTS = ""
"""The name in the ledger for workers' contexts, which count against the device and no user."""

# A context took 525 MiB on an H200. Loaded code and kernels' stacks come on top.
_CONTEXT_BYTES = {"cuda": 640 << 20, "sycl": 256 << 20}
_SPARE_DELAY_SECONDS = 0.5
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 1.0, 60.0

log = structlog.get_logger()


class WorkerSupply:
    def __init__(self, config: Open, memory: Allowance, new_worker: Callable[[], Worker]) -> None:
        self._config, self._memory, self._new_worker = config, memory, new_worker
        self.context_bytes = _CONTEXT_BYTES[config.device.backend]
        self.trouble: Error | None = None
        """Why no worker can be started. It is being tried again, less and less often."""
        self.deaths = 0
        self._spare: asyncio.Future[Worker | Error] | None = None
        self._spare_claim = self._claim()
        self._recovery: asyncio.Task[None] | None = None
        self._closed = False
        self._contexts: dict[Worker, Claim] = {}

    def keep_spare(self) -> None:
        """Have a worker ready, if there is room, so that nobody waits for one to start."""
        if (
            not (self._spare or self.trouble or self._closed)
            and self._free_bytes() >= 2 * self.context_bytes
        ):
            self._spare_claim = self._claim()
            self._spare = asyncio.create_task(self._start(self._spare_claim))

    def adopt(self, worker: Worker) -> None:
        if worker.alive:
            self.drop_spare()
            self._spare, self._spare_claim = asyncio.Future(), self._contexts[worker]
            self._spare.set_result(worker)

    def drop_spare(self) -> None:
        spare, self._spare = self._spare, None
        if spare:
            self._memory.ledger.fade(self._spare_claim)
            if not spare.cancel() and isinstance(worker := spare.result(), Worker):
                self.retire(worker)

    async def take(self) -> Worker | Error:
        """Return a worker that has seen no user's code."""
        if self.trouble:
            return self.trouble
        spare, self._spare = self._spare, None
        worker = await spare if spare else await self._start(self._claim())
        if not isinstance(worker, Worker) or not worker.alive:
            worker = await self._start(self._claim())
        if isinstance(worker, Worker):
            # Starting another takes a core for a second, so this one's first job goes ahead.
            asyncio.get_running_loop().call_later(_SPARE_DELAY_SECONDS, self.keep_spare)
        elif worker.reason is Reason.UNAVAILABLE:
            self.fall_ill(worker)
        return worker

    def fall_ill(self, why: Error) -> None:
        if not self.trouble:
            log.error("device unhealthy", device=self._config.device.id, why=why.message)
            self.trouble, self._recovery = why, asyncio.create_task(self._recover())

    def retire(self, worker: Worker) -> None:
        """End a worker that holds nothing. Others may wait for its context's room."""
        if claim := self._contexts.get(worker):
            self._memory.ledger.fade(claim)
        worker.kill(Error(Reason.UNAVAILABLE, "It was idle, and gave up its room."))

    async def close(self) -> None:
        self._closed = True
        for task in (self._spare, self._recovery):
            if task:
                task.cancel()
        workers = [worker for worker in self._contexts if worker.child.pid]
        for worker in workers:
            worker.kill(Error(Reason.UNAVAILABLE, "The daemon is shutting down."))
        await asyncio.gather(*(worker.child.ended for worker in workers))

    def _free_bytes(self) -> int:
        return self._memory.ledger.capacity - self._memory.ledger.held.total()

    async def _recover(self) -> None:
        delay = _FIRST_RETRY_SECONDS
        while True:
            await asyncio.sleep(delay)
            if isinstance(worker := await self._start(self._claim()), Worker):
                self.trouble = None
                self.adopt(worker)
                log.info("device healthy", device=self._config.device.id)
                return
            delay = min(2 * delay, _LAST_RETRY_SECONDS)

    def _claim(self) -> Claim:
        return Claim(CONTEXTS, self.context_bytes, self._memory.ledger.capacity, lasting=True)

    async def _start(self, claim: Claim) -> Worker | Error:
        try:
            await self._memory.reserve(claim)
        except BaseException as failure:
            self._memory.give_back(claim)
            if not isinstance(failure, Error):
                raise
            return Error(
                Reason.MEMORY_LIMIT,
                f"{self._config.device.name} is so full of other users' buffers that there is no "
                "room for a context of yours.\nTry later, or ask the admin to set device_memory.",
                needed=claim.size,
            )
        worker = self._new_worker()
        self._contexts[worker] = claim
        worker.when_dead(lambda: self._on_death(worker))
        try:
            await worker.start()
        except Error as error:
            return error
        except asyncio.CancelledError:
            self.retire(worker)
            raise
        return worker

    def _on_death(self, worker: Worker) -> None:
        self.deaths += bool(worker.cause and worker.cause.reason is not Reason.UNAVAILABLE)
        self._memory.give_back(self._contexts.pop(worker))
