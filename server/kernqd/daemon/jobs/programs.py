"""A client's compiled program, and the loading of its kernels."""

from __future__ import annotations

import asyncio
import contextlib
import difflib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kernq.errors import Error, Reason, invalid
from kernqd.core.ordering import Timeline
from kernqd.core.planning.request import Layout
from kernqd.daemon import limits
from kernqd.daemon.compiling.compiler import Compiler, build_key
from kernqd.daemon.jobs.buffers import Buffer
from kernqd.daemon.users import User
from kernqd.daemon.workers.device import Lease, SharedDevice, Tenant
from kernqd.daemon.workers.modules import LoadedModule
from kernqd.protocol.addresses import virtual_signature
from kernqd.protocol.compiling import Build, Built, Translated
from kernqd.protocol.signature import Signature
from kernqd.protocol.source import Source

_MAX_GIST = 500

_instances = itertools.count()


@dataclass(frozen=True)
class _Target:
    """The program as it stands for one model of device."""

    key: str
    translated: Translated
    kernels: dict[str, Signature]


class Program:
    def __init__(
        self,
        compiler: Compiler,
        user: User,
        source: Source,
        targets: dict[SharedDevice, _Target],
        failures: dict[SharedDevice, str],
        cached: bool,
    ) -> None:
        self._compiler, self._user, self._targets = compiler, user, targets
        self._failures = failures  # why it did not compile for each of the other devices
        self.source, self.cached = source, cached
        self.translation = next(iter(targets.values())).translated.translation
        self.stateful = any(target.translated.stateful for target in targets.values())
        self.home: SharedDevice | None = None
        """Where its global variables are, once it has some on a device."""
        self.checked = False
        self.uses = 0
        """How many batches and buffers have had its global variables."""
        self.timeline = Timeline()
        """Those who use its global variables take turns."""
        self._virtual: bool | None = None  # how it is built, once its variables are anywhere
        translations = [target.translated.translation for target in targets.values()]
        self._size = sum(len(each.code) + len(each.log) for each in translations)
        self._size += len(source.code) + sum(map(len, source.headers.values()))
        limits.HELD_BYTES.check(user.held_bytes + self._size)
        user.held_bytes += self._size
        self._instance = next(_instances)
        self._state: tuple[Lease, LoadedModule] | None = None
        self._holders = 1

    @classmethod
    async def compile(
        cls, compiler: Compiler, user: User, source: Source, devices: Sequence[SharedDevice]
    ) -> Program:
        """Translate for each of these devices that takes the language. One success is enough."""
        for device in devices:
            device.found = await compiler.look_again(device.found, source.language)
        able = [device for device in devices if source.language in device.found.compilers]
        if not able:
            raise _no_device(source.language, devices)
        keys = {device: compiler.key(source, device.found) for device in able}
        models = {key: device.info for device, key in keys.items()}
        outcomes = await asyncio.gather(
            *(compiler.translate(user, key, source, info) for key, info in models.items()),
            return_exceptions=True,
        )
        targets, errors, cached = {}, {}, True
        for key, outcome in zip(models, outcomes, strict=True):
            if isinstance(outcome, BaseException):
                errors[key] = outcome
            else:
                translated, hit = outcome
                kernels = {kernel.name: kernel for kernel in translated.translation.kernels}
                targets[key] = _Target(key, translated, kernels)
                cached &= hit
        if not targets:
            raise next(iter(errors.values()))
        by_device = {device: targets[key] for device, key in keys.items() if key in targets}
        failures = {device: _gist(errors[key]) for device, key in keys.items() if key in errors}
        if not any(device.info.is_gpu for device in by_device):
            failures |= {d: d.found.missing[source.language] for d in devices if d not in able}
        return cls(compiler, user, source, by_device, failures, cached)

    def notes(self, device: SharedDevice) -> list[str]:
        """Tell a job on this device of the GPUs that the program did not compile for."""
        models = {
            d.info.name: (d.info.id, why) for d, why in self._failures.items() if d.info.is_gpu
        }
        return [
            f"The program ran on {device.info.name}, because it did not compile for {name}. "
            f"Connect with device='{id}' for the whole error. {why}"
            for name, (id, why) in models.items()
        ]

    def runs_on(self, device: SharedDevice) -> bool:
        return device in self._targets and self.home in (None, device)

    def kernel(self, name: str, device: SharedDevice) -> Signature:
        kernels = self._targets[device].kernels
        if name not in kernels:
            near = difflib.get_close_matches(name[:256], kernels, n=1)
            raise Error(
                Reason.INVALID_ARGUMENT,
                f"The program has no kernel {name!r}. "
                + (f"Did you mean {near[0]!r}?" if near else f"It has: {', '.join(kernels)}."),
                kernels=list(kernels),
            )
        if kernels[name].generic:
            raise invalid(
                f"Kernel {name!r} is generic. Name an instance, such as program['{name}<float>']."
            )
        return kernels[name]

    def settle_addressing(self, virtual: bool) -> bool:
        """Global variables live in one build, so all launches must use that one. Tell which."""
        if self._virtual is None:
            self._virtual = virtual or self.checked
        if virtual and not self._virtual:
            raise Error(
                Reason.UNSUPPORTED,
                "The program has global variables, and they are already in use by a build that "
                "cannot check, tile or split memory.\nCompile it anew, and ask for that there: "
                "gpu.compile(source, checked=True). Its variables then start afresh.",
            )
        return self._virtual

    async def build_only(
        self, kernel: Signature, device: SharedDevice, tenant: Tenant
    ) -> LoadedModule:
        """Load a kernel to learn its limits."""
        with self._held(), device.in_use(tenant):
            virtual = self.settle_addressing(False) if self.stateful else self.checked
            if self.stateful:
                self.home = device
            module = await self.load(kernel, virtual, device, await device.lease(tenant))
            module.pins -= 1
        return module

    async def variable(
        self, name: str, layout: Layout, device: SharedDevice, tenant: Tenant
    ) -> Buffer:
        target = self._targets[device]
        variables = {v.name: v for v in target.translated.translation.variables}
        kernel = next((k for k in target.kernels.values() if _buildable(k)), None)
        if name not in variables or kernel is None or not self.stateful:
            raise invalid(f"The program has no variable {name!r}, or no kernel.")
        if layout.size != (variable := variables[name]).size:
            raise invalid(f"The variable {name} has {variable.size} bytes, and not {layout.size}.")
        with contextlib.ExitStack() as holds, device.in_use(tenant):
            holds.enter_context(self._held())
            module = await self.build_only(kernel, device, tenant)
            assert self._state is not None
            lease, _ = self._state
            buffer = Buffer(
                device, lease.worker, await lease.modules.expose(module, variable), layout
            )
            buffer.timeline, buffer.is_variable = self.timeline, True
            self.uses += 1
            buffer.on_free = holds.pop_all().close
        return buffer

    async def load(
        self, kernel: Signature, virtual: bool, device: SharedDevice, lease: Lease
    ) -> LoadedModule:
        """Return the pinned module that holds this kernel.

        A kernel is built alone, so that a bad one does not sink its file. Kernels that share
        global variables are built together, and each program gets its own copy of them.
        """
        target = self._targets[device]
        stateful = target.translated.stateful and kernel.uses_state
        kernels: tuple[Signature, ...] = (kernel,)
        if stateful:
            self._check_state()
            # An instance may be listed under two names.
            sharing = (k for k in target.kernels.values() if _buildable(k) and k.uses_state)
            by_symbol = {k.symbol: k for k in sharing}
            kernels = tuple(by_symbol.values())
        name = f"{target.key}/{self._instance if stateful else kernel.symbol}/{virtual}"

        async def build() -> Built:
            form, made = target.translated.form, target.translated.translation
            request = Build(made.code, form, kernels, device.info, virtual, made.build_options)
            key = build_key(target.key, request)
            try:
                return await self._compiler.build(
                    self._user, key, request, f"kernel '{kernel.name}'"
                )
            except Error as error:
                raise _with_culprit(error, kernels) from None

        loaded = tuple(map(virtual_signature, kernels)) if virtual else kernels
        module = await lease.modules.pin(name, loaded, build)
        if stateful and self._state is None:
            module.pins += 1
            self._state = (lease, module)
        return module

    def forget_lost_state(self) -> None:
        """Its user has been told that the worker died, so a fresh start is no surprise."""
        if self._state and not self._state[0].worker.alive:
            self._state = None

    def hold(self) -> None:
        """Keep it from being dropped, until `let_go`."""
        if not self._holders:
            raise Error(Reason.NOT_FOUND, "The program has been dropped.")
        self._holders += 1

    @contextlib.contextmanager
    def _held(self) -> Iterator[None]:
        self.hold()
        try:
            yield
        finally:
            self.let_go()

    def let_go(self) -> None:
        self._holders -= 1
        if self._holders:
            return
        self._user.held_bytes -= self._size
        if self._state:
            lease, module = self._state
            lease.modules.unload(module)
            self._state = None

    def _check_state(self) -> None:
        if self._state and not (worker := self._state[0].worker).alive:
            self._state = None
            raise worker.lost("The program's global variables were")


def _with_culprit(error: Error, kernels: Sequence[Signature]) -> Error:
    """Name the function that has probably taken a build over its cap."""
    swollen = next((kernel.swollen_by for kernel in kernels if kernel.swollen_by), None)
    if error.reason is not Reason.COMPILE_LIMIT or not swollen:
        return error
    (function, size), (cause, _, cure) = swollen, error.message.partition("\n")
    blame = f"Function '{function}' comes to {size:,} instructions once its calls are inlined."
    return Error(error.reason, f"{cause}\n{blame}\n{cure}", **error.details, function=function)


def _buildable(kernel: Signature) -> bool:
    return not (kernel.unsupported or kernel.generic)


def _gist(error: BaseException) -> str:
    """Return an error's first line, and that of its log's first error."""
    first, *rest = str(error).splitlines() or [type(error).__name__]
    return " ".join([first, *[line for line in rest if "error" in line][:1]])[:_MAX_GIST]


def _no_device(language: str, devices: Sequence[SharedDevice]) -> Error:
    reasons = [f"{d.info.id} ({d.info.name}): {d.found.missing[language]}" for d in devices]
    return Error(
        Reason.UNSUPPORTED,
        "\n".join([f"No device here runs the language {language}.", *reasons]),
        language=language,
    )
