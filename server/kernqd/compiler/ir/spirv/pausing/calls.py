"""What the pass knows of a module's functions, and of the instructions that call them."""

from __future__ import annotations

from collections.abc import Callable

from kernqd.compiler.ir import UntranslatableError, flow
from kernqd.compiler.ir.spirv import graph
from kernqd.compiler.ir.spirv.built_ins import built_in_variables
from kernqd.compiler.ir.spirv.module import Instruction, Module
from kernqd.compiler.ir.spirv.names import OPENCL_STD
from kernqd.compiler.ir.spirv.opcodes import (
    ATOMIC_READS,
    COLLECTIVES,
    DEVICE_ENQUEUE,
    SPLIT_BARRIERS,
    UNSCOPED_COLLECTIVES,
    Access,
    Attribute,
    Decoration,
    Op,
    Scope,
)
from kernqd.compiler.ir.spirv.pointers import PointerUses
from kernqd.compiler.ir.spirv.writer import Library

_SMALL = 200  # instructions; such a function is inlined so that the analyses see into it
_HELPER_FUEL = 16
_FUEL = {Op.LABEL: 0, Op.PHI: 0, Op.BRANCH: 0} | dict.fromkeys(ATOMIC_READS | COLLECTIVES, 16)
_QUICK_MATHS = frozenset({"mad", "fma", "fabs", "fmin", "fmax"})
_MATHS_FUEL = 16

_OBSTACLES: dict[int, str] = {
    Op.ASM_CALL: "it contains inline assembly",
    Op.GROUP_ASYNC_COPY: "it copies with async_work_group_copy",
    Op.VARIABLE_LENGTH_ARRAY: "it has an array of variable length",
    **dict.fromkeys(SPLIT_BARRIERS, "it has a split or named barrier"),
    **dict.fromkeys(DEVICE_ENQUEUE, "it launches kernels"),
}


class Calls:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._helpers = {k for k, name in module.names.items() if name.startswith(Library.PREFIX)}
        """What an earlier pass added. They end soon, and are taken as single instructions."""
        self._graph = {
            key: set(callees) - self._helpers for key, callees in graph.call_graph(module).items()
        }
        self._callers = flow.reverse(self._graph)
        self._written = PointerUses(module).possibly_written
        own = {k: f for k, f in module.functions.items() if f.body and k not in self._helpers}
        looped = [key for key, f in own.items() if graph.looped_instructions(module, f)]
        self.looping = flow.reach(self._callers, looped)
        built_ins = built_in_variables(module).keys()
        self.inlined = (
            self.looping
            | {key for key, function in own.items() if len(function.body) <= _SMALL}
            | self._reaching(lambda i: i.op in COLLECTIVES)
            | self._reaching(lambda i: not built_ins.isdisjoint(module.references(i)))
        ) - self._helpers
        self._observing = self._reaching(_observes)
        self._fuel = dict.fromkeys(self._helpers, _HELPER_FUEL)
        for key in flow.post_order(self._graph):
            self._fuel.setdefault(key, sum(map(self.fuel, module.functions[key].body)))

    def refuse_hidden_loops(self, kernel: int) -> None:
        reached = flow.reach(self._graph, [kernel])
        if reached & flow.cyclic(self._graph):
            raise UntranslatableError("it uses recursion")
        if kernel in self._reaching(lambda i: i.op == Op.FUNCTION_POINTER_CALL):
            raise UntranslatableError("it calls a function through a pointer")

    def refuse_obstacles(self, kernel: int) -> None:
        module = self._module
        for key in sorted(flow.reach(self._graph, [kernel])):
            if key in module.imports:
                name = module.imports[key][:80]
                raise UntranslatableError(f"it calls the driver's own function {name}")
            for instruction in module.functions[key].body:
                if instruction.op in _OBSTACLES:
                    raise UntranslatableError(_OBSTACLES[instruction.op])
                if self.scope(instruction) not in (None, Scope.WORKGROUP, Scope.SUBGROUP):
                    raise UntranslatableError("it synchronises more than its own work-group")

    def scope(self, instruction: Instruction) -> int | None:
        """Say which work-items carry out an instruction together. None if each does so alone."""
        if instruction.op not in COLLECTIVES:
            return None
        if instruction.op in UNSCOPED_COLLECTIVES:
            return Scope.SUBGROUP
        scope = instruction.operands[0]
        known = self._module.integer(scope) if scope in self._module.definitions else None
        return Scope.CROSS_DEVICE if known is None else known

    def observes(self, instruction: Instruction) -> bool:
        """Tell whether an instruction reads what another work-item may be writing."""
        op, operands, _, _ = instruction
        return operands[0] in self._observing if op == Op.FUNCTION_CALL else _observes(instruction)

    def is_helper(self, function: int) -> bool:
        return function in self._helpers

    def is_by_value(self, parameter: int) -> bool:
        return Attribute.BY_VAL in self._module.literals(parameter, Decoration.FUNC_PARAM_ATTR)

    def is_written(self, parameter: int) -> bool:
        return parameter in self._written

    def fuel(self, instruction: Instruction) -> int:
        op, operands, _, _ = instruction
        if op == Op.FUNCTION_CALL:
            return 1 + self._fuel.get(operands[0], 0)
        if op == Op.EXT_INST and OPENCL_STD.get(operands[1]) not in _QUICK_MATHS:
            return _MATHS_FUEL
        return _FUEL.get(op, 1)

    def _reaching(self, test: Callable[[Instruction], bool]) -> set[int]:
        found = [key for key, f in self._module.functions.items() if any(map(test, f.body))]
        return flow.reach(self._callers, found)


def _observes(instruction: Instruction) -> bool:
    op, operands, _, _ = instruction
    if op == Op.LOAD:
        return any(mask & Access.VOLATILE for mask in operands[1:2])
    return op in ATOMIC_READS or op == Op.READ_CLOCK
