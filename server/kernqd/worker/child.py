"""A worker process: one user's context on one device."""

from __future__ import annotations

import mmap
import os
import socket
import threading
import time
import traceback
from typing import cast

from kernq.errors import Error, Reason
from kernq.wire.polling import Poller
from kernq.wire.protocol import WINDOW_BYTES
from kernqd.protocol import inside
from kernqd.protocol import work as m
from kernqd.protocol.framing import Failed
from kernqd.worker.devices.interface import DeviceModule, backend_named
from kernqd.worker.devices.split import SplitMemory
from kernqd.worker.heap import Allocation, Heap, HostMemory
from kernqd.worker.launching import LoadedKernel
from kernqd.worker.moving import move, snapshot
from kernqd.worker.run import Run, Unfit
from kernqd.worker.scanning import holds_pointers

_SPARE_SECONDS = 0.25


class MemoryServer:
    """Serves the memory channel, on a thread of its own."""

    def __init__(self, descriptor: int, descriptors: int, heap: Heap, shared: memoryview) -> None:
        self._link: inside.Link[m.MemoryRequest] = inside.Link(descriptor, m.MemoryRequest)
        self._descriptors = socket.socket(fileno=descriptors)
        self._heap, self._shared = heap, shared
        self.windows = {0: shared[m.INLINE_START :]}
        self.runs: dict[int, Run] = {}
        """Those of the run channel. The daemon asks to save one only while it is paused."""

    def serve(self) -> None:
        try:
            while True:
                if self._heap.spares and not self._link.wait(_SPARE_SECONDS):
                    self._heap.spares.clear()
                try:
                    self._link.send(self._handle(self._link.receive()) or m.Done())
                except Error as error:
                    self._link.send(Failed.of(error))
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    def _handle(self, request: m.MemoryRequest) -> m.Number | None:
        handles = self._heap.by_handle
        match request:
            case m.Allocate():
                handles[request.handle] = self._heap.array(
                    request.size, request.zeros, request.grain, reuse=True
                )
            case m.Move():
                handles[request.handle] = move(
                    self._heap, handles[request.handle], request.on_device
                )
            case m.Snapshot():
                source = handles[request.source].memory
                handles[request.handle] = snapshot(source, request.offset, request.size)
            case m.Locate():
                memory = handles[request.handle].memory
                return m.Number(0 if isinstance(memory, SplitMemory) else memory.address)
            case m.FindPointers():
                return m.Number(int(holds_pointers(handles[request.handle], [*handles.values()])))
            case m.SaveRun():
                state = self.runs[request.run].save()
                memory = HostMemory(len(state), memoryview(state))
                handles[request.handle] = Allocation(memory, len(state))
                return m.Number(len(state))
            case m.StageRun():
                handles[request.handle] = Allocation(HostMemory(request.size, None), request.size)
            case m.Free():
                if allocation := handles.pop(request.handle, None):
                    self._heap.recycle(allocation)
            case m.Transfer():
                self._copy(request, self._shared[m.staging_span(request.staging, request.size)])
            case m.CopyWindow():
                start = request.window_offset
                self._copy(request, self.windows[request.window][start : start + request.size])
            case m.Attach():
                _, (descriptor,), _, _ = socket.recv_fds(self._descriptors, 1, 1)
                self.windows[request.window] = memoryview(mmap.mmap(descriptor, WINDOW_BYTES))
                os.close(descriptor)
                self._heap.device.share(self.windows[request.window])
            case m.Detach():
                self._heap.device.unshare(self.windows.pop(request.window))
        return None

    def _copy(self, request: m.Transfer | m.CopyWindow, host: memoryview) -> None:
        memory = self._heap.by_handle[request.handle].memory
        (memory.write if request.to_device else memory.read)(request.offset, host)


class RunServer:
    """Serves the run channel."""

    def __init__(
        self,
        link: inside.Link[m.RunRequest],
        heap: Heap,
        config: m.Open,
        shared: memoryview,
        memory: MemoryServer,
    ) -> None:
        self._link, self._heap, self._config = link, heap, config
        self._windows, self._runs = memory.windows, memory.runs
        self._position = shared[: m.POSITION.size].cast("I")
        self._modules: dict[str, DeviceModule] = {}
        self._kernels: dict[tuple[str, str], LoadedKernel] = {}
        self._pausing = False
        self._last_beat = 0.0

    def serve(self) -> None:
        link, poller = self._link, Poller(self._config.device.is_gpu)  # A CPU's cores are for work.
        while True:
            request = poller.wait(link.receive_now, link.receive)
            try:
                self._handle(cast(m.RunRequest, request))
            except Error as error:
                link.send(Failed.of(error))

    def _handle(self, request: m.RunRequest) -> None:
        match request:
            case m.Start():
                self._runs[request.run] = Run(request, self._heap, self._config, self._position)
                self._take_turn(request.run, request)
            case m.Resume():
                self._take_turn(request.run, None)
            case m.Pause():
                self._pausing = True
            case m.Drop():
                if run := self._runs.pop(request.run, None):
                    run.close()
            case m.Load():
                self._link.send(self._load(request))
            case m.Expose():
                memory = self._modules[request.module].variable(request.symbol)
                self._heap.by_handle[request.handle] = Allocation(memory, request.size)
                self._link.send(m.Done())
            case m.Unload():
                self._heap.bound.clear()
                self._kernels = {k: v for k, v in self._kernels.items() if k[0] != request.module}
                self._modules.pop(request.module).unload()

    def _load(self, request: m.Load) -> m.Loaded:
        module = self._heap.device.load(request.image, request.sliceable)
        kernels = {}
        for signature in request.kernels:
            frame = request.frames.get(signature.symbol)
            kernel = module.kernel(signature, frame)
            kernels[signature.symbol] = LoadedKernel(
                kernel, signature, frame, request.stateful, module.checksum
            )
        self._modules[request.module] = module
        self._kernels |= {(request.module, symbol): loaded for symbol, loaded in kernels.items()}
        return m.Loaded({symbol: loaded.kernel.limits for symbol, loaded in kernels.items()})

    def _take_turn(self, number: int, start: m.Start | None) -> None:
        run = self._runs[number]
        self._pausing, self._last_beat = False, time.monotonic()
        try:
            if start:
                run.set_up(self._kernels, self._windows)
                if start.state:
                    self._restore(run, self._heap.by_handle.pop(start.state))
            finished = run.advance(lambda: self._go_on(run))
            reply = run.finish() if finished else m.Paused(run.fraction, run.group_seconds)
        except Error as error:
            # After a fault the context is past tidying, and the daemon ends this process.
            if error.reason is not Reason.KERNEL_FAULT:
                self._runs.pop(number).close()
            raise
        finally:
            inside.libc.fflush(None)
        self._link.send(reply)
        if finished:
            self._runs.pop(number).close()

    def _restore(self, run: Run, state: Allocation) -> None:
        assert isinstance(state.memory, HostMemory)
        try:
            run.restore(bytes(state.memory.bytes))
        except Unfit as why:
            raise m.unfit(str(why)) from None

    def _go_on(self, run: Run) -> bool:
        while request := self._link.receive_now():
            self._handle(request)
        if (now := time.monotonic()) - self._last_beat >= self._config.beat_seconds:
            self._last_beat = now
            inside.libc.fflush(None)
            self._link.send(m.Beat(run.fraction, run.group_seconds))
        return not self._pausing


def main() -> None:
    run_descriptor, memory_descriptor, shared_descriptor, descriptors = inside.begin()
    link: inside.Link[m.RunRequest] = inside.Link(run_descriptor, m.RunRequest)
    shared = memoryview(mmap.mmap(shared_descriptor, m.SHARED_BYTES))
    config = link.receive()
    assert isinstance(config, m.Open)
    try:
        device = backend_named(config.device.backend).open_device(config.device)
    except Error as error:
        link.send(Failed.of(error))
        return
    device.share(shared)
    heap = Heap(device, config)
    memory = MemoryServer(memory_descriptor, descriptors, heap, shared)
    threading.Thread(target=memory.serve, name="memory", daemon=True).start()
    link.send(m.Done())
    RunServer(link, heap, config, shared, memory).serve()


if __name__ == "__main__":
    main()
