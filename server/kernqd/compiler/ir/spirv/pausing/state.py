"""Decides what a work-item keeps at each stop, and in what form."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from kernqd.compiler.ir import UntranslatableError, flow
from kernqd.compiler.ir.origins import Contents
from kernqd.compiler.ir.spirv import graph
from kernqd.compiler.ir.spirv.layout import layouts
from kernqd.compiler.ir.spirv.opcodes import ACCESS_CHAINS, POINTER_CASTS, Op, Storage
from kernqd.compiler.ir.spirv.pausing.body import Body, incoming
from kernqd.compiler.ir.spirv.pausing.calls import Calls
from kernqd.compiler.ir.spirv.pausing.plan import Party, Phase, Plan
from kernqd.compiler.ir.spirv.pausing.values import UNKNOWN, Values
from kernqd.compiler.ir.spirv.virtual.pointers import Pointers

_SCALARS = frozenset({Op.TYPE_BOOL, Op.TYPE_INT, Op.TYPE_FLOAT, Op.TYPE_POINTER})
_MOVING = frozenset({Storage.FUNCTION, Storage.WORKGROUP})  # they lie elsewhere in each launch


class Cell(NamedTuple):
    """A place in a work-item's frame. Different phases put different values in it."""

    type: int
    place: int  # among the cells of its kind
    is_shared: bool  # the same in all that go on together, which take it from their leader


class Kept(NamedTuple):
    cell: Cell
    start: int  # if not 0, the cell has the distance from this value, where its loop began


class Array(NamedTuple):
    """Private or local memory that is saved as it is."""

    pointer: int
    type: int  # the pointer's
    size: int


class State:
    def __init__(
        self, body: Body, calls: Calls, values: Values, tags: dict[int, int], plan: Plan
    ) -> None:
        self._body, self._calls, self._values, self._plan = body, calls, values, plan
        self.tags = tags
        self.layouts = layouts(body.module)
        self._pointers = Pointers(body.module, values.distances())
        self.kept: dict[Phase, dict[int, Kept]] = {}
        self.live = self._settle()
        """The values that are needed from each block on, after its phis."""
        self.cells = sorted({kept.cell for each in self.kept.values() for kept in each.values()})

        self.portable = True
        for value in sorted({value for each in self.kept.values() for value in each}):
            self._check_value(value)
        parameters = [each.result for each in body.function.parameters]
        own = [each.result for each in body.blocks[body.entry] if each.op == Op.VARIABLE]
        own += (p for p in parameters if calls.is_by_value(p) and calls.is_written(p))
        self.private = list(map(self._array, own))
        reached = flow.reach(graph.dependencies(body.module), [body.function.header.result])
        variables = (key for key in sorted(reached) if body.definitions[key].op == Op.VARIABLE)
        self.local = [self._array(v) for v in variables if body.storage(v) == Storage.WORKGROUP]
        self.local_arguments = [p for p in parameters if body.storage(p) == Storage.WORKGROUP]
        for argument in self.local_arguments:
            self._check_address(Contents(argument), body.type_of(argument).operands[1])

    def _settle(self) -> dict[int, set[int]]:
        """What is kept in a value's place has to be live too, and may then be kept elsewhere."""
        body, is_computed = self._body, self._values.is_computed
        reads: dict[int, set[int]] = defaultdict(set)
        writes = {label: {each.result for each in block} for label, block in body.blocks.items()}
        for label, instruction in body:
            is_phi = instruction.op == Op.PHI
            uses = [(label, value) for value in body.inputs(instruction)]
            for block, value in incoming(instruction).items() if is_phi else uses:
                if is_computed(value) and value not in writes[block]:
                    reads[block].add(value)
        while True:
            live = flow.live_on_entry(body.flow, reads, writes)
            for label, values in live.items():
                values.update(phi.result for phi in body.phis(label))
            is_settled = True
            for phase in self._plan.phases:
                self.kept[phase] = kept = self._choose(phase, live)
                for stop in phase.stops:
                    missing = self.needs(live[stop.block], kept) - live[stop.block]
                    reads[stop.block] |= missing
                    is_settled &= not missing
            if is_settled:
                return live

    def needs(self, live: Iterable[int], kept: dict[int, Kept]) -> set[int]:
        """Return the values to keep for the sake of these, and the starts that they go by."""
        values = self._values
        found, seen, pending = set(), set(), list(live)
        while pending:
            if (value := pending.pop()) in seen or values.is_fixed(value):
                continue
            seen.add(value)
            if value in values.recomputed:
                pending += self._body.inputs(self._body.definitions[value])
                continue
            found.add(value)
            if value in kept and values.is_computed(start := kept[value].start):
                found.add(start)
                pending.append(start)
            elif tag := self.tags.get(values.base(value)):
                pending.append(tag)
        return found

    def _choose(self, phase: Phase, live: dict[int, set[int]]) -> dict[int, Kept]:
        body, values = self._body, self._values
        places: dict[int, list[int]] = defaultdict(list)
        for stop in phase.stops:
            for value in self.needs(live[stop.block], {}):
                places[value].append(stop.block)
        counts: Counter[tuple[int, bool]] = Counter()
        kept = {}
        for value in sorted(places.keys() - values.recomputed):
            declared, start = body.type_of(value), 0
            is_shared = declared.op in _SCALARS and all(
                self._is_shared(phase, value, block) for block in places[value]
            )
            if not is_shared and (start := self._start(phase, value, places[value])):
                is_shared = True
            type_id = declared.result
            if is_shared or declared.op == Op.TYPE_POINTER:
                type_id = body.builder.integer_type(64)
            elif declared.op == Op.TYPE_BOOL:
                type_id = body.builder.integer_type(32)
            kept[value] = Kept(Cell(type_id, counts[type_id, is_shared], is_shared), start)
            counts[type_id, is_shared] += 1
        return kept

    def _is_shared(self, phase: Phase, value: int, block: int) -> bool:
        plan = self._plan
        home = self._body.home.get(value, self._body.entry)
        if phase.party == Party.GROUP:
            return plan.proven.is_uniform(value, block)
        if phase.party != Party.NEST or phase.nest is None:
            return plan.proven.is_uniform(value, block) and not self._body.loops_around(home)
        is_steady = phase.in_lockstep or home not in phase.nest.blocks
        return is_steady and plan.likely.is_uniform(value, block)

    def _start(self, phase: Phase, phi: int, blocks: list[int]) -> int:
        """Find where a counter began, if all work-items move it on by the same steps."""
        body = self._body
        around = body.loops_around(blocks[0])
        loop = next((each for each in around if each.head == body.home[phi]), None)
        declared = body.type_of(phi)
        if not (loop and body.definitions[phi].op == Op.PHI and loop.blocks.issuperset(blocks)):
            return 0
        if phase.party == Party.GROUP:
            divergence = self._plan.proven
            if loop.head in divergence.divided:
                return 0
        elif phase.in_lockstep:
            divergence = self._plan.likely
        else:
            return 0
        sources = incoming(body.definitions[phi])
        value = sources[loop.latches[0]]
        while value != phi:
            op, operands, _, _ = body.definitions[value]
            if op == Op.I_ADD and operands[0] not in divergence.varying:
                operands = operands[::-1]
            if op in (Op.I_ADD, Op.I_SUB, Op.U_CONVERT, Op.S_CONVERT):
                step = body.type_of(value)
                is_step = step.op == declared.op == Op.TYPE_INT
                is_step = is_step and step.operands[0] >= declared.operands[0]
            else:
                is_step = op in ACCESS_CHAINS | POINTER_CASTS and declared.op == Op.TYPE_POINTER
            if not is_step or not all(divergence.is_uniform(v, loop.head) for v in operands[1:]):
                return 0
            value = operands[0]
        return sources[body.preheader(loop)] if declared.op in _SCALARS else 0

    def _check_value(self, value: int) -> None:
        declared = self._body.type_of(value)
        if declared.result not in self.layouts:
            raise UntranslatableError("it keeps an event, an image or a sampler in a long loop")
        if declared.op != Op.TYPE_POINTER or UNKNOWN in self._values.roots(value):
            self._check_address(value, declared.result)

    def _array(self, pointer: int) -> Array:
        pointee = self._body.type_of(pointer).operands[1]
        if pointee not in self.layouts:
            raise UntranslatableError("it keeps an event, an image or a sampler in an array")
        self._check_address(Contents(pointer), pointee)
        return Array(pointer, self._body.definitions[pointer].type, self.layouts[pointee].size)

    def _check_address(self, value: int | Contents, type_id: int) -> None:
        """Look for an address in what will be saved as it is."""
        body, targets = self._body, self._pointers.targets(value)
        for target in filter(None, targets):
            if body.storage(target.result) in _MOVING:
                raise UntranslatableError(
                    "it keeps the address of private or local memory in an array, "
                    "a struct or an integer"
                )
            self.portable = False
        if targets and self._values.table is None:
            self.portable &= not self._holds_pointer(type_id) and not self._hides_addresses()

    def _holds_pointer(self, type_id: int) -> bool:
        op, operands, _, _ = self._body.definitions[type_id]
        if op in (Op.TYPE_ARRAY, Op.TYPE_VECTOR):
            return self._holds_pointer(operands[0])
        if op == Op.TYPE_STRUCT:
            return any(map(self._holds_pointer, operands))
        return op == Op.TYPE_POINTER

    def _hides_addresses(self) -> bool:
        """Tell whether the address of a buffer may pass for a number, or lie among bytes."""
        body = self._body
        own = flow.reach(graph.call_graph(body.module), [body.function.header.result])
        for function in map(body.module.functions.__getitem__, own):
            for op, operands, _, result in function.body:
                if result and result not in body.definitions:
                    continue
                if op in (Op.CONVERT_U_TO_PTR, Op.LOAD, Op.BITCAST):
                    is_found = op != Op.BITCAST or body.storage(operands[0]) is None
                    is_fixed = result in body.home and self._values.is_fixed(result)
                    if is_found and body.storage(result) is not None and not is_fixed:
                        return True
                elif op == Op.CONVERT_PTR_TO_U and not self._is_only_compared(result):
                    return True
        return False

    def _is_only_compared(self, number: int) -> bool:
        body = self._body
        results = (user.result for _, user in body.users[number])
        return number in body.home and all(
            result and body.type_of(result).op == Op.TYPE_BOOL for result in results
        )
