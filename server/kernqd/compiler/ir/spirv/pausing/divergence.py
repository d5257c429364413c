"""Works out where the work-items of a group may differ, in their values and in their ways.

There are two answers. What is *proven* holds for the whole group, and results may rest on it. What
is *likely* is what a vectoriser takes for granted among the work-items that come to a place
together. It decides only how fast a kernel runs.
"""

from __future__ import annotations

from kernqd.compiler.ir import flow
from kernqd.compiler.ir.flow import Loop
from kernqd.compiler.ir.spirv.built_ins import built_in_variables
from kernqd.compiler.ir.spirv.module import Instruction
from kernqd.compiler.ir.spirv.names import BUILT_INS
from kernqd.compiler.ir.spirv.opcodes import (
    BRANCHES,
    COLLECTIVES,
    GROUP_ARITHMETIC,
    STD_LOADS,
    STD_SECOND_RESULT,
    GroupOperation,
    Op,
    Scope,
    Std,
    Storage,
)
from kernqd.compiler.ir.spirv.pausing.body import Body
from kernqd.compiler.ir.spirv.pausing.calls import Calls
from kernqd.compiler.ir.spirv.pausing.values import UNKNOWN, Values

_END = 0  # follows every block that leaves the kernel
_UNIFORM_NAMES = """NumWorkgroups WorkgroupSize WorkgroupId WorkDim GlobalSize GlobalOffset
    EnqueuedWorkgroupSize SubgroupMaxSize NumSubgroups NumEnqueuedSubgroups"""
_UNIFORM_BUILT_INS = {key for key, name in BUILT_INS.items() if name in _UNIFORM_NAMES.split()}
_SHARED = frozenset({Storage.UNIFORM_CONSTANT, Storage.WORKGROUP, Storage.CROSS_WORKGROUP})
_COMPUTING = frozenset().union(
    range(Op.ACCESS_CHAIN, Op.IN_BOUNDS_PTR_ACCESS_CHAIN + 1),
    range(Op.VECTOR_EXTRACT_DYNAMIC, Op.COPY_OBJECT + 1),
    range(Op.CONVERT_F_TO_U, Op.BIT_COUNT + 1),
    range(Op.PTR_EQUAL, Op.PTR_DIFF + 1),
    (Op.UNDEF, Op.PHI, Op.VARIABLE, Op.LABEL, Op.EXPECT),
)


class Divergence:
    def __init__(self, body: Body, calls: Calls, values: Values, proven: bool) -> None:
        self._body, self._calls, self._values, self._proven = body, calls, values, proven
        self._built_ins = built_in_variables(body.module)
        self._rejoins = _post_dominators(body)
        self.varying: set[int] = set()
        self.forks: dict[int, tuple[set[int], int]] = {}
        """For each branch that may divide the group: the blocks until it is whole, and the next."""
        self._ragged: set[Loop] = set()
        """The loops that work-items leave at different turns."""
        self._pending = [(label, i) for label, i in body if i.result and self._is_source(i)]
        while self._pending:
            label, instruction = self._pending.pop()
            result = instruction.result
            if instruction.op in BRANCHES and label not in self.forks:
                self._fork(label)
            elif result and result not in self.varying and not self._unites(instruction):
                self.varying.add(result)
                self._pending += body.users[result]
        self.divided: set[int] = set().union(*(region for region, _ in self.forks.values()))
        """The blocks that only a part of the group may come to."""

    def is_uniform(self, value: int, at: int) -> bool:
        around = self._body.loops_around(self._body.home.get(value, 0))
        left = (loop for loop in around if at not in loop.blocks)
        return value not in self.varying and self._ragged.isdisjoint(left)

    def _unites(self, instruction: Instruction) -> bool:
        """Tell whether an instruction gives the whole group one answer."""
        op, operands, _, _ = instruction
        return self._calls.scope(instruction) == Scope.WORKGROUP and (
            op in (Op.GROUP_ALL, Op.GROUP_ANY, Op.GROUP_BROADCAST)
            or (op in GROUP_ARITHMETIC and operands[1] == GroupOperation.REDUCE)
        )

    def _is_source(self, instruction: Instruction) -> bool:
        """Tell whether a result may differ even where the operands do not."""
        op, operands, _, _ = instruction
        if op in COLLECTIVES or self._calls.observes(instruction):
            return True
        if op == Op.LOAD:
            return not self._reads_alike(instruction, operands[0])
        if op == Op.EXT_INST and operands[1] in STD_LOADS:
            return not self._reads_alike(instruction, operands[3])
        if op == Op.EXT_INST:
            return operands[1] == Std.PRINTF or operands[1] in STD_SECOND_RESULT
        if op == Op.CONVERT_PTR_TO_U:  # each work-item's private memory lies elsewhere
            roots = (root or operands[0] for root in self._values.roots(operands[0]))
            return not _SHARED.issuperset(map(self._body.storage, roots))
        if op == Op.FUNCTION_CALL:
            storages = set(map(self._body.storage, operands[1:]))
            return self._proven or not storages <= {None, *_SHARED}
        return op not in _COMPUTING

    def _reads_alike(self, load: Instruction, pointer: int) -> bool:
        """Tell whether work-items that load from one address get one value."""
        body, values = self._body, self._values

        def is_alike(root: int) -> bool:
            if root in self._built_ins:
                return self._built_ins[root] in _UNIFORM_BUILT_INS
            storage = body.storage(root or pointer)
            if storage == Storage.UNIFORM_CONSTANT or values.is_constant_struct(root):
                return True
            if not self._proven or storage != Storage.CROSS_WORKGROUP or root == UNKNOWN:
                return not self._proven and storage in _SHARED
            is_parameter = body.definitions[root].op == Op.FUNCTION_PARAMETER
            return load.result in values.recomputed or (
                is_parameter and not self._calls.is_written(root)
            )

        return all(map(is_alike, values.roots(pointer)))

    def _fork(self, label: int) -> None:
        body, rejoin = self._body, self._rejoins[label]
        region = flow.reach({**body.flow, rejoin: ()}, body.flow[label]) - {rejoin}
        self.forks[label] = region, rejoin
        joins = region | {rejoin} - {_END}
        if not self._proven:
            left = [loop for loop in body.loops_around(label) if loop.head in region]
            heads = {loop.head for loop in body.loops}
            beyond = joins - left[-1].blocks - heads if left else set()
            joins = beyond | self._joins(label, joins)
            for loop in set(left) - self._ragged:
                self._ragged.add(loop)
                inside = (i.result for each in loop.blocks for i in body.blocks[each][1:])
                users = (user for value in inside if value for user in body.users[value])
                self._pending += (user for user in users if user[0] not in loop.blocks)
        self._pending += ((join, phi) for join in joins for phi in body.phis(join))

    def _joins(self, fork: int, within: set[int]) -> set[int]:
        """Find the blocks where ways that parted at `fork` meet, within one turn of its loops."""
        ways: dict[int, int] = {}
        joins = set()
        for label in filter(within.__contains__, self._body.blocks):
            sources = self._body.predecessors[label]
            met = {label if each == fork else ways.get(each, 0) for each in sources} - {0}
            joins.update([label] * (len(met) > 1))
            ways[label] = label if len(met) > 1 else min(met, default=0)
        return joins


def _post_dominators(body: Body) -> dict[int, int]:
    """Map each block to the nearest through which all its ways to the end lead."""
    jumps = {label: targets or [_END] for label, targets in body.flow.items()}
    ending = flow.reach(flow.reverse(jumps), [_END])
    jumps |= {label: [*jumps[label], _END] for label in jumps.keys() - ending}
    return flow.Dominators(flow.reverse(jumps), _END).parent
