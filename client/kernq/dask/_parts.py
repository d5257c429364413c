"""Runs one part of a launch, as a Dask task."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import distributed
import numpy as np
from numpy.typing import NDArray

from kernq._arguments import Directed, SomeRows, as_array
from kernq._job import start_job
from kernq._program import Kernel
from kernq._steps import Launch, LaunchPart
from kernq.dask._workers import resolver_for_parts
from kernq.errors import Error, Reason, invalid

Array = NDArray[Any]

HOW_TO_REDUCE = (
    "An output that all parts write cannot be cut. Give each work-group a row of its own in "
    "kernq.Out(dask_array), and combine the rows with Dask, as in out.sum(axis=0)."
)
_HALO_CURE = re.compile(r"(Give it halo=\S+ or more), or do not tile it\.")


@dataclass(frozen=True)
class Cut:
    """Stands in a launch for an argument of which each part has some rows."""

    name: str
    way: type[Directed]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    halo: int

    def argument(self, rows: Array, first: int) -> Directed:
        return self.way(SomeRows(rows, first, self.shape[0]), tiled=True, halo=self.halo)

    def blank(self, count: int) -> Array:
        return np.empty((count, *self.shape[1:]), self.dtype)


class Piece(NamedTuple):
    """Which of a chunk's rows a part needs, and how many rows the chunk should have."""

    start: int
    stop: int
    of: int


class Share(NamedTuple):
    """One part's rows of one array: those it may read, and among them its own."""

    readable: tuple[int, int]
    own: tuple[int, int]
    pieces: list[Piece]


@dataclass(frozen=True, repr=False)
class Recipe:
    """What all the parts of a launch have in common. Each Dask worker gets it once."""

    kernel: Kernel
    step: Launch  # with a `Cut` for each Dask array
    time_limit: float | None

    @property
    def cuts(self) -> list[Cut]:
        return [value for value in self.step.arguments if isinstance(value, Cut)]

    def launch(self, part: LaunchPart, arguments: Sequence[Directed]) -> Launch:
        """Put these in the places of the cuts."""
        given, parameters = iter(arguments), self.kernel.parameters
        by_value = {n for n, parameter in enumerate(parameters) if parameter.passing == "value"}
        values = [
            next(given) if isinstance(value, Cut) else value if n in by_value else _guarded(value)
            for n, value in enumerate(self.step.arguments)
        ]
        return replace(self.step, arguments=tuple(values), _part=part)

    def __repr__(self) -> str:
        return repr(self.step)


def run_part(
    recipe: Recipe, part: LaunchPart, shares: list[Share], chunks: list[list[Array]]
) -> tuple[Array, ...]:
    """Return the part's own rows of each output. `shares` and `chunks` go with the cuts."""
    arguments, outputs = [], []
    for cut, share, its_chunks in zip(recipe.cuts, shares, chunks, strict=True):
        rows, first = _gather(cut, share, its_chunks), share.readable[0]
        arguments.append(cut.argument(rows, first))
        if cut.way.fetched:
            outputs.append(rows[share.own[0] - first : share.own[1] - first])
    program, resolver = recipe.kernel.program, resolver_for_parts()
    try:
        steps = [recipe.launch(part, arguments)]
        report = start_job(program._land(resolver), steps, recipe.time_limit).result()
    except Error as error:
        resolver.on_failure(error, program._origin)
        raise _reworded(error, recipe, part) from None
    if report.output:
        distributed.print(report.output, end="")
    return tuple(outputs)


def take_rows(cut: Cut, chunk: Array, piece: Piece) -> Array:
    """Copy a few rows, so that a neighbour's halo can travel without its whole chunk."""
    return _rows_of(cut, chunk, piece).copy()


def _gather(cut: Cut, share: Share, chunks: list[Array]) -> Array:
    """Join the pieces. Dask's chunks are shared, so what will be written must be a copy."""
    pieces = [_rows_of(cut, *pair) for pair in zip(chunks, share.pieces, strict=True)]
    if len(pieces) == 1 and not cut.way.fetched:
        return pieces[0]
    rows = cut.blank(share.readable[1] - share.readable[0])
    return np.concatenate(pieces, out=rows) if pieces else rows


def _rows_of(cut: Cut, chunk: Array, piece: Piece) -> Array:
    array, shape = as_array(chunk, f"A chunk of '{cut.name}'")[0], (piece.of, *cut.shape[1:])
    if array.shape != shape or not np.can_cast(array.dtype, cut.dtype, "equiv"):
        raise invalid(
            f"A chunk of '{cut.name}' is {array.dtype}{list(array.shape)}, and its Dask array "
            f"promised {cut.dtype}{list(shape)}.\nMend the dtype or chunks that it was made with.",
            argument=cut.name,
        )
    return array[piece.start : piece.stop]


def _guarded(value: Any) -> Any:
    """Make arrays read-only: then a kernel that writes to its part's copy is found out."""
    if isinstance(value, list):
        return [_guarded(row) for row in value]
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


def _reworded(error: Error, recipe: Recipe, part: LaunchPart) -> Error:
    """Speak of the launch as the user made it, and not of this job's arrays."""
    lines, details = error.message.split("\n"), dict(error.details)
    if details.pop("written", None):
        lines.pop()
    name = details.get("argument")
    cut = next((cut for cut in recipe.cuts if cut.name == str(name)), None)
    if error.reason is Reason.OUT_OF_BOUNDS and cut:
        if details.get("access") == "write":
            lines.append(HOW_TO_REDUCE)
        cure = r"\1." if cut.way.fetched else r"\1, or pass a NumPy array, which is not cut."
        if not cut.way.sent:
            cure = "kernq.Out has no halo: read other rows from an input, In(x, halo=rows)."
        lines = [_HALO_CURE.sub(cure, line) for line in lines]
    elif error.message.startswith("The kernel wrote to"):
        lines = [f"The kernel wrote to '{name}', of which each part has a copy.", HOW_TO_REDUCE]
    elif error.reason is Reason.INVALID_LAUNCH and not recipe.step.local_size:
        lines.append(
            f"All parts must have groups alike, so local_size={part.local_size} was chosen on the "
            "kernel's own daemon. Give one that suits every device."
        )
    return Error(error.reason, "\n".join(lines), **details)
