"""The waits around a batch's runs: for builds, earlier jobs and memory, and for its arrays."""

from __future__ import annotations

import itertools
from collections.abc import Awaitable, Callable, Mapping
from functools import partial

from kernq.errors import Error, Reason
from kernq.wire.units import show_size
from kernqd.core.planning.request import Layout
from kernqd.daemon.jobs import events
from kernqd.daemon.jobs.batch import Batch, Run
from kernqd.daemon.jobs.buffers import Buffer, until_ready
from kernqd.daemon.jobs.exchange import Exchange, Extent, Transfer
from kernqd.daemon.jobs.job import Job
from kernqd.daemon.jobs.planning import make_plan
from kernqd.daemon.jobs.spool import Spool
from kernqd.daemon.jobs.streaming import stream
from kernqd.protocol import plan


class Staging:
    """Takes a batch that is not ready at once from its admission to its results."""

    def __init__(
        self,
        job: Job,
        batch: Batch,
        exchange: Exchange,
        spool: Spool | None,
        run: Callable[[Run], Awaitable[object]],
    ) -> None:
        self._job, self._batch, self._script = job, batch, batch.script
        self._exchange, self._spool, self._run = exchange, spool, run
        self._download: Transfer

    async def through_runs(self) -> None:
        batch = self._batch
        if self._spool:
            await self._spool.accept(self._exchange)
        await self._load()
        is_repeat = bool(batch.prepared.plan and batch.prepared.plan.modules == batch.pinned)
        if batch.request.dry_run:
            await self._plan()
            return
        await self._plan_and_wait()
        if self._script.is_write:
            await self._write()
            return
        await self._place_arrays()
        for backing in batch.endangered(batch.worker, is_repeat):
            await backing.try_to_save(wait=False)
        await self._run_steps()
        if batch.refusal:
            raise batch.refusal

    async def results(self, report: events.Report) -> events.Finished:
        batch = self._batch
        wanted = {i: b for i, b in batch.arrays.items() if self._script.arrays[i].download}
        if self._spool:
            return await self._spool.finish(report, wanted)
        self._download = self._exchange.offer(_whole(wanted))
        return events.Finished(report, batch.results, self._download.parts)

    async def until_fetched(self) -> None:
        if not self._spool and self._download.parts and not self._job.released:
            self._job.on_release = self._download.done.set
            await self._exchange.wait(self._download)

    async def _load(self) -> None:
        batch, device = self._batch, self._script.device
        lease = await device.lease(batch.tenant)
        batch.worker, batch.pinned = lease.worker, []
        for entry in self._script.entries:
            module = await entry.program.load(entry.kernel, entry.virtual, device, lease)
            batch.pinned.append(module)
        if batch.window:
            await batch.worker.memory.map(batch.window)

    async def _plan(self) -> None:
        """A job with a bad step runs none. A queue runs those before it."""
        batch, made = self._batch, self._batch.prepared.plan
        if not made or made.modules != batch.pinned or made.tilings or made.refusals:
            made = await make_plan(self._script, list(batch.pinned))
        batch.plan = batch.prepared.plan = made
        refused = (n for n, index in enumerate(batch.order) if index in made.refusals)
        if made.refusals and (first := next(refused, None)) is not None:
            batch.refusal = batch.numbering.name(made.refusals[batch.order[first]], first)
            if batch.numbering.steps is not None or not first:
                raise batch.refusal
            batch.order = batch.order[:first]

    async def _plan_and_wait(self) -> None:
        """Tiles are cut to the room that there is. If new buffers take some, cut them again."""
        while True:
            await self._plan()
            try:
                return await self._wait_for_room()
            except Error as error:
                if error.reason is not Reason.MEMORY_LIMIT or not self._batch.plan.tilings:
                    raise

    async def _wait_for_room(self) -> None:
        """Wait for earlier jobs first: one that held memory meanwhile could keep them from it."""
        job, batch, device = self._job, self._batch, self._script.device
        if not batch.use.ready:
            job.emit(events.Waiting("Earlier jobs use the same buffers."))
            await (self._spool.buffers.await_turn() if self._spool else until_ready(batch.use))
        await self._take_buffers()
        size = self._script.size + max([0, *(t.size for t in batch.plan.tilings.values())])
        claim = batch.claim = device.admit(self._script.claim(size))
        room = batch.plan.room_bytes
        if (more := device.ledger.room_beside(claim, room)) > device.ledger.room_beside(claim, 0):
            batch.room_in_claim = max(0, min(room, more))
            claim.size += batch.room_in_claim
        wanted, away = device.ledger.wanted(claim), device.ledger.away(claim)

        def tell_why() -> None:
            if away:
                why = "Its buffers are in host memory, and wait for room on the device."
            elif not wanted:
                why = "Its buffers are giving way to a job that has waited longer."
            else:
                fits = wanted <= device.ledger.room(claim.user, claim.quota)
                needed = (
                    f"{show_size(wanted)} of device memory that other {'jobs' if fits else 'users'}"
                )
                job.meter.note([f"The job waited for {needed} held."])
                why = f"It needs {needed} hold."
            job.emit(events.Waiting(why))

        await device.memory.reserve(claim, tell_why)
        job.meter.count_moves(claim.brought_back, claim.pushed_out)

    async def _take_buffers(self) -> None:
        if self._spool:
            await self._spool.buffers.take()
            return
        for slot, buffer in self._script.buffer_slots().items():
            if buffer.backing:
                await buffer.prepare(slot in self._script.written)

    async def _place_arrays(self) -> None:
        arrays, placed = self._script.arrays, self._batch.arrays
        for index, array in enumerate(arrays):
            if not (array.inline or array.tiled):
                placed[index] = await self._allocate(array.layout, zeros=not array.upload)
        inputs = {index: buffer for index, buffer in placed.items() if arrays[index].upload}
        if self._spool:
            await self._spool.load()
        elif inputs:
            await self._exchange.wait(self._exchange.ask(events.Upload, _whole(inputs)))

    async def _write(self) -> None:
        """Have the client write to a buffer, by a name that does not wait for this very batch."""
        (copy,), (buffer,) = self._script.steps, self._script.buffers
        assert isinstance(copy, plan.Copy)
        buffer.check_alive()
        alias = Buffer(buffer.device, buffer.worker, buffer.handle, buffer.layout)
        extent = Extent(0, 0, copy.target.size, alias, copy.target.offset)
        self._batch.began = True
        await self._exchange.wait(self._exchange.ask(events.Upload, [extent]))

    async def _allocate(self, layout: Layout, zeros: bool = True) -> Buffer:
        worker = self._batch.worker
        handle = await worker.memory.allocate(layout.size, zeros)
        return Buffer(self._script.device, worker, handle, layout)

    async def _run_steps(self) -> None:
        """Run each tiled step by itself, and all those between at one go."""
        batch, first, tilings = self._batch, 0, self._batch.plan.tilings
        for number, index in enumerate(batch.order if tilings else ()):
            if not (tiling := tilings.get(index)):
                continue
            if first < number:
                await self._run(batch.steps_run(first, number))
            sets: list[dict[int, Buffer]] = [{} for _ in range(tiling.sets)]
            for memory, (slot, room) in itertools.product(sets, tiling.rooms.items()):
                memory[slot] = await self._allocate(Layout("u", 1, (room,)))
                batch.tiles.append(memory[slot])
            launch = batch.plan.steps[index]
            assert isinstance(launch, plan.Launch)
            run_tile = partial(self._run_tile, number)
            await stream(launch, tiling, self._script.arrays, sets, self._exchange, run_tile)
            for buffer in batch.tiles:
                buffer.drop()
            first = number + 1
        if first < len(batch.order) or not first:
            await self._run(batch.steps_run(first, len(batch.order)))

    async def _run_tile(
        self, number: int, step: plan.Launch, tile: Mapping[int, Buffer], part: tuple[float, float]
    ) -> None:
        await self._run(self._batch.tile_run(number, step, tile, part))


def _whole(buffers: Mapping[int, Buffer]) -> list[Extent]:
    return [Extent(index, 0, buffer.layout.size, buffer) for index, buffer in buffers.items()]
