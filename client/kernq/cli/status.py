"""`kernq devices` and `kernq usage`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

import typer
from rich.table import Table

import kernq
from kernq.cli import options
from kernq.cli.output import Cell, cell, console, print_json, say, table
from kernq.wire.units import counted, show_seconds, show_size

_INDENT = " " * 14


def devices(
    address: options.Address = None,
    device: options.Device = None,
    private: options.Private = False,
    as_json: options.Json = False,
) -> None:
    """Show the daemon's devices, and which languages each takes."""
    with options.connect(address, device, private) as gpu:
        found = gpu.devices()
    if as_json:
        print_json(found)
        return
    for one in found:
        console().print(cell(one.id, "bold"), cell(f" {one.name} "), health(one), soft_wrap=True)
        for label, fact in _facts(one).items():
            say(f"  {label:<11} " + fact.replace("\n", f"\n{_INDENT}"), stderr=False)


def usage(
    days: Annotated[
        int, typer.Option(min=0, max=100_000, metavar="N", help="How far back. 0 means all.")
    ] = 30,
    all_users: options.AllUsers = False,
    address: options.Address = None,
    as_json: options.Json = False,
) -> None:
    """Show what you have used, and your quotas."""
    with options.connect(address) as gpu:
        users = gpu.usage(days=days, all_users=all_users)
    if as_json:
        print_json(users)
        return
    screen = console()
    screen.print(f"The last {counted(days, 'day')}:" if days else "All the history:")
    screen.print(user_table(users))
    if not all_users:
        quotas = [[name, _quota(name, value)] for name, value in sorted(users[0].quotas.items())]
        screen.print("", table(["Quota", ">Limit"], quotas))


def health(device: kernq.Device) -> Cell:
    return cell(f"unhealthy: {device.trouble}", "red") if device.trouble else cell("ready", "green")


def user_table(users: Sequence[kernq.Usage]) -> Table:
    headings = ["User", ">Jobs", ">Failed", ">Device time", ">Unfinished"]
    headings += [">Memory", ">Swapped", ">Results"]
    rows = (
        [
            user.user + " (admin)" * user.admin,
            f"{user.jobs:,}",
            f"{user.failed_jobs:,}",
            show_seconds(user.device_seconds),
            f"{user.unfinished_jobs:,}",
            show_size(user.device_memory),
            show_size(user.swap_memory),
            show_size(user.result_bytes),
        ]
        for user in users
    )
    return table(headings, rows)


def _facts(device: kernq.Device) -> dict[str, str]:
    kind, units = "GPU" if device.is_gpu else "CPU", counted(device.compute_units, "compute unit")
    return {
        "kind": f"{kind}, {units}, {'with' if device.fp64 else 'no'} fp64",
        "driver": device.driver,
        "memory": f"{show_size(device.memory)}, of which {show_size(device.memory_held)} in use",
        "groups": f"up to {device.max_group_size:,} work-items, "
        f"and {show_size(device.local_memory)} of local memory",
        "languages": ", ".join(device.languages) or "none",
    } | {f"not {name}": why for name, why in sorted(device.missing_languages.items())}


def _quota(name: str, value: float) -> str:
    if name.endswith(("_memory", "_space")):
        return show_size(int(value))
    return show_seconds(value) if name.endswith("_seconds") else f"{value:,g}"
