"""Works round a fault of Intel's CPU driver with arrays in local memory.

It gives each group its own copy of such an array, and points every use of the array to that. But
once its optimiser has made a phi that names the array twice, it misses some uses, which then go to
a copy that all groups share. Two arrays that swap roles in a loop can end so. Here each function
mixes an array's address with a zero that the driver cannot know, and uses only the result.
"""

from __future__ import annotations

from dataclasses import replace

from kernqd.compiler.ir import UntranslatableError
from kernqd.compiler.ir.spirv.builder import Builder
from kernqd.compiler.ir.spirv.isolation import isolate
from kernqd.compiler.ir.spirv.module import Function, Module
from kernqd.compiler.ir.spirv.opcodes import BuiltIn, Op, Storage
from kernqd.compiler.ir.spirv.writer import Writer

_ALIGNMENT = 128  # which the result is seen to keep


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
    for number, array in enumerate(sorted(used), 1):
        # The optimiser would move a sum, or the same zero for all, to after the phi.
        zero = code.size(Op.I_MUL, offset, code.number(number * _ALIGNMENT))
        address = code.size(Op.BITWISE_XOR, code.address_of(array), zero)
        names[array] = code.pointer_to(address, module.definitions[array].type)
    opening = 1 + max(n for n, each in enumerate(body) if not n or each.op == Op.VARIABLE)
    rest = (module.renamed(each, names) for each in body[opening:])
    return replace(function, body=[*body[:opening], *code.body, *rest])
