"""Inlines a kernel's calls, so that one function holds every place where it may pause."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from kernqd.compiler.ir import UntranslatableError
from kernqd.compiler.ir.spirv.builder import Builder, Code
from kernqd.compiler.ir.spirv.layout import layouts
from kernqd.compiler.ir.spirv.module import Function, Instruction, Module
from kernqd.compiler.ir.spirv.opcodes import (
    ACCESSES_WITH_ID,
    COLLECTIVES,
    TERMINATORS,
    Access,
    Decoration,
    Op,
    Storage,
)
from kernqd.compiler.ir.spirv.pausing.body import Body, Decorations, incoming, phi_of
from kernqd.compiler.ir.spirv.pausing.calls import Calls

_MAX_INSTRUCTIONS = 50_000
_MAX_DEPTH = 200

# A resumed work-item jumps past the start of a variable's life.
_DROPPED = frozenset({Op.LIFETIME_START, Op.LIFETIME_STOP, Op.SELECTION_MERGE, Op.LOOP_CONTROL})
_FIRST_MASK: dict[int, int] = {Op.LOAD: 1, Op.STORE: 2, Op.COPY_MEMORY: 2, Op.COPY_MEMORY_SIZED: 3}


def flatten(module: Module, builder: Builder, calls: Calls, kernel: Function) -> Body:
    """In the result, each collective instruction is the first of its block."""
    flattener = _Flattener(module, builder, calls, kernel)
    flattener.expand(kernel, [each.result for each in kernel.parameters], None, 0)
    return Body(module, builder, replace(kernel, body=flattener.finish()))


class _Flattener:
    def __init__(self, module: Module, builder: Builder, calls: Calls, kernel: Function) -> None:
        self._module, self._builder, self._calls = module, builder, calls
        self._decorations = Decorations(module, builder)
        self._constant = {
            each.result
            for each in kernel.parameters
            if calls.is_by_value(each.result) and not calls.is_written(each.result)
        }
        self._variables: list[Instruction] = []
        self._code = Code(builder)
        self._label = builder.new_id()
        self._code.label(self._label)

    def finish(self) -> list[Instruction]:
        first, *rest = self._code.body
        return [first, *self._variables, *rest]

    def expand(
        self, function: Function, arguments: Sequence[int], after: int | None, depth: int
    ) -> dict[int, int]:
        """Write a copy that returns to `after`. Map each block that does so to its result."""
        code, new_id = self._code, self._builder.new_id
        if len(code.body) > _MAX_INSTRUCTIONS or depth > _MAX_DEPTH:
            raise UntranslatableError("it is too large once its functions are inlined")
        names = {each.result: new_id() for each in function.body if each.result}
        names.update(zip((each.result for each in function.parameters), arguments, strict=True))
        last_labels, phis, results, block = {}, [], {}, 0
        code.do(Op.BRANCH, names[function.body[0].result])
        for original in function.body:
            copy = self._module.renamed(_without_alias_scopes(original), names)
            op, operands, _, result = copy = copy._replace(result=names.get(original.result, 0))
            if op == Op.LABEL:
                self._open(block := result)
            elif op == Op.FUNCTION_CALL and operands[0] in self._calls.inlined:
                self._call(copy, depth)
            elif op in (Op.RETURN, Op.RETURN_VALUE) and after:
                results[self._label] = operands[0] if operands else 0
                code.do(Op.BRANCH, after)
            elif op not in _DROPPED:
                phis += [len(code.body)] * (op == Op.PHI)
                self._decorations.copy(original.result, result)
                self._write(copy)
            if op in TERMINATORS:
                last_labels[block] = self._label
        for place in phis:
            phi = code.body[place]
            sources = ((last_labels[label], value) for label, value in incoming(phi).items())
            code.body[place] = phi_of(sources, phi.type, phi.result)
        return results

    def _write(self, instruction: Instruction) -> None:
        op, operands, _, result = instruction
        if op == Op.VARIABLE:
            self._variables.append(instruction._replace(operands=operands[:1]))
            if operands[1:]:
                self._code.do(Op.STORE, result, operands[1])
            return
        if op in COLLECTIVES:
            self._code.do(Op.BRANCH, label := self._builder.new_id())
            self._open(label)
        self._code.body.append(instruction)

    def _open(self, label: int) -> None:
        self._label = label
        self._code.label(label)

    def _call(self, call: Instruction, depth: int) -> None:
        callee, after = self._module.functions[call.operands[0]], self._builder.new_id()
        arguments = list(map(self._passed, callee.parameters, call.operands[1:]))
        results = self.expand(callee, arguments, after, depth + 1)
        self._open(after)
        if any(results.values()):
            self._code.body.append(phi_of(results.items(), call.type, call.result))

    def _passed(self, parameter: Instruction, argument: int) -> int:
        """A struct that is passed by value is copied, unless nothing can change it."""
        if not self._calls.is_by_value(parameter.result) or argument in self._constant:
            return argument
        storage, pointee = self._module.definitions[parameter.type].operands
        if storage != Storage.FUNCTION:
            raise UntranslatableError("it passes a struct by value outside private memory")
        builder, copy = self._builder, self._builder.new_id()
        self._variables.append(Instruction(Op.VARIABLE, (storage,), parameter.type, copy))
        for alignment in self._module.literals(parameter.result, Decoration.ALIGNMENT):
            builder.add(Op.DECORATE, copy, Decoration.ALIGNMENT, alignment)
        size = builder.integer(64, layouts(self._module)[pointee].size)
        self._code.do(Op.COPY_MEMORY_SIZED, copy, argument, size)
        return copy


def _without_alias_scopes(instruction: Instruction) -> Instruction:
    """They promise something of one call, which is not true between two inlined copies."""
    at, words = _FIRST_MASK.get(instruction.op), instruction.operands
    if at is None or len(words) <= at or not words[at] & ACCESSES_WITH_ID:
        return instruction
    alignment = words[at + 1 : at + 2] if words[at] & Access.ALIGNED else ()
    return instruction._replace(operands=(*words[:at], words[at] & ~ACCESSES_WITH_ID, *alignment))
