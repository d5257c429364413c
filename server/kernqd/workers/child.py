"""A worker process: one user's context on one device."""

from __future__ import annotations

import mmap
import os
import threading
import time
import traceback

from kernq.errors import Error, Reason
from kernqd.children import inside
from kernqd.children.wire import Failed
from kernqd.devices.interface import Device, Module, backend_named
from kernqd.workers import messages as m
from kernqd.workers.run import Allocation, LoadedKernel, Run


class MemoryServer:
    """Serves the memory channel, on a thread of its own."""

    def __init__(self, descriptor: int, device: Device, shared: memoryview) -> None:
        self._link: inside.Link[m.MemoryRequest] = inside.Link(descriptor, m.MemoryRequest)
        self._device, self._shared = device, shared
        self.allocations: dict[int, Allocation] = {}

    def serve(self) -> None:
        try:
            while True:
                try:
                    self._handle(self._link.receive())
                    self._link.send(m.Done())
                except Error as error:
                    self._link.send(Failed.of(error))
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    def _handle(self, request: m.MemoryRequest) -> None:
        match request:
            case m.Allocate():
                size = max(request.size, 1)
                memory = self._device.allocate(size)
                self.allocations[request.handle] = Allocation(memory, size)
                memory.fill(0, size, 0)
            case m.Free():
                if allocation := self.allocations.pop(request.handle, None):
                    allocation.memory.free()
            case m.Transfer():
                memory = self.allocations[request.handle].memory
                tray = self._shared[m.tray_span(request.tray, request.size)]
                (memory.write if request.to_device else memory.read)(request.offset, tray)


class RunServer:
    """Serves the run channel."""

    def __init__(
        self,
        link: inside.Link[m.RunRequest],
        device: Device,
        config: m.Open,
        shared: memoryview,
        allocations: dict[int, Allocation],
    ) -> None:
        self._link, self._device, self._config = link, device, config
        self._shared, self._allocations = shared, allocations
        self._modules: dict[str, Module] = {}
        self._kernels: dict[tuple[str, str], LoadedKernel] = {}
        self._runs: dict[int, Run] = {}
        self._pausing = False
        self._last_beat = 0.0

    def serve(self) -> None:
        while True:
            try:
                self._handle(self._link.receive())
            except Error as error:
                self._link.send(Failed.of(error))

    def _handle(self, request: m.RunRequest) -> None:
        match request:
            case m.Start():
                self._runs[request.job] = Run(request, self._device, self._config)
                self._take_turn(request.job, first=True)
            case m.Resume():
                self._take_turn(request.job, first=False)
            case m.Pause():
                self._pausing = True
            case m.Drop():
                if run := self._runs.pop(request.job, None):
                    run.close()
            case m.Load():
                self._link.send(self._load(request))
            case m.Unload():
                self._kernels = {k: v for k, v in self._kernels.items() if k[0] != request.module}
                self._modules.pop(request.module).unload()

    def _load(self, request: m.Load) -> m.Loaded:
        module = self._device.load(request.image, request.sliceable)
        kernels = {s.symbol: LoadedKernel(module.kernel(s), s) for s in request.kernels}
        self._modules[request.module] = module
        self._kernels |= {(request.module, symbol): loaded for symbol, loaded in kernels.items()}
        return m.Loaded({symbol: loaded.kernel.limits for symbol, loaded in kernels.items()})

    def _take_turn(self, job: int, first: bool) -> None:
        run = self._runs[job]
        self._pausing, self._last_beat = False, time.monotonic()
        try:
            if first:
                self._at_step(0)
                run.set_up(self._kernels, self._allocations)
            finished = run.advance(self._at_step, lambda: self._go_on(run))
            reply = run.results() if finished else m.Paused(run.fraction)
        except Error as error:
            # After a fault the context is past tidying, and the daemon ends this process.
            if error.reason is not Reason.KERNEL_FAULT:
                self._runs.pop(job).close()
            raise
        finally:
            inside.libc.fflush(None)
        self._link.send(reply)
        if finished:
            self._runs.pop(job).close()

    def _at_step(self, step: int) -> None:
        m.CURRENT_STEP.pack_into(self._shared, 0, step)

    def _go_on(self, run: Run) -> bool:
        while self._link.has_mail():
            self._handle(self._link.receive())
        if (now := time.monotonic()) - self._last_beat >= self._config.beat_seconds:
            self._last_beat = now
            inside.libc.fflush(None)
            self._link.send(m.Beat(run.fraction))
        return not self._pausing


def main() -> None:
    run_descriptor, memory_descriptor, shared_descriptor = inside.begin()
    link: inside.Link[m.RunRequest] = inside.Link(run_descriptor, m.RunRequest)
    shared = memoryview(mmap.mmap(shared_descriptor, m.SHARED_BYTES))
    config = link.receive()
    assert isinstance(config, m.Open)
    try:
        device = backend_named(config.device.backend).open_device(config.device)
    except Error as error:
        link.send(Failed.of(error))
        return
    memory = MemoryServer(memory_descriptor, device, shared)
    threading.Thread(target=memory.serve, name="memory", daemon=True).start()
    link.send(m.Done())
    RunServer(link, device, config, shared, memory.allocations).serve()


if __name__ == "__main__":
    main()
