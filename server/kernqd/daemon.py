"""The one place that wires everything together."""

from __future__ import annotations

import asyncio
import contextlib
import signal
from collections.abc import Callable, Sequence

import structlog

from kernq.errors import Error, Reason
from kernqd.compiling.compiler import Compiler
from kernqd.compiling.messages import Found
from kernqd.jobs.clients import Clients
from kernqd.rpc.server import Server
from kernqd.rpc.service import Service
from kernqd.settings import Settings, SettingsError
from kernqd.users import sole_user
from kernqd.workers.device import SharedDevice

BACKENDS = ("cuda", "sycl")

log = structlog.get_logger()


async def serve(
    settings: Settings, on_ready: Callable[[Sequence[str]], None], lifeline: int | None = None
) -> None:
    """Run until a signal comes, or until the far end of `lifeline` closes."""
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop.set)
    if lifeline is not None:
        loop.add_reader(lifeline, lambda: (stop.set(), loop.remove_reader(lifeline)))

    async with contextlib.AsyncExitStack() as stack:
        server = Server(settings.listen)
        compiler = Compiler(settings)
        stack.push_async_callback(compiler.close)
        devices = [SharedDevice(found, settings) for found in await _find(compiler, settings)]
        for device in devices:
            stack.push_async_callback(device.close)
            if device.info.is_gpu or device is devices[0]:
                device.keep_spare()
        clients = Clients()
        await server.start(Service(settings, sole_user(settings), devices, compiler, clients))
        stack.push_async_callback(server.stop, grace=0.2)
        stack.callback(clients.close_all, Error(Reason.UNAVAILABLE, "The daemon is shutting down."))

        names = {device.info.id: device.info.name for device in devices}
        log.info("ready", listen=server.addresses, devices=names)
        on_ready(server.addresses)
        await stop.wait()
        log.info("stopping")


async def _find(compiler: Compiler, settings: Settings) -> list[Found]:
    """Return the devices to use, GPUs first."""
    wanted = settings.devices or BACKENDS
    backends = [name for name in BACKENDS if any(w.split(":")[0] == name for w in wanted)]
    answers = await asyncio.gather(*map(compiler.probe, backends), return_exceptions=True)
    found: list[Found] = []
    problems = []
    for backend, answer in zip(backends, answers, strict=True):
        if isinstance(answer, Error):
            problems.append(f"{backend}: {answer.message}")
            log.info("back end not used", backend=backend, why=answer.message)
        elif isinstance(answer, BaseException):
            raise answer
        else:
            found += answer

    def named(name: str) -> list[Found]:
        return [device for device in found if name in (device.info.id, device.info.backend)]

    for name in settings.devices or ():
        if not named(name):
            problems += [f"{device.info.id} is {device.info.name}." for device in found]
            raise SettingsError(
                "\n".join([f"The setting devices names {name!r}, which is not here.", *problems])
            )
    if not found:
        raise Error(Reason.UNAVAILABLE, "\n".join(["No device was found.", *problems]))
    chosen = [device for device in found if any(device in named(name) for name in wanted)]
    return sorted(chosen, key=lambda device: not device.info.is_gpu)
