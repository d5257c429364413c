"""Runs a program with the shim as its only OpenCL driver, and serves each of its processes."""

from __future__ import annotations

import contextlib
import gc
import mmap
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from kernq._client import Client
from kernq._job import seconds
from kernq.errors import Error, Reason
from kernq.exec import shim
from kernq.exec.messages import Messages
from kernq.exec.process import Setup
from kernq.exec.server import Server
from kernq.v1.device_pb2 import ListDevicesRequest

_PASSED_ON = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
# These would add devices to the daemon's, or hide it.
_UNSET = ("OCL_ICD_FILENAMES", "SYCL_DEVICE_FILTER", "PYOPENCL_CTX")
_DEVICE_USM = (
    "The program crashed in host code. One cause is to read or write memory from malloc_device "
    "there, which only a CPU device allows.\nIf it does, copy the data, or use malloc_shared."
)
_TARGET = re.compile(rb"__CLANG_OFFLOAD_BUNDLE__sycl-(\w+)")


def run(gpu: Client, command: Sequence[str], checked: bool, time_limit: float | None) -> int:
    """Return the program's exit status, or minus the signal that ended it."""
    welcome = [device.id for device in gpu._link.welcome.devices]
    devices = [d for d in gpu._call("ListDevices", ListDevicesRequest()).devices if d.id in welcome]
    device = min(devices, key=lambda d: (bool(d.trouble), not d.is_gpu, d.jobs, d.memory_held))
    if not device.max_local_size:
        raise Error(Reason.UNSUPPORTED, "The daemon is too old for kernq exec. Have it upgraded.")
    limit = seconds(time_limit)
    setup = Setup(gpu._link.channel.target, device, checked, limit, Messages())
    with tempfile.TemporaryDirectory(prefix="kernq-") as folder, _serving(Path(folder), setup):
        Path(folder, "kernq.icd").write_bytes(bytes(shim.library()) + b"\n")
        gc.freeze()  # A look through all the imported modules would stall the program for 30 ms.
        status = _wait_for(_start(command, Path(folder)))
    if status and (advice := _ahead_of_time(command[0])):
        setup.messages.say(advice)
    elif status == -signal.SIGSEGV and setup.has_device_usm.is_set():
        setup.messages.say(_DEVICE_USM)
    return status


def _start(command: Sequence[str], folder: Path) -> subprocess.Popen[bytes]:
    environment = {name: value for name, value in os.environ.items() if name not in _UNSET} | {
        "KERNQ_EXEC_SOCKET": str(folder / "socket"),
        "OCL_ICD_VENDORS": f"{folder}/",
        # It hides local GPUs. dpctl finds nothing unless Level Zero is named, if only in vain.
        "ONEAPI_DEVICE_SELECTOR": "opencl:*;level_zero:99",
        "SYCL_DEVICE_ALLOWLIST": "",  # icpx's own list hides every GPU but Intel's.
    }
    try:
        return subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        missing = isinstance(error, FileNotFoundError)
        name, cure = command[0], ""
        if name.endswith(".py") and Path(name).is_file():
            cure = f" Write python {name}."
        elif missing and Path(name).is_file() and "/" not in name:
            cure = f" Write ./{name}."
        raise Error(
            Reason.NOT_FOUND if missing else Reason.INVALID_ARGUMENT,
            f"{name} cannot be run: {error.strerror}.{cure}",
            status=127 if missing else 126,
        ) from None


def _wait_for(program: subprocess.Popen[bytes]) -> int:
    def pass_on(number: int, frame: object) -> None:
        if number in _PASSED_ON or not _has_the_keyboard():  # Else the program has had it too.
            program.send_signal(number)

    # The handlers stay: a signal to the whole group may end the program before it is seen here.
    for number in _PASSED_ON + _FROM_THE_KEYBOARD:
        signal.signal(number, pass_on)
    return program.wait()


def _has_the_keyboard() -> bool:
    with contextlib.suppress(OSError), Path("/dev/tty").open("rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


@contextlib.contextmanager
def _serving(folder: Path, setup: Setup) -> Iterator[None]:
    servers: set[Server] = set()

    def serve(server: Server) -> None:
        server.serve()
        servers.discard(server)

    def accept() -> None:
        with contextlib.suppress(OSError):
            while True:
                servers.add(server := Server(listener.accept()[0], setup))
                threading.Thread(target=serve, args=[server], daemon=True).start()

    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(str(folder / "socket"))
        except OSError as error:
            message = f"No socket can be made in {folder}: {error}.\nSet TMPDIR to a shorter path."
            raise Error(Reason.UNSUPPORTED, message) from None
        listener.listen()
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            for server in list(servers):
                server.close()


def _ahead_of_time(program: str) -> str:
    """Return advice if a SYCL program has no SPIR-V. Its runtime fails without asking a driver."""
    targets = set()
    with (
        contextlib.suppress(OSError, ValueError),
        Path(shutil.which(program) or program).open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as contents,
    ):
        targets = {name.decode() for name in _TARGET.findall(contents)}
    if not targets or "spir64" in targets:
        return ""
    return (
        f"{program} has only code that was compiled ahead of time, for {', '.join(sorted(targets))}"
        ", and kernq needs SPIR-V.\nAdd spir64 to its -fsycl-targets, or leave that option out."
    )
