"""Graph algorithms for both forms: on calls between functions, and on jumps between blocks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Set
from dataclasses import dataclass, field
from functools import reduce
from typing import TypeVar

from kernqd.compiler.ir import UntranslatableError

Graph = Mapping[int, Collection[int]]
_Value = TypeVar("_Value", bound=Hashable)

SHORT_LOOP = 1 << 14
"""A loop that certainly takes no more fuel than this, inner loops included, needs no check."""


def reach(graph: Graph, roots: Iterable[int]) -> set[int]:
    """Return the roots and all that they lead to."""
    seen = set(roots)
    pending = list(seen)
    while pending:
        for node in graph.get(pending.pop(), ()):
            if node not in seen:
                seen.add(node)
                pending.append(node)
    return seen


def reverse(graph: Graph) -> Graph:
    reversed_graph: dict[int, set[int]] = defaultdict(set)
    for node, successors in graph.items():
        for successor in successors:
            reversed_graph[successor].add(node)
    return reversed_graph


def post_order(graph: Graph, roots: Iterable[int] = ()) -> list[int]:
    """List all nodes, or those that `roots` lead to, each after its successors but for cycles."""
    finished: list[int] = []
    seen: set[int] = set()
    stack = [(node, False) for node in roots or graph]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            finished.append(node)
        elif node not in seen:
            seen.add(node)
            stack += [(node, True), *((successor, False) for successor in graph.get(node, ()))]
    return finished


def cyclic(graph: Graph) -> set[int]:
    """Return the nodes that lie on a cycle, by Kosaraju's two searches."""
    finished = post_order(graph)
    seen = set(finished)
    predecessors = reverse(graph)
    on_cycle: set[int] = set()
    for root in reversed(finished):
        pending = [root] if root in seen else []
        while pending:
            # The root is met again, like the rest of its component, only by way of a cycle.
            found = seen.intersection(predecessors.get(pending.pop(), ()))
            seen -= found
            on_cycle |= found
            pending += found
        seen.discard(root)
    return on_cycle


def back_edges(flow: Graph, entry: int) -> list[tuple[int, int]]:
    """List the jumps that close a loop, as a depth-first search meets them."""
    found = []
    seen = {entry}
    path = {entry: iter(flow[entry])}
    while path:
        block = next(reversed(path))
        target = next(path[block], None)
        if target is None:
            del path[block]
        elif target in path:
            found.append((block, target))
        elif target not in seen:
            seen.add(target)
            path[target] = iter(flow[target])
    return found


class Dominators:
    """Tells which blocks lie on every way from the entry to another."""

    def __init__(self, flow: Graph, entry: int) -> None:
        """This is the iteration of Cooper, Harvey and Kennedy."""
        self.order = post_order(flow, [entry])[::-1]
        """The blocks that the entry leads to. Each comes after all that dominate it."""
        self._rank = {block: rank for rank, block in enumerate(self.order)}
        self.parent = {entry: entry}
        predecessors, changed = reverse(flow), True
        while changed:
            changed = False
            for block in self.order[1:]:
                known = [each for each in predecessors[block] if each in self.parent]
                parent = reduce(self.common, known)
                changed |= self.parent.get(block) != parent
                self.parent[block] = parent

    def common(self, first: int, second: int) -> int:
        """Return the nearest block that dominates both."""
        while first != second:
            if self._rank[first] > self._rank[second]:
                first = self.parent[first]
            else:
                second = self.parent[second]
        return first

    def dominates(self, first: int, second: int) -> bool:
        return self.common(first, second) == first


@dataclass(eq=False, slots=True)
class Loop:
    head: int
    blocks: set[int]  # those of inner loops too
    latches: list[int]  # the blocks that jump back to the head
    parent: Loop | None = None
    children: list[Loop] = field(default_factory=list)

    @property
    def own_blocks(self) -> set[int]:
        return self.blocks.difference(*(child.blocks for child in self.children))


def loops(flow: Graph, dominators: Dominators) -> list[Loop]:
    """List the loops, each before those inside it. Raises `UntranslatableError`."""
    latches: dict[int, list[int]] = defaultdict(list)
    for latch, head in back_edges(flow, dominators.order[0]):
        if not dominators.dominates(head, latch):
            raise UntranslatableError("it jumps into the middle of a loop")
        if latch not in latches[head]:
            latches[head].append(latch)
    predecessors = reverse({block: flow[block] for block in dominators.order})
    found: list[Loop] = []
    innermost: dict[int, Loop] = {}
    for head in filter(latches.__contains__, dominators.order):
        blocks = {head} | reach({**predecessors, head: ()}, latches[head])
        loop = Loop(head, blocks, latches[head], innermost.get(head))
        if loop.parent:
            loop.parent.children.append(loop)
        innermost.update(dict.fromkeys(blocks, loop))
        found.append(loop)
    return found


def live_on_entry(
    flow: Graph, reads: Mapping[int, Set[_Value]], writes: Mapping[int, Set[_Value]]
) -> dict[int, set[_Value]]:
    """Map each block to the values that may yet be read from its start on.

    `reads` has what a block reads before it writes it, and `writes` what it certainly writes.
    """
    live = {block: set(reads[block]) for block in flow}
    order, changed = post_order(flow), True
    while changed:
        changed = False
        for block in order:
            before = len(live[block])
            for successor in flow[block]:
                live[block] |= live[successor] - writes[block]
            changed |= len(live[block]) != before
    return live
