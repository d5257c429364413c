"""Drives one job's machine: tells it what has happened, and does what it says."""

from __future__ import annotations

import asyncio
import math
from collections import deque
from collections.abc import Callable
from functools import cached_property, partial
from time import monotonic
from typing import Any

import structlog

from kernq.errors import Error, Reason
from kernqd.core import machine
from kernqd.core.machine import Action, JobMachine, State
from kernqd.daemon.jobs import events
from kernqd.daemon.jobs.batch import Batch, Run
from kernqd.daemon.jobs.exchange import Exchange
from kernqd.daemon.jobs.holdings import Holdings
from kernqd.daemon.jobs.job import Job
from kernqd.daemon.jobs.output import Output
from kernqd.daemon.jobs.progress import ProgressReporter
from kernqd.daemon.jobs.spool import Spool
from kernqd.daemon.jobs.staging import Staging
from kernqd.daemon.workers.turns import TICK_SECONDS
from kernqd.protocol import work as m
from kernqd.protocol.framing import Failed
from kernqd.settings import Settings

log = structlog.get_logger()

# One job's action is often another's event, as when a turn passes on. They all queue here, so that
# no machine is ever entered twice.
_inbox: deque[tuple[Runner, machine.Event]] = deque()


class Runner:
    def __init__(
        self, job: Job, holdings: Holdings, first: Batch, spool: Spool | None, settings: Settings
    ) -> None:
        """Nothing happens until the `first` batch is submitted."""
        self.job, self.device, self._batch = job, first.script.device, first
        self.batches: deque[Batch | Error] = deque()
        """Those that are not complete. One that was refused fails the job in its turn."""
        self.submitted = self.steps = 0
        self.closed = False
        """Its last batch has come."""
        self._holdings, self._spool, self._settings = holdings, spool, settings
        self._meter, self._ticket = job.meter, job.meter.ticket
        most, asked = job.user.quotas.job_seconds, first.request.time_limit or math.inf
        self._capped = (left := asked - first.request.spent) >= most
        self._time_limit = most if self._capped else asked
        silence = settings.watchdog_seconds + self.device.beat_seconds
        self._machine = JobMachine(min(left, most), silence, self._out_of_time)
        self._run: Run
        self._task: asyncio.Task[None] | None = None
        self._run_done: asyncio.Future[None] | None = None
        self._finished: m.Finished | None = None
        self._outcome: events.Finished
        self._output: Output | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._turn: tuple[float, float] | None = None  # when it began, and the charge then
        self._first_turn = self._abandoned = False
        self._saving: asyncio.Task[None] | None = None
        job.on_stop = self._on_stop
        if spool:
            job.on_suspend = self._on_suspend

    @property
    def idle(self) -> bool:
        return self._machine.state is State.IDLE

    def submit(self, batch: Batch | Error, last: bool) -> None:
        self.batches.append(batch)
        self.submitted += 1
        self.steps += len(batch.order) if isinstance(batch, Batch) else 0
        self.closed = last
        self._post(machine.Submitted(last))

    # What the scheduler and the worker tell it.

    def on_granted(self) -> None:
        self._post(machine.Granted(self._ticket.charged))

    def on_recalled(self) -> None:
        self._post(machine.Recalled())

    def on_tick(self) -> None:
        if self._turn:
            self._post(machine.Tick(charged := self.device.turns.charged(self._ticket)))
            self._set_timer(charged)
            if self._spool and self._spool.is_due(self._settings.checkpoint_seconds):
                self._post(machine.Save())

    def on_reply(self, reply: m.RunReply) -> None:
        if isinstance(reply, m.Finished):
            self._finished = reply
            self._batch.take_results()
            self._post(machine.Finished())
        elif isinstance(reply, m.Paused):
            self._advance(reply.fraction, reply.group_seconds)
            self._post(machine.Paused())
        elif isinstance(reply, m.Beat):
            if self._output:
                self._output.flush()
            self._advance(reply.fraction, reply.group_seconds)
            self._post(machine.Beat(self.device.turns.charged(self._ticket)))
        elif isinstance(reply, Failed):
            self.on_death(reply.error())

    def on_output(self, data: bytes) -> None:
        self._output = self._output or Output(self.job)
        self._output.add(data)

    def on_death(self, cause: Error) -> None:
        if self._may_go_back(cause):
            self._post(machine.Unharmed())
        else:
            self._post(machine.Failed(self._batch.explain(self._run, cause)))

    def _on_suspend(self) -> bool:
        if will := bool(self._spool and self._spool.can_resume):
            self._post(machine.Save(last=True))
        return will

    def _may_go_back(self, error: Error) -> bool:
        if not self._spool or self._machine.state is State.ENDED:
            return False
        worker = getattr(self._batch, "worker", None)
        culprit = worker and (worker.died_under or worker.listener)
        return self._spool.may_go_back(error, isinstance(culprit, Runner) and culprit is not self)

    def _on_stop(self, error: Error, abandoned: bool) -> None:
        self._abandoned |= abandoned
        self._post(machine.Stop(error, abandoned))

    def _on_error(self, error: BaseException) -> None:
        if not isinstance(error, Error):
            log.error("job broke", job=self.job.id, exc_info=error)
            error = Error(Reason.INTERNAL, "The daemon met a bug of its own. Its log has more.")
        batch = self.batches[0] if self.batches else None
        again = isinstance(batch, Batch) and (
            self._may_go_back(error) or (not self.job.detached and batch.may_start_again(error))
        )
        self._post(machine.Unharmed() if again else machine.Failed(error))

    def _post(self, event: machine.Event) -> None:
        _inbox.append((self, event))
        if len(_inbox) > 1:
            return
        while _inbox:
            runner, event = _inbox[0]
            try:
                for action in runner._machine.handle(event):
                    _ACTIONS[action](runner)
            except Exception as error:
                runner._on_error(error)
            finally:
                _inbox.popleft()

    # The machine's actions.

    def _stage(self) -> None:
        if isinstance(batch := self.batches[0], Error):
            raise batch
        self._batch, self.device = batch, batch.script.device
        # Like a new job, a new batch may be short, and so is tried at once.
        self._ticket.fresh = True
        if self._spool:
            self._output = None
            self._progress.forget_rate()
        else:
            self._meter.fraction = 0.0
        if self._task:
            self._task.cancel()
            self._task = self._run_done = None
        batch.unstage()
        if not (batch.order or batch.script.arrays or self._spool):
            self._store()
        elif not batch.request.dry_run and batch.stage_at_once():
            self._offer(batch.steps_run(0, len(batch.order)))
        else:
            exchange = Exchange(self.job, self._holdings)
            staging = Staging(self.job, batch, exchange, self._spool, self._run_and_wait)
            self._task = asyncio.create_task(self._stage_slowly(staging))
            self._task.add_done_callback(partial(self._on_staging_done, batch, exchange))

    def _request_turn(self) -> None:
        self.device.turns.request(self._ticket, self.job.user.quotas.weight, self)

    def _start(self) -> None:
        self._batch.send(self._run)
        self._begin_turn(first=True)

    def _resume(self) -> None:
        if not (worker := self._batch.worker).alive:
            raise worker.lost("The job's arrays and progress were")
        worker.send(m.Resume(self._run.start.run))
        self._begin_turn(first=False)

    def _pause(self) -> None:
        self._batch.worker.send(m.Pause())

    def _kill(self) -> None:
        seconds = self._settings.watchdog_seconds
        message = f"A kernel ran for {seconds:g} s in one piece."
        self._batch.worker.kill(Error(Reason.WATCHDOG, message, seconds=seconds))

    def _leave_turn(self) -> None:
        turn, finished, self._turn, self._finished = self._turn, self._finished, None, None
        if not turn:
            self.device.turns.leave(self._ticket)
            return
        if self._timer:
            self._timer.cancel()
            self._timer = None
        worker = self._batch.worker
        worker.child.stdout.drain()
        worker.listener = None
        if self._output:
            self._output.flush()
        used = finished.busy_seconds if finished and self._first_turn else math.inf
        charged = self.device.turns.leave(self._ticket, used)
        self._meter.count_turn(monotonic() - turn[0], charged - turn[1])
        if finished:
            self._meter.count_run(finished)
            if finished.overruns:
                self._meter.warn(self._batch.overruns(finished))
            self._advance(1.0)

    def _drop(self) -> None:
        self._batch.worker.send(m.Drop(self._run.start.run))

    def _save(self) -> None:
        async def save(spool: Spool) -> None:
            try:
                await spool.checkpoint(self._run.start.run)
            except Exception as error:
                self._on_error(error)
            else:
                self._post(machine.Saved())

        assert self._spool
        self._saving = asyncio.create_task(save(self._spool))

    def _suspend(self) -> None:
        """It holds on to its buffers, which nothing else must see half-written."""
        assert self._spool
        if self._task:
            self._task.cancel()
        self._saving = asyncio.create_task(self._spool.suspend())

    def _proceed(self) -> None:
        if self._run_done:
            self._run_done.set_result(None)
            self._run_done = None
        else:
            self._store()

    def _acknowledge(self) -> None:
        number, outcome = self.submitted - len(self.batches), self._outcome
        self._complete(self.job.emit, events.Done(number, outcome.report, outcome.arrays))

    def _succeed(self) -> None:
        self.job.emit(events.Progress(1.0))
        self._complete(self.job.end, self._outcome)

    def _fail(self) -> None:
        assert self._machine.error
        staged = self._batch if self._task else None
        for task in filter(None, (self._task, self._saving)):
            task.cancel()
        if self._spool:
            self._spool.abandon()
        while self.batches:
            if isinstance(batch := self.batches.pop(), Batch):
                # A job that went with its client failed unseen, even if it had not begun.
                begun = batch.began or batch.numbering.before or self._abandoned
                batch.let_go(self.job.id if begun else "")
                if batch is not staged:
                    batch.close()
        self.job.end(self._machine.error)
        if self._spool and not staged:
            self._spool.tidy()

    # Their parts.

    async def _stage_slowly(self, staging: Staging) -> None:
        await staging.through_runs()
        if not self._spool:  # Until its results are safe, a detached job may have to go back.
            self._batch.let_go()
        self._outcome = await staging.results(self._report())
        self._post(machine.Stored())
        await staging.until_fetched()

    def _run_and_wait(self, run: Run) -> asyncio.Future[None]:
        done = self._run_done = asyncio.get_running_loop().create_future()
        self._offer(run)
        return done

    def _on_staging_done(self, batch: Batch, exchange: Exchange, task: asyncio.Task[None]) -> None:
        """A task holds its batch's arrays until it has really stopped."""
        exchange.close()
        error = None if task.cancelled() else task.exception()
        if task is self._task:
            self._task = self._run_done = None
            if error:
                self._on_error(error)
        if batch not in self.batches:
            batch.close()
        if self._spool and self._machine.state is State.ENDED:
            self._spool.tidy()

    def _offer(self, run: Run) -> None:
        self._run, self.job.device = run, self.device.info.id
        self._post(machine.Staged(run.final))

    def _store(self) -> None:
        self._outcome = events.Finished(self._report(), self._batch.results)
        self._post(machine.Stored())

    def _complete(self, tell: Callable[[Any], object], event: events.Event) -> None:
        """The client hears first, so that it works while the daemon tidies up."""
        self.batches.popleft()
        self.job.weigh(-self._batch.weight)
        tell(event)
        if self._task:
            self._task = None
        else:
            self._batch.close()

    def _report(self) -> events.Report:
        batch, meter = self._batch, self._meter
        if batch.order:
            meter.note(batch.plan.notes)
            if batch.script.warnings:
                meter.warn(batch.script.warnings)
            sizes = batch.plan.local_sizes
            launches = (sizes[index] for index in reversed(batch.order) if index in sizes)
            meter.local_size = next(launches, meter.local_size)
        for id in batch.use.damaged_by:
            text = f"It waited for job {id}, which failed, and may have left a buffer part-written."
            (meter.warn if self._spool else meter.note)([text])
        return meter.report(self.job.device)

    def _begin_turn(self, first: bool) -> None:
        now, charged = monotonic(), self._ticket.charged
        self._batch.worker.listener = self
        self._turn, self._first_turn = (now, charged), first
        self._set_timer(charged)
        if self._meter.began is None:
            self._meter.began = now
            self.job.emit(events.Started())

    def _set_timer(self, charged: float) -> None:
        """The scheduler's own ticks do, until a limit is nearer than the next of them."""
        if self._timer:
            self._timer.cancel()
        if self._turn and (wait := self._machine.patience(charged)) < TICK_SECONDS:
            self._timer = asyncio.get_running_loop().call_later(max(wait, 0.001), self.on_tick)

    def _advance(self, within: float, group_seconds: float = 0.0) -> None:
        run = self._run
        if self._meter.fraction < (fraction := run.before + within * (run.after - run.before)) < 1:
            charged = self.device.turns.charged(self._ticket)
            self._progress.advance(fraction, charged, self._batch.numbering)
        elif group_seconds:
            seconds = min(group_seconds, self.device.turns.charged(self._ticket))
            self._progress.tell_of_groups(seconds, self._settings.watchdog_seconds)

    def _out_of_time(self, charged: float) -> Error:
        return self._progress.out_of_time(charged, self._batch.numbering)

    @cached_property
    def _progress(self) -> ProgressReporter:
        return ProgressReporter(self.job, self._time_limit, self._capped)


_ACTIONS: dict[Action, Callable[[Runner], None]] = {
    Action.STAGE: Runner._stage,
    Action.REQUEST_TURN: Runner._request_turn,
    Action.START: Runner._start,
    Action.RESUME: Runner._resume,
    Action.PAUSE: Runner._pause,
    Action.KILL: Runner._kill,
    Action.LEAVE_TURN: Runner._leave_turn,
    Action.DROP: Runner._drop,
    Action.SAVE: Runner._save,
    Action.SUSPEND: Runner._suspend,
    Action.PROCEED: Runner._proceed,
    Action.ACKNOWLEDGE: Runner._acknowledge,
    Action.SUCCEED: Runner._succeed,
    Action.FAIL: Runner._fail,
}
