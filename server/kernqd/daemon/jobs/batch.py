"""One batch of a job: what it holds, and the runs that it asks of the worker."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from kernq.errors import Error, Reason, at_step
from kernq.wire.units import show_size
from kernqd.core.ordering import Use
from kernqd.core.planning.request import Request
from kernqd.core.scheduling.claims import Claim
from kernqd.daemon.jobs.backing import Backing, at_risk, note_indirect_writes, pointed_at, unsaved
from kernqd.daemon.jobs.buffers import Buffer
from kernqd.daemon.jobs.planning import Plan
from kernqd.daemon.jobs.postmortem import blame_earlier, explain, explain_several, overrun
from kernqd.daemon.jobs.programs import Program
from kernqd.daemon.jobs.script import BoundLaunch
from kernqd.daemon.jobs.script_cache import Prepared
from kernqd.daemon.workers.modules import LoadedModule
from kernqd.daemon.workers.windows import Window
from kernqd.daemon.workers.worker import Worker
from kernqd.protocol import plan
from kernqd.protocol import work as m

_ATTEMPTS = 3
_MAX_OVERRUNS = 4
_ABSENT = m.Inline(0, 0, False, False, True)  # a tiled array, in another step than its own

_numbers = itertools.count(1)


@dataclass(slots=True)
class Run:
    """Steps that the worker takes at one go: all of a batch's, or those of one tile."""

    start: m.Start
    first: int  # among the batch's steps
    before: float  # how much of the batch is done before it, and after it
    after: float
    final: bool


@dataclass(frozen=True, slots=True)
class Numbering:
    """How errors count a batch's steps. A queue's go on from one batch to the next."""

    before: int
    steps: int | None  # in the whole job; None for a queue

    def name(self, error: Error, first: int, last: int | None = None) -> Error:
        return at_step(error, self.before + first, self.steps, self.before + (last or first))


class Batch:
    """Holds a batch's programs and buffers, and its place in their order, until `close`."""

    def __init__(
        self,
        prepared: Prepared,
        request: Request,
        window: Window | None,
        numbering: Numbering,
        use: Use | None = None,
        refusal: Error | None = None,
    ) -> None:
        """A job that an earlier daemon left comes with its place, as a `use`."""
        self.prepared, self.script = prepared, prepared.script
        self.request, self.window, self.numbering = request, window, numbering
        self.order = request.order
        self.weight = self.script.footprint + 8 * len(self.order) + len(request.scalars)
        self.weight += len(request.message) + (0 if window else self.script.upload_bytes)
        self.worker: Worker
        self.plan: Plan
        self.claim: Claim | None = None
        self.pinned: list[LoadedModule] = []
        self._room: Claim | None = None  # for paused groups
        self.room_in_claim = 0  # bytes for them that idle buffers had to give up
        self.arrays: dict[int, Buffer] = {}  # those that are neither inline nor tiled
        self.tiles: list[Buffer] = []
        self.results: dict[int, bytes] = {}
        self.refusal = refusal
        """Why it fails once its steps have run, if it has been cut short."""
        self.state = 0
        """The handle of a saved run, from which its next run goes on."""
        self.began = False
        self._attempts = 1
        self._held: list[Program | Buffer] = []
        self._let_go = False
        script = self.script
        self.use = use or Use({} if request.dry_run else script.timelines)
        self.tenant = script.tenant
        if request.detach and not script.timelines:
            self.tenant = script.device.apart(script.tenant, script.size)
        script.device.hold(self.tenant)
        wanted: list[Program | Buffer] = [*script.programs.values(), *script.buffers]
        try:
            for held in wanted:
                held.hold()
                self._held.append(held)
        except Error:
            self.let_go()
            raise
        for program in script.programs.values():
            if program.stateful:
                program.home, program.uses = script.device, program.uses + 1

    def stage_at_once(self) -> bool:
        """Make it ready to run, if that takes no wait. So it is with most."""
        script, made, device = self.script, self.prepared.plan, self.script.device
        if not (made and script.all_inline and self.use.ready) or made.refusals:
            return False
        if self.request.detach or not (lease := device.living_lease(script.tenant)):
            return False
        if made.room_bytes and made.room_bytes > device.ledger.free:  # Buffers may give way.
            return False
        if self.window and not lease.worker.memory.has_mapped(self.window):
            return False
        for slot, buffer in enumerate(script.buffers, len(script.arrays)):
            if buffer.backing and not buffer.backing.is_ready(slot in script.written):
                return False
        if unsaved and self.endangered(lease.worker, is_repeat=True):
            return False
        if not lease.modules.pin_again(made.modules):
            return False
        self.worker, self.plan, self.pinned = lease.worker, made, made.modules
        if script.needs_claim:
            claim = script.claim(script.size)
            if not device.memory.reserve_now(claim):
                self.unstage()
                return False
            self.claim = claim
        return True

    def endangered(self, worker: Worker, is_repeat: bool) -> list[Backing]:
        """List the kept buffers that it does not use, and whose changes its crash would lose."""
        script = self.script
        return at_risk(worker, script.buffers, script.holdings, is_repeat) if script.entries else []

    def may_start_again(self, error: Error) -> bool:
        """Another job has killed the worker. Tell whether this one had nothing there to lose."""
        invested = self.began or self.arrays or self.tiles or self.script.timelines
        self._attempts += 1
        return error.reason is Reason.BUFFER_LOST and not invested and self._attempts <= _ATTEMPTS

    def steps_run(self, first: int, stop: int) -> Run:
        total = max(1, len(self.order))
        start = self._start(self.plan.steps, self.order[first:stop], first, {})
        return Run(start, first, first / total, stop / total, stop == len(self.order))

    def tile_run(
        self, number: int, step: plan.Launch, tile: Mapping[int, Buffer], part: tuple[float, float]
    ) -> Run:
        """`part` is how much of step `number` is done before this tile and after it."""
        before, after = ((number + share) / len(self.order) for share in part)
        start = self._start([step], [0], number, tile)
        return Run(start, number, before, after, part[1] == 1 and number + 1 == len(self.order))

    def send(self, run: Run) -> None:
        if not self.worker.alive:
            raise self.worker.lost("The job's arrays and progress were")
        for buffer in self.script.buffers:
            buffer.check_alive()
        if not self.window:
            for array, chunks in zip(self.script.uploads, self.request.data, strict=True):
                self.worker.memory.put_inline(array.offset, chunks)
        self.began = True
        self.worker.send(run.start)

    def take_results(self) -> None:
        """Copy them out of the shared memory, before the next run writes over them."""
        for slot, array in () if self.window else self.script.inline.items():
            if array.download:
                self.results[slot] = self.worker.memory.get_inline(array.offset, array.size)

    def overruns(self, finished: m.Finished) -> list[str]:
        """Put into words the writes that fell just outside an array."""
        warnings = []
        for slot, offset in itertools.islice(finished.overruns.items(), _MAX_OVERRUNS):
            if writers := list(self.script.writers.get(slot, {}).values()):
                warnings.append(overrun(writers, offset, self.script.size_of(slot)))
                self.worker.overran = writers[0][0].name
        return warnings

    def explain(self, run: Run, error: Error) -> Error:
        """Name the step, or the steps, that a run failed in."""
        steps, order = run.start.steps, run.start.order
        if not order or error.reason is Reason.CANCELLED:
            return error
        for program in self.script.programs.values():
            program.forget_lost_state()
        first, last = sorted(min(n, len(order) - 1) for n in self.worker.memory.position)
        # Only the last of the launches that were queued together can have had a loop.
        suspects = order[last if error.reason is Reason.WATCHDOG else first : last + 1]
        step, bound = steps[order[last]], self.script.steps[self.order[run.first + last]]
        if isinstance(step, plan.Launch) and isinstance(bound, BoundLaunch):
            launches = [s for n in suspects if isinstance(s := steps[n], plan.Launch)]
            named = [(self.script.entries[launch.kernel].kernel, launch) for launch in launches]
            if error.reason is Reason.KERNEL_FAULT and len({each.name for each, _ in named}) > 1:
                error = explain_several(error, named)
            else:
                kernel, why = (
                    self.script.entries[bound.entry].kernel,
                    self._why_no_pause(bound, run),
                )
                error = explain(error, kernel, step, bound.launch, why)
            after_steps = first > 0 and bool(self.script.watched)
            error = blame_earlier(error, self.worker.overran, after_steps)
        return self.numbering.name(error, run.first + last + 1 - len(suspects), run.first + last)

    def unstage(self) -> None:
        """Give back what staging took."""
        for module in self.pinned:
            module.pins -= 1
        self.pinned, self.room_in_claim = [], 0
        claim, self.claim, memory = self.claim, None, self.script.device.memory
        if self._room:
            memory.give_back(self._room)
            self._room = None
        buffers = [*self.arrays.values(), *self.tiles]
        for buffer in buffers:
            buffer.drop()
        if self.state:
            self.worker.memory.free(self.state)
            self.state = 0
        if buffers:
            self.arrays, self.tiles = {}, []
        if claim and buffers:
            self.worker.memory.flush().add_done_callback(lambda _: memory.give_back(claim))
        elif claim:
            memory.give_back(claim)

    def let_go(self, failed_job: str = "") -> None:
        """Let later work at its buffers. Its own arrays stay until `close`.

        That work is told of a `failed_job`.
        """
        if not self._let_go:
            self._let_go = True
            if pointed_at and self.began and self.script.follows_pointers:
                note_indirect_writes(self.worker)
            self.use.end(failed_job)
            for held in self._held:
                held.let_go()
            self.script.device.let_go(self.tenant)

    def close(self) -> None:
        self.unstage()
        self.let_go()
        self.request.data.clear()  # The next job can then use the same pages.

    def _start(
        self, steps: list[plan.Step], order: list[int], first: int, tile: Mapping[int, Buffer]
    ) -> m.Start:
        script, scalars = self.script, self.request.scalars
        slots: list[m.Inline | int] = []
        for slot in range(len(script.arrays)):
            buffer = self.arrays.get(slot) or tile.get(slot)
            slots.append(buffer.handle if buffer else script.inline.get(slot, _ABSENT))
        slots += [buffer.handle for buffer in script.buffers]
        if first:
            scalars = scalars[sum(script.scalar_bytes[n] for n in self.order[:first]) :]
        return m.Start(
            next(_numbers),
            self.plan.kernels,
            tuple(slots),
            steps,
            order,
            scalars,
            self.window.number if self.window else 0,
            script.watched,
            script.device.watchdog_seconds,
            self.plan.room_bytes and self._claim_room(),
            self.state,
        )

    def _claim_room(self) -> int:
        """A job waits for no other to get this. With too little of it, its kernels do not pause."""
        if not self._room:
            device, user = self.script.device, self.script.user
            lacking = self.plan.room_bytes - self.room_in_claim
            self._room = Claim(user.key, lacking, device.quota(user), lasting=False)
            device.memory.reserve_some(self._room)
        return self.room_in_claim + self._room.size

    def _why_no_pause(self, launch: BoundLaunch, run: Run) -> str:
        module, symbol = (
            self.plan.modules[launch.entry],
            self.script.entries[launch.entry].kernel.symbol,
        )
        if symbol in module.frames and run.start.room_bytes < self.plan.room_bytes:
            needed, free = show_size(self.plan.room_bytes), show_size(run.start.room_bytes)
            return f"that takes up to {needed} of device memory, and you had {free} free"
        return module.why_no_pause.get(symbol, "")
