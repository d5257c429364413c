"""How a kernel behaves, taken over all that it reaches. In doubt, the cautious answer is given."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from kernqd.compiler.ir import flow
from kernqd.compiler.ir.spirv import graph
from kernqd.compiler.ir.spirv.built_ins import built_in_variables
from kernqd.compiler.ir.spirv.layout import Layout, round_up
from kernqd.compiler.ir.spirv.module import EntryPoint, Instruction, Module, malformed
from kernqd.compiler.ir.spirv.opcodes import (
    ACCESS_CHAINS,
    ATOMIC_READS,
    COLLECTIVES,
    DEVICE_ENQUEUE,
    EXECUTION_MODES,
    POINTER_CASTS,
    Access,
    BuiltIn,
    Decoration,
    Mode,
    Op,
    Scope,
    Storage,
)
from kernqd.protocol.signature import INT_IDS, Triple

_SAME_IN_ANY_GROUPING = frozenset(
    {
        BuiltIn.GlobalInvocationId,
        BuiltIn.GlobalLinearId,
        BuiltIn.GlobalSize,
        BuiltIn.GlobalOffset,
        BuiltIn.WorkDim,
    }
)
_UNSEEN_CODE = frozenset({Op.FUNCTION_POINTER_CALL, Op.ASM_CALL})
_FROM_POINTERS = (
    ACCESS_CHAINS
    | POINTER_CASTS
    | {Op.FUNCTION, Op.FUNCTION_PARAMETER, Op.FUNCTION_CALL, Op.VARIABLE, Op.PHI, Op.SELECT}
)
_REPACKING = frozenset(
    {Op.CONVERT_PTR_TO_U, Op.BITCAST, Op.PTR_DIFF, Op.COMPOSITE_CONSTRUCT, Op.COMPOSITE_INSERT}
)
_PRIVATE = frozenset({Storage.WORKGROUP, Storage.FUNCTION})
_UNSHARED = frozenset({Storage.UNIFORM_CONSTANT, Storage.WORKGROUP, Storage.FUNCTION})


def float_types(module: Module, bits: int) -> set[int]:
    return {i.result for i in module.declared(Op.TYPE_FLOAT) if i.operands[0] == bits}


def half_values(module: Module) -> set[int]:
    """Return the functions and constants with half values. `vload_half` needs only a pointer."""
    types = float_types(module, 16)
    types |= {i.result for i in module.declared(Op.TYPE_VECTOR) if i.operands[0] in types}
    constants = {i.result for i in module.preamble if i.type in types}
    return constants | _functions_with(module, lambda instruction: instruction.type in types)


def _functions_with(module: Module, test: Callable[[Instruction], bool]) -> set[int]:
    return {key for key, function in module.functions.items() if any(map(test, function))}


class Traits:
    """Each set holds the ids that have a trait, by themselves or through what they mention."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._dependencies = graph.dependencies(module)
        self._dependents = flow.reverse(self._dependencies)
        self._modes = {
            i.operands[:2]: i.operands[2:] for i in module.preamble if i.op in EXECUTION_MODES
        }
        built_ins = built_in_variables(module)
        unseen = _functions_with(module, lambda instruction: instruction.op in _UNSEEN_CODE)
        unseen |= {key for key, function in module.functions.items() if not function.body}
        looped = {key: graph.looped_instructions(module, f) for key, f in module.functions.items()}
        recursive = flow.cyclic(graph.call_graph(module))

        self._grouped = self._spread(
            unseen,
            _functions_with(module, lambda instruction: instruction.op in COLLECTIVES),
            (key for key, built_in in built_ins.items() if built_in not in _SAME_IN_ANY_GROUPING),
            (
                pointer.result
                for pointer in module.declared(Op.TYPE_POINTER)
                if pointer.operands[0] == Storage.WORKGROUP
            ),
        )
        self.looping = self._spread(unseen, recursive, filter(looped.get, looped))
        self.polling = self._spread(self._pollers(looped, recursive))
        self.following_pointers = self._spread(
            unseen,
            _functions_with(module, self._finds_pointer),
            (
                constant.result
                for constant in module.declared(Op.SPEC_CONSTANT_OP)
                if constant.operands[0] == Op.CONVERT_U_TO_PTR
            ),
        )
        self.storing_pointers = self._spread(unseen, _functions_with(module, self._loses_pointer))
        self.fp64 = self._spread(float_types(module, 64))
        self.fp16 = self._spread(half_values(module))
        self.grid_barrier = self._spread(_functions_with(module, self._is_grid_barrier))
        self.enqueuing = self._spread(_functions_with(module, lambda i: i.op in DEVICE_ENQUEUE))
        self.assuming_int_ids = self._spread(self._bounding_ids())
        self.needing_queue = self._spread(self._set_by_queue())
        self.calling_nothing = self._spread(self._calls_with_no_target())

    def mentioning(self, ids: Iterable[int]) -> set[int]:
        return self._spread(ids)

    def uses_groups(self, entry: EntryPoint) -> bool:
        return entry.function in self._grouped or self.required_group(entry) is not None

    def hinted_group(self, entry: EntryPoint) -> tuple[int, ...]:
        return tuple(self._modes.get((entry.function, Mode.LOCAL_SIZE_HINT), ())[:3])

    def required_group(self, entry: EntryPoint) -> Triple | None:
        sizes: list[int | None]
        if (literals := self._modes.get((entry.function, Mode.LOCAL_SIZE))) is not None:
            sizes = list(literals)
        elif (ids := self._modes.get((entry.function, Mode.LOCAL_SIZE_ID))) is not None:
            sizes = [self._module.integer(i) if i in self._module.definitions else 0 for i in ids]
        else:
            return None
        match sizes:
            case [int(x), int(y), int(z)] if x and y and z:
                return x, y, z
        raise malformed(f"kernel {entry.symbol[:80]!r} requires an impossible group size")

    def local_bytes(self, entry: EntryPoint, layouts: dict[int, Layout]) -> int:
        total = 0
        for key in sorted(flow.reach(self._dependencies, [entry.function])):
            op, operands, _, _ = self._module.definitions[key]
            if op == Op.VARIABLE and operands[0] == Storage.WORKGROUP:
                size, alignment = layouts.get(self._module.type_of(key).operands[1], Layout(0, 1))
                total = round_up(total, alignment) + size
        return total

    def _spread(self, *sources: Iterable[int]) -> set[int]:
        return flow.reach(self._dependents, set().union(*sources))

    def _finds_pointer(self, instruction: Instruction) -> bool:
        """Tell whether it yields a pointer that is not computed from another."""
        module, (op, operands, type_id, _) = self._module, instruction
        if not type_id or module.definitions[type_id].op != Op.TYPE_POINTER:
            return False
        if op == Op.BITCAST:
            return module.type_of(operands[0]).op != Op.TYPE_POINTER
        return op not in _FROM_POINTERS

    def _loses_pointer(self, instruction: Instruction) -> bool:
        """Tell whether it turns a pointer to global memory into data."""
        module, (op, operands, type_id, _) = self._module, instruction
        if op == Op.STORE:
            operands = operands[1:2]
        elif op not in _REPACKING or module.definitions[type_id].op == Op.TYPE_POINTER:
            return False
        else:
            operands = tuple(module.references(instruction))
        types = (module.definitions[module.definitions[key].type or key] for key in operands)
        return any(t.op == Op.TYPE_POINTER and t.operands[0] not in _PRIVATE for t in types)

    def _set_by_queue(self) -> Iterable[int]:
        """Find each SYCL `device_global` that only points to its value."""
        module = self._module
        for variable in module.declared(Op.VARIABLE):
            if module.decorations(variable.result, Decoration.HOST_ACCESS):
                stored = module.type_of(variable.result).operands[1]
                parts = flow.reach(self._dependencies, [stored])
                if any(module.definitions[part].op == Op.TYPE_POINTER for part in parts):
                    yield variable.result

    def _bounding_ids(self) -> Iterable[int]:
        """Find the functions that assume `id < 2^31`, as DPC++ and numba-dpex do by default.

        A translator that may not write the assumption leaves the comparison behind, unused.
        """
        module = self._module
        for key, function in module.functions.items():
            tests = {
                i.result
                for i in function.body
                if i.op == Op.U_LESS_THAN and module.integer(i.operands[1]) == INT_IDS
            }
            uses = (module.references(i) for i in function.body if i.op != Op.ASSUME_TRUE)
            if tests and tests.difference(*uses):
                yield key

    def _calls_with_no_target(self) -> set[int]:
        """DPC++ leaves virtual tables empty, and so takes no function's address."""
        if any(i.op == Op.CONSTANT_FUNCTION_POINTER for i in self._module):
            return set()
        return _functions_with(self._module, lambda i: i.op == Op.FUNCTION_POINTER_CALL)

    def _is_grid_barrier(self, instruction: Instruction) -> bool:
        return instruction.op == Op.CONTROL_BARRIER and self._module.integer(
            instruction.operands[0]
        ) in (Scope.DEVICE, Scope.CROSS_DEVICE)

    def _pollers(self, looped: dict[int, list[Instruction]], recursive: set[int]) -> set[int]:
        """Find the functions that look, again and again, at what another group may write."""
        module = self._module
        used = {
            reference
            for function in module.functions.values()
            for instruction in function.body
            for reference in module.references(instruction)
        }

        def observes(instruction: Instruction) -> bool:
            op, operands, _, result = instruction
            volatile = op == Op.LOAD and len(operands) > 1 and operands[1] & Access.VOLATILE
            if not (volatile or op in ATOMIC_READS) or result not in used:
                return False
            pointer = module.type_of(operands[0])
            return pointer.op == Op.TYPE_POINTER and pointer.operands[0] not in _UNSHARED

        observers = self._spread(_functions_with(module, observes))
        return (recursive & observers) | {
            key
            for key, instructions in looped.items()
            if any(map(observes, instructions)) or graph.callees(instructions) & observers
        }
