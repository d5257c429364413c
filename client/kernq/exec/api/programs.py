"""Programs: from source, SPIR-V or a binary, and then built, or compiled and linked."""

from __future__ import annotations

from pathlib import Path

from kernq import _program
from kernq._sources import decoded
from kernq.errors import Error, Reason
from kernq.exec import units
from kernq.exec.api.calls import (
    U32,
    Answer,
    Call,
    Creator,
    Handler,
    Indirect,
    Query,
    counters,
    pick,
    uint,
    word,
)
from kernq.exec.api.objects import Context, Object
from kernq.exec.codes import Code, Refused, require
from kernq.exec.constants import ProgramInfo
from kernq.exec.units import Unit
from kernq.wire.addressing import ACCESSOR

_SUCCESS, _NOT_BUILT, _FAILED = 0, -1, -2
_NO_BINARY, _OBJECT, _LIBRARY, _EXECUTABLE = 0, 1, 2, 4
_LINK_OPTIONS = frozenset({"-create-library", "-enable-link-options"})
# What the daemon says of code that OpenCL accepts: some without kernels, and some for linking.
_NO_KERNEL, _INCOMPLETE = "The program has no kernel.", "The program is incomplete."


class Program(Object):
    INVALID = Code.INVALID_PROGRAM

    def __init__(self, context: Context, source: bytes | None = None, il: bytes = b"") -> None:
        self.owner = self.context = context
        self.source, self.il = source, il
        self.constants: dict[int, bytes] = {}
        self.unit: Unit | None = None
        self.type, self.status, self.options, self.log = _NO_BINARY, _NOT_BUILT, "", ""
        self.built: _program.Program | None = None  # An executable without kernels has none.
        self.kernel_objects = 0

    def kernel_names(self) -> list[str]:
        ready = self.type == _EXECUTABLE and self.status == _SUCCESS
        require(ready, Code.INVALID_PROGRAM_EXECUTABLE)
        return [name for name in self.built or () if not name.startswith(ACCESSOR)]

    def binary(self) -> bytes:
        return units.to_binary(self.unit, self.type) if self.unit and self.type else b""


clRetainProgram, clReleaseProgram = counters(Program, "Program")


@Creator
def clCreateProgramWithSource(
    call: Call, context: Context, count: U32, strings: int, lengths: int
) -> int:
    require(count and strings and all(starts := call.words(strings, count)))
    sizes = call.words(lengths, count) if lengths else [0] * count
    parts = (
        call.read(start, size).rstrip(b"\0") if size else call.peer.string(start)
        for start, size in zip(starts, sizes, strict=True)
    )
    return call.adopt(Program(context, source=b"".join(parts)))


@Creator
def clCreateProgramWithIL(call: Call, context: Context, il: int, length: int) -> int:
    require(il and length and not length % 4 and call.read(il, 4) == units.SPIRV)
    return call.adopt(Program(context, il=call.read(il, length)))


@Creator
def clCreateProgramWithBinary(
    call: Call, context: Context, count: U32, devices: int, lengths: int, binaries: int, status: int
) -> int:
    require(count)
    call.check_devices(count, devices)
    call.give(status, uint(Code.INVALID_VALUE))
    require(lengths and binaries)
    (length,), (start,) = call.words(lengths, 1), call.words(binaries, 1)
    require(length and start)
    call.give(status, uint(Code.INVALID_BINARY))
    program = Program(context)
    program.unit, program.type = units.from_binary(call.read(start, length))
    call.give(status, uint(0))
    return call.adopt(program)


@Handler
def clSetProgramSpecializationConstant(
    call: Call, program: Program, id: U32, size: int, value: int
) -> None:
    require(program.il, Code.INVALID_PROGRAM)
    sizes = units.constant_sizes(program.il)
    require(id in sizes, Code.INVALID_SPEC_ID)
    require(value and size == sizes[id])
    program.constants[id] = call.read(value, size)


def _begin(call: Call, program: Program, options: int, notify: int, data: int) -> None:
    require(notify or not data)
    require(not program.kernel_objects, Code.INVALID_OPERATION)
    program.options = decoded(call.peer.string(options)) if options else ""
    program.status, program.log, program.built = _FAILED, "", None
    if notify:
        call.callbacks = [(notify, program.handle, data)]


def _gather(call: Call, program: Program, headers: dict[str, str], bad_options: Code) -> None:
    if program.il:  # Options are hints to it, for drivers that kernq may not be using.
        program.unit = units.from_spirv(units.specialised(program.il, program.constants))
    elif program.source is not None:
        folder = Path(f"/proc/{call.peer.pid}/cwd")
        try:
            program.unit = units.from_source(
                decoded(program.source), program.options, headers, folder
            )
        except ValueError as error:
            raise Refused(bad_options, f"The options cannot be read: {error}.") from None


def _translate(call: Call, program: Program, type: int, failure: Code, bad_options: Code) -> None:
    request = Unit(checked=call.process.setup.checked)
    assert program.unit is not None
    request.MergeFrom(program.unit)
    try:
        if type == _EXECUTABLE or request.language != "spirv":
            built = _program.Program(call.process.session, request)
            program.built, program.log = built if type == _EXECUTABLE else None, built.log
    except Error as error:
        if not (
            _NO_KERNEL in error.message or (type != _EXECUTABLE and _INCOMPLETE in error.message)
        ):
            program.log = str(error.details.get("log") or error.message)
            # A program prints its own source's errors, or tries other source.
            if error.reason is not Reason.COMPILE_FAILED or request.language == "spirv":
                call.process.messages.error(error)
            raise Refused(bad_options if "option" in error.details else failure) from None
    program.type, program.status = type, _SUCCESS


def build_binary(call: Call, program: Program) -> None:
    """Other drivers let a program use an executable binary that it has not built."""
    if program.type == _EXECUTABLE and program.status == _NOT_BUILT:
        failure = Code.INVALID_PROGRAM_EXECUTABLE
        _translate(call, program, _EXECUTABLE, failure, failure)


@Handler
def clBuildProgram(
    call: Call, program: Program, count: U32, devices: int, options: int, notify: int, data: int
) -> None:
    call.check_devices(count, devices)
    _begin(call, program, options, notify, data)
    _gather(call, program, {}, Code.INVALID_BUILD_OPTIONS)
    _translate(call, program, _EXECUTABLE, Code.BUILD_PROGRAM_FAILURE, Code.INVALID_BUILD_OPTIONS)


@Handler
def clCompileProgram(
    call: Call,
    program: Program,
    count: U32,
    devices: int,
    options: int,
    header_count: U32,
    headers: int,
    names: int,
    notify: int,
    data: int,
) -> None:
    call.check_devices(count, devices)
    require(bool(header_count) == bool(headers) == bool(names))
    require(program.il or program.source is not None, Code.INVALID_OPERATION)
    texts: dict[str, str] = {}
    for handle, name in zip(
        *(call.words(at, header_count) for at in (headers, names)), strict=True
    ):
        text = decoded(call.find(Program, handle).source or b"")
        texts.setdefault(decoded(call.peer.string(name)), text)
    _begin(call, program, options, notify, data)
    _gather(call, program, texts, Code.INVALID_COMPILER_OPTIONS)
    _translate(call, program, _OBJECT, Code.COMPILE_PROGRAM_FAILURE, Code.INVALID_COMPILER_OPTIONS)


@Creator
def clLinkProgram(
    call: Call,
    context: Context,
    count: U32,
    devices: int,
    options: int,
    input_count: U32,
    inputs: int,
    notify: int,
    data: int,
) -> tuple[int, int]:
    call.check_devices(count, devices)
    require(input_count and inputs and (notify or not data))
    parts = [call.find(Program, handle) for handle in call.words(inputs, input_count)]
    require(all(part.type in (_OBJECT, _LIBRARY) for part in parts), Code.INVALID_OPERATION)
    program, words = (
        Program(context),
        decoded(call.peer.string(options) if options else b"").split(),
    )
    program.unit = units.linked([part.unit for part in parts if part.unit])
    known = all(word in _LINK_OPTIONS or word.startswith("-cl-") for word in words)
    require(known or program.unit.language == "spirv", Code.INVALID_LINKER_OPTIONS)
    call.adopt(program)
    _begin(call, program, options, notify, data)
    type = _LIBRARY if "-create-library" in words else _EXECUTABLE
    try:
        _translate(call, program, type, Code.LINK_PROGRAM_FAILURE, Code.INVALID_LINKER_OPTIONS)
    except Refused as refusal:
        return program.handle, refusal.code  # It holds the log.
    return program.handle, 0


@Query
def clGetProgramInfo(call: Call, program: Program, name: U32) -> bytes | str:
    if name == ProgramInfo.BINARIES:
        return Indirect(program.binary())
    answers: dict[int, Answer] = {
        ProgramInfo.REFERENCE_COUNT: uint(program.count),
        ProgramInfo.CONTEXT: word(program.context.handle),
        ProgramInfo.NUM_DEVICES: uint(1),
        ProgramInfo.DEVICES: word(call.peer.device),
        ProgramInfo.SOURCE: (program.source or b"") + b"\0",
        ProgramInfo.BINARY_SIZES: lambda: word(len(program.binary())),
        ProgramInfo.NUM_KERNELS: lambda: word(len(program.kernel_names())),
        ProgramInfo.KERNEL_NAMES: lambda: ";".join(program.kernel_names()),
        ProgramInfo.IL: program.il,
        ProgramInfo.SCOPE_GLOBAL_CTORS_PRESENT: uint(0),
        ProgramInfo.SCOPE_GLOBAL_DTORS_PRESENT: uint(0),
    }
    return pick(answers, name)


@Query
def clGetProgramBuildInfo(call: Call, program: Program, device: int, name: U32) -> bytes | str:
    call.check_device(device)
    answers: dict[int, Answer] = {
        ProgramInfo.BUILD_STATUS: uint(program.status),
        ProgramInfo.BUILD_OPTIONS: program.options,
        ProgramInfo.BUILD_LOG: program.log,
        ProgramInfo.BINARY_TYPE: uint(program.type),
        ProgramInfo.BUILD_GLOBAL_VARIABLE_TOTAL_SIZE: word(0),  # The daemon does not tell.
    }
    return pick(answers, name)
