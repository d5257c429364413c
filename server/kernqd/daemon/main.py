"""The one place that wires everything together."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import resource
import signal
import time
from collections.abc import Callable, Sequence
from functools import partial

import structlog

from kernq.errors import Error, Reason
from kernqd.daemon.children.confiner import Confiner
from kernqd.daemon.compiling.compiler import Compiler
from kernqd.daemon.jobs.clients import Clients
from kernqd.daemon.jobs.registry import Jobs
from kernqd.daemon.operations import allocator, systemd
from kernqd.daemon.operations.discovery import find_devices
from kernqd.daemon.operations.loop import Loop
from kernqd.daemon.operations.selftest import self_test
from kernqd.daemon.rpc.gate import Gate
from kernqd.daemon.rpc.resumption import take_up
from kernqd.daemon.rpc.server import Server
from kernqd.daemon.rpc.service import Service
from kernqd.daemon.rpc.side_socket import PeerSocket
from kernqd.daemon.state.database import DAY
from kernqd.daemon.state.stores import Stores
from kernqd.daemon.users import Users
from kernqd.daemon.workers.device import DETACHED, SharedDevice, Tenant
from kernqd.settings import Settings, SettingsError

_UPKEEP_SECONDS = 0.5
_FORGET_SECONDS = 600.0
_DRAIN_LOOK_SECONDS = 0.02
_STOP_MICROSECONDS = 30_000_000

log = structlog.get_logger()


class Daemon:
    def __init__(self, read_settings: Callable[[], Settings]) -> None:
        self._read_settings = read_settings
        self._settings = settings = read_settings()
        self._users = Users(settings)
        self._users.on_change = self._on_users_changed
        self._clients = Clients(settings)
        self._jobs = Jobs(settings, Stores(settings.state_dir))
        self._devices: list[SharedDevice] = []
        self._stop, self._hurry = asyncio.Event(), False
        self._server: Server

    async def serve(self, on_ready: Callable[[Sequence[str]], None], lifeline: int | None) -> None:
        """Run until a signal comes, or until the far end of `lifeline` closes."""
        loop = asyncio.get_running_loop()
        if isinstance(loop, Loop):
            self._jobs.on_end.append(lambda job: loop.note_job(time.time() - job.submitted))
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, self._ask_to_stop)
        loop.add_signal_handler(signal.SIGHUP, lambda: None)
        if lifeline is not None:
            loop.add_reader(lifeline, self._on_orphaned, lifeline)
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 16), most))

        async with contextlib.AsyncExitStack() as stack:
            details = await self._start(stack, private=lifeline is not None)
            loop.add_signal_handler(signal.SIGHUP, self._reload)
            upkeep = asyncio.create_task(self._keep_up())
            upkeep.add_done_callback(lambda _: self._stop.set())
            stack.callback(upkeep.cancel)
            gc.freeze()  # A full collection would otherwise stall every job for tens of ms.
            names = {device.info.id: device.info.name for device in self._devices}
            log.info("ready", listen=self._server.addresses, devices=names, **details)
            systemd.notify(READY=1, STATUS=f"Serving {', '.join(names.values())}")
            on_ready(self._server.addresses)
            await self._stop.wait()
            if upkeep.done():
                upkeep.result()
            await self._drain()

    async def _start(self, stack: contextlib.AsyncExitStack, private: bool) -> dict[str, str]:
        settings, jobs = self._settings, self._jobs
        self._server = server = Server(settings, private)
        self._clients.private = private
        confiner = Confiner(settings)
        stack.callback(jobs.flush_log)
        stack.push_async_callback(jobs.history.close)
        await jobs.history.open()
        compiler = Compiler(settings, confiner)
        stack.push_async_callback(compiler.close)
        for found in await find_devices(compiler, settings):
            self._devices.append(device := SharedDevice(found, settings, confiner))
            stack.push_async_callback(device.close)
        # A private daemon's first job is test enough.
        if not private:
            await self._test_devices(compiler)
        for device in self._devices:
            if device.info.is_gpu or device is self._devices[0]:
                device.supply.keep_spare()
        jobs.history.on_open = partial(take_up, jobs, self._users, self._devices, compiler)
        await jobs.history.open()
        details = {}
        if settings.metrics_listen:
            from kernqd.daemon.operations.metrics import Metrics

            metrics = Metrics(settings.metrics_listen, self._users, self._devices, compiler, jobs)
            stack.push_async_callback(metrics.close)
            details["metrics"] = metrics.address
        gate = Gate(self._users)
        service = Service(gate, self._devices, compiler, self._clients, jobs)
        for path in server.sockets:
            stack.callback(PeerSocket(path, self._users, self._clients, service).close)
        await server.start(service, gate)
        stack.push_async_callback(server.stop, grace=0.5)
        return details

    async def _test_devices(self, compiler: Compiler) -> None:
        async def test(device: SharedDevice) -> Error | None:
            try:
                await self_test(device, compiler, self._settings)
            except Error as error:
                device.supply.fall_ill(error)
                return error
            return None

        failures = await asyncio.gather(*map(test, self._devices))
        if all(failures):
            raise Error(Reason.UNAVAILABLE, "\n".join(f.message for f in failures if f))

    async def _keep_up(self) -> None:
        """Reclaim what is idle, and show systemd that the loop and the schedulers are alive."""
        settings, jobs, forgotten = self._settings, self._jobs, -_FORGET_SECONDS
        pause = min(_UPKEEP_SECONDS, (systemd.watchdog_seconds() or DAY) / 3)
        forgetting: asyncio.Task[None] | None = None
        while True:
            self._users.refresh()
            for client in self._clients:
                client.reclaim(settings.buffer_seconds)
            jobs.kept.keep_up()
            connected = {client.tenant for client in self._clients}
            connected |= {Tenant(tenant.user, DETACHED) for tenant in connected}
            for device in self._devices:
                device.retire_idle(settings.idle_seconds, connected)
            if not (jobs.unfinished or any(self._clients)):
                allocator.give_back()
            jobs.note_running()
            jobs.results.expire(time.time() - settings.result_seconds)
            if time.monotonic() - forgotten > _FORGET_SECONDS and (
                not forgetting or forgetting.done()
            ):
                forgotten, forgetting = time.monotonic(), asyncio.create_task(self._forget())
            healthy = not all(device.supply.trouble for device in self._devices)
            await self._server.set_serving(healthy and not jobs.closed)
            if all(device.turns.is_sound() for device in self._devices):
                systemd.notify(WATCHDOG=1)
            if jobs.closed:  # Writing checkpoints takes as long as it takes.
                systemd.notify(EXTEND_TIMEOUT_USEC=_STOP_MICROSECONDS)
            await asyncio.sleep(pause)

    async def _forget(self) -> None:
        now, settings = time.time(), self._settings
        bounds = (now - settings.history_days * DAY, now - settings.result_seconds)
        with contextlib.suppress(Error):
            await self._jobs.history.ask(lambda database: database.forget(*bounds))

    async def _drain(self) -> None:
        jobs, seconds = self._jobs, self._settings.drain_seconds
        log.info("stopping", jobs=len(jobs.unfinished), drain_seconds=seconds)
        systemd.notify(STOPPING=1, EXTEND_TIMEOUT_USEC=_STOP_MICROSECONDS)
        jobs.closed = Error(Reason.UNAVAILABLE, "The daemon was shutting down. Try again later.")
        await self._server.set_serving(False)
        deadline = time.monotonic() + seconds
        while not self._hurry and time.monotonic() < deadline:
            jobs.suspend()
            unfetched = (job.ended for client in self._clients for job in client.jobs.values())
            if not jobs.busy and not any(unfetched):
                break
            await asyncio.sleep(_DRAIN_LOOK_SECONDS)
        message = (
            f"The job was interrupted: the daemon was stopped, and it did not end within "
            f"drain_seconds ({seconds:g} s).\nRun it again."
        )
        while True:
            for job in jobs.suspend():
                job.interrupt(Error(Reason.UNAVAILABLE, message))
            await asyncio.sleep(_DRAIN_LOOK_SECONDS)
            if self._hurry or not jobs.busy:
                break
        for client in self._clients:
            client.close(jobs.closed)
        jobs.note_running()
        await jobs.kept.save_all()

    def _ask_to_stop(self) -> None:
        """A second signal cuts the draining short."""
        self._hurry = self._stop.is_set()
        self._stop.set()

    def _on_orphaned(self, lifeline: int) -> None:
        asyncio.get_running_loop().remove_reader(lifeline)
        self._hurry = True
        self._stop.set()

    def _reload(self) -> None:
        self._jobs.flush_log()  # The log keeps its order.
        try:
            fresh = self._read_settings()
            if self._server.tls:
                self._server.tls.reload(fresh)
            elif fresh.tls_certificate:
                raise SettingsError("Adding the setting tls_certificate takes a restart.")
        except SettingsError as error:
            log.error("not reloaded", why=str(error))
            return
        left = self._settings.take_over(fresh)
        self._users.refresh(settings_changed=True)
        log.info("reloaded", needs_restart=left)

    def _on_users_changed(self, removed: set[str]) -> None:
        why = Error(Reason.UNAUTHENTICATED, "Your access has been changed or taken away.")
        for client in self._clients:
            with contextlib.suppress(Error):
                if self._users.identify(client.credential) is client.user:
                    continue
            client.close(why)
        for job in list(self._jobs.unfinished.values()):
            if job.user.key in removed:
                job.stop(why)
