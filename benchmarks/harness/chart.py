"""Every ratio that has a target, as a bar on a logarithmic scale. Pure."""

import math
from collections.abc import Sequence
from html import escape

from benchmarks.harness.rows import Results, Row

_WIDTH, _LINE = 920, 18
_ONE, _PER_DOUBLING, _MOST_DOUBLINGS = 700, 36, 4
_STYLE = (
    "text{font:12px sans-serif;fill:#222}.device{font-weight:bold}"
    ".met{fill:#2a7ab0}.missed{fill:#d9622b}path{stroke:#222}"
)


def chart(runs: Sequence[Results]) -> str:
    lines = ['<text x="8">kernq over its peer. A tick is the target, and orange is a miss.</text>']
    for run in runs:
        lines += ["", f'<text x="8" class="device">{escape(run.device)}</text>']
        judged = (row for row in run.rows if row.verdict in ("met", "missed"))
        lines += [_bar(row) for row in judged if row.compare == "ratio"]
    height = _LINE * (len(lines) + 1)
    placed = (
        f'<g transform="translate(0 {_LINE * number})">{line}</g>\n'
        for number, line in enumerate(lines, 1)
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}">\n'
        f'<style>{_STYLE}</style><rect width="100%" height="100%" fill="#fff"/>\n'
        f'<path d="M{_ONE} {2 * _LINE}V{height}" opacity=".3"/>\n{"".join(placed)}</svg>\n'
    )


def _bar(row: Row) -> str:
    left, right = sorted((_ONE, _x(row.score)))
    return (
        f'<text x="8">{escape(f"{row.work} / {row.peer}")}</text>'
        f'<rect class="{row.verdict}" x="{left}" y="-10" width="{max(right - left, 2)}" '
        f'height="12"/><path d="M{_x(row.target)} -12v16"/>'
        f'<text x="{_WIDTH - 8}" text-anchor="end">{row.show(row.score)}</text>'
    )


def _x(ratio: float) -> int:
    doublings = min(math.log2(max(ratio, 2**-_MOST_DOUBLINGS)), _MOST_DOUBLINGS)
    return round(_ONE + _PER_DOUBLING * doublings)
