"""How types and values are spelled in C++. Integers are unsigned, so that they wrap.

They are signed only where the SPIR-V promises no overflow. Every pointer is a `char*`, and
structures are bytes with offsets.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from string import Template, ascii_lowercase

from kernqd.compiler.ir import UntranslatableError
from kernqd.compiler.ir.spirv.layout import Layout, layouts, round_up
from kernqd.compiler.ir.spirv.module import Instruction, Module
from kernqd.compiler.ir.spirv.names import INSTRUCTIONS
from kernqd.compiler.ir.spirv.opcodes import DECORATIONS, Decoration, Op, Storage

_FLOATS = {16: "f16", 32: "float", 64: "double"}
_TRUTHS: dict[int, str] = {
    Op.CONSTANT_TRUE: "true",
    Op.CONSTANT_FALSE: "false",
    Op.SPEC_CONSTANT_TRUE: "true",
    Op.SPEC_CONSTANT_FALSE: "false",
}
NUMBERS = (Op.CONSTANT, Op.SPEC_CONSTANT)
ZEROS = (Op.CONSTANT_NULL, Op.UNDEF)
LITERALS = (*NUMBERS, *ZEROS, *_TRUTHS)


class Values:
    def __init__(self, module: Module, contracts: bool) -> None:
        self.module = module = replace(module, preamble=[*map(_event_as_pointer, module.preamble)])
        self.contracts = contracts  # whether a product may be fused with a sum
        self._layouts = layouts(module)
        self.odd_widths = {
            each.result: each.operands[0]
            for each in module.declared(Op.TYPE_INT)
            if each.result not in self._layouts and each.operands[0] <= 128
        }
        self._decorations = {
            (i.operands[0], i.operands[1]): i.operands[2:]
            for i in module.preamble
            if i.op in DECORATIONS
        }

    def decoration(self, target: int, decoration: int) -> Sequence[int] | None:
        return self._decorations.get((target, decoration))

    def type_of(self, value: int) -> int:
        return self.module.type_of(value).result

    def pointee(self, pointer: int) -> int:
        return self.module.type_of(pointer).operands[1]

    def storage(self, pointer: int) -> int:
        return self.module.type_of(pointer).operands[0]

    def layout(self, type_id: int) -> Layout:
        if type_id not in self._layouts:
            op, operands, _, _ = self.module.definitions[type_id]
            raise UntranslatableError(
                f"a {operands[0]}-bit number"
                if op in (Op.TYPE_INT, Op.TYPE_FLOAT)
                else "an image, a pipe or another type that has no size"
            )
        return self._layouts[type_id]

    def spell(self, type_id: int) -> str:
        op, operands, _, _ = self.module.definitions[type_id]
        if op == Op.TYPE_VOID:
            return "void"
        if type_id in self.odd_widths:
            return "u128"
        size, alignment = self.layout(type_id)
        match op:
            case Op.TYPE_BOOL:
                return "bool"
            case Op.TYPE_INT:
                return f"u{operands[0]}"
            case Op.TYPE_FLOAT if len(operands) == 1 and operands[0] in _FLOATS:
                return _FLOATS[operands[0]]
            case Op.TYPE_FLOAT:
                raise UntranslatableError("a floating-point type other than half, float and double")
            case Op.TYPE_POINTER:
                return "ptr"
            case Op.TYPE_VECTOR:
                return f"vec<{self.spell(operands[0])}, {operands[1]}>"
        return f"blob<{size or alignment}, {alignment}>"

    def width(self, type_id: int) -> int:
        """Count the lanes of a vector. Anything else has one."""
        op, operands, _, _ = self.module.definitions[type_id]
        return operands[1] if op == Op.TYPE_VECTOR else 1

    def lane_type(self, type_id: int) -> int:
        op, operands, _, _ = self.module.definitions[type_id]
        return operands[0] if op == Op.TYPE_VECTOR else type_id

    def member(self, type_id: int, index: int) -> tuple[int, int]:
        """Return the type and the offset of a part of a composite."""
        op, members, _, _ = self.module.definitions[type_id]
        if op != Op.TYPE_STRUCT:
            return members[0], index * self.layout(members[0]).size
        packed = self.decoration(type_id, Decoration.C_PACKED) is not None
        start = end = 0
        for size, alignment in map(self.layout, members[: index + 1]):
            start = end if packed else round_up(end, alignment)
            end = start + size
        return members[index], start

    def __getitem__(self, value: int) -> str:
        op, operands, type_id, _ = self.module.definitions[value]
        if op == Op.VARIABLE:
            return f"ptr(&v{value})"
        if op in _TRUTHS:
            return _TRUTHS[op]
        if op in ZEROS:
            return f"{self.spell(type_id)}{{}}"
        if op in NUMBERS:
            bits = self.odd_widths.get(type_id) or 8 * self.layout(type_id).size
            number = sum(word << 32 * place for place, word in enumerate(operands)) % (1 << bits)
            if type_id in self.odd_widths:
                return f"(u128({number >> 64:#x}ull) << 64 | {number % (1 << 64):#x}ull)"
            literal, spelled = f"u{bits}({number:#x}ull)", self.spell(type_id)
            return literal if spelled == f"u{bits}" else f"bit_cast<{spelled}>({literal})"
        return f"v{value}"

    def signed(self, value: int) -> str:
        return self.fields(value, 0)["s"]

    def constant(self, value: int, what: str) -> int:
        if (number := self.module.integer(value)) is None:
            raise UntranslatableError(f"{what} that is not a constant")
        return number

    def lanes(self, value: int) -> list[str]:
        width = self.width(self.type_of(value))
        return [f"{self[value]}.v[{i}]" for i in range(width)] if width > 1 else [self[value]]

    def gather(self, type_id: int, lanes: Iterable[str]) -> str:
        """Make a vector of its lanes, or a scalar of its only one."""
        lane_type = self.spell(self.lane_type(type_id))
        listed = ", ".join(f"{lane_type}({lane})" for lane in lanes)
        return f"{self.spell(type_id)}{{{{{listed}}}}}" if self.width(type_id) > 1 else listed

    def fields(self, value: int, lane: int) -> dict[str, str]:
        """Spell a lane, by the prefixes of `formula`. A scalar stands for every lane."""
        type_id = self.type_of(value)
        raw = f"{self[value]}.v[{lane}]" if self.width(type_id) > 1 else self[value]
        spelled = self.spell(self.lane_type(type_id))
        wide = f"float({raw})" if spelled == "f16" else raw
        return {"": wide, "r": raw, "s": f"s{spelled[1:]}({raw})"}

    def formula(self, text: str, type_id: int, operands: Sequence[int]) -> str:
        """Apply a formula to each lane.

        `$a`, `$b`, ... are the operands, with halves widened to floats; `$ra` is one as it is, and
        `$sa` as a signed integer. `$R` is the type of a lane of the result, `$T` that type
        widened, `$S` its signed twin and `$bits` its width. `$i` is the lane's number.
        """
        lane_type = self.lane_type(type_id)
        stored, bits = self.spell(lane_type), 8 * self.layout(lane_type).size
        types = {"R": stored, "T": widened(stored), "S": f"s{bits}", "bits": bits}

        def lane(index: int) -> str:
            spelled = {
                prefix + letter: spelling
                for letter, operand in zip(ascii_lowercase, operands, strict=False)
                for prefix, spelling in self.fields(operand, index).items()
            }
            return Template(text).substitute(spelled, i=index, **types)

        return self.gather(type_id, map(lane, range(self.width(type_id))))


Handler = Callable[[Values, Instruction], str]
"""Spells an instruction as one expression, which is its result if it has one."""


def lanewise(formulas: dict[str, str]) -> dict[str, Handler]:
    def handler(text: str) -> Handler:
        return lambda values, i: values.formula(text, i.type, i.operands)

    return {name: handler(text) for name, text in formulas.items()}


def nothing(values: Values, instruction: Instruction) -> str:
    """Handle a mere hint."""
    return ""


def widened(spelled: str) -> str:
    """Halves are computed as floats. For + - * / and square roots, rounding twice is exact."""
    return "float" if spelled == "f16" else spelled


def name_of(instruction: Instruction) -> str:
    return INSTRUCTIONS.get(instruction.op, "")


def _event_as_pointer(declared: Instruction) -> Instruction:
    """The event of a copy holds nothing here, but it needs a size."""
    if declared.op != Op.TYPE_EVENT:
        return declared
    return declared._replace(op=Op.TYPE_POINTER, operands=(Storage.FUNCTION, declared.result))
