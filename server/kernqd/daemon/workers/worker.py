"""One worker, seen from the daemon."""

from __future__ import annotations

import asyncio
import os
import signal
from collections.abc import Callable
from typing import Protocol, TypeVar

import structlog

from kernq.errors import Error, Reason
from kernqd.daemon.children.process import Channel, Child
from kernqd.daemon.workers.memory import WorkerMemory
from kernqd.protocol import work as m
from kernqd.protocol.assertions import with_assertion
from kernqd.protocol.framing import Failed, GarbageError, Message
from kernqd.sandbox import Confinement, Limit

Expected = TypeVar("Expected", bound=Message)

_START_SECONDS = 120.0
_MAX_REPLY = 2 << 20

_BAD_ACCESS = "it read or wrote memory that is not its own"
_SIGNS = {
    signal.SIGSEGV: _BAD_ACCESS,
    signal.SIGBUS: _BAD_ACCESS,
    signal.SIGFPE: "it divided an integer by zero",
    signal.SIGILL: "it reached a trap, or code that cannot be reached",
    signal.SIGTRAP: "it reached a trap, or code that cannot be reached",
    signal.SIGABRT: "the runtime gave up, as it does when a kernel has written over its memory",
}

log = structlog.get_logger()


class Listener(Protocol):
    """Whoever has the run channel just now."""

    def on_reply(self, reply: m.RunReply) -> None: ...

    def on_output(self, data: bytes) -> None: ...

    def on_death(self, cause: Error) -> None: ...


class Worker:
    def __init__(
        self, config: m.Open, confinement: Confinement | None, patience: Callable[[], float]
    ) -> None:
        """`patience` tells the seconds that it may take over a copy or an allocation."""
        self._config = config
        self._channel = Channel(m.RunReply, self._on_reply, limit=_MAX_REPLY)
        self.memory = WorkerMemory(self.kill, patience)
        self.child = Child([self._channel, self.memory.channel], self._on_output, confinement)
        self.child.ended.add_done_callback(self._on_end)
        self.listener: Listener | None = None
        self.cause: Error | None = None
        """Why it died, or is dying."""
        self.overran = ""
        """The latest kernel that was seen to write outside an array, and may have done damage."""
        self.died_under: Listener | None = None
        """Whoever had the run channel when it died."""
        self._unbidden = False
        self._on_death: set[Callable[[], None]] = set()

    async def start(self) -> None:
        try:
            shared = [self.memory.descriptor, self.memory.far_end.fileno()]
            await self.child.start("kernqd.worker.child", shared)
        finally:
            self.memory.far_end.close()
            os.close(self.memory.descriptor)
        too_slow = Error(Reason.UNAVAILABLE, f"It did not start within {_START_SECONDS:g} s.")
        try:
            await self.ask(self._config, m.Done, _START_SECONDS, too_slow)
        except Error as error:
            self.kill(error)
            log.error("worker did not start", error=error.message, stderr=self.child.last_words)
            raise Error(
                Reason.UNAVAILABLE,
                f"No worker could be started on {self._config.device.name}. Try again later, "
                f"or tell the admin.\n{error.message.splitlines()[0]}",
            ) from None

    @property
    def alive(self) -> bool:
        return self.child.alive

    @property
    def killed_from_outside(self) -> bool:
        """It did not crash, and the daemon did not end it: an admin or the system did."""
        return self._unbidden and self.child.signal not in _SIGNS and not self.child.over_limit

    def send(self, request: m.RunRequest) -> None:
        self._channel.send(request)

    async def ask(
        self, request: m.RunRequest, expected: type[Expected], seconds: float, too_slow: Error
    ) -> Expected:
        """Send a request that has one reply. Nobody else may be using the run channel."""
        question = _Question()
        if self.child.ended.done():
            question.on_death(self._explain())
        self.listener = question
        self.send(request)
        timer = asyncio.get_running_loop().call_later(seconds, self.kill, too_slow)
        try:
            reply = await question.reply
        finally:
            timer.cancel()
            self.listener = None
        if isinstance(reply, expected):
            return reply
        if isinstance(reply, Failed):
            raise reply.error()
        error = reply if isinstance(reply, Error) else _fault("it gave a wrong reply")
        self.kill(error)
        raise error

    def kill(self, cause: Error) -> None:
        if self.alive:
            self.cause = cause
            self.child.kill()

    def when_dead(self, callback: Callable[[], None]) -> None:
        self._on_death.add(callback)

    def forget(self, callback: Callable[[], None]) -> None:
        self._on_death.discard(callback)

    def lost(self, what: str = "The buffer was") -> Error:
        """The error for something that died with this worker."""
        cause = self._explain()
        return Error(
            Reason.BUFFER_LOST,
            f"{what} lost when your worker on {self._config.device.name} ended "
            f"({cause.reason}: {cause.message.splitlines()[0]})\nSend the data again.",
            cause=cause.reason,
        )

    def _explain(self) -> Error:
        if self.cause:
            return self.cause
        if self.child.over_limit is Limit.MEMORY:
            return Error(
                Reason.MEMORY_LIMIT,
                "Your worker took more of the host's memory than host_memory allows, and was "
                "ended.\nLook for huge private arrays, or ask the admin to raise host_memory.",
            )
        if self.child.signal in _SIGNS:
            return _fault(f"{_SIGNS[self.child.signal]} ({self.child.signal.name})")
        how = self.child.ended.result() if self.child.ended.done() else "it is ending"
        return _fault(f"its worker died: {how}")

    def _on_reply(self, reply: m.RunReply) -> None:
        if isinstance(reply, Failed) and reply.reason is Reason.KERNEL_FAULT:
            self.kill(reply.error())
        elif self.listener is None:
            raise GarbageError("a reply to no request")
        elif self.alive:
            self.listener.on_reply(reply)

    def _on_output(self, data: bytes) -> None:
        if self.listener:
            self.listener.on_output(data)

    def _on_end(self, _: object) -> None:
        self.died_under, self._unbidden = self.listener, self.cause is None
        if self.cause is None:
            self.cause = self._explain()
            log.warning("worker died", how=self.child.ended.result(), stderr=self.child.last_words)
        self.cause = with_assertion(self.cause, self.child.last_words)
        self.memory.fail_all(self.lost())
        for callback in list(self._on_death):
            callback()
        if self.listener:
            self.listener.on_death(self.cause)


class _Question:
    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self.reply: asyncio.Future[m.RunReply | Error] = loop.create_future()

    def on_reply(self, reply: m.RunReply | Error) -> None:
        if not self.reply.done():
            self.reply.set_result(reply)

    def on_output(self, data: bytes) -> None:
        """Only jobs have output."""

    def on_death(self, cause: Error) -> None:
        self.on_reply(cause)


def _fault(clause: str) -> Error:
    return Error(Reason.KERNEL_FAULT, f"The kernel crashed: {clause}.")
