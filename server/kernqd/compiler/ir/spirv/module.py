"""A module in memory. Passes never change one: they build another from its parts."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from kernq.errors import Error, Reason
from kernqd.compiler.ir.spirv.opcodes import (
    ACCESSES_WITH_ID,
    DECORATIONS,
    LAYOUTS,
    STD_ENDS_IN_LITERAL,
    Access,
    Decoration,
    Linkage,
    Op,
)

Words = tuple[int, ...]


def rejected(message: str) -> Error:
    return Error(Reason.COMPILE_FAILED, message, log=message)


def malformed(fault: str) -> Error:
    return rejected(f"The SPIR-V is malformed: {fault}. Check it with spirv-val.")


def encode_string(text: str) -> Words:
    data = text.encode()
    data += bytes(4 - len(data) % 4)
    return struct.unpack(f"<{len(data) // 4}I", data)


def decode_string(words: Words, start: int = 0) -> tuple[str, int]:
    """Return the string at `start`, and the position after it."""
    data, end, _ = struct.pack(f"<{len(words[start:])}I", *words[start:]).partition(b"\0")
    if not end:
        raise malformed("a string has no end")
    return data.decode(errors="replace"), start + len(data) // 4 + 1


class Instruction(NamedTuple):
    op: int
    operands: Words = ()  # all that follows the result
    type: int = 0  # 0 if it has none, here and below
    result: int = 0


@dataclass(frozen=True)
class Function:
    header: Instruction
    parameters: Sequence[Instruction]
    body: Sequence[Instruction]  # its blocks in order, each from its label; empty if imported

    def __iter__(self) -> Iterator[Instruction]:
        yield self.header
        yield from self.parameters
        yield from self.body


class EntryPoint(NamedTuple):
    model: int
    function: int
    symbol: str
    interface: Words

    @classmethod
    def decode(cls, operands: Words) -> EntryPoint:
        symbol, end = decode_string(operands, 2)
        return cls(operands[0], operands[1], symbol, operands[end:])

    def encode(self) -> Instruction:
        operands = (self.model, self.function, *encode_string(self.symbol), *self.interface)
        return Instruction(Op.ENTRY_POINT, operands)


@dataclass(frozen=True)
class Module:
    version: int
    generator: int
    bound: int  # every id is below it
    preamble: Sequence[Instruction]  # all that comes before the functions
    functions: dict[int, Function]

    def __iter__(self) -> Iterator[Instruction]:
        yield from self.preamble
        for function in self.functions.values():
            yield from function

    def declared(self, op: Op) -> list[Instruction]:
        return [instruction for instruction in self.preamble if instruction.op == op]

    @cached_property
    def definitions(self) -> dict[int, Instruction]:
        return {instruction.result: instruction for instruction in self if instruction.result}

    @cached_property
    def entry_points(self) -> list[EntryPoint]:
        return [EntryPoint.decode(entry.operands) for entry in self.declared(Op.ENTRY_POINT)]

    @cached_property
    def names(self) -> dict[int, str]:
        return {n.operands[0]: decode_string(n.operands, 1)[0] for n in self.declared(Op.NAME)}

    @cached_property
    def _decorations(self) -> dict[tuple[int, int], list[Words]]:
        found = defaultdict(list)
        for op, operands, _, _ in self.preamble:
            if op in DECORATIONS:
                found[operands[0], operands[1]].append(operands[2:])
        return found

    def decorations(self, target: int, decoration: Decoration) -> list[Words]:
        """Return the operands of each such decoration on `target`."""
        return self._decorations.get((target, decoration), [])

    def literals(self, target: int, decoration: Decoration) -> list[int]:
        return [words[0] for words in self.decorations(target, decoration) if words]

    @cached_property
    def linkage_names(self) -> dict[int, str]:
        return {
            target: decode_string(found[0])[0]
            for (target, decoration), found in self._decorations.items()
            if decoration == Decoration.LINKAGE_ATTRIBUTES
        }

    @cached_property
    def imports(self) -> dict[int, str]:
        """The functions and variables that the module leaves for the driver to define."""
        return {
            target: name
            for target, name in self.linkage_names.items()
            if self.decorations(target, Decoration.LINKAGE_ATTRIBUTES)[0][-1] == Linkage.IMPORT
        }

    def type_of(self, value: int) -> Instruction:
        if not (type_id := self.definitions[value].type):
            raise malformed(f"%{value} is used as a value and has no type")
        return self.definitions[type_id]

    def integer(self, value: int) -> int | None:
        """Return an integer constant, unsigned. Nothing is specialised, so defaults hold."""
        op, words, type_id, _ = self.definitions[value]
        if not type_id or self.definitions[type_id].op != Op.TYPE_INT:
            return None
        if op in (Op.CONSTANT, Op.SPEC_CONSTANT):
            return sum(word << 32 * place for place, word in enumerate(words[:2]))
        return 0 if op == Op.CONSTANT_NULL else None

    def references(self, instruction: Instruction) -> list[int]:
        """List the ids among an instruction's operands. Literals can look just like them."""
        words = instruction.operands
        return [words[at] for at in self._id_positions(instruction)]

    def renamed(self, instruction: Instruction, names: Mapping[int, int]) -> Instruction:
        """Replace those ids among an instruction's operands that `names` has."""
        words = list(instruction.operands)
        for at in self._id_positions(instruction):
            words[at] = names.get(words[at], words[at])
        return instruction._replace(operands=tuple(words))

    def _id_positions(self, instruction: Instruction) -> list[int]:
        words = instruction.operands
        positions: list[int] = []
        at = 0
        for kind in LAYOUTS[instruction.op].lstrip("TR"):
            if kind == "*":
                positions += range(at, len(words))
            elif kind == "m":
                positions += _memory_ids(words, at)
            elif kind == "?":
                positions += self._dependent_ids(instruction, range(at, len(words)))
            elif at >= len(words):
                raise malformed(f"an instruction with opcode {instruction.op} lacks operands")
            elif kind == "s":
                at = decode_string(words, at)[1]
            else:
                if kind == "i":
                    positions.append(at)
                at += 1
        return positions

    def _dependent_ids(self, instruction: Instruction, rest: range) -> Sequence[int]:
        words = instruction.operands
        match instruction.op:
            case Op.EXT_INST:
                return rest[:-1] if words[1] in STD_ENDS_IN_LITERAL else rest
            case Op.SPEC_CONSTANT_OP:
                if words[0] == Op.SPEC_CONSTANT_OP or not LAYOUTS.get(words[0], "").startswith("T"):
                    raise malformed(f"opcode {words[0]} cannot make a constant")
                return [1 + at for at in self._id_positions(Instruction(words[0], words[1:]))]
            case Op.SWITCH:  # pairs of a literal, as wide as the selector, and a label
                selector = self.type_of(words[0]) if words[0] in self.definitions else None
                if selector is None or selector.op != Op.TYPE_INT or not selector.operands:
                    raise malformed("a switch is not on an integer")
                return rest[2::3] if selector.operands[0] > 32 else rest[1::2]
            case _:  # image operands: a mask, then ids
                return rest[1:]


def _memory_ids(words: Words, at: int) -> list[int]:
    positions: list[int] = []
    while at < len(words):
        mask = words[at]
        start = at + 1 + bool(mask & Access.ALIGNED)
        at = start + (mask & ACCESSES_WITH_ID).bit_count()
        positions += range(start, min(at, len(words)))
    return positions
