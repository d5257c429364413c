"""Ends a kernel after a fault, so that it does not loop for ever on the zeros that it then reads.

A work-item cannot simply stop, since its group would miss it at the next barrier. So loops that
depend on memory count their rounds once the alarm is raised, and give up when the count is out:
through a way out that they already have or, at a barrier, by a vote of the whole group. Loops that
would have ended anyway seldom last that long, and so keep their groups in step.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from kernqd.compiler.ir import flow
from kernqd.compiler.ir.spirv import graph
from kernqd.compiler.ir.spirv.module import Function, Instruction, Module
from kernqd.compiler.ir.spirv.opcodes import (
    ATOMIC_READS,
    BRANCHES,
    COLLECTIVES,
    Access,
    Control,
    Op,
    Scope,
)
from kernqd.compiler.ir.spirv.virtual.pointers import Pointers
from kernqd.compiler.ir.spirv.virtual.table import Table

_PATIENCE = 1 << 16


class Endings:
    """Where to look at the alarm. Blocks are named by their labels."""

    def __init__(self, module: Module, pointers: Pointers) -> None:
        self._module = module
        self._unsteady = _from_memory(module, pointers)
        collective = [k for k, f in module.functions.items() if any(i.op in COLLECTIVES for i in f)]
        self._collective = flow.reach(flow.reverse(graph.call_graph(module)), collective)

        self.exits: dict[int, bool] = {}
        """Blocks that end in a way out of a loop, and whether that is the branch for true."""
        self.polling: set[int] = set()
        """Those among them whose loop may be waiting for another group."""
        self.votes: set[int] = set()
        """Blocks in which a barrier is followed by a vote."""
        for function in module.functions.values():
            self._plan(function)

    def is_group_barrier(self, instruction: Instruction) -> bool:
        op, operands, _, _ = instruction
        return op == Op.CONTROL_BARRIER and self._module.integer(operands[0]) == Scope.WORKGROUP

    def _plan(self, function: Function) -> None:
        blocks = graph.blocks_of(function)
        for head, latch, loop in loops(self._module, blocks):
            ends = [blocks[label][-1] for label in loop]
            if not any(end.op in BRANCHES and end.operands[0] in self._unsteady for end in ends):
                continue
            inside = [instruction for label in loop for instruction in blocks[label]]
            if any(i.op in COLLECTIVES for i in inside) or graph.callees(inside) & self._collective:
                barred = [label for label in loop if any(map(self.is_group_barrier, blocks[label]))]
                self.votes.update(barred[:1])
                continue
            for label in (latch, head, *loop):
                op, operands, _, _ = blocks[label][-1]
                stays = [target in loop for target in operands[1:3]]
                if op == Op.BRANCH_CONDITIONAL and stays[0] != stays[1]:
                    self.exits[label] = stays[1]
                    self.polling.update([label] if any(map(_observes, inside)) else [])
                    break


def end_if_alarmed(table: Table, as_group: bool) -> None:
    code = table.code
    raised = code.truth(Op.I_NOT_EQUAL, table.alarm(), code.builder.integer(32, 0))
    with code.when(vote(table, raised) if as_group else raised):
        code.do(Op.RETURN)


def vote(table: Table, condition: int) -> int:
    return table.code.truth(
        Op.GROUP_ANY, table.code.builder.integer(32, Scope.WORKGROUP), condition
    )


def gives_up(table: Table, polls: bool) -> int:
    """Count a round. Work-items race for the count, which only makes it slower."""

    def write(table: Table) -> None:
        code, builder, alarm = table.code, table.code.builder, table.alarm(polls)
        is_over = code.less(builder.integer(32, _PATIENCE), alarm)
        is_raised = code.truth(Op.I_NOT_EQUAL, alarm, builder.integer(32, 0))
        with code.when(code.both(is_raised, code.negate(is_over))):
            table.set_alarm(
                code.value(Op.I_ADD, builder.integer_type(32), alarm, builder.integer(32, 1))
            )
        code.leave(truth, is_over)

    truth = table.code.builder.type(Op.TYPE_BOOL)
    return table.call(("gives up", polls), truth, [], Control.INLINE, write)


def with_way_out(table: Table, branch: Instruction, if_true: bool, polls: bool) -> Instruction:
    code, (condition, *targets), is_over = table.code, branch.operands, gives_up(table, polls)
    if if_true:
        return branch._replace(operands=(code.truth(Op.LOGICAL_OR, condition, is_over), *targets))
    return branch._replace(operands=(code.both(condition, code.negate(is_over)), *targets))


def _observes(instruction: Instruction) -> bool:
    op, operands, _, _ = instruction
    return op in ATOMIC_READS or (op == Op.LOAD and any(m & Access.VOLATILE for m in operands[1:2]))


def _from_memory(module: Module, pointers: Pointers) -> set[int]:
    """Find the values that a refused access may have changed."""
    users: dict[int, set[int]] = defaultdict(set)
    loaded = set()
    for function in module.functions.values():
        for instruction in function.body:
            op, operands, _, result = instruction
            if op == Op.FUNCTION_CALL:
                loaded.add(result)
                for parameter, argument in zip(
                    module.functions[operands[0]].parameters, operands[1:], strict=True
                ):
                    users[argument].add(parameter.result)
            elif result:
                for value in module.references(instruction):
                    users[value].add(result)
                for touch in pointers.touches(instruction):
                    if not pointers.is_built_in(operands[touch.position]):
                        loaded.add(result)
    return flow.reach(users, loaded)


def loops(module: Module, blocks: graph.Blocks) -> Iterator[tuple[int, int, list[int]]]:
    """Give the head, the last block and all the blocks of each loop."""
    if not blocks:
        return
    jumps = graph.control_flow(module, blocks)
    before = flow.reverse(jumps)
    latches: dict[int, list[int]] = defaultdict(list)
    for latch, head in flow.back_edges(jumps, next(iter(jumps))):
        latches[head].append(latch)
    for head, ends in latches.items():
        loop = (flow.reach({**before, head: ()}, ends) | {head}) & flow.reach(jumps, [head])
        yield head, ends[0], [label for label in jumps if label in loop]
