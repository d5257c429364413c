"""Functions: a variable for each result, a label for each block, and `goto` between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterator

from kernqd.compiler.ir import UntranslatableError, flow
from kernqd.compiler.ir.spirv import graph
from kernqd.compiler.ir.spirv.module import Function, Instruction
from kernqd.compiler.ir.spirv.opcodes import BRANCHES, COLLECTIVES, Attribute, Decoration, Op
from kernqd.compiler.ir.spirv_to_cuda import (
    arithmetic,
    atomics,
    groups,
    memory,
    odd_widths,
    variables,
)
from kernqd.compiler.ir.spirv_to_cuda.convergence import Meetings, meetings
from kernqd.compiler.ir.spirv_to_cuda.opencl_std import extended, library_call
from kernqd.compiler.ir.spirv_to_cuda.values import LITERALS, Handler, Values, name_of, nothing


def _call(values: Values, i: Instruction) -> str:
    callee, *arguments = i.operands
    if not values.module.functions[callee].body:
        return library_call(values, i)
    return f"f{callee}({', '.join(['item', 'lanes', *(values[each] for each in arguments)])})"


_HANDLERS: dict[str, Handler] = {
    **arithmetic.HANDLERS,
    **memory.HANDLERS,
    **atomics.HANDLERS,
    **groups.HANDLERS,
    "ExtInst": extended,
    "FunctionCall": _call,
    **dict.fromkeys(("LoopMerge", "SelectionMerge", "AssumeTrueKHR"), nothing),
}


def is_by_value(values: Values, parameter: Instruction) -> bool:
    """Tell whether a pointer parameter stands for the function's own copy of what it points to."""
    attributes = values.module.literals(parameter.result, Decoration.FUNC_PARAM_ATTR)
    return Attribute.BY_VAL in attributes


class Functions:
    def __init__(self, values: Values, built_ins: dict[int, str]) -> None:
        self._values = values
        self._built_ins = built_ins
        module = values.module
        callers = flow.reverse(graph.call_graph(module))
        bodies = {key: function.body for key, function in module.functions.items()}
        self._collective = flow.reach(
            callers, (key for key in bodies if any(i.op in COLLECTIVES for i in bodies[key]))
        )
        self._non_uniform = flow.reach(
            callers, (key for key in bodies if any(map(groups.is_non_uniform, bodies[key])))
        )
        self._dependencies = graph.dependencies(module)

    def head(self, function: Function) -> str:
        spell, header = self._values.spell, function.header
        parameters = "".join(f", {spell(p.type)} v{p.result}" for p in function.parameters)
        return f"static {spell(header.type)} f{header.result}(Item& item, u32 all{parameters})"

    def body(self, function: Function) -> Iterator[str]:
        values = self._values
        constants = self._constants(function)
        # C++ lets no `goto` pass an initialisation, so everything is declared first.
        yield "u32 lanes = all;"
        for i in (*constants, *function.body):
            if i.result in self._built_ins:
                yield f"auto& v{i.result} = item.v{i.result};"
            elif i.op == Op.VARIABLE:
                yield f"{variables.declare(values, i)};"
            elif self._has_variable(i):
                yield f"{values.spell(i.type)} v{i.result}{f', in{i.result}' * (i.op == Op.PHI)};"
        for parameter in function.parameters:
            if is_by_value(values, parameter):
                key, spelled = parameter.result, values.spell(values.pointee(parameter.result))
                size, alignment = variables.room(values, key)
                initial = f"*({spelled}*)v{key}" if size else "{}"
                yield f"alignas({alignment}) {spelled} own{key} = {initial};"
                yield f"v{key} = ptr(&own{key});"
        for constant in constants:
            yield self._statement(constant)
        yield from self._blocks(function)

    def _constants(self, function: Function) -> list[Instruction]:
        """List what the function uses from outside and has to compute or name for itself."""
        module = self._values.module
        opaque = [*module.functions, *(each.result for each in module.declared(Op.VARIABLE))]
        within = {**self._dependencies, **dict.fromkeys(opaque, ())}
        used = flow.reach(within, self._dependencies[function.header.result])
        return [
            variables.as_computed(i)
            for i in module.preamble
            if i.result in used and i.type and (i.op != Op.VARIABLE or i.result in self._built_ins)
        ]

    def _has_variable(self, i: Instruction) -> bool:
        return bool(i.type) and i.op not in LITERALS and self._values.spell(i.type) != "void"

    def _blocks(self, function: Function) -> Iterator[str]:
        values = self._values
        blocks: dict[int, list[Instruction]] = {}
        # A phi's value is set before the jump and taken after it, so that phis may swap values.
        handovers: dict[int, list[str]] = defaultdict(list)
        for i in function.body:
            if i.op == Op.LABEL:
                block = blocks[i.result] = []
            else:
                block.append(i)
            if i.op == Op.PHI:
                for value, source in zip(i.operands[::2], i.operands[1::2], strict=True):
                    handovers[source].append(f"in{i.result} = {values[value]};")
        places = self._meetings(function.header.result, blocks)

        def text(label: int, inline: Container[int]) -> Iterator[str]:
            def jump(target: int) -> str:
                place = places.on_edges.get((label, target))
                meeting = "" if place is None else f"meet(all, {place}); "
                go = " ".join(text(target, ())) if target in inline else f"goto b{target};"
                return f"{{ {meeting}{go} }}"

            *instructions, terminator = blocks[label]
            if label in places.at_blocks:
                yield f"lanes = meet(all, {places.at_blocks[label]});"
            yield from map(self._statement, instructions)
            yield from handovers[label]
            if terminator.op not in BRANCHES and places.at_blocks:
                yield "meet(all, ~0u);"
            yield self._leave(terminator, jump)

        # Such a block ends a `&&` or a `||`. NVRTC would keep its truth in a byte and test it
        # again, and then fail to tidy the loop that it controls, so each jump to it gets a copy.
        junctions = {
            label
            for label, (first, *rest) in blocks.items()
            if [first.op, *(i.op for i in rest)] == [Op.PHI, Op.BRANCH_CONDITIONAL]
        }
        for label in blocks:
            yield f"b{label}:;"
            yield from text(label, junctions)

    def _meetings(self, function: int, blocks: dict[int, list[Instruction]]) -> Meetings:
        if function not in self._non_uniform:
            return Meetings({}, {})
        jumps = graph.control_flow(self._values.module, blocks)
        collective = [
            label
            for label, block in blocks.items()
            if any(i.op in COLLECTIVES for i in block) or graph.callees(block) & self._collective
        ]
        return meetings(jumps, next(iter(blocks)), collective)

    def _leave(self, terminator: Instruction, jump: Callable[[int], str]) -> str:
        values, (op, operands, _, _) = self._values, terminator
        if op == Op.UNREACHABLE:
            return "__trap();"
        if op not in BRANCHES:
            return f"return {values[operands[0]] if operands else ''};"
        if op == Op.BRANCH:
            return jump(operands[0])
        if op == Op.BRANCH_CONDITIONAL:
            return f"if ({values[operands[0]]}) {jump(operands[1])} else {jump(operands[2])}"
        selector, default, *rest = operands
        bits = 8 * values.layout(values.type_of(selector)).size
        cases = []
        for at in range(0, len(rest), step := 3 if bits > 32 else 2):
            *words, target = rest[at : at + step]
            number = sum(word << 32 * place for place, word in enumerate(words)) % (1 << bits)
            cases.append(f"case {number}u: {jump(target)} ")
        return f"switch (1u * {values[selector]}) {{ {''.join(cases)}default: {jump(default)} }}"

    def _statement(self, i: Instruction) -> str:
        values = self._values
        if i.op == Op.PHI:
            return f"v{i.result} = in{i.result};"
        if i.op == Op.VARIABLE and len(i.operands) > 1 and i.result not in self._built_ins:
            i = Instruction(Op.STORE, (i.result, i.operands[1]))
        elif i.op == Op.VARIABLE or i.op in LITERALS:
            return ""
        if (name := name_of(i)) not in _HANDLERS:
            raise UntranslatableError(f"the SPIR-V instruction {f'Op{name}' if name else i.op}")
        expression = odd_widths.spell(values, i) or _HANDLERS[name](values, i)
        return f"v{i.result} = {expression};" if self._has_variable(i) else f"{expression};"
