"""Makes the addresses of buffers virtual, as `kernqd.protocol.addresses` lays them out.

Pointers keep their types and their arithmetic. Only what touches memory changes, and the functions
that do so get the table from their callers.

Intel's CPU runtime refuses a pointer argument that is not a real allocation. So the kernel's own
pointer parameters become 64-bit integers, which the host passes as bytes.
"""

from __future__ import annotations

from dataclasses import replace

from kernqd.compiler.ir import flow
from kernqd.compiler.ir.spirv import graph
from kernqd.compiler.ir.spirv.builder import Builder
from kernqd.compiler.ir.spirv.isolation import isolate
from kernqd.compiler.ir.spirv.module import Function, Instruction, Module, decode_string
from kernqd.compiler.ir.spirv.opcodes import (
    DECORATIONS,
    Attribute,
    Capability,
    Control,
    Decoration,
    Op,
)
from kernqd.compiler.ir.spirv.parameters import SPELLING
from kernqd.compiler.ir.spirv.traits import Traits
from kernqd.compiler.ir.spirv.virtual.endings import Endings
from kernqd.compiler.ir.spirv.virtual.functions import Program, Rewriter
from kernqd.compiler.ir.spirv.virtual.pointers import Pointers
from kernqd.compiler.ir.spirv.virtual.vectors import hint_at_scalar_code
from kernqd.compiler.ir.spirv.writer import Library

_PROMISES = frozenset(
    {Attribute.NO_ALIAS, Attribute.NO_CAPTURE, Attribute.NO_WRITE, Attribute.NO_READ_WRITE}
)


def make_virtual(module: Module) -> Module:
    pointers, traits = Pointers(module), Traits(module)
    pointers.refuse_unseen_accesses()
    endings = Endings(module, pointers)
    kernels = {entry.function: traits.uses_groups(entry) for entry in module.entry_points}
    watching = endings.exits.keys() | endings.votes
    users = [
        key
        for key, function in module.functions.items()
        if any(i.result in watching or pointers.needs_table(i) for i in function.body)
    ]
    given_table = flow.reach(flow.reverse(graph.call_graph(module)), [*users, *kernels])

    builder = Builder(replace(module, preamble=_still_true(module, pointers, given_table)))
    if any(kernels.values()):
        builder.add(Op.CAPABILITY, Capability.GROUPS)
    hint_at_scalar_code(module, pointers, builder)
    library = Library(builder)
    program = Program(module, pointers, endings, library, kernels, given_table)
    functions = {
        key: Rewriter(program, function).rewrite() if key in given_table else function
        for key, function in module.functions.items()
    }
    functions = {key: _optimised(function) for key, function in functions.items()}
    functions |= library.functions
    rewritten = replace(module, bound=builder.bound, preamble=builder.preamble, functions=functions)
    return isolate(rewritten, {entry.symbol for entry in module.entry_points})


def _optimised(function: Function) -> Function:
    """Undo icpx's -O0, under which Intel's CPU driver does not inline the checks, and crashes."""
    control, type = function.header.operands
    if not control & Control.OPT_NONE:
        return function
    control &= ~(Control.OPT_NONE | Control.DONT_INLINE)
    return replace(function, header=function.header._replace(operands=(control, type)))


def _still_true(module: Module, pointers: Pointers, changed: set[int]) -> list[Instruction]:
    """Drop the annotations that the rewriting makes false."""
    functions = [module.functions[key] for key in changed]
    parameters = {each.result for function in functions for each in function.parameters}
    replaced = {i.result for f in functions for i in f.body if pointers.needs_table(i)}
    replaced.update(filter(pointers.is_buffer_parameter, parameters))

    def holds(instruction: Instruction) -> bool:
        op, operands, _, _ = instruction
        if op == Op.STRING:  # the lists of parameter types would be one short
            return not SPELLING.fullmatch(decode_string(operands)[0])
        if op != Op.NAME and op not in DECORATIONS:
            return True
        # Drivers put their own code in place of functions they know by name, such as memset.
        if op == Op.NAME or operands[1] == Decoration.LINKAGE_ATTRIBUTES:
            return operands[0] not in changed and operands[0] not in replaced
        if operands[1] == Decoration.FUNC_PARAM_ATTR and operands[0] in parameters:
            return operands[0] not in replaced and _PROMISES.isdisjoint(operands[2:])
        return operands[0] not in replaced

    return list(filter(holds, module.preamble))
