"""`kernq top`: the daemon as it is now."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated

import typer
from rich.console import Group
from rich.progress_bar import ProgressBar

import kernq
from kernq.cli import options
from kernq.cli.jobs import job_table
from kernq.cli.keys import keyboard
from kernq.cli.output import cell, console, print_json, table
from kernq.cli.status import health, user_table
from kernq.wire.units import show_size

_FIRST_SECONDS = 0.25
_ENDED_JOBS = 5


@dataclass(frozen=True)
class _View:
    devices: list[kernq.Device]
    busy: dict[str, float]
    """For what part of the time since the last view each device worked."""
    users: list[kernq.Usage]
    jobs: list[kernq.JobInfo]


def top(
    once: Annotated[bool, typer.Option("--once", help="Print one view, and leave.")] = False,
    interval: Annotated[
        float, typer.Option(min=0.1, max=3600, metavar="SECONDS", help="Between views.")
    ] = 1.0,
    address: options.Address = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Watch the devices, the users and the queue, until you press q. An admin sees everyone."""
    from rich.live import Live

    screen = console()
    with options.connect(address, device) as gpu:
        if as_json:
            print_json(next(_views(gpu, interval, time.sleep)))
        elif once or not screen.is_terminal:
            screen.print(_draw(gpu.address, next(_views(gpu, interval, time.sleep))))
        else:
            live = Live(console=screen, screen=True, auto_refresh=False)
            with contextlib.suppress(KeyboardInterrupt), keyboard() as keys, live:
                for view in _views(gpu, interval, lambda seconds: b"q" in keys(seconds).lower()):
                    live.update(_draw(gpu.address, view), refresh=True)


def _views(gpu: kernq.Client, interval: float, wait: Callable[[float], object]) -> Iterator[_View]:
    """Yield a view after each wait, until `wait` returns something true."""
    admin = gpu.usage(days=1)[0].admin
    devices, then, pause = gpu.devices(), time.monotonic(), _FIRST_SECONDS
    while not wait(pause):
        before = {device.id: device.busy_seconds for device in devices}
        devices, now = gpu.devices(), time.monotonic()
        busy = {
            device.id: min(1, max(0, device.busy_seconds - before.get(device.id, 0)) / (now - then))
            for device in devices
        }
        users = gpu.usage(days=1, all_users=admin)
        users.sort(key=lambda user: (-user.unfinished_jobs, -user.device_seconds))
        jobs = gpu.jobs(ended=_ENDED_JOBS, all_users=admin)
        jobs.sort(key=lambda job: (job.ended is not None, job.state != "running"))
        yield _View(devices, busy, users, jobs)
        then, pause = now, interval


def _draw(address: str, view: _View) -> Group:
    rows = (
        [
            device.id,
            device.name,
            ProgressBar(1, view.busy[device.id], width=10, finished_style="bar.complete"),
            f"{view.busy[device.id]:.0%}",
            f"{show_size(device.memory_held)} of {show_size(device.memory)}",
            show_size(device.memory_swapped),
            str(device.jobs),
            health(device),
        ]
        for device in view.devices
    )
    active = [
        user
        for user in view.users
        if user.jobs or user.unfinished_jobs or user.device_memory or user.swap_memory
    ]
    return Group(
        cell(f"{address} at {time.strftime('%X')}. Users' totals are for today.", "dim"),
        table(["Device", "Name", "", ">Busy", ">Memory", ">Swapped", ">Jobs", "Health"], rows),
        "",
        user_table(active),
        "",
        job_table(view.jobs, with_users=len(view.users) > 1),
    )
