"""Decides where the lanes of a warp must find each other again.

A non-uniform sub-group operation involves just the work-items that come to it. NVIDIA's lanes run
independently, and do not know who else will come. So blocks get places in an order that control
only moves forward in, with a place at the end of each loop for going round again. At each place
that matters a lane waits until no other is at an earlier one, as if all shared a program counter.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from kernqd.compiler.ir import UntranslatableError
from kernqd.compiler.ir.flow import back_edges, reach, reverse

Flow = Mapping[int, Sequence[int]]


class Meetings(NamedTuple):
    at_blocks: Mapping[int, int]
    on_edges: Mapping[tuple[int, int], int]


def meetings(flow: Flow, entry: int, collective: Collection[int]) -> Meetings:
    """Give a place to each block in `collective`, and to the back edges of the loops around it."""
    flow = {block: flow[block] for block in sorted(reach(flow, [entry]))}
    closing = set(back_edges(flow, entry))
    loops: dict[int, set[int]] = {}
    predecessors = reverse(flow)
    for latch, header in closing:
        body = reach({**predecessors, header: ()}, [latch, header])
        if entry in body:
            raise _tangled()
        loops.setdefault(header, set()).update(body)

    def node(source: int, target: int) -> int:
        """The end of a loop goes by its header's label, negated."""
        return -target if (source, target) in closing else target

    order: TopologicalSorter[int] = TopologicalSorter({entry: ()})
    for source, targets in flow.items():
        for target in targets:
            left = (h for h, body in loops.items() if source in body and target not in body)
            order.add(node(source, target), source, *(-header for header in left))
    try:
        places = {each: place for place, each in enumerate(order.static_order())}
    except CycleError:
        raise _tangled() from None
    return Meetings(
        {block: places[block] for block in collective if block in places},
        {edge: places[-edge[1]] for edge in closing if loops[edge[1]].intersection(collective)},
    )


def _tangled() -> UntranslatableError:
    return UntranslatableError("sub-group operations in a function that jumps into a loop")
