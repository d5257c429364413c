"""What a kernel's barriers tell about where its threads can be at one time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from kernqd.compiler.ir import flow
from kernqd.compiler.ir.ptx.pausing.blocks import Body, is_barrier, synchronises, uses

_OWN_TO_A_THREAD = ("%tid", "%lane")


class Barriers:
    """Describes a body as it is now. A block with a barrier starts with it."""

    def __init__(self, body: Body) -> None:
        self._body, self.jumps = body, body.jumps()
        firsts = {number: next(body.blocks[number].instructions(), None) for number in self.jumps}
        self.blocks = {number for number, first in firsts.items() if first and is_barrier(first)}
        self._onward = {n: targets for n, targets in self.jumps.items() if n not in self.blocks}

    def after(self, sources: Collection[int]) -> set[int]:
        """Return what follows these blocks, up to and with the next barriers."""
        return flow.reach(self._onward, (to for source in sources for to in self.jumps[source]))

    def beside(self, blocks: Collection[int]) -> set[int]:
        """Return where a thread can be while another is in one of these blocks.

        Both have passed the same barrier last, so both can be reached from one place.
        """
        before = flow.reverse(self.jumps)
        return self.after(flow.reach({n: before[n] for n in before.keys() - self.blocks}, blocks))

    def begins_each_turn(self, loop: flow.Loop) -> bool:
        """Tell whether a thread at the loop's head must come to a barrier in it, or end."""
        reached = self.after([loop.head])
        return loop.head not in reached and not (reached - loop.blocks) & self.blocks

    def may_differ(self) -> bool:
        """Tell whether a thread's own id may decide which barrier it comes to next.

        The hardware lets threads meet at different ones, and some programs count on that.
        """
        varying = self._varying()
        for number, targets in self.jumps.items():
            block = self._body.blocks[number]
            if block.predicate in varying or block.index in varying:
                ways = (flow.reach(self._onward, [target]) & self.blocks for target in targets)
                if len({frozenset(way) for way in ways if way}) > 1:
                    return True
        return False

    def _varying(self) -> set[str]:
        numbers = {name: number for number, name in enumerate(self._body.registers, 1)}
        users: dict[int, set[int]] = defaultdict(set)  # 0 stands for the thread's id
        for block in self.jumps:
            for each in self._body.blocks[block].instructions():
                read, written = uses(each)
                sources = [numbers[name] for name in read if name in numbers]
                is_own = each.operation in ("atom", "call") or ".local" in each.modifiers
                is_own |= any(name.startswith(_OWN_TO_A_THREAD) for name in read)
                for source in (
                    () if is_barrier(each) else [*sources, *[0] * (is_own or synchronises(each))]
                ):
                    users[source].update(numbers[name] for name in written if name in numbers)
        found = flow.reach(users, [0])
        return {name for name, number in numbers.items() if number in found}
