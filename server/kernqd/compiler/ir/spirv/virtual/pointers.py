"""Tells where each pointer of a module may lead, and refuses what cannot be followed."""

from __future__ import annotations

from collections.abc import Collection

from kernqd.compiler.ir import UntranslatableError
from kernqd.compiler.ir.origins import OUTSIDE, Contents, Origins, Reach
from kernqd.compiler.ir.spirv.built_ins import built_in_variables
from kernqd.compiler.ir.spirv.layout import layouts
from kernqd.compiler.ir.spirv.module import Function, Instruction, Module
from kernqd.compiler.ir.spirv.opcodes import (
    ACCESS_CHAINS,
    POINTER_CASTS,
    Attribute,
    Decoration,
    Op,
    Std,
    Storage,
)
from kernqd.compiler.ir.spirv.virtual.accesses import COPIES, Touch, is_std, touches

_NEVER_BUFFERS = frozenset({Storage.INPUT, Storage.WORKGROUP, Storage.FUNCTION})
_ONLY_PASS_POINTERS = frozenset().union(
    ACCESS_CHAINS,
    POINTER_CASTS,
    (Op.PHI, Op.SELECT, Op.RETURN_VALUE, Op.VARIABLE, Op.PTR_EQUAL, Op.PTR_NOT_EQUAL),
    (Op.COMPOSITE_CONSTRUCT, Op.COMPOSITE_INSERT),
    (Op.CONVERT_PTR_TO_U, Op.PTR_DIFF, Op.LIFETIME_START, Op.LIFETIME_STOP),
)
_UNSEEN_CODE: dict[int, str] = {
    Op.ASM_CALL: "inline assembly",
    Op.FUNCTION_POINTER_CALL: "a call through a function pointer",
}
_NAMES: dict[int, str] = {
    Op.SUBGROUP_BLOCK_READ: "a sub-group block read",
    Op.SUBGROUP_BLOCK_WRITE: "a sub-group block write",
}


class Pointers:
    def __init__(self, module: Module, distances: Collection[int] = ()) -> None:
        """`distances` are results that are made from addresses, but are known to hold none."""
        self._module = module
        self._sizes = layouts(module)
        self._origins = Origins()
        self._built_ins = built_in_variables(module)
        self._buffer_parameters: set[int] = set()
        for instruction in module.preamble:
            if instruction.type:
                self._follow(instruction)
        for entry in module.entry_points:
            for parameter in module.functions[entry.function].parameters:
                self._pass_in(parameter.result)
        for function in module.functions.values():
            for instruction in function.body:
                if instruction.result not in distances:
                    self._follow(instruction, function)

    def refuse_unseen_accesses(self) -> None:
        for function in self._module.functions.values():
            for instruction in function.body:
                self._check(instruction)

    def touches(self, instruction: Instruction) -> list[Touch]:
        return touches(self._module, self._sizes, instruction)

    def needs_table(self, instruction: Instruction) -> bool:
        """Tell whether an instruction may touch a buffer."""
        operands = instruction.operands
        if is_std(instruction, Std.PRINTF) or is_std(instruction, Std.PREFETCH):
            used = list(operands[2:])
        elif instruction.op == Op.GROUP_ASYNC_COPY:
            used = list(operands[1:3])
        else:
            used = [operands[touch.position] for touch in self.touches(instruction)]
        return any(self.reach(value) is not Reach.OWN for value in used)

    def size_of(self, type_id: int) -> int:
        return self._sizes[type_id].size

    def reach(self, value: int) -> Reach:
        """Anything but a pointer counts as `OWN`: there is nothing to translate."""
        if self._storage(value) in (None, *_NEVER_BUFFERS):
            return Reach.OWN
        return self._origins.reach(value)

    def targets(self, pointer: int | Contents) -> list[Instruction | None]:
        """List the variables that a pointer may lead to. None stands for anything else."""
        found = self._origins.objects(pointer)
        return [self._module.definitions[key] if isinstance(key, int) else None for key in found]

    def is_buffer_parameter(self, value: int) -> bool:
        """Tell whether a value is a kernel's parameter that points to a buffer."""
        return value in self._buffer_parameters

    def is_built_in(self, pointer: int) -> bool:
        found = self._origins.objects(pointer)
        return bool(found) and found <= self._built_ins.keys()

    def _storage(self, value: int) -> int | None:
        declared = self._module.definitions.get(self._module.definitions[value].type)
        return declared.operands[0] if declared and declared.op == Op.TYPE_POINTER else None

    def _pass_in(self, parameter: int) -> None:
        if self._storage(parameter) in _NEVER_BUFFERS or self._is_by_value(parameter):
            self._origins.point(parameter, parameter)
            self._origins.point(Contents(parameter), OUTSIDE)
        else:
            self._origins.point(parameter, OUTSIDE)
            if self._storage(parameter) is not None:
                self._buffer_parameters.add(parameter)

    def _is_by_value(self, parameter: int) -> bool:
        return Attribute.BY_VAL in self._module.literals(parameter, Decoration.FUNC_PARAM_ATTR)

    def _follow(self, instruction: Instruction, function: Function | None = None) -> None:
        module, origins = self._module, self._origins
        if instruction.op == Op.SPEC_CONSTANT_OP:
            instruction = Instruction(
                instruction.operands[0], instruction.operands[1:], *instruction[2:]
            )
        op, operands, type_id, result = instruction
        values = module.references(instruction)
        if op == Op.VARIABLE:
            origins.point(result, result)
            origins.derive(Contents(result), values)
            if operands[0] == Storage.CROSS_WORKGROUP and result not in self._built_ins:
                origins.point(Contents(result), OUTSIDE)  # the host can write it
        elif op in ACCESS_CHAINS and module.definitions[operands[0]].op != Op.CONSTANT_NULL:
            origins.derive(result, operands[:1])
        elif op in COPIES or op == Op.GROUP_ASYNC_COPY:
            target, source = operands[op == Op.GROUP_ASYNC_COPY :][:2]
            origins.load(("copied", source), source)
            origins.store(target, ("copied", source))
        elif touched := self.touches(instruction):
            (touch,) = touched
            pointer = operands[touch.position]
            if result:
                origins.load(result, pointer)
            if touch.writes:
                values.remove(pointer)
                for value in values:
                    origins.store(pointer, value)
        elif op == Op.RETURN_VALUE and function:
            origins.derive(function.header.result, values)
        elif op == Op.FUNCTION_CALL and (callee := module.functions[operands[0]]).body:
            origins.derive(result, operands[:1])
            for parameter, argument in zip(callee.parameters, operands[1:], strict=True):
                origins.derive(parameter.result, [argument])
        elif op == Op.FUNCTION_CALL:  # the driver's own function may return or store anything
            origins.point(result, OUTSIDE)
            origins.derive(result, values)
            for argument in filter(self._storage, operands[1:]):
                origins.store(argument, result)
        elif type_id and module.definitions[type_id].op != Op.TYPE_BOOL:
            origins.derive(result, values)

    def _check(self, instruction: Instruction) -> None:
        module = self._module
        op, operands, _, _ = instruction
        if op in _UNSEEN_CODE:
            raise UntranslatableError(_UNSEEN_CODE[op])
        if (
            op in _ONLY_PASS_POINTERS
            or op == Op.GROUP_ASYNC_COPY
            or is_std(instruction, Std.PRINTF)
            or is_std(instruction, Std.PREFETCH)
            or self.touches(instruction)
        ):
            return
        suspects = module.references(instruction)
        what = _NAMES.get(op, f"the instruction with opcode {op}")
        if op == Op.FUNCTION_CALL:
            callee, suspects = module.functions[operands[0]], suspects[1:]
            what = f"the driver's function {module.imports.get(operands[0], '')[:80]}"
            if callee.body:
                pairs = zip(callee.parameters, suspects, strict=True)
                suspects = [value for each, value in pairs if self._is_by_value(each.result)]
                what = "a by-value argument taken straight from memory"
        if any(self.reach(value) is not Reach.OWN for value in suspects):
            raise UntranslatableError(f"{what}, on a buffer")


def roots(module: Module, function: Function) -> dict[int, int]:
    """Guess, for each computed pointer, the earlier one that it stays near.

    A wrong guess only costs time. A root is always defined on every path to its pointers.
    """
    sources: dict[int, tuple[int, ...]] = {}
    for op, operands, type_id, result in function.body:
        if type_id and module.definitions[type_id].op == Op.TYPE_POINTER:
            if op == Op.PHI:
                sources[result] = operands[::2]
            elif (op in ACCESS_CHAINS or op in POINTER_CASTS) and (
                module.type_of(operands[0]).op == Op.TYPE_POINTER
            ):
                sources[result] = operands[:1]

    # Optimistic, so that a pointer which a loop steps along keeps the root that it started with.
    found: dict[int, int] = {}
    changed = True
    while changed:
        changed = False
        for pointer, inputs in sources.items():
            met = {found.get(i, 0) if i in sources else i for i in inputs} - {0}
            is_own_root = found.get(pointer) == pointer or (len(met) > 1)
            root = pointer if is_own_root else next(iter(met), 0)
            if root and root != found.get(pointer):
                found[pointer], changed = root, True
    return found
