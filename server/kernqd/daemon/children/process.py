"""The daemon's handle on one child: starting it, talking to it, and learning how it ended."""

from __future__ import annotations

import asyncio
import contextlib
import os
import select
import signal
import socket
import subprocess
from collections.abc import Callable, Sequence
from typing import Any, cast

from kernqd.protocol.framing import GarbageError, Message, Reader, frame
from kernqd.sandbox import Confinement, Limit
from kernqd.sandbox.cell import Cell
from kernqd.sandbox.environment import environment

_KEPT_STDERR = 4096


class Channel(asyncio.Protocol):
    """One socket to a child. Garbage on it ends the child."""

    def __init__(self, expected: Any, on_message: Callable[[Any], None], limit: int) -> None:
        self._reader: Reader[Any] = Reader(expected, limit)
        self._on_message = on_message
        self._transport: asyncio.Transport | None = None
        self.on_broken: Callable[[str], None] = lambda why: None

    def send(self, message: Message) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(frame(message))

    def close(self) -> None:
        if self._transport:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            for message in self._reader.feed(data):
                self._on_message(message)
        except GarbageError as error:
            self.on_broken(f"it sent garbage: {error}")
            self.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self.on_broken("")


class Pipe:
    """A child's standard output or error, drained as it fills."""

    def __init__(self, on_data: Callable[[bytes], None]) -> None:
        self._on_data = on_data
        self._descriptor, self.far_end = os.pipe()
        os.set_blocking(self._descriptor, False)
        self._poll = select.poll()
        self._poll.register(self._descriptor, select.POLLIN)
        asyncio.get_running_loop().add_reader(self._descriptor, self.drain)

    def drain(self) -> None:
        """Read what is there now. One read empties a pipe, and a flood cannot keep us here."""
        if self._descriptor < 0 or not self._poll.poll(0):  # A failed read costs far more.
            return
        if data := os.read(self._descriptor, 1 << 16):
            self._on_data(data)
        else:
            self.close()

    def close(self) -> None:
        if self._descriptor >= 0:
            asyncio.get_running_loop().remove_reader(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = -1


class Child:
    """A fresh interpreter, in a process group and a scratch folder of its own.

    It is sandboxed if it has a `confinement`. If that fails it exits, before its module is loaded.
    """

    def __init__(
        self,
        channels: Sequence[Channel],
        on_stdout: Callable[[bytes], None] | None = None,
        confinement: Confinement | None = None,
    ) -> None:
        self.pid = 0
        self.ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """How it ended, as a clause. Set once the process is really gone."""
        self.signal: signal.Signals | None = None
        self._cell = Cell(confinement, self.kill)
        self._channels = channels
        self._on_stdout = on_stdout or self._keep_stderr
        self._stderr = b""
        self._killed_for: str | None = None

    async def start(self, module: str, shared: Sequence[int] = ()) -> None:
        """Run `module`, whose `inside.begin` gets the channels and then `shared`."""
        self.stdout, self._stderr_pipe = Pipe(self._on_stdout), Pipe(self._keep_stderr)
        pairs = [socket.socketpair() for _ in self._channels]
        descriptors = [theirs.fileno() for _, theirs in pairs] + list(shared)
        try:
            command, scratch = self._cell.prepare(module)
            self._process = subprocess.Popen(  # noqa: ASYNC220 (vfork and exec: no wait to speak of)
                [*command, *map(str, [os.getpid(), *descriptors])],
                stdin=subprocess.DEVNULL,
                stdout=self.stdout.far_end,
                stderr=self._stderr_pipe.far_end,
                pass_fds=descriptors,
                cwd=scratch,
                env=environment(scratch),
                start_new_session=True,
            )
        except OSError as error:
            for ours, _ in pairs:
                ours.close()
            self._finish(f"it could not be started: {error}")
            return
        finally:
            for _, theirs in pairs:
                theirs.close()
            os.close(self.stdout.far_end)
            os.close(self._stderr_pipe.far_end)
        self.pid = self._process.pid
        self._cell.watch(self.pid)
        for channel, (ours, _) in zip(self._channels, pairs, strict=True):
            channel.on_broken = self.kill
            await _attach(channel, ours)

    @property
    def alive(self) -> bool:
        return bool(self.pid) and self._killed_for is None

    def kill(self, why: str = "") -> None:
        """End the child and all that it started. It may be dying by itself already."""
        if not self.alive:
            return
        self._killed_for = why
        self._cell.stop_watching()
        # It is reaped only after this, so its id cannot have passed to another process.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._reap(delay=0.001)

    def memory(self) -> int:
        """The bytes that it and its descendants hold, with their files but not their libraries."""
        return self._cell.usage().memory

    def processor_seconds(self) -> float:
        """The time for which it and its descendants have run."""
        return self._cell.processor_seconds()

    def set_memory_cap(self, memory: int | None) -> None:
        """From now on, end it if `memory()` passes this. Lift the cap with None."""
        self._cell.cap_memory(memory)

    @property
    def over_limit(self) -> Limit | None:
        """The cap that it was ended for, if any. Known by the time that `ended` is set."""
        return self._cell.over_limit

    @property
    def last_words(self) -> str:
        return self._stderr.decode(errors="replace").strip()

    def _keep_stderr(self, data: bytes) -> None:
        self._stderr = (self._stderr + data)[-_KEPT_STDERR:]

    def _reap(self, delay: float) -> None:
        if self._cell.occupied() or (status := self._process.poll()) is None:
            asyncio.get_running_loop().call_later(delay, self._reap, min(2 * delay, 0.05))
            return
        why = self._killed_for or self._cell.explain()
        if status >= 0:
            self._finish(why or f"it exited with status {status}")
        else:
            with contextlib.suppress(ValueError):
                self.signal = signal.Signals(-status)
            name = self.signal.name if self.signal else f"signal {-status}"
            self._finish(why or f"it was ended by {name}")

    def _finish(self, how: str) -> None:
        for pipe in (self.stdout, self._stderr_pipe):
            pipe.drain()
            pipe.close()
        for channel in self._channels:
            channel.close()
        self._cell.close()
        self.ended.set_result(how)


async def _attach(channel: Channel, ours: socket.socket) -> None:
    await asyncio.get_running_loop().create_unix_connection(lambda: channel, sock=ours)
