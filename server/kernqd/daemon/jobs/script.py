"""Checks a script as far as can be done before its kernels are built, and chooses its device."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import cast

from kernq.errors import Error, Reason, invalid
from kernq.wire.protocol import SCRIPT_INLINE_BYTES, WINDOW_BYTES, inline_offsets
from kernq.wire.units import show_size
from kernqd.core.ordering import Timeline
from kernqd.core.planning.arguments import (
    bind_arguments,
    bind_untyped,
    doubts,
    name_argument,
    view_of,
    visible,
)
from kernqd.core.planning.geometry import check_features
from kernqd.core.planning.request import (
    Argument,
    Copy,
    Fill,
    LaunchRequest,
    Region,
    Request,
    Script,
    Table,
    malformed,
)
from kernqd.core.planning.tiles import how_to_tile
from kernqd.core.scheduling.claims import Claim
from kernqd.daemon.jobs.buffers import Buffer
from kernqd.daemon.jobs.holdings import Holdings
from kernqd.daemon.jobs.pacing import paced
from kernqd.daemon.jobs.programs import Program
from kernqd.daemon.workers.device import Tenant
from kernqd.protocol import plan
from kernqd.protocol.signature import Signature
from kernqd.protocol.work import Inline

_MANY_ROWS = 1000
_UNCOUNTED = 2**-18  # of the memory that a user may have


class StepError(Error):
    """A step of a script is refused. Only a request can tell its place in the job."""

    def __init__(self, index: int, error: Error) -> None:
        super().__init__(error.reason, error.message, **error.details)
        self.index = index


@dataclass(slots=True)
class Entry:
    """A kernel of the script, built for real addresses or for virtual ones."""

    program: Program
    kernel: Signature
    virtual: bool


@dataclass(slots=True)
class BoundLaunch:
    launch: LaunchRequest
    entry: int
    arguments: tuple[plan.Bound, ...]
    scalars: tuple[int, ...]  # positions in `arguments`
    tiled: tuple[int, ...]  # slots


class CheckedScript:
    """All that can be worked out from a script alone. Any number of batches may share it."""

    def __init__(self, script: Script, holdings: Holdings) -> None:
        self.arrays, self.footprint, self.user = script.arrays, script.footprint, holdings.user
        self.holdings, self.tenant, self.buffer_ids = holdings, holdings.tenant, script.buffer_ids
        self.buffers: list[Buffer] = [holdings.buffer(id) for id in script.buffer_ids]
        ids = {step.program_id for step in script.steps if isinstance(step, LaunchRequest)}
        self.programs = {id: holdings.program(id) for id in ids}
        self.device = holdings.place(self.programs.values(), self.buffers)
        self.entries: list[Entry] = []
        self.steps: list[BoundLaunch | plan.Fill | plan.Copy] = []
        self.scalar_bytes: list[int] = []
        """How many each step takes from a request."""
        self.timelines: dict[Timeline, bool] = {}
        """Those of its buffers and variables, each with whether a step may write there."""
        self.size = sum(a.layout.size for a in self.arrays if not (a.tiled or a.on_host))
        inline = {slot: array for slot, array in enumerate(self.arrays) if array.inline}
        *offsets, self.inline_bytes = inline_offsets(a.layout.size for a in inline.values())
        self.inline = {
            slot: Inline(offset, array.layout.size, array.upload, array.download, array.on_host)
            for offset, (slot, array) in zip(offsets, inline.items(), strict=True)
        }
        self.uploads = [array for array in self.inline.values() if array.upload]
        self._upload_sizes = [array.size for array in self.uploads]
        self.upload_bytes = sum(self._upload_sizes)
        self.all_inline = len(inline) == len(self.arrays)
        self.is_write = any(array.on_host and not array.inline for array in self.arrays)
        """It is only a copy into a buffer, from an array that the client sends when asked."""
        self.warnings: dict[str, None] = {}
        self._script = script
        self._may_move = [buffer for buffer in self.buffers if buffer.movable or not buffer.placed]
        self._follows: Tenant | None = None
        self._sizes = [a.layout.size for a in self.arrays] + [b.layout.size for b in self.buffers]
        self.written: set[int] = set()
        """The slots that a step may write."""
        self.writers: dict[int, dict[tuple[str, int], tuple[Signature, int]]] = {}
        """For each slot, the kernels that may write it, each with the argument's position."""
        self._watched: set[int] = set()
        self.watched: tuple[int, ...] = ()
        """The slots that a kernel may write without checks, and so may overrun."""
        self._split = {n for n, size in enumerate(self._sizes) if self.device.must_split(size)}
        self._on_host = {slot for slot, array in enumerate(self.arrays) if array.on_host}
        self._tiled = {slot for slot, array in enumerate(self.arrays) if array.tiled}
        self._tiled_before: set[int] = set()
        self._tiled_steps: list[int] = []
        self._indices: dict[tuple[str, str, bool], int] = {}

    async def check(self) -> None:
        async for index, step in paced(self._script.steps):
            try:
                if isinstance(step, LaunchRequest):
                    self.steps.append(await self._launch(step))
                else:
                    self.steps.append(self._move(step))
                    self.scalar_bytes.append(0)
            except Error as error:
                raise StepError(index, error) from None
        if self._tiled != self._tiled_before:
            raise invalid("A tiled array must be an argument of a launch.")
        self.check_room()
        self.watched = tuple(self._watched)
        for program in self.programs.values():
            entries = [entry for entry in self.entries if entry.program is program]
            if program.stateful:
                self.timelines[program.timeline] = True
                virtual = program.settle_addressing(any(entry.virtual for entry in entries))
                for entry in entries:
                    entry.virtual = virtual
        for slot, buffer in enumerate(self.buffers, len(self.arrays)):
            writes = slot in self.written or buffer.is_variable
            self.timelines[buffer.timeline] = writes or self.timelines.get(buffer.timeline, False)
        self._trace_addresses()

    def claim(self, size: int) -> Claim:
        """Return a claim on `size` bytes for arrays, and on the buffers that it can reach."""
        quota = self.device.quota(self.user)
        needs = [buffer.movable for buffer in self._may_move if buffer.movable]
        return Claim(self.user.key, size, quota, False, needs, self._follows)

    @property
    def needs_claim(self) -> bool:
        """Arrays so small that a whole line of such jobs would not matter go uncounted."""
        return self.size > _UNCOUNTED * self.device.quota(self.user) or bool(
            self._may_move or self._follows
        )

    @property
    def uses_variables(self) -> bool:
        return any(entry.program.stateful and entry.kernel.uses_state for entry in self.entries)

    @property
    def follows_pointers(self) -> bool:
        return any(entry.kernel.follows_pointers for entry in self.entries)

    def buffer_slots(self) -> dict[int, Buffer]:
        return dict(enumerate(self.buffers, len(self.arrays)))

    def check_room(self) -> None:
        """Raise `MEMORY_LIMIT` if no wait would make its arrays fit."""
        try:
            self.device.admit(self.claim(self.size))
        except Error as error:
            raise self._too_large(error) from None

    def check_fit(self, request: Request) -> None:
        """Raise `INVALID_ARGUMENT` unless the request gives just what this script takes."""
        order = request.order
        if order and max(order) >= len(self.steps):
            raise malformed("its order names a step that the script does not have")
        given = [sum(map(len, chunks)) for chunks in request.data], len(request.scalars)
        taken = [] if request.window else self._upload_sizes
        if not request.dry_run and given != (taken, sum(map(self.scalar_bytes.__getitem__, order))):
            raise malformed("its data or its scalars do not fit the script")
        if self.inline_bytes > (most := WINDOW_BYTES if request.window else SCRIPT_INLINE_BYTES):
            raise malformed(f"it has more than {most} bytes inline")
        if self.inline and (self._tiled or request.detach):
            raise malformed("a job that is tiled or detached may have no inline arrays")
        if self.is_write:
            self._check_write(request)
        elif not request.last and (request.detach or not self.all_inline):
            raise malformed("a queue cannot be detached, and all its arrays must be inline")
        if self._tiled and request.detach:
            raise Error(
                Reason.UNSUPPORTED,
                "Tiled arrays stream from and to the client, so the job cannot be detached.",
            )
        if self._tiled and sorted(n for n in order if n in self._tiled_steps) != self._tiled_steps:
            raise invalid("A tiled array must belong to exactly one launch.")

    def is_current(self, holdings: Holdings) -> bool:
        """Tell whether checking it again would come to the same."""
        if len(holdings.devices) == 1:
            return True
        return holdings.place(self.programs.values(), self.buffers) is self.device

    def is_held_by(self, holdings: Holdings) -> bool:
        """Tell whether its ids still stand for what they did when it was checked."""
        buffers = [holdings.buffers.get(id) for id in self.buffer_ids]
        return buffers == self.buffers and self.programs.items() <= holdings.programs.items()

    def names(self, held: Buffer | Program) -> bool:
        return held in self.buffers or held in self.programs.values()

    def size_of(self, slot: int) -> int:
        return self._sizes[slot]

    def notes(self) -> list[str]:
        sizes, most = self._sizes, self.device.max_allocation
        streamed = self._tiled | self._on_host
        large = [size for slot, size in enumerate(sizes) if size > most and slot not in streamed]
        if not large:
            return []
        return [
            f"An array of {show_size(max(large))} was split over several allocations, because "
            f"max_allocation is {show_size(most)}."
        ]

    def _check_write(self, request: Request) -> None:
        match self.arrays, self.steps, request.order:
            case [array], [plan.Copy(source, target)], [0] if array.upload and not array.download:
                if (
                    source == plan.View(0, 0, array.layout.size)
                    and target.slot
                    and not request.detach
                ):
                    return
        raise malformed("an array on the host that is not inline must be its batch's one copy")

    async def _launch(self, launch: LaunchRequest) -> BoundLaunch:
        program = self.programs[launch.program_id]
        kernel = program.kernel(launch.kernel, self.device)
        check_features(kernel, self.device.info)
        bind = partial(bind_arguments, kernel, launch.arguments, len(self.arrays))
        if launch.untyped:
            bind = partial(bind_untyped, kernel, launch.arguments)
        if sum(len(a.rows) for a in launch.arguments if isinstance(a, Table)) > _MANY_ROWS:
            bound = await asyncio.to_thread(bind)
        else:
            bound = bind()
        if not launch.untyped:
            self.warnings |= dict.fromkeys(doubts(kernel, launch.arguments))
        slots: set[int] = set()
        written: set[int] = set()
        pairs = zip(visible(kernel), launch.arguments, strict=True)
        for position, (parameter, argument) in enumerate(pairs):
            named = {region.slot for region in _regions(argument)}
            slots |= named
            if parameter.writable or isinstance(argument, Table):
                written |= named
                for slot in named:
                    self.writers.setdefault(slot, {})[kernel.name, position] = (kernel, position)
        placed = {region.slot for region, _ in launch.placements}
        if launch.untyped and (slots & self._split or (slots | placed) & self._tiled):
            raise invalid("An untyped launch takes no tiled array, and a split one by placement.")
        self.written |= placed | set(launch.clear)
        if not self._on_host.isdisjoint(slots | placed):
            raise invalid("Only a copy can take an array that stays on the host.")
        tiled = slots & self._tiled
        if tiled & self._tiled_before:
            raise invalid("A tiled array may belong to one launch only.")
        self._tiled_before |= tiled
        self._tiled_steps += [len(self.steps)] * bool(tiled)
        virtual = program.checked or launch.checked or bool(tiled or slots & self._split)
        virtual |= any(address for _, address in launch.placements)
        self.written |= written
        self._watched |= set() if virtual or launch.untyped else written
        name = (launch.program_id, launch.kernel, virtual)
        if name not in self._indices:
            self._indices[name] = len(self.entries)
            self.entries.append(Entry(program, kernel, virtual))
        positions = [n for n, parameter in enumerate(kernel.parameters) if not parameter.derived]
        scalars = tuple(positions[argument] for argument in launch.scalars)
        self.scalar_bytes.append(sum(len(cast(bytes, bound[n])) for n in scalars))
        return BoundLaunch(launch, self._indices[name], bound, scalars, tuple(sorted(tiled)))

    def _trace_addresses(self) -> None:
        """Note whose addresses its kernels may store, and whether they may use stored ones."""
        buffers = self.buffer_slots()
        for step in self.steps:
            if not isinstance(step, BoundLaunch):
                continue
            entry = self.entries[step.entry]
            if entry.virtual and not step.launch.untyped:  # Its addresses last one launch.
                continue
            if entry.kernel.follows_pointers:
                self._follows = self.tenant
            for argument in step.launch.arguments if buffers else ():
                if entry.kernel.stores_pointers or isinstance(argument, Table):
                    for slot in buffers.keys() & {region.slot for region in _regions(argument)}:
                        buffers[slot].expose()

    def _move(self, step: Fill | Copy) -> plan.Fill | plan.Copy:
        target = view_of(step.target)
        source = view_of(step.source) if isinstance(step, Copy) else target
        if {source.slot, target.slot} & self._tiled:
            raise invalid("Only a launch can take a tiled array.")
        self.written.add(target.slot)
        if isinstance(step, Fill):
            if len(step.value) != step.target.layout.item_size:
                raise invalid("The value to fill with must be one element.")
            return plan.Fill(target, step.value)
        if source.size != target.size:
            raise invalid(
                f"A copy's source has the shape {step.source.layout.shape}, and its target has "
                f"{step.target.layout.shape}. They must be of one size."
            )
        if source.slot == target.slot and abs(source.offset - target.offset) < source.size:
            raise invalid("A copy's source and target overlap. Go by way of another buffer.")
        return plan.Copy(source, target)

    def _too_large(self, error: Error) -> Error:
        """Name the largest array, and the way out."""
        arrays, named = self.arrays, {}
        for step in self.steps:
            if isinstance(step, BoundLaunch):
                for position, argument in enumerate(step.launch.arguments):
                    for region in _regions(argument):
                        if region.slot < len(arrays) and region.slot not in self._tiled:
                            kernel = self.entries[step.entry].kernel
                            named[region.layout.size] = (kernel, position, arrays[region.slot])
        if not named:
            return error
        kernel, position, array = named[size := max(named)]
        return Error(
            Reason.MEMORY_LIMIT,
            f"{name_argument(kernel, position)} has {show_size(size)}. {error.message}\n"
            + how_to_tile(array),
            **error.details,
            argument=visible(kernel)[position].name or position,
            size=size,
        )


def _regions(argument: Argument) -> Iterator[Region]:
    if isinstance(argument, Region):
        yield argument
    elif isinstance(argument, Table):
        yield from argument.rows
