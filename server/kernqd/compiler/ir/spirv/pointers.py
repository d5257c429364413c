"""Follows pointers through casts, arithmetic and calls, to see what is done with them."""

from __future__ import annotations

from collections import defaultdict

from kernqd.compiler.ir.flow import reach
from kernqd.compiler.ir.spirv.module import Instruction, Module
from kernqd.compiler.ir.spirv.opcodes import ACCESS_CHAINS, POINTER_CASTS, STD_ONLY_READS, Op

_DERIVING = ACCESS_CHAINS | POINTER_CASTS | {Op.PHI, Op.SELECT}
_READING = frozenset(
    {Op.LOAD, Op.ATOMIC_LOAD, Op.SUBGROUP_BLOCK_READ, Op.PTR_EQUAL, Op.PTR_NOT_EQUAL}
)


class PointerUses:
    """Each set holds the values that are used so, themselves or through what is made from them."""

    def __init__(self, module: Module) -> None:
        sources: dict[int, set[int]] = defaultdict(set)
        suspects: set[int] = set()
        cast: set[int] = set()
        for function in module.functions.values():
            for instruction in function.body:
                op, operands, _, result = instruction
                if op in _DERIVING:
                    sources[result].update(module.references(instruction))
                    cast.update(operands[:1] if op == Op.BITCAST else ())
                elif op == Op.FUNCTION_CALL and (callee := module.functions[operands[0]]).body:
                    for argument, parameter in zip(operands[1:], callee.parameters, strict=True):
                        sources[parameter.result].add(argument)
                else:
                    suspects.update(_not_just_read(module, instruction))

        self.possibly_written = reach(sources, suspects)
        """Written through, or gone where it cannot be followed."""
        self.reinterpreted = reach(sources, cast)


def _not_just_read(module: Module, instruction: Instruction) -> list[int]:
    op, operands, _, _ = instruction
    if op in _READING or (op == Op.EXT_INST and operands[1] in STD_ONLY_READS):
        return []
    if op in (Op.COPY_MEMORY, Op.COPY_MEMORY_SIZED):
        return [operands[0]]
    if op == Op.GROUP_ASYNC_COPY:
        return list(operands[1:2])
    return module.references(instruction)
