"""The progress bar of a job or a sweep, in a terminal or a notebook."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskID,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from kernq._records import Event
from kernq.session.follower import JobFollower
from kernq.wire.text import harmless
from kernq.wire.units import counted

_FRAME_SECONDS = 0.1


def new_bar(console: Console, **options: Any) -> Progress:
    """Its tasks need the field `note`."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    options = {"auto_refresh": False, "redirect_stdout": False} | options
    return Progress(*columns, console=console, **options)


def show(bar: Progress, task: TaskID, event: Event) -> None:
    """Bring a job's bar up to date. Its note stays while the job prints or warns."""
    if event.kind not in ("output", "warning"):
        note = harmless(event.text) if event.kind in ("waiting", "progress") else ""
        bar.update(task, completed=event.fraction, note=note)


@contextlib.contextmanager
def job_counter(total: int | None) -> Iterator[Callable[[int], None]]:
    """Draw one bar for many jobs. What it gives takes the number that have ended."""
    with new_bar(Console(stderr=True), auto_refresh=True) as bar:
        task = bar.add_task("sweep", total=total, note="")
        yield lambda ended: bar.update(task, completed=ended, note=counted(ended, "job"))


def follow_with_bar(follower: JobFollower, label: str, timeout: float | None) -> None:
    follower.watched = True
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    with new_bar(Console(stderr=True)) as bar:
        task, seen = bar.add_task(label, total=1.0, note=""), 0
        while True:
            left = deadline - time.monotonic()
            ended = follower.wait_until(lambda: follower.outcome, min(left, _FRAME_SECONDS))
            news = follower.events[seen:]
            seen += len(news)
            for event in news:
                show(bar, task, event)
                if event.kind == "warning":
                    bar.console.print(harmless(event.text), markup=False, highlight=False)
            bar.refresh()
            if ended or left <= _FRAME_SECONDS:
                return
