"""The warm cache in a worker: which built programs it has loaded."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field

from kernq.errors import Error, Reason
from kernqd.daemon.workers.worker import Worker
from kernqd.protocol import work as m
from kernqd.protocol.compiling import Built
from kernqd.protocol.hardware import KernelLimits
from kernqd.protocol.pausing import Frame
from kernqd.protocol.plan import Geometry
from kernqd.protocol.signature import Signature, Variable

_MAX_MODULES = 256
_MAX_BYTES = 256 << 20


@dataclass(eq=False, slots=True)
class LoadedModule:
    key: str
    size: int
    limits: dict[str, KernelLimits]
    why_whole: str
    frames: dict[str, Frame]
    why_no_pause: dict[str, str]
    pins: int = 0  # A pinned module is not unloaded.
    geometries: dict[object, tuple[Geometry, list[str]]] = field(default_factory=dict)


class Modules:
    def __init__(
        self,
        worker: Worker,
        exclusive: Callable[[], AbstractAsyncContextManager[None]],
        load_seconds: float,
    ) -> None:
        """`exclusive` gives sole use of the worker's run channel."""
        self._worker, self._exclusive, self._load_seconds = worker, exclusive, load_seconds
        self._loaded: dict[str, LoadedModule] = {}  # least recently used first

    async def pin(
        self, key: str, kernels: tuple[Signature, ...], build: Callable[[], Awaitable[Built]]
    ) -> LoadedModule:
        """Return the module, built and loaded if need be. Lower its `pins` when done."""
        while key not in self._loaded:
            # A load cannot be called back, so it goes on even if this job is cancelled.
            loading = asyncio.create_task(self._load(key, kernels, await build()))
            if error := await asyncio.shield(loading):
                raise error
        module = self._loaded[key] = self._loaded.pop(key)
        module.pins += 1
        return module

    def pin_again(self, modules: Sequence[LoadedModule]) -> bool:
        """Pin them all if they are all still loaded, and tell whether they are."""
        for module in modules:
            if self._loaded.get(module.key) is not module:
                return False
        for module in modules:
            self._loaded[module.key] = self._loaded.pop(module.key)
            module.pins += 1
        return True

    @property
    def pinned(self) -> bool:
        return any(module.pins for module in self._loaded.values())

    async def expose(self, module: LoadedModule, variable: Variable) -> int:
        """Return a handle for a global variable's memory."""

        async def ask() -> Error | None:
            too_slow = Error(Reason.KERNEL_FAULT, "The worker stopped answering.")
            async with self._exclusive():
                try:
                    await self._worker.ask(request, m.Done, self._load_seconds, too_slow)
                except Error as error:
                    return error
            return None

        handle = self._worker.memory.new_handle()
        request = m.Expose(handle, module.key, variable.symbol, variable.size)
        try:
            if error := await asyncio.shield(ask()):
                raise error
        except BaseException:
            self._worker.memory.free(handle)
            raise
        return handle

    def unload(self, module: LoadedModule) -> None:
        del self._loaded[module.key]
        self._worker.send(m.Unload(module.key))

    async def _load(self, key: str, kernels: tuple[Signature, ...], built: Built) -> Error | None:
        too_slow = Error(
            Reason.COMPILE_LIMIT,
            f"Loading kernel '{kernels[0].name}' took more than {self._load_seconds:g} s.\n"
            "Make it smaller, or ask the admin to raise compile_seconds.",
        )
        async with self._exclusive():
            if key in self._loaded:
                return None
            if not self._worker.alive:
                return self._worker.lost("The job was")
            self._make_room(len(built.image))
            request = m.Load(
                key, built.image, not built.why_whole, kernels, built.frames, built.stateful
            )
            try:
                reply = await self._worker.ask(request, m.Loaded, self._load_seconds, too_slow)
            except Error as error:
                if error.reason is not Reason.KERNEL_FAULT:
                    return error
                return Error(
                    Reason.COMPILER_CRASHED,
                    f"The driver crashed while it loaded kernel '{kernels[0].name}'. Try again, "
                    f"and if it crashes again simplify the kernel.\n{error.message}",
                )
        if reply.limits.keys() != {kernel.symbol for kernel in kernels}:
            wrong = Error(Reason.KERNEL_FAULT, "The worker gave a wrong reply.")
            self._worker.kill(wrong)
            return wrong
        self._loaded[key] = LoadedModule(
            key, len(built.image), reply.limits, built.why_whole, built.frames, built.why_no_pause
        )
        return None

    def _make_room(self, size: int) -> None:
        for module in list(self._loaded.values()):
            held = sum(loaded.size for loaded in self._loaded.values())
            if len(self._loaded) < _MAX_MODULES and held + size <= _MAX_BYTES:
                return
            if not module.pins:
                self.unload(module)
