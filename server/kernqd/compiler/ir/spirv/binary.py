"""Reads and writes the binary form.

Reading leaves out debug information and spells out decoration groups and continued instructions,
so that no pass has to know of them.
"""

from __future__ import annotations

import functools
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise

from kernqd.compiler.ir.spirv.module import (
    Function,
    Instruction,
    Module,
    Words,
    decode_string,
    malformed,
    rejected,
)
from kernqd.compiler.ir.spirv.opcodes import (
    CONTINUATIONS,
    DECORATIONS,
    LAYOUTS,
    Addressing,
    Capability,
    Op,
)
from kernqd.compiler.ir.spirv.validation import validate

MAGIC = 0x07230203

_HEADER_WORDS = 5
_MAX_WORDS = 0xFFFF  # in one instruction
_MAX_BOUND = 0x3FFFFF
_DEBUG_SETS = ("NonSemantic.", "OpenCL.DebugInfo.", "SPIRV.debug", "DebugInfo")
_WITHOUT_EFFECT = frozenset({Op.NOP, Op.LINE, Op.NO_LINE, Op.SOURCE_CONTINUED})

# The order that the specification demands. Types, constants and variables follow.
_SECTIONS = (
    (Op.CAPABILITY,),
    (Op.EXTENSION,),
    (Op.EXT_INST_IMPORT,),
    (Op.MEMORY_MODEL,),
    (Op.ENTRY_POINT,),
    (Op.EXECUTION_MODE, Op.EXECUTION_MODE_ID),
    (Op.STRING, Op.SOURCE_EXTENSION, Op.SOURCE),
    (Op.NAME, Op.MEMBER_NAME),
    (Op.MODULE_PROCESSED,),
    (Op.ALIAS_DOMAIN, Op.ALIAS_SCOPE, Op.ALIAS_SCOPE_LIST),
    (*DECORATIONS, Op.MEMBER_DECORATE, Op.MEMBER_DECORATE_STRING),
)
_SECTION_OF: dict[int, int] = {op: place for place, ops in enumerate(_SECTIONS) for op in ops}
_PREAMBLE_ONLY = frozenset({*_SECTION_OF, Op.TYPE_FORWARD_POINTER})


@functools.lru_cache(maxsize=3)  # A build asks several things of the same few forms.
def read(code: bytes) -> Module:
    """Read untrusted bytes. Raises `COMPILE_FAILED` unless the passes can rely on the result."""
    words = _words(code)
    _, version, generator, bound, _ = words[:_HEADER_WORDS]
    if bound > _MAX_BOUND:
        raise malformed(f"it claims {bound} ids")
    raw = _split(words)
    _require_kernel_dialect(raw)
    instructions = _without_groups(list(_without_debug(_decode(*item) for item in raw)))
    module = Module(version, generator, bound, *_gather_functions(instructions))
    validate(module)
    return module


def read_several(code: bytes) -> list[Module]:
    """Read modules that lie end to end. No instruction starts with the magic number."""
    words, starts, at = _words(code), [0], _HEADER_WORDS
    while at < len(words):
        if words[at] == MAGIC:
            starts.append(4 * at)
        at += _HEADER_WORDS if words[at] == MAGIC else max(1, words[at] >> 16)
    return [read(code[start:stop]) for start, stop in pairwise([*starts, len(code)])]


def write(module: Module) -> bytes:
    words = [MAGIC, module.version, module.generator, module.bound, 0]
    for instruction in sorted(module.preamble, key=lambda i: _SECTION_OF.get(i.op, len(_SECTIONS))):
        words += _encode(instruction)
    for function in module.functions.values():
        for instruction in (*function, Instruction(Op.FUNCTION_END)):
            words += _encode(instruction)
    return struct.pack(f"<{len(words)}I", *words)


def _words(code: bytes) -> Words:
    for order in "<>":
        if code.startswith(struct.pack(f"{order}I", MAGIC)):
            if len(code) % 4 or len(code) < 4 * _HEADER_WORDS:
                raise malformed("it is cut short")
            return struct.unpack(f"{order}{len(code) // 4}I", code)
    raise rejected(
        "This is not a SPIR-V binary: it does not start with the magic number. "
        "Send the bytes of a .spv file; assemble SPIR-V text with spirv-as first.",
    )


def _split(words: Words) -> list[tuple[int, list[int]]]:
    raw: list[tuple[int, list[int]]] = []
    at = _HEADER_WORDS
    while at < len(words):
        count, op = divmod(words[at], 1 << 16)
        if not 0 < count <= len(words) - at:
            raise malformed(f"the instruction at word {at} has an impossible length")
        if raw and CONTINUATIONS.get(raw[-1][0]) == op:
            raw[-1][1].extend(words[at + 1 : at + count])
        else:
            raw.append((op, list(words[at + 1 : at + count])))
        at += count
    return raw


def _require_kernel_dialect(raw: list[tuple[int, list[int]]]) -> None:
    models = [words for op, words in raw if op == Op.MEMORY_MODEL]
    if len(models) != 1 or not models[0]:
        raise malformed("it needs exactly one memory model")
    if (Op.CAPABILITY, [Capability.KERNEL]) not in raw:
        raise rejected(
            "This is a graphics SPIR-V module (a Vulkan or OpenGL shader). Send one made for "
            "OpenCL or SYCL, with the Kernel capability, or send the kernel as OpenCL C.",
        )
    if models[0][0] != Addressing.PHYSICAL_64:
        raise rejected(
            "This SPIR-V module does not use 64-bit addresses. "
            "Compile it for the spir64 or spirv64 target, or send the kernel as OpenCL C.",
        )


def _decode(op: int, words: list[int]) -> Instruction:
    if (layout := LAYOUTS.get(op)) is None:
        raise rejected(
            f"The SPIR-V uses opcode {op}, which kernq does not know. Compile it without the "
            "extension that brings it, for example with --spirv-ext=-all.",
        )
    count = layout.startswith("T") + ("R" in layout)
    if len(words) < count or 0 in words[:count]:
        raise malformed(f"an instruction with opcode {op} has no result")
    type_id, result = [0, 0, *words[:count]][-2:]
    return Instruction(op, tuple(words[count:]), type_id, result)


def _encode(instruction: Instruction) -> list[int]:
    op = instruction.op
    words = [*filter(None, (instruction.type, instruction.result)), *instruction.operands]
    encoded: list[int] = []
    while len(words) >= _MAX_WORDS:
        if instruction.op not in CONTINUATIONS:
            raise malformed(f"an instruction with opcode {op} has too many operands")
        encoded += [_MAX_WORDS << 16 | op, *words[: _MAX_WORDS - 1]]
        op, words = CONTINUATIONS[instruction.op], words[_MAX_WORDS - 1 :]
    return [*encoded, (len(words) + 1) << 16 | op, *words]


def _without_debug(instructions: Iterable[Instruction]) -> Iterator[Instruction]:
    debug_sets: set[int] = set()
    for instruction in instructions:
        op, operands, _, result = instruction
        if op == Op.EXT_INST_IMPORT and (name := decode_string(operands)[0]) != "OpenCL.std":
            if not name.startswith(_DEBUG_SETS):
                raise malformed(f"kernels cannot use the instruction set {name[:80]!r}")
            debug_sets.add(result)
        elif op == Op.SOURCE:  # drivers go by the language and its version; the text can go
            yield Instruction(op, operands[:2])
        elif not (
            op in _WITHOUT_EFFECT or (op == Op.EXT_INST and debug_sets.intersection(operands[:1]))
        ):
            yield instruction


def _without_groups(instructions: list[Instruction]) -> Iterator[Instruction]:
    members: dict[int, list[int]] = defaultdict(list)
    for op, operands, _, _ in instructions:
        if op == Op.GROUP_DECORATE and operands:
            members[operands[0]] += operands[1:]
    groups = {i.result for i in instructions if i.op == Op.DECORATION_GROUP}
    room = 16 * len(instructions)  # groups multiply, and a small file must not become a huge one
    for instruction in instructions:
        op, operands, _, _ = instruction
        if op in DECORATIONS and groups.intersection(operands[:1]):
            if (room := room - len(members[operands[0]])) < 0:
                raise malformed("its decoration groups are too large")
            yield from (Instruction(op, (member, *operands[1:])) for member in members[operands[0]])
        elif op not in (Op.DECORATION_GROUP, Op.GROUP_DECORATE):
            yield instruction


def _gather_functions(
    instructions: Iterator[Instruction],
) -> tuple[list[Instruction], dict[int, Function]]:
    preamble: list[Instruction] = []
    functions: dict[int, Function] = {}
    for instruction in instructions:
        if instruction.op == Op.FUNCTION and instruction.result not in functions:
            functions[instruction.result] = _gather_function(instruction, instructions)
        elif functions or instruction.op in (Op.FUNCTION_PARAMETER, Op.FUNCTION_END, Op.LABEL):
            raise malformed(f"an instruction with opcode {instruction.op} is out of place")
        else:
            preamble.append(instruction)
    return preamble, functions


def _gather_function(header: Instruction, instructions: Iterator[Instruction]) -> Function:
    parameters: list[Instruction] = []
    body: list[Instruction] = []
    for instruction in instructions:
        if instruction.op == Op.FUNCTION_END:
            return Function(header, parameters, body)
        if instruction.op == Op.FUNCTION or instruction.op in _PREAMBLE_ONLY:
            break
        is_parameter = instruction.op == Op.FUNCTION_PARAMETER and not body
        (parameters if is_parameter else body).append(instruction)
    raise malformed(f"function %{header.result} has no end")
