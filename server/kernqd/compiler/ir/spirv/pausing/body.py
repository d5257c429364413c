"""A kernel's one function, with its graph worked out, and the means to make its next form."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

from kernqd.compiler.ir import flow
from kernqd.compiler.ir.flow import Loop
from kernqd.compiler.ir.spirv import graph
from kernqd.compiler.ir.spirv.builder import Builder
from kernqd.compiler.ir.spirv.built_ins import built_in_variables
from kernqd.compiler.ir.spirv.graph import Blocks
from kernqd.compiler.ir.spirv.module import Function, Instruction, Module
from kernqd.compiler.ir.spirv.opcodes import Op, Storage


class Body:
    """Blocks are named by their labels, and values by their ids."""

    def __init__(self, module: Module, builder: Builder, function: Function) -> None:
        functions = {**module.functions, function.header.result: function}
        preamble = list(builder.preamble)
        self.module = replace(module, bound=builder.bound, preamble=preamble, functions=functions)
        self.builder, self.function = builder, function
        blocks = graph.blocks_of(function)
        jumps = graph.control_flow(self.module, blocks)
        self.entry = next(iter(blocks))
        self.dominators = flow.Dominators(jumps, self.entry)
        self.flow = {label: list(dict.fromkeys(jumps[label])) for label in self.dominators.order}
        self.predecessors = flow.reverse(self.flow)
        self.blocks = {label: list(map(self._pruned, blocks[label])) for label in self.flow}
        """Those that can be reached, each after all that dominate it."""
        self.home = {i.result: label for label, i in self if i.result and i.op != Op.LABEL}
        self.definitions = self.module.definitions | {i.result: i for _, i in self if i.result}

    def __iter__(self) -> Iterator[tuple[int, Instruction]]:
        return ((label, each) for label, block in self.blocks.items() for each in block)

    def with_blocks(self, blocks: Blocks) -> Body:
        body = [instruction for block in blocks.values() for instruction in block]
        return Body(self.module, self.builder, replace(self.function, body=body))

    @cached_property
    def loops(self) -> list[Loop]:
        return flow.loops(self.flow, self.dominators)

    @cached_property
    def _innermost(self) -> dict[int, Loop]:
        return {label: loop for loop in self.loops for label in loop.blocks}

    def loops_around(self, label: int) -> list[Loop]:
        """List the loops that hold a block, from the outermost."""
        found, loop = [], self._innermost.get(label)
        while loop:
            found.append(loop)
            loop = loop.parent
        return found[::-1]

    def preheader(self, loop: Loop) -> int:
        """Return the one block from which a loop is entered. See `with_simple_loops`."""
        (label,) = (each for each in self.predecessors[loop.head] if each not in loop.blocks)
        return label

    @cached_property
    def users(self) -> dict[int, list[tuple[int, Instruction]]]:
        found = defaultdict(list)
        for label, instruction in self:
            for value in self.inputs(instruction):
                found[value].append((label, instruction))
        return found

    def inputs(self, instruction: Instruction) -> list[int]:
        if instruction.op == Op.PHI:
            return list(instruction.operands[::2])
        return self.module.references(instruction)

    def phis(self, label: int) -> list[Instruction]:
        return [each for each in self.blocks[label] if each.op == Op.PHI]

    def is_stale_hint(self, instruction: Instruction) -> bool:
        """Tell whether it is a hint at unrolling that names a block which cannot be reached."""
        named = instruction.operands[:2] if instruction.op == Op.LOOP_MERGE else ()
        return not all(label in self.blocks for label in named)

    def type_of(self, value: int) -> Instruction:
        return self.definitions[self.definitions[value].type]

    def storage(self, value: int) -> int | None:
        """Return a pointer's storage class, and None for any other value."""
        if value in self._built_ins:  # icpx declares them as global memory.
            return Storage.INPUT
        declared = self.definitions.get(self.definitions[value].type)
        return declared.operands[0] if declared and declared.op == Op.TYPE_POINTER else None

    @cached_property
    def _built_ins(self) -> dict[int, int]:
        return built_in_variables(self.module)

    def with_simple_loops(self) -> Body:
        """Give each loop an empty block before it, and one through which it goes round again."""
        blocks = {label: list(block) for label, block in self.blocks.items()}
        for loop in self.loops:
            entering = [each for each in self.predecessors[loop.head] if each not in loop.blocks]
            for sources in (entering, loop.latches):
                self._gather(blocks, sources, loop.head)
        return self.with_blocks(blocks)

    def _gather(self, blocks: Blocks, sources: list[int], target: int) -> None:
        label = self.builder.new_id()
        blocks[label] = block = [Instruction(Op.LABEL, result=label)]
        for place, phi in enumerate(blocks[target]):
            if phi.op == Op.PHI:
                rest = incoming(phi)
                moved = {source: rest.pop(source) for source in sources}
                rest[label] = moved[sources[0]]
                if len(set(moved.values())) > 1:
                    rest[label] = self.builder.new_id()
                    block.append(phi_of(moved.items(), phi.type, rest[label]))
                blocks[target][place] = phi_of(rest.items(), phi.type, phi.result)
        block.append(Instruction(Op.BRANCH, (target,)))
        for source in sources:
            blocks[source][-1] = self.module.renamed(blocks[source][-1], {target: label})

    def _pruned(self, instruction: Instruction) -> Instruction:
        if instruction.op != Op.PHI:
            return instruction
        reached = (pair for pair in incoming(instruction).items() if pair[0] in self.flow)
        return phi_of(reached, instruction.type, instruction.result)


def incoming(phi: Instruction) -> dict[int, int]:
    """Map each block that leads to a phi to the value that it brings."""
    return dict(zip(phi.operands[1::2], phi.operands[::2], strict=True))


def phi_of(sources: Iterable[tuple[int, int]], type_id: int, result: int) -> Instruction:
    operands = tuple(word for label, value in sources for word in (value, label))
    return Instruction(Op.PHI, operands, type_id, result)


class Decorations:
    """Gives a copy of an instruction the original's rounding, alignment and the like."""

    def __init__(self, module: Module, builder: Builder) -> None:
        self._module, self._builder = module, builder
        self._of: dict[int, list[tuple[int, ...]]] = defaultdict(list)
        for decoration in module.declared(Op.DECORATE):
            self._of[decoration.operands[0]].append(decoration.operands[1:])

    def copy(self, original: int, copy: int) -> None:
        for decoration in self._of.get(original, ()) if copy != original else ():
            self._builder.add(Op.DECORATE, copy, *decoration)

    def renamed(self, originals: Iterable[Instruction], names: dict[int, int]) -> list[Instruction]:
        """Copy instructions, with new names for those results and operands that `names` has."""
        copies = []
        for each in originals:
            self.copy(each.result, result := names.get(each.result, each.result))
            copies.append(self._module.renamed(each, names)._replace(result=result))
        return copies
