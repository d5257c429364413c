"""Keeps Intel's CPU driver from hoisting the addresses of a tile in local memory over barriers.

It unrolls a short loop between two barriers, and moves each address that results out of the loop
round them. Every work-item then has to store those, and load one again for each access, since the
optimisation that would undo this is faulty (see `intel_runtime`). Here the short loop adds to its
pointers a zero that is read from memory, which a barrier might have changed.
"""

from __future__ import annotations

from dataclasses import replace

from kernqd.compiler.ir import UntranslatableError, flow
from kernqd.compiler.ir.spirv import graph
from kernqd.compiler.ir.spirv.builder import Builder
from kernqd.compiler.ir.spirv.isolation import isolate
from kernqd.compiler.ir.spirv.module import Function, Instruction, Module, encode_string
from kernqd.compiler.ir.spirv.opcodes import (
    ACCESS_CHAINS,
    Capability,
    Decoration,
    Linkage,
    Op,
    Storage,
)
from kernqd.compiler.ir.spirv.writer import Writer

_ZERO = "__kernq_zero"


def with_tile_addresses_in_place(module: Module) -> Module:
    builder = Builder(module)
    zero = builder.new_id()
    functions = {key: _in_place(module, builder, zero, f) for key, f in module.functions.items()}
    if functions == module.functions:
        return module
    code = Writer(builder)
    operands = (Storage.CROSS_WORKGROUP, code.number(0))
    builder.preamble.append(Instruction(Op.VARIABLE, operands, code.pointer_type(code.word), zero))
    builder.add(Op.CAPABILITY, Capability.LINKAGE)
    linkage = (*encode_string(_ZERO), Linkage.EXPORT)  # or it would be seen never to change
    builder.add(Op.DECORATE, zero, Decoration.LINKAGE_ATTRIBUTES, *linkage)
    module = replace(module, bound=builder.bound, preamble=builder.preamble, functions=functions)
    return isolate(module, [entry.symbol for entry in module.entry_points])


def _in_place(module: Module, builder: Builder, zero: int, function: Function) -> Function:
    blocks = graph.blocks_of(function)
    barriers = {k for k, block in blocks.items() if any(i.op == Op.CONTROL_BARRIER for i in block)}
    if not barriers:
        return function
    jumps = graph.control_flow(module, blocks)
    dominators = flow.Dominators(jumps, next(iter(blocks)))
    try:
        loops = flow.loops(jumps, dominators)
    except UntranslatableError:
        return function
    for loop in loops:
        if not loop.parent or barriers & loop.blocks or not barriers & loop.parent.blocks:
            continue
        if chains := _first_steps(module, [i for label in loop.blocks for i in blocks[label]]):
            before = blocks[dominators.parent[loop.head]]
            code = Writer(builder)
            offset = code.size(Op.LOAD, zero)
            end = -2 if before[-2].op in (Op.LOOP_MERGE, Op.SELECTION_MERGE) else -1
            before[end:end] = code.body
            for label in sorted(loop.blocks):
                blocks[label] = _shifted(module, builder, blocks[label], chains, offset)
    return replace(function, body=[each for block in blocks.values() for each in block])


def _first_steps(module: Module, loop: list[Instruction]) -> set[int]:
    """Find the indexings of local memory that do not go on from another in the loop."""
    stepped = {each.result for each in loop if each.op in ACCESS_CHAINS or each.op == Op.PHI}
    return {
        each.result
        for each in loop
        if each.op in ACCESS_CHAINS
        and module.type_of(each.result).operands[0] == Storage.WORKGROUP
        and each.operands[0] not in stepped
    }


def _shifted(
    module: Module, builder: Builder, block: list[Instruction], chains: set[int], offset: int
) -> list[Instruction]:
    code = Writer(builder)
    for each in block:
        if each.result in chains:
            base, *indices = each.operands
            moved = code.move(base, module.definitions[base].type, Storage.WORKGROUP, offset)
            each = each._replace(operands=(moved, *indices))
        code.body.append(each)
    return code.body
