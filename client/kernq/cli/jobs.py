"""`kernq jobs`, `wait`, `cancel` and `delete`."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.table import Table

import kernq
from kernq.cli import options
from kernq.cli.following import conclude, follow
from kernq.cli.output import Cell, cell, console, print_json, say, table
from kernq.errors import invalid
from kernq.wire.units import show_seconds

if TYPE_CHECKING:
    from kernq.cli.files import Output

_STYLES = {"running": "cyan", "finished": "green", "failed": "red", "interrupted": "red"}


def jobs(
    ended: Annotated[
        int, typer.Option(min=0, max=10_000, metavar="N", help="How many ended jobs to list.")
    ] = 20,
    all_users: options.AllUsers = False,
    address: options.Address = None,
    as_json: options.Json = False,
) -> None:
    """List your unfinished jobs, and the latest that have ended."""
    with options.connect(address) as gpu:
        listed = gpu.jobs(ended=ended, all_users=all_users)
    if as_json:
        print_json(listed)
    elif listed:
        console().print(job_table(listed, all_users))
    else:
        say("There are no jobs.")


def wait(
    id: options.JobId,
    targets: Annotated[
        list[str] | None,
        typer.Argument(metavar="NAME=FILE", help="Where to save an array, over what is there."),
    ] = None,
    out: Annotated[
        Path, typer.Option(metavar="FOLDER", help="Where to save the others, as NAME.npy.")
    ] = Path(),
    force: Annotated[bool, typer.Option("--force", help="Let those replace files too.")] = False,
    address: options.Address = None,
    as_json: options.Json = False,
) -> None:
    """Follow a job to its end, and save its arrays if it is detached. Ctrl-C lets it go on."""
    from kernq.cli.files import check_targets, check_writable, save

    paths = {}
    for name, _, file in (target.partition("=") for target in targets or ()):
        if not file:
            raise invalid(f"{name!r} names no file. Write NAME=FILE, such as y=result.npy.")
        paths[name] = Path(file)
        check_writable(paths[name])
    with options.connect(address) as gpu:
        try:
            report = follow(gpu.job(id), id, as_json)
        except KeyboardInterrupt:
            if not as_json:
                say(f"The job goes on. To stop it: kernq cancel {id}")
            raise
    outputs = _outputs(report.arrays, paths, out, force)
    check_targets(outputs)
    save(outputs)
    conclude(id, report, outputs, as_json)


def cancel(
    id: options.JobId, address: options.Address = None, as_json: options.Json = False
) -> None:
    """Cancel a job. An admin may cancel anyone's."""
    with options.connect(address) as gpu:
        gpu.cancel(id)
    _done(id, f"Job {id} is cancelled, unless it had already ended.", as_json)


def delete(
    id: options.JobId, address: options.Address = None, as_json: options.Json = False
) -> None:
    """Give up a detached job's arrays before they expire."""
    with options.connect(address) as gpu:
        gpu.delete_result(id)
    _done(id, f"The arrays of job {id} are deleted.", as_json)


def job_table(listed: Sequence[kernq.JobInfo], with_users: bool) -> Table:
    def row(job: kernq.JobInfo) -> list[Cell]:
        state = job.reason if job.state == "failed" else job.state
        if job.state == "running":
            state += f" {job.fraction:.0%}"
        return [
            job.id,
            *[job.user] * with_users,
            job.kernel,
            cell(state + " (detached)" * job.detached, _STYLES.get(job.state, "")),
            job.device,
            show_seconds(job.device_seconds),
            show_seconds(max(0, time.time() - job.submitted)),
        ]

    headings = ["Job", *["User"] * with_users, "Kernel", "State", "Device", ">Time", ">Age"]
    return table(headings, map(row, listed))


def _outputs(
    arrays: Mapping[str, Any], paths: Mapping[str, Path], folder: Path, force: bool
) -> list[Output]:
    from kernq.cli.files import Output

    if unknown := paths.keys() - arrays.keys():
        known = ", ".join(arrays) or "none"
        raise invalid(f"The job has no array {min(unknown)!r}. It has: {known}.")
    outputs = []
    for name, array in arrays.items():
        # The name comes from the daemon, and must not lead out of the folder.
        path = paths.get(name) or folder / (re.sub(r"[^\w.]+", "_", name).strip("_.") + ".npy")
        if name not in paths and not force and os.path.lexists(path):
            raise invalid(
                f"{path} exists, so nothing was saved. The daemon still has the arrays.\n"
                f"Give {name}=FILE, another --out, or --force."
            )
        outputs.append(Output(name, path, array))
    return outputs


def _done(id: str, message: str, as_json: bool) -> None:
    if as_json:
        print_json({"job": id})
    else:
        say(message)
