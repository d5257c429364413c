"""Watches a job to its end, and tells how it went."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import kernq
from kernq.cli.output import as_plain, console, print_json, say
from kernq.cli.wording import reworded
from kernq.wire.text import harmless
from kernq.wire.units import counted, show_seconds

if TYPE_CHECKING:
    from kernq.cli.files import Output


def follow(job: kernq.Job, label: str, as_json: bool) -> kernq.Report:
    """What the kernel prints goes to standard output as it comes, unless that is for JSON."""
    from kernq._progress import new_bar, show

    screen, on_terminal = console(stderr=True), sys.stdout.isatty()
    bar = new_bar(screen, transient=True, disable=not screen.is_terminal)
    task = bar.add_task(harmless(label), total=1.0, note="")
    try:
        bar.start()
        for event in job.events():
            show(bar, task, event)
            bar.refresh()
            if event.kind == "waiting" and bar.disable and not as_json:
                say(event.text, "waiting")
            if event.kind == "warning":
                bar.live.stop()
                say(reworded(event.text), "warning", "yellow")
                bar.start()
            if event.kind != "output" or as_json:
                continue
            if on_terminal:
                bar.live.stop()  # The two would share a line.
            print(harmless(event.text) if on_terminal else event.text, end="", flush=True)
            if event.text.endswith("\n"):
                bar.start()
    finally:
        bar.live.stop()
    return job.result()


def conclude(id: str, report: kernq.Report, saved: Sequence[Output], as_json: bool) -> None:
    if as_json:
        print_json({"job": id, **as_plain(report), "saved": {o.name: o.path for o in saved}})
        return
    if report.output[-1:] not in ("", "\n") and sys.stdout.isatty():
        print()
    for note in report.notes:
        say(reworded(note), "note", "yellow")
    say(summary(report))
    for output in saved:
        array = output.array
        say(f"Saved {output.name}, {array.dtype}{list(array.shape)}, as {output.path}.")


def summary(report: kernq.Report) -> str:
    return (
        f"Ran on {report.device} for {show_seconds(report.device_seconds)}, "
        f"in {counted(report.slices, 'slice')}."
    )
