"""A client's compiled program, and the loading of its kernels."""

from __future__ import annotations

import asyncio
import difflib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from kernq.errors import Error, Reason
from kernqd.compiling.compiler import Compiler, build_key
from kernqd.compiling.messages import Build, Built, Translated
from kernqd.compiling.source import Source
from kernqd.ir.signature import Signature
from kernqd.users import User
from kernqd.workers.device import Seat, SharedDevice
from kernqd.workers.modules import Module

_instances = itertools.count()


@dataclass(frozen=True)
class _Target:
    """The program as it stands for one model of device."""

    key: str
    translated: Translated
    kernels: dict[str, Signature]


class Program:
    def __init__(
        self, compiler: Compiler, user: User, targets: dict[SharedDevice, _Target], cached: bool
    ) -> None:
        self._compiler, self._user, self._targets = compiler, user, targets
        self.cached = cached
        self.translation = next(iter(targets.values())).translated.translation
        self.stateful = any(target.translated.stateful for target in targets.values())
        self.home: SharedDevice | None = None
        """Where its global variables are, once it has some on a device."""
        self._instance = next(_instances)
        self._state: tuple[Seat, Module] | None = None
        self._holders = 1

    @classmethod
    async def compile(
        cls, compiler: Compiler, user: User, source: Source, devices: Sequence[SharedDevice]
    ) -> Program:
        """Translate for each of these devices that takes the language. One success is enough."""
        able = [device for device in devices if source.language in device.found.compilers]
        if not able:
            raise _no_device(source.language, devices)
        keys = {device: compiler.key(source, device.found) for device in able}
        models = {key: device.info for device, key in keys.items()}
        outcomes = await asyncio.gather(
            *(compiler.translate(user, key, source, info) for key, info in models.items()),
            return_exceptions=True,
        )
        targets, cached = {}, True
        for key, outcome in zip(models, outcomes, strict=True):
            if not isinstance(outcome, BaseException):
                translated, hit = outcome
                kernels = {kernel.name: kernel for kernel in translated.translation.kernels}
                targets[key] = _Target(key, translated, kernels)
                cached &= hit
        if not targets:
            raise next(outcome for outcome in outcomes if isinstance(outcome, BaseException))
        by_device = {device: targets[key] for device, key in keys.items() if key in targets}
        return cls(compiler, user, by_device, cached)

    def runs_on(self, device: SharedDevice) -> bool:
        return device in self._targets and self.home in (None, device)

    def kernel(self, name: str, device: SharedDevice) -> Signature:
        kernels = self._targets[device].kernels
        if name not in kernels:
            near = difflib.get_close_matches(name, kernels, n=1)
            raise Error(
                Reason.INVALID_ARGUMENT,
                f"The program has no kernel {name!r}. "
                + (f"Did you mean {near[0]!r}?" if near else f"It has: {', '.join(kernels)}."),
                kernels=list(kernels),
            )
        return kernels[name]

    async def load(self, kernel: Signature, device: SharedDevice, seat: Seat) -> Module:
        """Return the pinned module that holds this kernel.

        A kernel is built alone, so that a bad one does not sink its file. Kernels that share
        global variables are built together, and each program gets its own copy of them.
        """
        target = self._targets[device]
        stateful = target.translated.stateful
        kernels: tuple[Signature, ...] = (kernel,)
        if stateful:
            self._check_state()
            kernels = tuple(k for k in target.kernels.values() if not k.unsupported)
        symbols = tuple(kernel.symbol for kernel in kernels)
        name = f"{target.key}/{self._instance if stateful else kernel.symbol}"

        async def build() -> Built:
            request = Build(target.translated.translation.code, symbols, device.info)
            key = build_key(target.key, symbols)
            return await self._compiler.build(self._user, key, request, f"kernel '{kernel.name}'")

        module = await seat.modules.pin(name, kernels, build)
        if stateful and self._state is None:
            module.pins += 1
            self._state = (seat, module)
        return module

    def forget_lost_state(self) -> None:
        """Its user has been told that the worker died, so a fresh start is no surprise."""
        if self._state and not self._state[0].worker.alive:
            self._state = None

    def hold(self) -> None:
        self._holders += 1

    def let_go(self) -> None:
        self._holders -= 1
        if not self._holders and self._state:
            seat, module = self._state
            seat.modules.unload(module)
            self._state = None

    def _check_state(self) -> None:
        if self._state and not (worker := self._state[0].worker).alive:
            self._state = None
            raise worker.lost("The program's global variables were")


def _no_device(language: str, devices: Sequence[SharedDevice]) -> Error:
    reasons = [f"{d.info.id} ({d.info.name}): {d.found.missing[language]}" for d in devices]
    return Error(
        Reason.UNSUPPORTED,
        "\n".join([f"No device here runs the language {language}.", *reasons]),
        language=language,
    )
