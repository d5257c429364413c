"""Plans an admitted job's steps, once its kernels are built and their limits are known."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from kernq._units import counted
from kernq.errors import Error, Reason, at_step
from kernqd.jobs.admission import Admission, BoundLaunch, in_batches
from kernqd.planning import plan
from kernqd.planning.geometry import Planner, in_own_order
from kernqd.planning.request import Local
from kernqd.planning.tiles import Tiling
from kernqd.workers.modules import Module

_MAX_NOTES = 20


@dataclass(slots=True)
class Plan:
    steps: list[plan.Step] = field(default_factory=list)
    tilings: dict[int, Tiling] = field(default_factory=dict)  # by step
    notes: dict[str, None] = field(default_factory=dict)
    local_size: tuple[int, ...] = ()  # of the last launch


async def make_plan(job: Admission, modules: Sequence[Module]) -> Plan:
    planners = [
        Planner(
            entry.kernel,
            module.limits[entry.kernel.symbol],
            job.device.info,
            entry.kernel.unsplittable or module.why_whole,
        )
        for module, entry in zip(modules, job.entries, strict=True)
    ]
    made = Plan(notes=dict.fromkeys(job.notes()))
    geometries: dict[object, plan.Geometry] = {}  # Long lists repeat themselves.
    async for number, step in in_batches(job.steps):
        if not isinstance(step, BoundLaunch):
            made.steps.append(step)
            continue
        launch, entry = step.launch, job.entries[step.entry]
        local = tuple([argument for argument in launch.arguments if isinstance(argument, Local)])
        key = (
            step.entry,
            launch.global_size,
            launch.local_size,
            launch.shared_bytes,
            launch.whole,
            local,
        )
        try:
            if (geometry := geometries.get(key)) is None:
                geometry, notes = planners[step.entry].plan(launch)
                geometries[key] = geometry
                if len(made.notes) < _MAX_NOTES:
                    made.notes |= dict.fromkeys(notes)
            if step.tiled:
                tiling = made.tilings[number] = _tiling(job, step, geometry)
                tiles = counted(tiling.count, "tile")
                made.notes[f"Kernel '{entry.kernel.name}' streamed its arrays in {tiles}."] = None
        except Error as error:
            raise at_step(error, number, len(job.steps)) from None
        made.local_size = in_own_order(entry.kernel, geometry.local_size, geometry.dimensions)
        made.steps.append(
            plan.Launch(step.entry, step.arguments, geometry, launch.clear, entry.virtual)
        )
    return made


def _tiling(job: Admission, step: BoundLaunch, geometry: plan.Geometry) -> Tiling:
    if geometry.whole:
        raise Error(
            Reason.UNSUPPORTED,
            f"Kernel '{job.entries[step.entry].kernel.name}' must run whole, so its arrays cannot "
            "be tiled.\nLet it be split, or drop tiled=True.",
        )
    room = job.device.ledger.room(job.user.key, job.device.quota(job.user)) - job.size
    return Tiling(geometry, {slot: job.request.arrays[slot] for slot in step.tiled}, room)
