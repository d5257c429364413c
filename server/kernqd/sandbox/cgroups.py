"""Gives each child a cgroup, where the daemon has been delegated a part of the v2 tree."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
from pathlib import Path

from kernqd.sandbox.confinement import Limit

_CONTROLLERS = ("memory", "pids")


@functools.cache
def delegated() -> Path | None:
    """Return the folder for children's cgroups. Call it before any other process is started."""
    with contextlib.suppress(OSError):
        if folder := own():
            return claim(folder)
    return None


def own() -> Path | None:
    """Return the folder of this process's cgroup, if the host has the v2 tree."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            if line.startswith("0::/"):
                return Path("/sys/fs/cgroup", line.removeprefix("0::/"))
    return None


def claim(own: Path) -> Path | None:
    """Prepare the daemon's own cgroup to hold others, if it is the daemon's to manage."""
    if not (
        _is_delegated(own)
        and set(_CONTROLLERS) <= set((own / "cgroup.controllers").read_text().split())
        and (own / "cgroup.procs").read_text().split() == [str(os.getpid())]
    ):
        return None
    # A cgroup that hands controllers down may hold no process itself.
    (own / "daemon").mkdir(exist_ok=True)
    (own / "daemon/cgroup.procs").write_text(str(os.getpid()))
    (own / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in _CONTROLLERS))
    return own


def _is_delegated(cgroup: Path) -> bool:
    """Root owns every cgroup, so it goes by the mark that systemd leaves."""
    if os.geteuid():
        return cgroup.stat().st_uid == os.geteuid()
    return "user.delegate" in os.listxattr(cgroup)


class Cgroup:
    def __init__(self, parent: Path, memory: int | None, tasks: int | None) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="child-", dir=parent))
        (self.path / "memory.oom.group").write_text("1")
        with contextlib.suppress(OSError):  # absent where swap is not accounted
            (self.path / "memory.swap.max").write_text("0")
        # One task too many is let in, so that the daemon sees it and can say why the child ended.
        (self.path / "pids.max").write_text("max" if tasks is None else str(tasks + 1))
        self.cap_memory(memory)

    def cap_memory(self, memory: int | None) -> None:
        (self.path / "memory.max").write_text("max" if memory is None else str(memory))

    def limit_met(self) -> Limit | None:
        """Say which limit the kernel has enforced, if any."""
        if self._events("memory", "oom") and self._events("memory", "oom_kill"):
            return Limit.MEMORY
        return Limit.TASKS if self._events("pids", "max") else None

    def populated(self) -> bool:
        """It cannot be removed until the last process has quite finished dying."""
        return bool(self._events("cgroup", "populated"))

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            self.path.rmdir()

    def _events(self, controller: str, name: str) -> int:
        with contextlib.suppress(OSError):
            lines = (self.path / f"{controller}.events").read_text().splitlines()
            return int(dict(map(str.split, lines)).get(name, 0))
        return 0
