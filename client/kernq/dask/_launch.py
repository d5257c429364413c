"""Cuts one launch by rows into parts, each a task in a Dask graph."""

from __future__ import annotations

import bisect
import itertools
import operator
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import numpy as np
from dask.base import is_dask_collection
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, GraphNode, List, Task, TaskRef

from kernq._arguments import Directed, In, as_array, is_array_like
from kernq._job import seconds, start_job
from kernq._memory import DeviceArray
from kernq._program import Kernel
from kernq._steps import Launch, LaunchPart
from kernq.dask._parts import HOW_TO_REDUCE, Cut, Piece, Recipe, Share, run_part, take_rows
from kernq.errors import Error, Reason, invalid
from kernq.wire.rows import RowMap, grain_of, map_rows
from kernq.wire.units import counted


def launch(
    kernel: Kernel, /, *args: Any, time_limit: float | None = None, **more: Any
) -> tuple[da.Array, ...]:
    """Describe one launch over Dask arrays, and return a lazy array for each output.

    Give them as `In(x, halo=rows)`, `Out(like)` or `InOut(x)`. A work-item may write its own rows,
    and read those and the halo. Other arguments go to every part as they are now. The keywords are
    those of `Kernel.step`, and `time_limit` is for each part. The kernel's own daemon checks the
    launch at once.
    """
    if not isinstance(kernel, Kernel):
        raise invalid(f"launch takes a Kernel, as in program['name'], and got {kernel!r:.60}.")
    step = kernel.step(*args, **more)
    kernel.program._check_movable()
    limit = seconds(time_limit)
    _check_kinds(step)
    # Only an instance of a Python function has parameters, and only NumPy can make it one.
    typed = replace(step, arguments=tuple(map(_without_dask, step.arguments)))
    instance = kernel._for(typed, kernel.program._session)
    arguments, arrays = _sort_arguments(step, instance)
    recipe = Recipe(kernel, replace(step, arguments=arguments), limit)
    if not any(cut.way.fetched for cut in recipe.cuts):
        raise _no_output(step, instance)
    slowest = 0 if instance._described.slowest_first else -1
    items = step.global_size[slowest] if step.global_size else 0
    local_size = _check(recipe, items)
    maps = [map_rows(cut.name, cut.shape[0], items, local_size[slowest]) for cut in recipe.cuts]
    operands = list(map(_Operand, recipe.cuts, arrays, maps))
    bounds = _bounds(operands, items, local_size[slowest])
    parts = [LaunchPart(start, stop, local_size) for start, stop in itertools.pairwise(bounds)]
    return _lazy_outputs(recipe, operands, parts)


@dataclass
class _Operand:
    """A Dask array in a launch, and how its rows go with the work-items."""

    cut: Cut
    given: da.Array
    map: RowMap

    def __post_init__(self) -> None:
        whole_rows = dict.fromkeys(range(1, self.given.ndim), -1)
        self.by_rows = self.given.rechunk(whole_rows, method="tasks")
        self.edges = [0, *itertools.accumulate(self.given.chunks[0])]

    def pieces(self, low: int, high: int) -> Iterator[tuple[TaskRef, Piece]]:
        """Find the chunks that hold these rows."""
        for index in range(
            bisect.bisect(self.edges, low) - 1, bisect.bisect_left(self.edges, high)
        ):
            first, stop = self.edges[index : index + 2]
            piece = Piece(max(low, first) - first, min(high, stop) - first, stop - first)
            yield TaskRef(self.key(self.by_rows.name, index)), piece

    def key(self, name: str, index: int) -> tuple[Any, ...]:
        return (name, index, *[0] * (self.given.ndim - 1))


def _is_cut(value: Any) -> bool:
    if isinstance(value, Directed):
        return value.tiled or is_dask_collection(value.array)
    return bool(is_dask_collection(value))


def _check_kinds(step: Launch) -> None:
    """Refuse what would be cut by rows, and has none."""
    for position, pair in enumerate(zip(step.kernel.parameters, step.arguments, strict=False)):
        parameter, value = pair
        if not _is_cut(value):
            continue
        inner = value.array if isinstance(value, Directed) else value
        if isinstance(inner, DeviceArray | list | tuple):
            problem = "is tiled, and a Buffer or a list cannot be cut.\nPass one Dask array."
        elif is_dask_collection(inner) and not hasattr(type(inner), "__array__"):
            problem = (
                f"is a {type(inner).__name__}, and no Dask array.\n"
                "Pass its compute(), or make an array of it with dask.array.from_delayed."
            )
        elif parameter.passing == "value":
            problem = "is passed by value, and got an array to cut.\nPass its compute()."
        elif getattr(inner, "shape", None) == ():
            problem = "is a Dask array without rows.\nPass its compute() to every part."
        else:
            continue
        name = parameter.name or str(position)
        raise invalid(f"Argument '{name}' of kernel '{step.kernel.name}' {problem}", argument=name)


def _without_dask(value: Any) -> Any:
    inner = value.array if isinstance(value, Directed) else value
    return da.utils.meta_from_array(da.asarray(inner)) if is_dask_collection(inner) else value


def _sort_arguments(step: Launch, kernel: Kernel) -> tuple[tuple[Any, ...], list[da.Array]]:
    """Return the arguments with a `Cut` for each Dask array, and those arrays."""
    arguments, arrays = list(step.arguments), []
    if len(arguments) != len(kernel.parameters):
        expected, given = len(kernel.parameters), len(arguments)
        message = f"{step.kernel!r} takes {counted(expected, 'argument')}, and got {given}."
        raise invalid(message, kernel=step.kernel.name, expected=expected, given=given)
    for position, (parameter, value) in enumerate(zip(kernel.parameters, arguments, strict=True)):
        name = parameter.name or str(position)
        subject = f"Argument '{name}' of kernel '{step.kernel.name}'"
        if _is_cut(value):
            arguments[position], array = _cut(value, name, subject, parameter.writable)
            arrays.append(array)
        elif parameter.passing != "value":
            arguments[position] = _shared(value, name, subject)
    return tuple(arguments), arrays


def _cut(value: Any, name: str, subject: str, writable: bool) -> tuple[Cut, da.Array]:
    if not isinstance(value, Directed):
        if writable:
            raise invalid(
                f"{subject} is a Dask array that the kernel may write.\n"
                "Say which way it goes, with kernq.In, kernq.Out or kernq.InOut.",
                argument=name,
            )
        value = In(value)
    if not value.sent and isinstance(value.array, np.ndarray):  # Dask would copy it.
        array = da.empty(value.array.shape, dtype=value.array.dtype)
    else:
        array = da.asarray(value.array)
    if not all(isinstance(length, int) for length in array.shape):
        message = f"{subject} has chunks of unknown size.\nCall its compute_chunk_sizes() first."
        raise invalid(message, argument=name)
    return Cut(name, type(value), array.shape, array.dtype, value.halo), array


def _shared(value: Any, name: str, subject: str) -> Any:
    """Copy an argument that every part gets whole. Only a run can show that it is written."""
    if isinstance(value, Directed):
        if value.fetched:
            raise _written_by_all(name, subject)
        value = value.array
    if isinstance(value, DeviceArray) or _is_cut(value):
        raise invalid(
            f"{subject} holds a Buffer, or a Dask array in a list, and neither can go to every "
            "part.\nPass a NumPy array: buffer.read(), or array.compute().",
            argument=name,
        )
    if isinstance(value, list | tuple):
        return [_shared(row, name, subject) for row in value]
    return as_array(value, subject)[0].copy() if is_array_like(value) else value


def _written_by_all(name: str, subject: str) -> Error:
    return invalid(
        f"{subject} is no Dask array, so each part would write a copy of its own.\n"
        f"If each work-item has its own rows, give kernq.Out a Dask array.\n{HOW_TO_REDUCE}",
        argument=name,
    )


def _no_output(step: Launch, kernel: Kernel) -> Error:
    """Name the plain array that was meant for one, if there is such."""
    for parameter, value in zip(kernel.parameters, step.arguments, strict=True):
        if parameter.writable and parameter.name and is_array_like(value):
            subject = f"Argument '{parameter.name}' of kernel '{step.kernel.name}'"
            return _written_by_all(parameter.name, subject)
    return invalid(
        f"The launch of kernel '{step.kernel.name}' has no output, so there is nothing to "
        "compute.\nWrap a Dask array in kernq.Out or kernq.InOut."
    )


def _check(recipe: Recipe, items: int) -> tuple[int, ...]:
    """Have the kernel's daemon check the whole launch, and return the local size that it gets."""
    no_rows = [cut.argument(cut.blank(0), 0) for cut in recipe.cuts]
    step = recipe.launch(LaunchPart(0, items, ()), no_rows)
    try:
        return start_job(recipe.kernel.program._session, [step], dry_run=True).result().local_size
    except Error as error:
        if "work_items" not in error.details:
            raise
        cure = "An input that every part needs whole must be a NumPy array."
        if any(cut.way.fetched and cut.name == error.details["argument"] for cut in recipe.cuts):
            cure = HOW_TO_REDUCE
        raise Error(error.reason, f"{error.message}\n{cure}", **error.details) from None


def _bounds(operands: list[_Operand], items: int, width: int) -> list[int]:
    """Cut the range at the chunks of the array that has most, or as near as whole groups allow."""
    grain = grain_of((operand.map for operand in operands), width)
    finest = max(operands, key=lambda operand: len(operand.edges))
    rows, edges = finest.map, finest.edges[1:-1]
    nearest = {
        (2 * edge * rows.items // max(rows.rows, 1) + grain) // (2 * grain) for edge in edges
    }
    if edges and grain >= items > width:
        cut = max(operands, key=lambda operand: operand.map.items).cut
        raise Error(
            Reason.UNSUPPORTED,
            f"'{cut.name}' has {counted(cut.shape[0], 'row')} for {items:,} work-items in groups "
            f"of {width}, so the launch cannot be cut into parts.\n"
            + (HOW_TO_REDUCE if cut.way.fetched else "Pass it as a NumPy array, to every part."),
            argument=cut.name,
        )
    return [0, *sorted(n * grain for n in nearest if 0 < n * grain < items), items]


def _lazy_outputs(
    recipe: Recipe, operands: list[_Operand], parts: list[LaunchPart]
) -> tuple[da.Array, ...]:
    token = uuid.uuid4().hex
    name, recipe_key = f"{recipe.kernel.name}-{token}", f"recipe-{token}"
    nodes: list[GraphNode] = [DataNode(recipe_key, recipe)]
    for number, part in enumerate(parts):
        shares, chunks = [], []
        for position, operand in enumerate(operands):
            cut, items = operand.cut, (part.start, part.stop)
            readable, own = (operand.map.with_halo(*items, halo) for halo in (cut.halo, 0))
            share, sources = Share(readable, own, []), list[TaskRef]()
            for source, piece in operand.pieces(*readable) if cut.way.sent else ():
                if 2 * (count := piece.stop - piece.start) <= piece.of:
                    key = (f"halo-{token}", number, position, len(sources))
                    nodes.append(Task(key, take_rows, cut, source, piece))
                    source, piece = TaskRef(key), Piece(0, count, count)
                sources.append(source)
                share.pieces.append(piece)
            shares.append(share)
            chunks.append(List(*sources))
        nodes.append(
            Task((name, number), run_part, TaskRef(recipe_key), part, shares, List(*chunks))
        )
    inputs = [operand.by_rows for operand in operands if operand.cut.way.sent]
    graph = HighLevelGraph.from_collections(name, {node.key: node for node in nodes}, inputs)
    outputs = [operand for operand in operands if operand.cut.way.fetched]
    return tuple(_output(graph, name, parts, *numbered) for numbered in enumerate(outputs))


def _output(
    graph: HighLevelGraph, parts_name: str, parts: list[LaunchPart], index: int, operand: _Operand
) -> da.Array:
    """Pick one output from the parts' results, in the chunks of the array that was given for it."""
    cut, name = operand.cut, f"output{index}-{uuid.uuid4().hex}"
    tasks = [
        Task(operand.key(name, number), operator.getitem, TaskRef((parts_name, number)), index)
        for number in range(len(parts))
    ]
    layers = {**graph.layers, name: {task.key: task for task in tasks}}
    graph = HighLevelGraph(layers, {**graph.dependencies, name: {parts_name}})
    rows = tuple(operand.map.upto(part.stop) - operand.map.upto(part.start) for part in parts)
    array = da.Array(graph, name, (rows, *zip(cut.shape[1:])), meta=cut.blank(0))
    rechunked: da.Array = array.rechunk(operand.given.chunks, method="tasks")
    return rechunked
