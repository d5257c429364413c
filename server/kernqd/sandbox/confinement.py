"""What one child may see and use, and the command that starts it so."""

from __future__ import annotations

import enum
import sys
from pathlib import Path

from msgspec import Struct, json
from msgspec.structs import replace


class Confinement(Struct, frozen=True, kw_only=True):
    """What a child gets besides the runtime and its scratch folder.

    Where a readable and a hidden path lie one inside the other, the inner one decides.
    """

    readable: tuple[str, ...] = ()
    hidden: tuple[str, ...] = ()
    backends: tuple[str, ...] = ()  # whose device nodes it may open
    may_spawn: bool = False  # it may start processes, as well as threads
    memory: int | None = None  # bytes, scratch files included
    tasks: int | None = None  # threads, of all its processes together


class Limit(enum.StrEnum):
    MEMORY = "memory"
    TASKS = "tasks"
    FILES = "files"


def command(module: str, confinement: Confinement | None, cgroup: str = "") -> list[str]:
    """Return a command that runs `module`. Its working folder is its scratch folder."""
    python = [sys.executable, "-P", "-m"]
    if confinement is None:
        return [*python, module]
    readable, hidden = (
        tuple(str(Path(path).absolute()) for path in paths)
        for paths in (confinement.readable, confinement.hidden)
    )
    confinement = replace(confinement, readable=readable, hidden=hidden)
    return [*python, __package__, json.encode(confinement).decode(), cgroup, module]
