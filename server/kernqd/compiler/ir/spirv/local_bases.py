"""Works round a fault of Intel's CPU driver with arrays in local memory.

It gives each group its own copy of such an array, and points every use of the array to that. But
once its optimiser has made a phi that names the array twice, it misses some uses, which then go to
a copy that all groups share. Two arrays that swap roles in a loop can end so. Here each function
adds to an array's address a zero that the driver cannot know, and uses only the sum.
"""

from __future__ import annotations

from dataclasses import replace

from kernqd.compiler.ir import UntranslatableError
from kernqd.compiler.ir.spirv.builder import Builder
from kernqd.compiler.ir.spirv.isolation import isolate
from kernqd.compiler.ir.spirv.module import Function, Module
from kernqd.compiler.ir.spirv.opcodes import BuiltIn, Op, Storage
from kernqd.compiler.ir.spirv.writer import Writer

_ALIGNMENT = 128  # which the sum is seen to keep


def with_hidden_local_bases(module: Module) -> Module:
    arrays = {v.result for v in module.declared(Op.VARIABLE) if v.operands[0] == Storage.WORKGROUP}
    if not arrays:
        return module
    builder = Builder(module)
    try:
        functions = {k: _hidden(module, builder, arrays, f) for k, f in module.functions.items()}
    except UntranslatableError:
        return module
    module = replace(module, bound=builder.bound, preamble=builder.preamble, functions=functions)
    return isolate(module, [entry.symbol for entry in module.entry_points])


def _hidden(module: Module, builder: Builder, arrays: set[int], function: Function) -> Function:
    body = function.body
    if not (used := arrays.intersection(v for each in body for v in module.references(each))):
        return function
    code, names = Writer(builder), {}
    # No launch has an offset of the driver's own: see `slicing`.
    offset = code.built_in(BuiltIn.GlobalOffset)[0]
    as_bytes = code.pointer_type(code.byte, Storage.WORKGROUP)
    for number, array in enumerate(sorted(used), 1):
        # With one zero for all, the optimiser would add it after the phi.
        zero = code.size(Op.I_MUL, offset, code.number(number * _ALIGNMENT))
        start = code.value(Op.BITCAST, as_bytes, array)
        moved = code.value(Op.IN_BOUNDS_PTR_ACCESS_CHAIN, as_bytes, start, zero)
        names[array] = code.value(Op.BITCAST, module.definitions[array].type, moved)
    opening = 1 + max(n for n, each in enumerate(body) if not n or each.op == Op.VARIABLE)
    rest = (module.renamed(each, names) for each in body[opening:])
    return replace(function, body=[*body[:opening], *code.body, *rest])
