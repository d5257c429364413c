"""What depends on what: calls, variables and types across a module, and blocks in a function."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from kernqd.compiler.ir.flow import Graph, cyclic
from kernqd.compiler.ir.spirv.module import Function, Instruction, Module
from kernqd.compiler.ir.spirv.opcodes import Op

Blocks = dict[int, list[Instruction]]
"""A function's blocks in order, by label. Each starts with its label."""


def dependencies(module: Module) -> Graph:
    """Map each function, variable, constant and type to those that it mentions."""
    owners = {i.result: i.result for i in module.preamble if i.result}
    shared = owners.keys() | module.functions.keys()
    for function_id, function in module.functions.items():
        owners.update((i.result, function_id) for i in function if i.result)

    graph: dict[int, set[int]] = defaultdict(set)

    def add(owner: int, instruction: Instruction) -> None:
        mentioned = (instruction.type, *module.references(instruction))
        graph[owner].update(shared.intersection(mentioned))

    for instruction in module.preamble:
        if instruction.result:
            add(instruction.result, instruction)
        elif instruction.op in (Op.DECORATE_ID, Op.EXECUTION_MODE_ID):
            add(owners.get(instruction.operands[0], 0), instruction)
    for function_id, function in module.functions.items():
        for instruction in function:
            add(function_id, instruction)
    return graph


def callees(instructions: Iterable[Instruction]) -> set[int]:
    return {operands[0] for op, operands, _, _ in instructions if op == Op.FUNCTION_CALL}


def call_graph(module: Module) -> Graph:
    return {function_id: callees(f.body) for function_id, f in module.functions.items()}


def blocks_of(function: Function) -> Blocks:
    blocks: Blocks = {}
    for instruction in function.body:
        if instruction.op == Op.LABEL:
            block = blocks[instruction.result] = []
        block.append(instruction)
    return blocks


def control_flow(module: Module, blocks: Blocks) -> dict[int, list[int]]:
    """Map each block to those that it can jump to."""
    return {
        label: [target for target in module.references(block[-1]) if target in blocks]
        for label, block in blocks.items()
    }


def looped_instructions(module: Module, function: Function) -> list[Instruction]:
    """Return the instructions that one call of the function can run more than once."""
    blocks = blocks_of(function)
    return [each for label in cyclic(control_flow(module, blocks)) for each in blocks[label]]
