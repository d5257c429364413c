"""What a child's process group holds, as /proc and its scratch folder show it."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from kernqd.sandbox.scratch import files_in

MAX_FILES = 8192
"""Descriptors and scratch files together. Measuring more would hold the daemon up."""

_FIELD = re.compile(rb"^(RssAnon|RssShmem|VmRSS|VmPTE|VmSwap|Threads):\s*(\d+)", re.MULTILINE)
_BLOCK = 512


class Usage(NamedTuple):
    memory: int = 0
    tasks: int = 0
    too_many_files: bool = False


class UsageMeter:
    def __init__(self, leader: int, scratch: Path, may_spawn: bool) -> None:
        self._leader, self._scratch, self._may_spawn = leader, scratch, may_spawn
        self._clocks: dict[int, int] = {}
        self._known = [leader]
        self._usage = Usage()
        self.seconds = 0.0
        """The processor time that they had used when last read, also those that have ended."""

    def read(self) -> Usage:
        """Processes that have not run have taken nothing, so an idle child costs next to none."""
        clocks = {}
        for pid in self._known:
            with contextlib.suppress(OSError):
                clocks[pid] = time.clock_gettime_ns(~pid << 3 | 2)  # `clock_getcpuclockid`
        if clocks != self._clocks:
            self.seconds += (
                sum(max(ns - self._clocks.get(p, 0), 0) for p, ns in clocks.items()) / 1e9
            )
            # The clocks were read first, so a process that is started after this shows in them.
            self._clocks, self._known = clocks, list(self._members())
            self._usage = self._measure(self._known)
        return self._usage

    def any_running(self) -> bool:
        """Whether any process is more than a corpse that waits for its parent."""
        for pid in self._members():
            with contextlib.suppress(OSError):
                status = _status(Path(f"/proc/{pid}"))
                if b"VmRSS" in status or status.get(b"Threads", 0) > 1:
                    return True
        return False

    def _members(self) -> Iterable[int]:
        return _group(self._leader) if self._may_spawn else [self._leader]

    def _measure(self, pids: Iterable[int]) -> Usage:
        total: Counter[bytes] = Counter()
        sources: list[Iterator[os.stat_result | None]] = [files_in(self._scratch)]
        for pid in pids:
            with contextlib.suppress(OSError):
                thread, status = _living_thread(pid)
                total.update(status)
                sources.append(_nameless_files(thread))
        try:
            files = list(itertools.islice(itertools.chain(*sources), MAX_FILES + 1))
        except OSError:
            return self._usage._replace(too_many_files=True)
        sizes = {(file.st_dev, file.st_ino): _BLOCK * file.st_blocks for file in files if file}
        private = total[b"RssAnon" if b"RssAnon" in total else b"VmRSS"]
        private += total[b"VmSwap"] + total[b"VmPTE"]
        # Shared memory that is both mapped and open shows up in both figures.
        shared = max(1024 * total[b"RssShmem"], sum(sizes.values()))
        return Usage(1024 * private + shared, total[b"Threads"], len(files) > MAX_FILES)


def _group(leader: int) -> Iterator[int]:
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):  # noqa: PTH208
        with contextlib.suppress(OSError):
            if os.getpgid(pid) == leader:
                yield pid


def _living_thread(pid: int) -> tuple[Path, dict[bytes, int]]:
    """Once a process's first thread has ended, only the others show its memory and files."""
    process = Path(f"/proc/{pid}")
    first = _status(process)
    if b"VmRSS" not in first:
        for thread in (process / "task").iterdir():
            if b"VmRSS" in (status := _status(thread)):
                return thread, status
    return process, first


def _status(thread: Path) -> dict[bytes, int]:
    return {name: int(value) for name, value in _FIELD.findall((thread / "status").read_bytes())}


def _nameless_files(thread: Path) -> Iterator[os.stat_result | None]:
    """For each descriptor: its file, if that is a memfd or has been deleted."""
    with contextlib.suppress(OSError), os.scandir(thread / "fd") as descriptors:
        for descriptor in descriptors:
            with contextlib.suppress(OSError):
                file = descriptor.stat()
                yield None if file.st_nlink else file
