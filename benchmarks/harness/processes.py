"""Other processes: objects that live in one, scripts, and how much memory one takes."""

import multiprocessing
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any

import psutil

_resident: Any = None


class Remote:
    """`kind(*arguments)` in a new process. Calling one of its methods gives a future."""

    def __init__(self, kind: Callable[..., object], *arguments: object) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.made = self._pool.submit(_make, kind, *arguments)

    def __getattr__(self, method: str) -> Callable[..., Future[Any]]:
        self.made.result()
        return lambda *arguments: self._pool.submit(_call, method, *arguments)

    def __enter__(self) -> "Remote":
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)


def _make(kind: Callable[..., object], *arguments: object) -> None:
    global _resident
    _resident = kind(*arguments)


def _call(method: str, *arguments: object) -> object:
    return getattr(_resident, method)(*arguments)


@contextmanager
def script(command: list[Any], env: dict[str, str] | None = None) -> Iterator[Callable[[], str]]:
    """Start a process, and give a function that sends it an empty line and returns its answer."""
    pipe = subprocess.PIPE
    with subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, bufsize=0) as process:

        def ask() -> str:
            process.stdin.write(b"\n")
            if not (line := process.stdout.readline()):
                raise RuntimeError(f"{command[0]} ended with status {process.wait()}")
            return line.decode()

        yield ask


def seconds_to_first_line(command: list[Any], env: dict[str, str] | None = None) -> float:
    """The script prints a line once it has checked its result. Its exit is not timed."""
    start = time.perf_counter()
    with script(command, env) as ask:
        ask()
        return time.perf_counter() - start


@contextmanager
def resident_mib(pid: int) -> Iterator[list[float]]:
    """Sample a process's resident memory, a hundred times a second."""
    process, done = psutil.Process(pid), threading.Event()
    samples = [process.memory_info().rss / 2**20]

    def watch() -> None:
        while not done.wait(0.01):
            samples.append(process.memory_info().rss / 2**20)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield samples
    finally:
        done.set()
        watcher.join()
