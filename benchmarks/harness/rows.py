"""Results, their verdicts and their table. Pure."""

from __future__ import annotations

import csv
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

BEGIN, END = "<!-- results: begin -->", "<!-- results: end -->"

_PER_SECOND = {"s": 1, "ms": 1e3, "µs": 1e6}
_FEWEST_FOR_QUARTILES = 8
_COLUMNS = ("Work", "Measured", "Beside", "Its figure", "Result", "Target", "Verdict")


@dataclass(frozen=True)
class Figure:
    """A percentile of some samples, and their quartiles, or their extremes if they are few."""

    value: float
    low: float
    high: float
    count: int

    @classmethod
    def of(cls, samples: Sequence[float], unit: str, percentile: float = 50) -> Figure:
        """Times are given in seconds, whatever the unit that they are shown in."""
        edge = 25 if len(samples) >= _FEWEST_FOR_QUARTILES else 0
        scaled = np.multiply(samples, _PER_SECOND.get(unit, 1))
        value, low, high = np.percentile(scaled, [percentile, edge, 100 - edge]).tolist()
        return cls(value, low, high, len(samples))

    def show(self, unit: str) -> str:
        spread = f" ({_number(self.low)} to {_number(self.high)}, n={self.count})"
        return f"{_number(self.value)} {unit}{spread if self.count > 1 else ''}"


@dataclass(frozen=True)
class Row:
    work: str
    unit: str = ""
    ours: Figure | None = None
    peer: str = ""
    theirs: Figure | None = None
    compare: Literal["ratio", "excess", "distance", "alone"] = "ratio"
    at_most: float | None = None
    at_least: float | None = None
    failure: str = ""
    note: str = ""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Row:
        figures = {side: Figure(**fields[side]) for side in ("ours", "theirs") if fields[side]}
        return cls(**fields | figures)

    @property
    def score(self) -> float | None:
        """The number that the target is about."""
        if self.ours and self.compare == "alone":
            return self.ours.value
        if not (self.ours and self.theirs):
            return None
        if self.compare == "ratio":
            return self.ours.value / self.theirs.value
        excess = self.ours.value - self.theirs.value
        return excess if self.compare == "excess" else abs(excess)

    @property
    def target(self) -> float | None:
        return self.at_least if self.at_most is None else self.at_most

    @property
    def verdict(self) -> str:
        if self.failure:
            return "failed"
        if self.score is None:
            return "not run"
        if self.at_most is not None:
            return "met" if self.score <= self.at_most else "missed"
        if self.at_least is not None:
            return "met" if self.score >= self.at_least else "missed"
        return "shown"

    def show(self, score: float) -> str:
        if self.compare == "ratio":
            return f"{_number(score)}x"
        return f"{_number(score)} {'points' if self.unit == '%' else self.unit}"

    def cells(self) -> list[str]:
        sign = "≥" if self.at_most is None else "≤"
        return [
            self.work,
            self.ours.show(self.unit) if self.ours else "",
            self.peer,
            self.theirs.show(self.unit) if self.theirs else "",
            "" if self.score is None else self.show(self.score),
            "" if self.target is None else f"{sign} {self.show(self.target)}",
            ": ".join(filter(None, [self.verdict, self.failure or self.note])),
        ]

    def markdown(self) -> str:
        return _line(self.cells())

    def brief(self) -> str:
        if not self.ours:
            return self.verdict
        figure = f"{_number(self.ours.value)} {self.unit}"
        beside = f", beside {_number(self.theirs.value)} for {self.peer}" if self.theirs else ""
        return f"**{figure}**{beside}"


@dataclass(frozen=True)
class Results:
    """One run on one machine."""

    device: str
    host: str
    quick: bool
    rows: list[Row]

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Results:
        return cls(**fields | {"rows": [Row.from_json(row) for row in fields["rows"]]})

    def markdown(self) -> str:
        warning = " A quick run: its sizes are too small to judge by." * self.quick
        return "\n".join(
            [
                f"### {self.device}\n\nHost: {self.host}.{warning}\n",
                _line(_COLUMNS),
                "|---|---|---|---|---:|---:|---|",
                *(row.markdown() for row in self.rows),
            ]
        )


def merged(runs: Sequence[Results]) -> list[Results]:
    """Join the runs on each machine. A later row replaces an earlier one for the same work."""
    machines: dict[tuple[str, str, bool], dict[tuple[str, str], Row]] = {}
    for run in runs:
        rows = machines.setdefault((run.device, run.host, run.quick), {})
        rows |= {(row.work, row.peer): row for row in run.rows}
    return [Results(*machine, list(rows.values())) for machine, rows in machines.items()]


def summary(runs: Sequence[Results], headlines: Mapping[str, tuple[str, str]]) -> str:
    """Make a table with a line for each headline, and a column for each machine."""

    def cell(run: Results, work: str, peer: str) -> str:
        rows = (row for row in run.rows if row.work.startswith(work) and row.peer.startswith(peer))
        return next(rows, Row(work)).brief()

    lines = [["Work", *(run.device for run in runs)], ["---"] * (len(runs) + 1)]
    lines += [[title, *(cell(run, *which) for run in runs)] for title, which in headlines.items()]
    return "\n".join(map(_line, lines))


def every_figure(runs: Sequence[Results]) -> str:
    table = csv.writer(text := io.StringIO(), lineterminator="\n")
    table.writerow(["Device", *_COLUMNS])
    table.writerows([run.device, *row.cells()] for run in runs for row in run.rows)
    return text.getvalue()


def between_markers(page: str, text: str) -> str:
    before, _, rest = page.partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end:
        raise ValueError(f"The page needs the line {BEGIN}, and later {END}.")
    return f"{before}{BEGIN}\n{text}\n{END}{after}"


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(' '.join(c.replace('|', '/').split()) for c in cells)} |"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
