"""Decides which kernels a CPU should run one work-item at a time.

Checked accesses vectorise badly: they become gathers, under masks, and the build takes several
times as long. That pays only where a kernel does much else between two accesses.
"""

from __future__ import annotations

from collections import Counter

from kernqd.compiler.ir import flow
from kernqd.compiler.ir.spirv import graph
from kernqd.compiler.ir.spirv.builder import Builder
from kernqd.compiler.ir.spirv.built_ins import built_in_variables
from kernqd.compiler.ir.spirv.module import Module
from kernqd.compiler.ir.spirv.opcodes import (
    COLLECTIVES,
    EXECUTION_MODES,
    SCALAR_CODE,
    SUB_GROUP_BUILT_INS,
    Mode,
    Op,
    Scope,
)
from kernqd.compiler.ir.spirv.virtual.endings import loops
from kernqd.compiler.ir.spirv.virtual.pointers import Pointers

_ROUNDS = 16  # a guess, for any loop
_MATHS_COST = 8  # of a built-in function, in instructions
_LEAST_WORK_PER_ACCESS = 24


def hint_at_scalar_code(module: Module, pointers: Pointers, builder: Builder) -> None:
    work, accesses = Counter[int](), Counter[int]()
    # On a CPU a sub-group is a vector, so what can tell its size has to stay as it is.
    together = {k for k, kind in built_in_variables(module).items() if kind in SUB_GROUP_BUILT_INS}
    for key, function in module.functions.items():
        blocks = graph.blocks_of(function)
        depths = Counter(label for _, _, loop in loops(module, blocks) for label in loop)
        for label, block in blocks.items():
            rounds = _ROUNDS ** depths[label]
            for instruction in block:
                op, operands, _, _ = instruction
                work[key] += rounds * (_MATHS_COST if op == Op.EXT_INST else 1)
                accesses[key] += rounds * pointers.needs_table(instruction)
                if op in COLLECTIVES and module.integer(operands[0]) != Scope.WORKGROUP:
                    together.add(key)

    hinted = {
        operands[0]
        for op, operands, _, _ in module.preamble
        if op in EXECUTION_MODES and operands[1] in (Mode.VEC_TYPE_HINT, Mode.SUBGROUP_SIZE)
    }
    dependencies = graph.dependencies(module)
    for kernel in {entry.function for entry in module.entry_points} - hinted:
        reached = flow.reach(dependencies, [kernel])
        spare = sum(work[key] - _LEAST_WORK_PER_ACCESS * accesses[key] for key in reached)
        if spare < 0 and reached.isdisjoint(together):
            builder.add(Op.EXECUTION_MODE, kernel, Mode.VEC_TYPE_HINT, SCALAR_CODE)
