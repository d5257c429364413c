"""Builds a kernel that can pause, and runs it on a back end with the fuel that a test chooses."""

import math

from kernqd.compiler.child import build_kernels
from kernqd.compiler.languages import language_named
from kernqd.core.scheduling.resuming import PausingSlicer
from kernqd.protocol.compiling import Build
from kernqd.protocol.pausing import RoomLayout
from kernqd.protocol.work import Open
from kernqd.worker.devices.interface import LocalMemory
from kernqd.worker.heap import Heap
from kernqd.worker.meter import SliceMeter
from kernqd.worker.room import Room
from kernqd.worker.slicing import PausingSlices


class Pausable:
    """One kernel of a translation, built as the daemon would build it. `bench` is a `Bench`."""

    def __init__(self, bench, translation, name="k", language=None):
        self.bench = bench
        (signature,) = (each for each in translation.kernels if each.name == name)
        form = language_named(language or bench.language).FORM
        options = translation.build_options
        built = build_kernels(
            Build(translation.code, form, (signature,), bench.info, False, options)
        )
        self.frame = built.frames.get(signature.symbol)
        self.why_no_pause = built.why_whole or built.why_no_pause.get(signature.symbol, "")
        self.polls = signature.polls
        self._module = bench.device.load(built.image, not built.why_whole)
        self.kernel = self._module.kernel(signature, self.frame)

    def run_whole(self, arguments, grid):
        self.kernel.bind(arguments, grid).start((0, 0, 0), grid.groups, None).wait()

    def run(self, arguments, grid, fuels, most_slices=100_000):
        """Pause whenever the next of `fuels` runs out, and return how many slices paused."""
        assert self.frame, self.why_no_pause
        launch, info = self.kernel.bind(arguments, grid), self.bench.info
        local = [grid.shared_bytes, *(a.size for a in arguments if isinstance(a, LocalMemory))]
        slot_bytes = self.frame.slot_bytes(math.prod(grid.local_size), local)
        layout = RoomLayout.ample(math.prod(grid.groups), launch.wave, slot_bytes)
        slicer = _Forced(
            grid.groups,
            slots=layout.slots,
            wave=launch.wave,
            target=1.0,
            max_box=info.max_box,
            max_size=layout.slots,
            polls=self.polls,
            stoppable=False,
        )
        slicer.fuels = iter(fuels)
        config = Open(info, 1.0, 1.0, info.max_allocation)
        room, meter = Room(Heap(self.bench.device, config), layout), SliceMeter()
        slices = PausingSlices(launch, slicer, meter, room, math.inf, None)
        try:
            assert slices.advance(lambda: sum(meter.counts.values()) < most_slices), "it never ends"
        finally:
            slices.close()
        return slicer.pauses


class _Forced(PausingSlicer):
    pauses = 0

    def take(self):
        return super().take()._replace(fuel=next(self.fuels))

    def has_next(self, in_flight):
        return not in_flight and super().has_next(0)

    def settle(self, slice, seconds, outcome):
        self.pauses += bool(outcome.paused.size)
        super().settle(slice, seconds, outcome)
