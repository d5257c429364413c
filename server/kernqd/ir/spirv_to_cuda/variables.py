"""Variables outside functions: constants, program state and local memory."""

from __future__ import annotations

import struct
from dataclasses import dataclass, field

from kernqd.ir import UntranslatableError
from kernqd.ir.spirv.module import Instruction
from kernqd.ir.spirv.opcodes import ACCESS_CHAINS, POINTER_CASTS, Decoration, Op, Storage
from kernqd.ir.spirv_to_cuda.memory import offsets
from kernqd.ir.spirv_to_cuda.values import NUMBERS, ZEROS, Values, name_of

_INTEGER_CASTS = ("ConvertPtrToU", "ConvertUToPtr")


@dataclass
class _Image:
    """The bytes of an initial value, up to the last that was set, and the addresses within it."""

    data: bytearray = field(default_factory=bytearray)
    addresses: dict[int, str] = field(default_factory=dict)

    def put(self, offset: int, data: bytes) -> None:
        self.data += bytes(max(0, offset + len(data) - len(self.data)))
        self.data[offset : offset + len(data)] = data


def declare(values: Values, variable: Instruction, element: str = "u8") -> str:
    """Declare the room of a variable of any kind."""
    size, natural = values.layout(values.pointee(variable.result))
    unit = 8 if element == "ptr" else 1
    wanted = values.decoration(variable.result, Decoration.ALIGNMENT) or ()
    alignment, count = max(natural, unit, *wanted), -(-size // unit) or 1
    return f"alignas({alignment}) {element} v{variable.result}[{count}]"


def define(values: Values, variable: Instruction) -> str:
    if name := values.module.imports.get(variable.result):
        raise UntranslatableError(f"the variable {name!r}, which it does not define")
    image = _initial_image(values, variable)
    if variable.operands[0] == Storage.WORKGROUP:
        # SYCL compilers give its uninitialised local memory a null value, which no driver sets.
        if any(image.data):
            raise UntranslatableError("local memory with an initial value")
        return f"{declare(values, variable)} __shared__;"

    element, items = "u8", list(map(str, image.data.rstrip(b"\0")))
    if image.addresses:
        words = struct.iter_unpack("<Q", image.data + bytes(-len(image.data) % 8))
        element = "ptr"
        items = [image.addresses.get(8 * at, f"ptr({w}ull)") for at, (w,) in enumerate(words)]
    # Not `__constant__`: that is limited to 64 KiB, and slow where work-items read different places.
    const = " const" * _is_constant(values, variable)
    head = declare(values, variable, element).replace(
        f" {element} ", f" __device__ {element}{const} "
    )
    return f"{head} = {{{','.join(items)}}};"


def constant_text(values: Values, pointer: int) -> str | None:
    """Return the C string that a pointer certainly leads to, with a character for each byte."""
    place = _place(values, pointer)
    if place is None or not _is_constant(values, place[0]):
        return None
    return _initial_image(values, place[0]).data[place[1] :].partition(b"\0")[0].decode("latin-1")


def _is_constant(values: Values, variable: Instruction) -> bool:
    return (
        variable.operands[0] == Storage.UNIFORM_CONSTANT
        or values.decoration(variable.result, Decoration.CONSTANT) is not None
    )


def as_computed(instruction: Instruction) -> Instruction:
    """Turn a constant expression into the instruction that computes it."""
    if instruction.op != Op.SPEC_CONSTANT_OP:
        return instruction
    return instruction._replace(op=instruction.operands[0], operands=instruction.operands[1:])


def _place(values: Values, pointer: int) -> tuple[Instruction, int] | None:
    """Trace a pointer back to a variable and a constant offset."""
    step = as_computed(values.module.definitions[pointer])
    if step.op == Op.VARIABLE:
        return step, 0
    if step.op in POINTER_CASTS or name_of(step) in _INTEGER_CASTS:
        return _place(values, step.operands[0]) if values.layout(step.type).size == 8 else None
    if step.op in ACCESS_CHAINS and (base := _place(values, step.operands[0])):
        constant, terms = offsets(values, step)
        return None if terms else (base[0], base[1] + constant)
    return None


def _initial_image(values: Values, variable: Instruction) -> _Image:
    image = _Image()
    pending = [(value, 0) for value in variable.operands[1:]]
    while pending:
        value, offset = pending.pop()
        constant = as_computed(values.module.definitions[value])
        op, operands, type_id, _ = constant
        if op in (Op.CONSTANT_COMPOSITE, Op.SPEC_CONSTANT_COMPOSITE):
            pending += [
                (member, offset + values.member(type_id, index)[1])
                for index, member in enumerate(operands)
            ]
        elif op in NUMBERS:
            words = struct.pack(f"<{len(operands)}I", *operands)
            image.put(offset, words[: values.layout(type_id).size])
        elif values[value] in ("true", "false"):
            image.put(offset, bytes([values[value] == "true"]))
        elif offset % 8 == 0 and (place := _place(values, value)):
            image.put(offset, bytes(8))
            image.addresses[offset] = f"ptr(v{place[0].result}) + {place[1]}"
        elif op in POINTER_CASTS:
            pending.append((operands[0], offset))
        elif op not in ZEROS:
            raise UntranslatableError("a variable whose initial value has to be computed")
    return image
