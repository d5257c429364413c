"""Plans a checked script's steps, once its kernels are built and their limits are known."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import prod

from kernq.errors import Error, Reason
from kernq.wire.units import counted
from kernqd.core.planning.arguments import view_of
from kernqd.core.planning.geometry import Planner, in_own_order
from kernqd.core.planning.request import LaunchRequest, Local
from kernqd.core.planning.tiles import Tiling, instead_of_tiles
from kernqd.daemon.jobs.pacing import paced
from kernqd.daemon.jobs.script import BoundLaunch, CheckedScript
from kernqd.daemon.workers.modules import LoadedModule
from kernqd.protocol import plan
from kernqd.protocol.addresses import EVERY_REAL
from kernqd.protocol.hardware import DeviceInfo
from kernqd.protocol.pausing import RoomLayout
from kernqd.protocol.signature import Signature

_ROOM_SHARE = 0.25  # of the memory at hand, for paused groups
_MAX_NOTES = 20
_MAX_GEOMETRIES = 64
_TILE_ROOM = 256 << 20  # Idle buffers give way to tiles only if there is less room than this.
_NOTHING = plan.Fill(plan.View(0, 0, 0), b"")


@dataclass(slots=True)
class Plan:
    """A script as its worker runs it. It holds for as long as the modules stay loaded."""

    modules: list[LoadedModule]
    kernels: tuple[tuple[str, str], ...]
    notes: dict[str, None]
    steps: list[plan.Step] = field(default_factory=list)
    # These three go by index into the steps.
    tilings: dict[int, Tiling] = field(default_factory=dict)
    local_sizes: dict[int, tuple[int, ...]] = field(default_factory=dict)
    refusals: dict[int, Error] = field(default_factory=dict)
    room_bytes: int = 0  # the most device memory that the paused groups of one step may take


async def make_plan(script: CheckedScript, modules: list[LoadedModule]) -> Plan:
    pairs = zip(modules, script.entries, strict=True)
    kernels = tuple((module.key, entry.kernel.symbol) for module, entry in pairs)
    fallbacks = (n for program in script.programs.values() for n in program.notes(script.device))
    made = Plan(modules, kernels, dict.fromkeys([*fallbacks, *script.notes()]))
    async for index, step in paced(script.steps):
        try:
            made.steps.append(
                _launch(script, made, index, step) if isinstance(step, BoundLaunch) else step
            )
        except Error as error:
            made.steps.append(_NOTHING)
            made.refusals[index] = error.with_traceback(None)
    return made


def _launch(script: CheckedScript, made: Plan, index: int, step: BoundLaunch) -> plan.Launch:
    launch, entry = step.launch, script.entries[step.entry]
    geometry, notes = _geometry(script, entry.kernel, made.modules[step.entry], launch)
    if notes and len(made.notes) < _MAX_NOTES:
        made.notes |= dict.fromkeys(notes)
    made.local_sizes[index] = in_own_order(entry.kernel, geometry.local_size, geometry.dimensions)
    placements = None
    if launch.untyped and entry.virtual:
        views = tuple((view_of(region), at) for region, at in launch.placements if at)
        checked = launch.checked or entry.program.checked
        placements = plan.Placements(views, launch.real if checked else EVERY_REAL)
    planned = plan.Launch(
        step.entry,
        step.arguments,
        geometry,
        launch.clear,
        entry.virtual,
        scalars=step.scalars,
        placements=placements,
        numbered=not launch.untyped,
    )
    room_bytes = _room_bytes(planned, entry.kernel, made.modules[step.entry], script.device.info)
    made.room_bytes = max(made.room_bytes, room_bytes)
    if step.tiled or launch.part:
        tiling = made.tilings[index] = _tiling(script, step, geometry, room_bytes)
        tiles = counted(tiling.count, "tile")
        made.notes[f"Kernel '{entry.kernel.name}' streamed its arrays in {tiles}."] = None
    return planned


def _room_bytes(
    step: plan.Launch, kernel: Signature, module: LoadedModule, device: DeviceInfo
) -> int:
    """Only the worker knows the size of a wave, so this goes by a bound on it."""
    shape, limits = step.geometry, module.limits[kernel.symbol]
    if shape.whole or not (frame := module.frames.get(kernel.symbol)):
        return 0
    size, local = prod(shape.local_size), limits.local_bytes + sum(step.local_sizes)
    # A unit has a little more local memory than one group may take.
    a_unit = min(limits.items_per_unit // size, 2 * device.local_memory // max(local, 1))
    wave, slot_bytes = (
        device.compute_units * max(a_unit, 1),
        frame.slot_bytes(size, step.local_sizes),
    )
    wanted = RoomLayout.ample(prod(shape.groups), wave, slot_bytes).size
    return min(wanted, device.max_allocation, int(device.memory * _ROOM_SHARE))


def _geometry(
    script: CheckedScript, kernel: Signature, module: LoadedModule, launch: LaunchRequest
) -> tuple[plan.Geometry, list[str]]:
    """Launches repeat themselves, within a job and from one to the next."""
    local = tuple([argument for argument in launch.arguments if type(argument) is Local])
    key = (
        kernel.name,
        launch.global_size,
        launch.local_size,
        launch.global_offset,
        launch.shared_bytes,
        launch.whole,
        launch.part and launch.part.local_size,
        local,
    )
    if (planned := module.geometries.get(key)) is None:
        planner = Planner(
            kernel, module.limits[kernel.symbol], script.device.info, module.why_whole
        )
        if len(module.geometries) >= _MAX_GEOMETRIES:
            module.geometries.clear()
        planned = module.geometries[key] = planner.plan(launch)
    return planned


def _tiling(
    script: CheckedScript, step: BoundLaunch, geometry: plan.Geometry, room_bytes: int
) -> Tiling:
    kernel, part = script.entries[step.entry].kernel, step.launch.part
    if geometry.whole:
        raise Error(
            Reason.UNSUPPORTED,
            f"Kernel '{kernel.name}' must run whole, so its arrays cannot be tiled.\n"
            f"Let it be split, or {instead_of_tiles(part)}.",
        )
    room = script.device.ledger.room_beside(script.claim(script.size), _TILE_ROOM)
    room -= min(room_bytes, int(room * _ROOM_SHARE))
    arrays = {slot: script.arrays[slot] for slot in step.tiled}
    cut_for = part.local_size[0 if kernel.slowest_first else -1] if part and part.local_size else 0
    return Tiling(geometry, arrays, room, part, cut_for)
