"""Writing to the terminal. Much of the text comes from kernels and other users: none is trusted."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from kernq.errors import Error
from kernq.wire.text import harmless

Cell = str | RenderableType

_UNLIMITED_WIDTH = 1000


def console(stderr: bool = False) -> Console:
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = _UNLIMITED_WIDTH  # Rows stay whole, for grep.
    return made


def say(text: str, label: str = "", style: str = "bold", stderr: bool = True) -> None:
    line = Text.assemble((harmless(f"{label}: ") if label else "", style), harmless(text))
    console(stderr).print(line, soft_wrap=True)


def cell(text: str, style: str = "") -> Text:
    return Text(harmless(text).replace("\n", " "), style)


def table(headings: Sequence[str], rows: Iterable[Sequence[Cell]]) -> Table:
    """A heading that starts with ">" is over figures. The first column is never cut short."""
    made = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        made.add_column(
            heading.removeprefix(">"),
            justify="right" if heading.startswith(">") else "left",
            no_wrap=not made.columns,
        )
    for row in rows:
        made.add_row(*(cell(item) if isinstance(item, str) else item for item in row))
    return made


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=as_plain))


def as_plain(value: Any) -> Any:
    """What JSON has for one of kernq's objects. A report's arrays go to files instead."""
    if isinstance(value, Error):
        return {"reason": value.reason, "message": value.message, "details": value.details}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    names = [field.name for field in dataclasses.fields(value)]
    return {name: getattr(value, name) for name in names if name != "arrays"}
