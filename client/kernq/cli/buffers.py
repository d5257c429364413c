"""`kernq buffers`."""

from __future__ import annotations

import dataclasses
import time
from typing import Annotated

import typer

import kernq
from kernq.cli import options
from kernq.cli.output import Cell, cell, console, print_json, say, table
from kernq.wire.units import show_seconds, show_size


def buffers(
    free: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Free this one first. It may be repeated."),
    ] = None,
    address: options.Address = None,
    as_json: options.Json = False,
) -> None:
    """List your kept buffers, or free some."""
    with options.connect(address) as gpu:
        for buffer in [gpu.buffer(name) for name in free or ()]:  # A wrong name frees none.
            buffer.free()
        listed = gpu.buffers()
    if as_json:
        print_json([dataclasses.asdict(info) | {"dtype": str(info.dtype)} for info in listed])
    elif listed:
        headings = ["Name", "Type", ">Size", "Device", "State", ">Saved"]
        console().print(table(headings, map(_row, listed)))
    else:
        say("There are no kept buffers.")


def _row(info: kernq.BufferInfo) -> list[Cell]:
    return [
        info.name,
        f"{'record' if info.dtype.names else info.dtype}{list(info.shape)}",
        show_size(info.nbytes),
        info.device,
        cell(info.state, "red" * (info.state == "behind")),
        f"{show_seconds(max(0, time.time() - info.saved))} ago",
    ]
