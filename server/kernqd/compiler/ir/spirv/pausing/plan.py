"""Chooses the *stops*: the places where a work-item hands control back to its group's scheduler.

Where the whole group goes round a loop together, it counts fuel and stops together. Any other long
loop lies in a *nest*, in which each work-item counts for itself. Work-items may then be apart, and
so on every way from a nest to something that they must do together there is a *meeting*, a stop at
which each waits for the rest.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

from kernqd.compiler.ir import UntranslatableError, flow
from kernqd.compiler.ir.flow import Loop
from kernqd.compiler.ir.spirv.opcodes import Scope
from kernqd.compiler.ir.spirv.pausing.body import Body
from kernqd.compiler.ir.spirv.pausing.calls import Calls
from kernqd.compiler.ir.spirv.pausing.divergence import Divergence
from kernqd.compiler.ir.spirv.pausing.values import Values


class Party(IntEnum):
    """Who goes on from a stop together. Those that come earlier here are served first."""

    NEST = 0  # the work-items that are in one nest
    SUB_GROUP = 1  # each sub-group that has no work-item further back
    REST = 2  # all that have not ended, at a barrier that a kernel's early return may skip
    GROUP = 3


@dataclass(eq=False)
class Stop:
    block: int  # it lies at the start, after the phis
    party: Party
    loop: Loop | None = None  # whose head the block is; only going round again can stop there
    fuel: int = 0  # what passing it costs
    is_meeting: bool = False  # if not, a work-item stops only when its fuel has run out
    number: int = 0


@dataclass(eq=False)
class Phase:
    """One stop, or all in a nest. The scheduler serves one phase in each round."""

    stops: list[Stop]
    nest: Loop | None
    in_lockstep: bool  # those that come in together stop together, after as many turns
    polls: bool  # they may be waiting for others

    @property
    def party(self) -> Party:
        return self.stops[0].party


class Plan:
    def __init__(self, body: Body, calls: Calls, values: Values, long: dict[Loop, int]) -> None:
        self._body, self._calls, self._long = body, calls, long
        self.proven = Divergence(body, calls, values, proven=True)
        self.likely = Divergence(body, calls, values, proven=False)
        self._scopes = {
            label: scope for label, each in body if (scope := calls.scope(each)) is not None
        }
        together = {label for label, scope in self._scopes.items() if scope == Scope.WORKGROUP}
        self.barriers, self._doubtful = together, together & self.likely.divided
        waiting = list(filter(self._polls, long))
        self._polling = {each for loop in waiting for each in body.loops_around(loop.head)}
        # One work-item may be waiting for what another does later, so it must not be waited for.
        cut = body.flow | dict.fromkeys(together, ())
        unhurried = flow.reach(cut, (loop.head for loop in waiting)) - together
        self._uniform = body.blocks.keys() - self.proven.divided - unhurried

        self.stops: dict[int, Stop] = {}
        self.nests: list[Loop] = []
        for loop in long:
            if not loop.parent:
                self._place_checks(loop)
        self._lockstep = set(filter(self._is_lockstep, self.nests))
        apart = self._place_meetings()
        self.is_divided = any(stop.party != Party.GROUP for stop in self.stops.values())
        self.apart = apart | (body.blocks.keys() - self._uniform if self.is_divided else set())
        """The blocks in which a work-item that returns must still take part in the scheduler."""
        self.phases = self._phases()
        self.strips = [
            loop
            for nest in self.nests
            for loop in self._within(nest)[1:]
            if nest not in self._lockstep and len(loop.blocks & self.stops.keys()) == 1
        ]
        """Innermost loops that start with fuel of their own, so that it is the same in all."""
        self.twinned = [*filter(self._lockstep.__contains__, self.nests), *self.strips]

    def nest_of(self, label: int) -> Loop | None:
        return next((nest for nest in self.nests if label in nest.blocks), None)

    def is_simple_nest(self, loop: Loop) -> bool:
        """Tell whether a loop is by itself a nest in lockstep, with no collective in it."""
        return loop in self._lockstep and not self.has_collective(loop)

    def has_collective(self, loop: Loop) -> bool:
        """Tell whether a loop has a barrier, or anything else that work-items do together."""
        return not loop.blocks.isdisjoint(self._scopes)

    def _polls(self, loop: Loop) -> bool:
        body = self._body
        return loop.head in self.proven.divided and any(
            self._calls.observes(each) and body.users[each.result]
            for label in loop.blocks
            for each in body.blocks[label]
        )

    def _within(self, loop: Loop) -> list[Loop]:
        return [each for each in self._long if each.head in loop.blocks]

    def _is_uniform(self, loop: Loop) -> bool:
        return {self._body.preheader(loop), loop.head, *loop.latches} <= self._uniform

    def _place_checks(self, loop: Loop) -> None:
        body, fuel = self._body, self._long[loop]
        is_collective = self.has_collective(loop)
        barriers = [
            label
            for label in sorted(loop.blocks & self.barriers - self._doubtful)
            if body.dominators.dominates(label, loop.latches[0])
        ]
        if all(map(self._is_uniform, [loop] if is_collective else self._within(loop))):
            self.stops[loop.head] = Stop(loop.head, Party.GROUP, loop, fuel)
        elif barriers:
            label = min(barriers, key=lambda each: len(body.loops_around(each)))
            self.stops.setdefault(label, Stop(label, Party.GROUP)).fuel += fuel
        else:
            self.nests.append(loop)
            for each in self._within(loop):
                self.stops[each.head] = Stop(each.head, Party.NEST, each, self._long[each])
            return
        for child in filter(self._long.__contains__, loop.children):
            self._place_checks(child)

    def _is_lockstep(self, nest: Loop) -> bool:
        """Tell whether all work-items that are still in a nest will have used the same fuel."""
        loops = self._within(nest)
        if nest in self._polling or not nest.blocks.isdisjoint(self.barriers):
            return False
        inner = {loop.head for loop in loops[1:]}
        return not any(
            region & inner
            for label, (region, _) in self.likely.forks.items()
            if label in nest.blocks and sum(t in nest.blocks for t in self._body.flow[label]) > 1
        )

    def _place_meetings(self) -> set[int]:
        """Walk on from wherever work-items may be apart. Return the blocks that were passed."""
        body = self._body
        collective = [k for k, stop in self.stops.items() if stop.party == Party.GROUP]
        leading_on = flow.reach(body.predecessors, [*collective, *self._scopes])
        heads = {loop.head for loop in body.loops}
        for label in self._doubtful:
            self._meet(label, Party.REST)
        pending = [*(nest.head for nest in self.nests), *self._doubtful]
        passed: set[int] = set()
        ends: set[int] = set()
        while pending:
            if (label := pending.pop()) in passed or label in ends:
                continue
            is_whole = label in self._uniform and label not in heads and not self.nest_of(label)
            is_barrier = label in self.barriers and label not in self._doubtful
            if is_barrier or (is_whole and label in leading_on and label not in self._doubtful):
                self._meet(label, Party.GROUP)
                ends.add(label)
            else:
                passed.add(label)
                pending += body.flow[label]
        for label in sorted(passed):
            if self._scopes.get(label) == Scope.SUBGROUP:
                self._gather_sub_group(label, passed)
        return passed

    def _gather_sub_group(self, label: int, passed: set[int]) -> None:
        """A sub-group stays together in a short loop, or in one where it stops together."""
        for loop in self._body.loops_around(label):
            if loop not in self._long or loop in self._lockstep:
                label = self._body.preheader(loop)
                break
        if label not in passed:
            return
        if (nest := self.nest_of(label)) and any(
            label in region and rejoin in nest.blocks
            for region, rejoin in self.likely.forks.values()
        ):
            raise UntranslatableError(
                "a long loop has a sub-group operation that only some work-items may come to"
            )
        self._meet(label, Party.SUB_GROUP)

    def _meet(self, label: int, party: Party) -> None:
        self.stops.setdefault(label, Stop(label, party)).is_meeting = True

    def _phases(self) -> list[Phase]:
        order = {label: place for place, label in enumerate(self._loop_order())}
        stops = sorted(self.stops.values(), key=lambda stop: (stop.party, order[stop.block]))
        phases: list[Phase] = []
        for number, stop in enumerate(stops, 1):
            stop.number, nest = number, self.nest_of(stop.block)
            is_nest = nest is not None and stop.party == Party.NEST
            in_lockstep = is_nest and nest in self._lockstep
            if is_nest and phases and phases[-1].nest is nest:
                phases[-1].stops.append(stop)
            else:
                polls = is_nest and nest in self._polling
                phases.append(Phase([stop], nest, in_lockstep, polls))
        return phases

    def _loop_order(self) -> list[int]:
        """Order the blocks so that all of a loop comes before all that follows it."""
        jumps = dict(self._body.flow)
        for loop in self._body.loops:
            exits = {target for label in loop.blocks for target in self._body.flow[label]}
            jumps[loop.head] = [*jumps[loop.head], *sorted(exits - loop.blocks)]
        return flow.post_order(jumps, [self._body.entry])[::-1]
