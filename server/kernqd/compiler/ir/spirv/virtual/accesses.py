"""Which instructions touch memory, through which operands, and how much of it."""

from __future__ import annotations

from typing import NamedTuple

from kernqd.compiler.ir import UntranslatableError
from kernqd.compiler.ir.spirv.layout import Layout
from kernqd.compiler.ir.spirv.module import Instruction, Module
from kernqd.compiler.ir.spirv.opcodes import (
    ATOMIC_READS,
    STD_LOADS,
    STD_SECOND_RESULT,
    STD_STORES,
    Op,
    Std,
)

ATOMICS = ATOMIC_READS | {Op.ATOMIC_STORE, Op.ATOMIC_FLAG_CLEAR}
COPIES = frozenset({Op.COPY_MEMORY, Op.COPY_MEMORY_SIZED})

# Intel's CPU driver writes four halves for `vstorea_half3`, so all four are checked.
_THREE_TAKE_FOUR = frozenset({Std.VLOADA_HALFN, Std.VSTOREA_HALFN, Std.VSTOREA_HALFN_R})


class Touch(NamedTuple):
    """One pointer operand, through which memory is read or written."""

    position: int
    writes: bool
    size: int  # in bytes; 0 if the instruction's third operand says
    is_indexed: bool = False  # the operand before the pointer is an offset, in units of `size`


def touches(module: Module, sizes: dict[int, Layout], instruction: Instruction) -> list[Touch]:
    op, operands, type_id, _ = instruction

    def pointee_size(position: int) -> int:
        pointer = module.type_of(operands[position])
        if pointer.op != Op.TYPE_POINTER:
            raise UntranslatableError(f"opcode {op} with an operand that is no pointer")
        declared = module.definitions[pointer.operands[1]]
        if declared.op == Op.TYPE_VECTOR:  # a vector of three leaves its padding alone
            return sizes[declared.operands[0]].size * declared.operands[1]
        return sizes.get(declared.result, Layout(8, 8)).size  # handles, such as events

    def vector(position: int, writes: bool, value_type: Instruction) -> list[Touch]:
        lanes = value_type.operands[1] if value_type.op == Op.TYPE_VECTOR else 1
        if lanes == 3 and operands[1] in _THREE_TAKE_FOUR:
            lanes = 4  # and drivers do touch the fourth
        return [Touch(position, writes, lanes * pointee_size(position), is_indexed=True)]

    if op in (Op.LOAD, Op.STORE) or op in ATOMICS:
        return [Touch(0, op not in (Op.LOAD, Op.ATOMIC_LOAD), pointee_size(0))]
    if op in COPIES:
        size = pointee_size(0) if op == Op.COPY_MEMORY else 0
        return [Touch(1, False, size), Touch(0, True, size)]
    if op == Op.EXT_INST:
        if operands[1] in STD_SECOND_RESULT:
            return [Touch(len(operands) - 1, True, pointee_size(-1))]
        if operands[1] in STD_LOADS and len(operands) > 3:
            return vector(3, False, module.definitions[type_id])
        if operands[1] in STD_STORES and len(operands) > 4:
            return vector(4, True, module.type_of(operands[2]))
    return []


def value_positions(module: Module, instruction: Instruction) -> range:
    """Say which operands of an access are values. What follows them stays as it is."""
    if instruction.op == Op.EXT_INST:
        return range(2, 1 + len(module.references(instruction)))
    counts: dict[int, int] = {Op.LOAD: 1, Op.STORE: 2, Op.COPY_MEMORY: 2, Op.COPY_MEMORY_SIZED: 3}
    return range(counts.get(instruction.op, len(instruction.operands)))


def is_std(instruction: Instruction, which: Std) -> bool:
    return instruction.op == Op.EXT_INST and instruction.operands[1] == which
