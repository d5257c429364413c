"""How much more memory the daemon's children can take without harm to the host."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

from kernqd.sandbox import cgroups

_RESERVE = 1 / 8  # for compilers, workers, and whatever else runs there


def spare_bytes() -> int:
    host = psutil.virtual_memory()
    bounds = [(host.total, host.available), *_cgroup_bounds()]
    return int(min(available - _RESERVE * total for total, available in bounds))


def _cgroup_bounds() -> Iterator[tuple[int, int]]:
    """Yield the limit of each cgroup round the daemon, and what is left of it."""
    own = cgroups.own()
    for folder in (own, *own.parents) if own else ():
        with contextlib.suppress(OSError, ValueError):  # It has no limit.
            limit = int((folder / "memory.max").read_text())
            yield limit, limit - _unreclaimable(folder)


def _unreclaimable(cgroup: Path) -> int:
    figures = dict(map(str.split, (cgroup / "memory.stat").read_text().splitlines()))
    cache = int(figures.get("active_file", 0)) + int(figures.get("inactive_file", 0))
    return int((cgroup / "memory.current").read_text()) - cache
