"""One compiler process, seen from the daemon, and the caps on each of its compiles."""

from __future__ import annotations

import asyncio
import time
from typing import NamedTuple, TypeVar

from kernq.errors import Error, Reason
from kernq.wire.units import show_size
from kernqd.daemon.children.process import Channel, Child
from kernqd.protocol.compiling import Begun, Reply, Request
from kernqd.protocol.framing import MAX_MESSAGE, Failed, GarbageError, Message
from kernqd.sandbox import Confinement, Limit

Expected = TypeVar("Expected", bound=Message)

_START_SECONDS = 120.0
_LOOK_SECONDS = 0.05
_PATIENCE = 10  # times the cap, by the clock, for a compile that sleeps or is kept waiting

_LAST_WORDS = {
    "UnsupportedVarArgFunction": (
        "A kernel calls a host function that takes any number of arguments, such as fprintf or "
        "snprintf, or one that throws, such as at().\nUse printf, and [] in place of at()."
    ),
}
"""What a compiler says as it exits for a fault in the source, and what that means."""


class Caps(NamedTuple):
    seconds: float  # of processor time
    memory: int


class _Reading(NamedTuple):
    clock: float
    seconds: float  # of processor time
    memory: int


class CompilerProcess:
    """Memory is capped by watching: a limit on address space would break the CUDA driver."""

    def __init__(self, confinement: Confinement | None) -> None:
        self.confinement = confinement
        self._channel = Channel(Reply, self._on_message, MAX_MESSAGE)
        self.child = Child([self._channel], confinement=confinement)
        self._reply: asyncio.Future[Reply] | None = None
        self._begun: _Reading | None = None

    async def ask(
        self, request: Request, expected: type[Expected], caps: Caps, subject: str
    ) -> Expected:
        """Return the reply, or raise why there is none. `subject` names what is compiled."""
        self._begun = None
        reply = self._reply = asyncio.get_running_loop().create_future()
        try:
            if not self.child.pid:
                await self.child.start("kernqd.compiler.child")
            self._channel.send(request)
            await self._watch(reply, caps, subject)
        except BaseException:
            self.child.kill("its compile was given up")
            raise
        if reply.done() and isinstance(result := reply.result(), expected):
            return result
        if reply.done() and isinstance(failed := reply.result(), Failed):
            raise failed.error()
        self.child.kill("it gave the wrong reply")
        how = await asyncio.shield(self.child.ended)
        if self.child.over_limit is Limit.MEMORY:
            raise _over_memory(subject, caps)
        for words, meaning in _LAST_WORDS.items():
            if words in self.child.last_words:
                raise Error(Reason.COMPILE_FAILED, meaning, log=self.child.last_words)
        raise Error(
            Reason.COMPILER_CRASHED,
            f"The compiler died while it worked on {subject}: {how}.\n"
            "Try again. If it dies again the source has met a bug in the compiler: simplify it, "
            f"or change the options.\n{self.child.last_words[-1000:]}".strip(),
            cause=how,
            signal=self.child.signal and self.child.signal.name,
            log=self.child.last_words,
        )

    async def _watch(self, reply: asyncio.Future[Reply], caps: Caps, subject: str) -> None:
        asked = time.monotonic()
        outcomes: list[asyncio.Future[Reply] | asyncio.Future[str]] = [reply, self.child.ended]
        while True:
            done, _ = await asyncio.wait(
                outcomes, timeout=_LOOK_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
            if done:
                return
            if self._begun is None:
                if time.monotonic() - asked > _START_SECONDS:
                    self.child.kill(f"it did not start within {_START_SECONDS:g} s")
                continue
            begun, now = self._begun, self._read()
            if (used := now.seconds - begun.seconds) > caps.seconds:
                shown = f"{caps.seconds:g} s of processor time"
                raise _over_cap(subject, "compile_seconds", caps.seconds, shown)
            if now.memory - begun.memory > caps.memory:
                raise _over_memory(subject, caps)
            if (waited := now.clock - begun.clock) > _PATIENCE * caps.seconds:
                raise _stalled(subject, caps, waited, used)

    def _read(self) -> _Reading:
        return _Reading(time.monotonic(), self.child.processor_seconds(), self.child.memory())

    def _on_message(self, message: Reply) -> None:
        if self._reply is None or self._reply.done():
            raise GarbageError("a reply to no request")
        if not isinstance(message, Begun):
            self._reply.set_result(message)
        elif self._begun is None:
            self._begun = self._read()


def _stalled(subject: str, caps: Caps, waited: float, used: float) -> Error:
    return Error(
        Reason.COMPILE_LIMIT,
        f"Compiling {subject} ran for only {used:.1f} s out of {waited:.0f} s, and was stopped.\n"
        "The daemon's host may be busy, so try again. A Python module must not sleep or wait as "
        "it is imported.",
        setting="compile_seconds",
        limit=caps.seconds,
        stalled=True,
    )


def _over_memory(subject: str, caps: Caps) -> Error:
    return _over_cap(subject, "compile_memory", caps.memory, f"{show_size(caps.memory)} of memory")


def _over_cap(subject: str, setting: str, limit: float, shown: str) -> Error:
    return Error(
        Reason.COMPILE_LIMIT,
        f"Compiling {subject} took more than {shown}, and was stopped.\n"
        "Look for what multiplies code: forced unrolling, deep inlining, nested macros or "
        f"templates, huge initialisers. Or ask the admin to raise {setting}.",
        setting=setting,
        limit=limit,
    )
