"""Compiling as the rest of the daemon sees it: cached, and never done twice at once."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import structlog
from msgspec import MsgspecError, Struct, msgpack, structs

import kernqd
from kernq.errors import Error, Reason
from kernqd import toolchains
from kernqd.daemon.children.confiner import Confiner
from kernqd.daemon.compiling.cache import DiskCache
from kernqd.daemon.compiling.pool import CompilerPool
from kernqd.daemon.compiling.process import Caps
from kernqd.daemon.users import DAEMON, User
from kernqd.protocol.compiling import Build, Built, Found, Probe, Probed, Translate, Translated
from kernqd.protocol.framing import Failed
from kernqd.protocol.hardware import DeviceInfo
from kernqd.protocol.source import Source
from kernqd.settings import Settings

Product = TypeVar("Product", Translated, Built)

_REMEMBERED = (Reason.COMPILE_FAILED, Reason.COMPILE_LIMIT, Reason.UNSUPPORTED)

log = structlog.get_logger()


class _Entry(Struct):
    outcome: Translated | Built | Failed
    hit: Caps | None  # the caps, if one was hit: the compile is tried again once they change


@dataclass(eq=False)
class _Flight:
    task: asyncio.Task[tuple[Any, bool]]
    waiters: int = 0


class Compiler:
    def __init__(self, settings: Settings, confiner: Confiner) -> None:
        self.lookups: Counter[tuple[str, str]] = Counter()
        """By stage, and by whether it was a hit or a miss."""
        self._settings = settings
        self._cache = DiskCache(settings.cache_dir)
        self._pool = CompilerPool(settings.compile_slots, confiner.compiler)
        self._flights: dict[tuple[str, str], _Flight] = {}
        self._hopeless: set[tuple[str, str]] = set()
        self._own_version = _own_version()

    @property
    def _caps(self) -> Caps:
        return Caps(self._settings.compile_seconds, self._settings.compile_memory)

    async def probe(self, backend: str) -> Sequence[Found]:
        """List a back end's devices. The process that looked stays warm for the first compile."""
        async with self._pool.borrow(None) as process:
            try:
                probed = await process.ask(Probe(backend), Probed, self._caps, "finding devices")
            except Error:
                self._pool.dismiss(process)
                raise
        return probed.devices

    async def look_again(self, device: Found, language: str) -> Found:
        """Take notice of a toolchain that has been installed since the device was found."""
        name = (device.info.id, language)
        if language in device.compilers or language not in toolchains.NAMES:
            return device
        if name in self._hopeless or not toolchains.locate(language, self._settings.toolchain_dir):
            return device
        self._pool.dismiss_idle()  # Their sandboxes may not let them see it.
        found = await self.probe(device.info.backend)
        fresh = next((other for other in found if other.info.id == device.info.id), device)
        if language not in fresh.compilers:
            self._hopeless.add(name)
        return fresh

    def dismiss_idle(self) -> None:
        """Have the next request start a fresh process, with the environment as it is then."""
        self._pool.dismiss_idle()

    def key(self, source: Source, device: Found) -> str:
        """Name all that decides the machine code. Two cards of one model get the same key."""
        model = structs.replace(device.info, index=0, memory=0, max_allocation=0)
        return _digest(self._own_version, source, model, device.compilers[source.language])

    async def translate(
        self, user: User, key: str, source: Source, device: DeviceInfo
    ) -> tuple[Translated, bool]:
        """Return the program in its language's form, and whether that took no compile."""
        return await self._share(user, key, Translate(source, device), Translated, "the program")

    async def build(self, user: User, key: str, request: Build, subject: str) -> Built:
        built, _ = await self._share(user, key, request, Built, subject)
        return built

    async def close(self) -> None:
        await self._pool.close()

    async def _share(
        self, user: User, key: str, request: Translate | Build, kind: type[Product], subject: str
    ) -> tuple[Product, bool]:
        """Join the flight for this key, or start it. It is given up when all have left."""
        name = (user.key, key)
        flight = self._flights.get(name)
        joined = flight is not None
        if flight is None:
            task = asyncio.create_task(self._obtain(user, key, request, kind, subject))
            flight = self._flights[name] = _Flight(task)
        flight.waiters += 1
        try:
            product, cached = await asyncio.shield(flight.task)
            return product, cached or joined
        finally:
            flight.waiters -= 1
            if not flight.waiters:
                flight.task.cancel()
                del self._flights[name]

    async def _obtain(
        self, user: User, key: str, request: Translate | Build, kind: type[Product], subject: str
    ) -> tuple[Product, bool]:
        outcome = await asyncio.to_thread(self._recall, user, key)
        self.lookups[_stage(request), "hit" if outcome else "miss"] += 1
        if isinstance(outcome, kind):
            return outcome, True
        if isinstance(outcome, Failed):
            error = outcome.error()
            error.details["cached"] = True
            raise error
        hit = None
        while True:
            caps = self._caps
            try:
                product = await self._compile(user, request, kind, caps, subject)
                break
            except Error as error:
                hit = caps if error.reason is Reason.COMPILE_LIMIT else None
                if isinstance(request, Build) and _may_be_due_to_pausing(request, error):
                    request = structs.replace(request, may_pause=False)
                    continue
                if error.reason in _REMEMBERED and not error.details.get("stalled"):
                    entry = _Entry(Failed.of(error), hit)
                    await asyncio.to_thread(self._remember, user, key, entry)
                raise
        await asyncio.to_thread(self._remember, user, key, _Entry(product, hit))
        return product, False

    async def _compile(
        self, user: User, request: Translate | Build, kind: type[Product], caps: Caps, subject: str
    ) -> Product:
        async with self._pool.borrow(None if user.key == DAEMON else user.key) as process:
            began, result = time.monotonic(), "cancelled"
            try:
                product = await process.ask(request, kind, caps, subject)
                result = "ok"
            except Error as error:
                result = error.reason
                raise
            finally:
                seconds, stage = round(time.monotonic() - began, 3), _stage(request)
                log.info("compiled", user=user.name, stage=stage, result=result, seconds=seconds)
        return product

    def _recall(self, user: User, key: str) -> Translated | Built | Failed | None:
        with contextlib.suppress(MsgspecError):
            entry = msgpack.decode(self._cache.get(user.key, key) or b"", type=_Entry)
            if entry.hit in (None, self._caps):
                return entry.outcome
        return None

    def _remember(self, user: User, key: str, entry: _Entry) -> None:
        data = msgpack.encode(entry)
        self._cache.put(user.key, key, data, user.quotas.cache_space, self._settings.cache_size)


def build_key(program_key: str, request: Build) -> str:
    symbols = [kernel.symbol for kernel in request.kernels]
    return _digest(program_key, symbols, request.virtual, request.options)


def _stage(request: Translate | Build) -> str:
    return type(request).__name__.lower()


def _may_be_due_to_pausing(request: Build, error: Error) -> bool:
    """A driver may crash or pass a cap on the code that pausing adds, and yet build the rest.

    One endless recursion does either, depending on whether the host limits the stack.
    """
    crashed = error.reason is Reason.COMPILER_CRASHED and error.details.get("signal") != "SIGKILL"
    capped = error.reason is Reason.COMPILE_LIMIT and not error.details.get("stalled")
    return request.may_pause and bool(request.looping) and (crashed or capped)


def _digest(*parts: object) -> str:
    return hashlib.sha256(msgpack.encode(parts)).hexdigest()


def _own_version() -> str:
    """A digest of the code that has a hand in what is built: any change to it empties the cache."""
    root = Path(kernqd.__path__[0])
    folders = ("compiler", "protocol", "worker/devices", "daemon/compiling")
    files = sorted(path for folder in folders for path in (root / folder).rglob("*.*"))
    return _digest([path.read_bytes() for path in files if path.suffix != ".pyc"])
