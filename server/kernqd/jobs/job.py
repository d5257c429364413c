"""The life of a job: admit, load, plan, wait, upload, run, report, release."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Callable
from time import monotonic

import structlog

from kernq._units import counted, show_size
from kernq.errors import Error, Reason
from kernqd.jobs import events
from kernqd.jobs.admission import Admitted, admit, at_step, in_batches
from kernqd.jobs.buffers import Access, Buffer
from kernqd.jobs.execution import Execution
from kernqd.jobs.holdings import Holdings
from kernqd.jobs.postmortem import explain
from kernqd.planning.geometry import Planner
from kernqd.planning.plan import Step
from kernqd.planning.request import JobRequest, Slot
from kernqd.settings import Settings
from kernqd.workers import messages as m
from kernqd.workers.device import Seat
from kernqd.workers.modules import Module

STALL_SECONDS = 60.0
"""How long a job's arrays may wait on the device for a client that moves no data."""

_ATTEMPTS = 3
_MAX_NOTES = 20
_INFORMAL = (events.Queued, events.Waiting, events.Started, events.Progress)

_numbers = itertools.count(1)
log = structlog.get_logger()


class Job:
    def __init__(self, id: str, holdings: Holdings, on_event: Callable[[Job], None]) -> None:
        self.id, self.user = id, holdings.user
        self.events = events.EventLog()
        self.ended = False
        self._holdings, self._on_event = holdings, on_event
        self._accepted = monotonic()
        self._quiet = False
        self._task: asyncio.Task[None] | None = None
        self._execution: Execution | None = None
        self._stopping: Error | None = None
        self._uploaded = asyncio.Event()
        self._released = asyncio.Event()
        self._arrays: dict[int, Buffer] = {}
        self._notes: dict[str, None] = {}
        self._where: dict[str, str] = {}

    def start(self, request: JobRequest, settings: Settings) -> None:
        most = self.user.quotas.max_queued_jobs
        if self.user.unfinished_jobs > most:
            message = (
                f"You have {counted(most, 'job')} waiting, which is all that max_queued_jobs "
                "allows.\nWait for one to end, or send many launches as the steps of one job."
            )
            self.end(Error(Reason.QUEUE_FULL, message, limit=most))
            return
        self._quiet = request.quiet
        self.user.unfinished_jobs += 1
        self._task = asyncio.create_task(self._live(request, settings))
        self._task.add_done_callback(self._on_done)

    def stop(self, error: Error) -> None:
        if self.ended or self._stopping:
            return
        self._stopping = error
        if self._execution and self._execution.on_device:
            self._execution.stop(error)
        elif self._task:
            self._task.cancel()

    def uploaded(self) -> None:
        self._uploaded.set()

    def release(self) -> None:
        """The client has its results, or will never fetch them."""
        self._released.set()

    def end(self, outcome: events.Finished | Error) -> None:
        if self.ended:
            return
        self.ended = True
        if self._task:
            self.user.unfinished_jobs -= 1
        self._emit(outcome)
        log.info(
            "job ended",
            job=self.id,
            user=self.user.name,
            result=outcome.reason if isinstance(outcome, Error) else "ok",
            seconds=round(monotonic() - self._accepted, 6),
            device_seconds=round(self._execution.ticket.charged, 6) if self._execution else 0,
            **self._where,
        )

    def _emit(self, event: events.Event) -> None:
        if not (self._quiet and isinstance(event, _INFORMAL)):
            self.events.append(event)
            self._on_event(self)

    def _on_done(self, task: asyncio.Task[None]) -> None:
        error = self._stopping if task.cancelled() else task.exception()
        if error and not isinstance(error, Error):
            log.error("job broke", job=self.id, exc_info=error)
            error = Error(Reason.INTERNAL, "The daemon met a bug of its own. Its log has more.")
        if error:
            self.end(error.with_traceback(None))

    async def _live(self, request: JobRequest, settings: Settings) -> None:
        job = await admit(request, self._holdings)
        device = job.device
        self._where = {"device": device.info.id, "kernel": job.describe(0) if job.steps else ""}
        with contextlib.ExitStack() as until_released:
            until_released.callback(self._free_arrays, job)
            with contextlib.ExitStack() as until_ended:
                accesses = self._take_hold(job, len(request.arrays), until_ended)
                self._emit(events.Queued(device.info.id))
                finished = await self._run_on_a_living_worker(request, job, accesses, settings)
            self._emit(events.Progress(1.0))
            self.end(finished)
            if finished.buffers:
                await self._wait_for_client(self._released, "fetch")

    def _take_hold(self, job: Admitted, first: int, stack: contextlib.ExitStack) -> list[Access]:
        """Keep what the job uses from being dropped, and get in line for its buffers."""

        def leave_device() -> None:
            job.device.jobs -= 1

        job.device.jobs += 1
        stack.callback(leave_device)
        for program, _ in job.kernels:
            program.hold()
            stack.callback(program.let_go)
            if program.stateful:
                program.home = job.device
        accesses = []
        for slot, buffer in enumerate(job.buffers, first):
            accesses.append(buffer.open(writes=slot in job.written))
            stack.callback(buffer.close, accesses[-1])
        return accesses

    async def _run_on_a_living_worker(
        self, request: JobRequest, job: Admitted, accesses: list[Access], settings: Settings
    ) -> events.Finished:
        """If another job kills the worker before this one has put anything there, start again."""
        for attempts_left in reversed(range(_ATTEMPTS)):
            seat = await job.device.seat(self.user)
            modules: list[Module] = []
            try:
                for program, kernel in job.kernels:
                    modules.append(await program.load(kernel, job.device, seat))
                steps = await self._plan(job, modules)
                await self._wait_for_room(job, accesses)
                slots = await self._place_arrays(request, job, seat)
                names = [
                    (module.key, k.symbol)
                    for module, (_, k) in zip(modules, job.kernels, strict=True)
                ]
                start = m.Start(next(_numbers), tuple(names), slots, steps)
                return await self._execute(request, job, seat, start, settings)
            except Error as error:
                began = self._execution is not None and self._execution.began is not None
                invested = began or self._arrays or job.buffers
                if error.reason is not Reason.BUFFER_LOST or invested or not attempts_left:
                    raise
                if any(program.stateful for program, _ in job.kernels):
                    raise
                job.device.give_back(job.claim)
            finally:
                for module in modules:
                    module.pins -= 1
        raise AssertionError("the last attempt returns or raises")

    async def _plan(self, job: Admitted, modules: list[Module]) -> tuple[Step, ...]:
        planners = [
            Planner(
                kernel,
                module.limits[kernel.symbol],
                job.device.info,
                kernel.unsplittable or module.why_whole,
            )
            for module, (_, kernel) in zip(modules, job.kernels, strict=True)
        ]
        steps = []
        async for number, step in in_batches(job.steps):
            try:
                geometry, notes = planners[step.kernel].plan(step.launch)
            except Error as error:
                raise at_step(error, number, len(job.steps)) from None
            if notes and len(self._notes) < _MAX_NOTES:
                self._notes |= dict.fromkeys(notes)
            clear = [a.index for a in step.launch.arguments if isinstance(a, Slot) and a.clear]
            steps.append(Step(step.kernel, step.arguments, geometry, tuple(clear)))
        return tuple(steps)

    async def _wait_for_room(self, job: Admitted, accesses: list[Access]) -> None:
        """Wait for earlier jobs first: one that held memory meanwhile could keep them from it."""
        if any(not earlier.ended.is_set() for access in accesses for earlier in access.after):
            self._emit(events.Waiting("Earlier jobs use the same buffers."))
        for access in accesses:
            await access.wait()
            access.buffer.check_alive()

        def tell_why() -> None:
            needed = show_size(job.claim.size)
            self._emit(events.Waiting(f"It needs {needed} of device memory that other jobs hold."))

        await job.device.reserve(job.claim, tell_why)

    async def _place_arrays(
        self, request: JobRequest, job: Admitted, seat: Seat
    ) -> tuple[m.Inline | int, ...]:
        slots: list[m.Inline | int] = []
        uploads = {}
        for index, array in enumerate(request.arrays):
            if array.inline:
                slots.append(m.Inline(array.layout.size, array.data, array.download))
                continue
            handle = await seat.worker.memory.allocate(array.layout.size)
            buffer = self._arrays[index] = Buffer(
                job.device, seat.worker, handle, array.layout, None
            )
            self._holdings.buffers[self._array_id(index)] = buffer
            slots.append(handle)
            if array.upload:
                uploads[index] = self._array_id(index)
        if uploads:
            self._emit(events.Upload(uploads))
            await self._wait_for_client(self._uploaded, "upload")
        # The worker finds them by their handles, so the client may no longer take them away.
        for index in self._arrays:
            self._holdings.buffers.pop(self._array_id(index), None)
            self._arrays[index].check_alive()
        return (*slots, *(buffer.handle for buffer in job.buffers))

    async def _execute(
        self, request: JobRequest, job: Admitted, seat: Seat, start: m.Start, settings: Settings
    ) -> events.Finished:
        most = self.user.quotas.job_seconds
        execution = self._execution = Execution(
            self.user,
            job.device,
            seat.worker,
            time_limit=min(request.time_limit or most, most),
            watchdog_seconds=settings.watchdog_seconds,
            emit=self._emit,
        )
        try:
            result = await execution.run(start)
        except Error as error:
            if execution.began is None or not job.steps or error.reason is Reason.CANCELLED:
                raise
            for program, _ in job.kernels:
                program.forget_lost_state()
            step = min(execution.step, len(job.steps) - 1)
            kernel = job.kernels[job.steps[step].kernel][1]
            explained = explain(error, kernel, start.steps[step].geometry)
            raise at_step(explained, step, len(job.steps)) from None

        last = start.steps[-1].geometry if start.steps else None
        # Where it overlapped another user's job, only its share of the time counts.
        share = min(1.0, execution.ticket.charged / execution.wall_seconds)
        report = events.Report(
            slices=result.slices,
            longest_slice_seconds=result.longest_slice_seconds,
            device_seconds=result.busy_seconds * share,
            queue_seconds=(execution.began or 0) - self._accepted,
            local_size=last.local_size[: last.dimensions] if last else (),
            notes=[*self._notes, *execution.notes],
            device=job.device.info.id,
        )
        wanted = {i: self._array_id(i) for i in self._arrays if request.arrays[i].download}
        self._holdings.buffers |= {id: self._arrays[index] for index, id in wanted.items()}
        return events.Finished(report, result.arrays, wanted)

    async def _wait_for_client(self, done: asyncio.Event, verb: str) -> None:
        since = monotonic()
        while not done.is_set():
            touched = max(since, *(buffer.touched for buffer in self._arrays.values()))
            if (left := touched + STALL_SECONDS - monotonic()) <= 0:
                raise Error(
                    Reason.CANCELLED,
                    f"The client did not {verb} the job's arrays for {STALL_SECONDS:g} s.",
                )
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(done.wait(), left)

    def _free_arrays(self, job: Admitted) -> None:
        for index, buffer in self._arrays.items():
            self._holdings.buffers.pop(self._array_id(index), None)
            buffer.drop()
        if self._arrays:
            memory = next(iter(self._arrays.values())).worker.memory
            memory.flush().add_done_callback(lambda _: job.device.give_back(job.claim))
        else:
            job.device.give_back(job.claim)

    def _array_id(self, index: int) -> str:
        return f"{self.id}/{index}"
