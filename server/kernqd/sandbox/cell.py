"""The daemon's side of one child's sandbox: its scratch folder, its cgroup and its caps."""

from __future__ import annotations

import asyncio
import tempfile
from collections.abc import Callable
from pathlib import Path

from kernq.wire.units import show_size
from kernqd.sandbox import cgroups, scratch
from kernqd.sandbox.confinement import Confinement, Limit, command
from kernqd.sandbox.usage import MAX_FILES, Usage, UsageMeter

_LOOK_SECONDS = 0.1


class Cell:
    """With no confinement there is still a scratch folder, and a memory cap if one is set."""

    def __init__(self, confinement: Confinement | None, end: Callable[[str], None]) -> None:
        self.over_limit: Limit | None = None
        self._confinement, self._end = confinement, end
        self._memory_cap = confinement.memory if confinement else None
        self._task_cap = confinement.tasks if confinement else None
        self._scratch: Path | None = None
        self._cgroup: cgroups.Cgroup | None = None
        self._meter: UsageMeter | None = None
        self._next_look: asyncio.TimerHandle | None = None

    def prepare(self, module: str) -> tuple[list[str], Path]:
        """Return the command that runs `module` in here, and the folder to run it in."""
        self._scratch = Path(tempfile.mkdtemp(prefix="kernqd-"))
        if self._confinement and (parent := cgroups.delegated()):
            self._cgroup = cgroups.Cgroup(parent, self._memory_cap, self._task_cap)
        cgroup = str(self._cgroup.path) if self._cgroup else ""
        return command(module, self._confinement, cgroup), self._scratch

    def watch(self, leader: int) -> None:
        assert self._scratch
        may_spawn = self._confinement is None or self._confinement.may_spawn
        self._meter = UsageMeter(leader, self._scratch, may_spawn)
        self._look_later()

    def usage(self) -> Usage:
        return self._meter.read() if self._meter else Usage()

    def processor_seconds(self) -> float:
        self.usage()
        self.usage()  # Only now does it read the clocks of the processes that it has just found.
        return self._meter.seconds if self._meter else 0.0

    def cap_memory(self, memory: int | None) -> None:
        self._memory_cap = memory
        if self._cgroup:
            self._cgroup.cap_memory(memory)
        self._look_later()

    def explain(self) -> str:
        """Name the limit that the child went over, as a clause. Empty if there is none."""
        if self._cgroup and not self.over_limit:
            self.over_limit = self._cgroup.limit_met()
        match self.over_limit:
            case Limit.MEMORY:
                return f"it used more than {show_size(self._memory_cap or 0)} of memory"
            case Limit.TASKS:
                return f"it ran more than {self._task_cap} threads and processes"
            case Limit.FILES:
                return f"it had more than {MAX_FILES} files, or folders nested too deep"
        return ""

    def occupied(self) -> bool:
        """Whether the child, or something that it started, can still run."""
        if self._cgroup:
            return self._cgroup.populated()
        return bool(self._meter and self._meter.any_running())

    def stop_watching(self) -> None:
        if self._next_look:
            self._next_look.cancel()

    def close(self) -> None:
        self.stop_watching()
        if self._scratch:
            scratch.remove(self._scratch)
        if self._cgroup:
            self._cgroup.remove()
        self._scratch = self._cgroup = self._meter = None

    def _look_later(self) -> None:
        capped = self._confinement is not None or self._memory_cap is not None
        if capped and self._meter and not self._next_look:
            self._next_look = asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._look)

    def _look(self) -> None:
        usage = self.usage()
        if self._memory_cap is not None and usage.memory > self._memory_cap:
            self.over_limit = Limit.MEMORY
        elif self._task_cap is not None and usage.tasks > self._task_cap:
            self.over_limit = Limit.TASKS
        elif usage.too_many_files:
            self.over_limit = Limit.FILES
        if self.over_limit:
            self._end(self.explain())
        else:
            self._next_look = None
            self._look_later()
