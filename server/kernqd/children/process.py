"""The daemon's handle on one child: starting it, talking to it, and learning how it ended."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import psutil

import kernq
import kernqd
from kernqd.children.wire import GarbageError, Message, Reader, frame

# Children get what their runtimes need from the environment, and none of the daemon's secrets.
_INHERITED = (
    *("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME", "CONDA_PREFIX"),
    *("CUDA_", "NVIDIA_", "OCL_", "CL_CONFIG_", "ONEAPI_", "SYCL_", "UR_", "ZE_", "ZES_"),
)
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
        asyncio.get_running_loop().add_reader(self._descriptor, self.drain)

    def drain(self) -> None:
        """Read what is there now. One read empties a pipe, and a flood cannot keep us here."""
        if self._descriptor < 0:
            return
        with contextlib.suppress(BlockingIOError):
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
    """A fresh interpreter, in a process group and a scratch folder of its own."""

    def __init__(
        self, channels: Sequence[Channel], on_stdout: Callable[[bytes], None] | None = None
    ) -> None:
        self.pid = 0
        self.ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """How it ended, as a clause. Set once the process is really gone."""
        self.signal: signal.Signals | None = None
        self._channels = channels
        self._on_stdout = on_stdout or self._keep_stderr
        self._stderr = b""
        self._killed_for: str | None = None

    async def start(self, module: str, shared: Sequence[int] = ()) -> None:
        """Run `module`, whose `inside.begin` gets the channels and then `shared`."""
        self._scratch = Path(tempfile.mkdtemp(prefix="kernqd-"))
        self.stdout, self._stderr_pipe = Pipe(self._on_stdout), Pipe(self._keep_stderr)
        pairs = [socket.socketpair() for _ in self._channels]
        descriptors = [theirs.fileno() for _, theirs in pairs] + list(shared)
        try:
            self._process = subprocess.Popen(  # noqa: ASYNC220 (vfork and exec: no wait to speak of)
                [sys.executable, "-P", "-m", module, *map(str, [os.getpid(), *descriptors])],
                stdin=subprocess.DEVNULL,
                stdout=self.stdout.far_end,
                stderr=self._stderr_pipe.far_end,
                pass_fds=descriptors,
                cwd=self._scratch,
                env=_environment(self._scratch),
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
        # It is reaped only after this, so its id cannot have passed to another process.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._reap(delay=0.001)

    def memory(self) -> int:
        """The bytes that it and its descendants hold, leaving out the libraries that they map."""
        try:
            family = psutil.Process(self.pid).children(recursive=True)
        except psutil.Error:
            return 0
        return sum(map(_own_memory, [self.pid, *(process.pid for process in family)]))

    @property
    def last_words(self) -> str:
        return self._stderr.decode(errors="replace").strip()

    def _keep_stderr(self, data: bytes) -> None:
        self._stderr = (self._stderr + data)[-_KEPT_STDERR:]

    def _reap(self, delay: float) -> None:
        if (status := self._process.poll()) is None:
            asyncio.get_running_loop().call_later(delay, self._reap, min(2 * delay, 0.05))
        elif status >= 0:
            self._finish(self._killed_for or f"it exited with status {status}")
        else:
            with contextlib.suppress(ValueError):
                self.signal = signal.Signals(-status)
            name = self.signal.name if self.signal else f"signal {-status}"
            self._finish(self._killed_for or f"it was ended by {name}")

    def _finish(self, how: str) -> None:
        for pipe in (self.stdout, self._stderr_pipe):
            pipe.drain()
            pipe.close()
        for channel in self._channels:
            channel.close()
        shutil.rmtree(self._scratch, ignore_errors=True)
        self.ended.set_result(how)


async def _attach(channel: Channel, ours: socket.socket) -> None:
    await asyncio.get_running_loop().create_unix_connection(lambda: channel, sock=ours)


def _own_memory(pid: int) -> int:
    try:
        lines = Path(f"/proc/{pid}/status").read_bytes().splitlines()
    except OSError:
        return 0
    kibibytes = {line.split(b":")[0]: line.split()[-2:][0] for line in lines if line}
    wanted = [b"RssAnon", b"RssShmem", b"VmSwap"] if b"RssAnon" in kibibytes else [b"VmRSS"]
    return 1024 * sum(int(kibibytes.get(name, 0)) for name in wanted)


def _environment(scratch: Path) -> dict[str, str]:
    environment = {key: value for key, value in os.environ.items() if key.startswith(_INHERITED)}
    # Run from a checkout, the packages are found only through the daemon's own path.
    roots = [str(Path(package.__path__[0]).parent) for package in (kernq, kernqd)]
    roots = [root for root in roots if Path(root).name not in ("site-packages", "dist-packages")]
    inherited = environment.get("PYTHONPATH", "").split(os.pathsep)
    paths = dict.fromkeys(str(Path(entry).absolute()) for entry in roots + inherited if entry)
    return environment | {
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local")),
        "PYTHONUTF8": "1",
        "HOME": str(scratch),
        "TMPDIR": str(scratch),
        "OPENBLAS_NUM_THREADS": "1",
        "CUDA_CACHE_DISABLE": "1",
    }
