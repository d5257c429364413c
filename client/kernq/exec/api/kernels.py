"""Kernels and their arguments."""

from __future__ import annotations

import itertools
import math
import re
from functools import cached_property
from typing import cast

from kernq.exec.api.calls import (
    U32,
    Answer,
    Call,
    Creator,
    Handler,
    Query,
    counters,
    pick,
    repeatable,
    uint,
    word,
)
from kernq.exec.api.objects import Memory, Object
from kernq.exec.api.programs import Program, build_binary
from kernq.exec.codes import Code, Refused, require
from kernq.exec.constants import KernelInfo
from kernq.exec.peer import ONCE, REPEAT_ALIKE, REPEAT_SAME, Rule, Span
from kernq.exec.process import Process
from kernq.v1 import program_pb2
from kernq.wire.protocol import MAX_SCALAR_BYTES

_INDIRECT_ACCESS = (
    KernelInfo.EXEC_INFO_INDIRECT_HOST_ACCESS_INTEL,
    KernelInfo.EXEC_INFO_INDIRECT_DEVICE_ACCESS_INTEL,
    KernelInfo.EXEC_INFO_INDIRECT_SHARED_ACCESS_INTEL,
    KernelInfo.EXEC_INFO_USM_PTRS_INTEL,
)  # which is always allowed


class LocalSize(int):
    """An argument in local memory."""


Argument = bytes | LocalSize | Memory | int | None
"""A value, local memory, a buffer, or an address, which may be 0. None has not been set."""


class Kernel(Object):
    INVALID = Code.INVALID_KERNEL

    def __init__(self, process: Process, program: Program, name: str) -> None:
        assert program.built is not None
        self.owner = self.program = program
        self.name, self.built, self._session = name, program.built, process.session
        self.described = program.built[name]._described
        self.parameters = program.built[name].parameters
        self.arguments: list[Argument] = [None] * len(self.parameters)
        self.direct = self.described.direct
        self.scalar_sizes = {
            index: parameter.size
            for index, parameter in enumerate(self.parameters)
            if parameter.passing == "value" and 0 < parameter.size <= MAX_SCALAR_BYTES
        }
        """By index, for the arguments that travel apart from the launch."""
        self._others = [n for n in range(len(self.parameters)) if n not in self.scalar_sizes]
        self.last_stray = 0
        """The latest of `Strays` when it last ran."""
        self.checked: set[object] = set()
        """The shapes of launch that the daemon has passed."""
        program.kernel_objects += 1

    @cached_property
    def limits(self) -> program_pb2.DescribeKernelResponse:
        """Asking builds it for the device."""
        client = self._session.link.ensure_open()
        request = program_pb2.DescribeKernelRequest(
            client_id=client, program_id=self.built._id(), kernel=self.name
        )
        limits = self._session.call("DescribeKernel", request, client)
        return cast(program_pb2.DescribeKernelResponse, limits)

    @cached_property
    def word_spans(self) -> list[slice]:
        """Where its `scalars` have room for pointers."""
        sizes = self.scalar_sizes.values()
        ends = zip(itertools.accumulate(sizes), sizes, strict=True)
        return [slice(end - size, end - size % 8) for end, size in ends if size >= 8]

    def scalars(self) -> bytes:
        return b"".join(map(self.arguments.__getitem__, self.scalar_sizes))  # type: ignore[arg-type]

    def all_but_scalars(self) -> tuple[Argument, ...]:
        return tuple(map(self.arguments.__getitem__, self._others))

    def label(self, index: int) -> str:
        name = self.parameters[index].name.removeprefix("_arg_")
        return f"'{name}'" if name else str(index)

    def destroy(self, process: Process) -> None:
        self.program.kernel_objects -= 1


clRetainKernel, clReleaseKernel = counters(Kernel, "Kernel")


@Creator
def clCreateKernel(call: Call, program: Program, name: int) -> int:
    build_binary(call, program)
    names = program.kernel_names()
    require(name)
    wanted = call.peer.string(name).decode(errors="replace")
    require(wanted in names, Code.INVALID_KERNEL_NAME)
    return call.adopt(Kernel(call.process, program, wanted))


@Handler
def clCreateKernelsInProgram(
    call: Call, program: Program, room: U32, kernels: int, count: int
) -> None:
    names = program.kernel_names()
    if kernels:
        require(room >= len(names))
        call.give(kernels, word(*(call.adopt(Kernel(call.process, program, n)) for n in names)))
    call.give(count, uint(len(names)))


@Creator
def clCloneKernel(call: Call, kernel: Kernel) -> int:
    clone = Kernel(call.process, kernel.program, kernel.name)
    clone.arguments = kernel.arguments.copy()
    return call.adopt(clone)


@repeatable(Rule(keyed=(0, 1, 2), narrow=(1,), spans=(Span(3, 2, 1, keyed=False),), sets=True))
def clSetKernelArg(call: Call, kernel: Kernel, index: U32, size: int, value: int) -> None:
    require(index < len(kernel.parameters), Code.INVALID_ARG_INDEX)
    parameter, call.repeat = kernel.parameters[index], REPEAT_ALIKE
    argument: Argument
    if parameter.passing == "local":
        require(not value, Code.INVALID_ARG_VALUE)
        require(size, Code.INVALID_ARG_SIZE)
        argument = LocalSize(size)
    elif parameter.passing == "global":
        require(size == 8, Code.INVALID_ARG_SIZE)
        handle, call.repeat = call.words(value, 1)[0] if value else 0, REPEAT_SAME
        argument = call.find(Memory, handle) if handle else 0
    else:
        require(value, Code.INVALID_ARG_VALUE)
        # oneMKL passes 8 bytes for some of its parameters of 4.
        wide = (size, parameter.size) == (8, 4) and kernel.built.language == "spirv"
        if size != (parameter.size or 8) and not wide:
            raise Refused(
                Code.INVALID_ARG_SIZE,
                f"Argument {kernel.label(index)} of kernel '{kernel.name}' is {parameter.type}, "
                f"which has {parameter.size} bytes, and got {size}.",
            )
        argument = call.read(value, size)[: parameter.size]
    kernel.arguments[index] = argument


@repeatable(Rule(keyed=(0, 1), narrow=(1,), sets=True))
def clSetKernelArgMemPointerINTEL(call: Call, kernel: Kernel, index: U32, address: int) -> None:
    require(index < len(kernel.parameters), Code.INVALID_ARG_INDEX)
    parameter, call.repeat = kernel.parameters[index], REPEAT_ALIKE
    is_word = parameter.passing == "value" and parameter.size == 8
    require(is_word or parameter.passing == "global", Code.INVALID_ARG_VALUE)
    kernel.arguments[index] = word(address) if is_word else address


@repeatable(Rule(keyed=(0, 1), narrow=(1,), sets=True))
def clSetKernelExecInfo(call: Call, kernel: Kernel, name: U32) -> None:
    require(name in _INDIRECT_ACCESS, Code.INVALID_OPERATION)
    call.repeat = REPEAT_ALIKE


def _attributes(kernel: Kernel) -> str:
    sizes = {
        "reqd_work_group_size": kernel.limits.required_local_size,
        "work_group_size_hint": kernel.described.local_size_hint,
    }
    return " ".join(f"{name}({','.join(map(str, size))})" for name, size in sizes.items() if size)


@Query
def clGetKernelInfo(call: Call, kernel: Kernel, name: U32) -> bytes | str:
    call.repeat = ONCE if name == KernelInfo.REFERENCE_COUNT else REPEAT_ALIKE
    answers: dict[int, Answer] = {
        KernelInfo.FUNCTION_NAME: kernel.name,
        KernelInfo.NUM_ARGS: uint(len(kernel.parameters)),
        KernelInfo.REFERENCE_COUNT: uint(kernel.count),
        KernelInfo.CONTEXT: word(kernel.program.context.handle),
        KernelInfo.PROGRAM: word(kernel.program.handle),
        KernelInfo.ATTRIBUTES: lambda: _attributes(kernel),
    }
    return pick(answers, name)


@Query
def clGetKernelArgInfo(call: Call, kernel: Kernel, index: U32, name: U32) -> bytes | str:
    require(index < len(kernel.parameters), Code.INVALID_ARG_INDEX)
    parameter = kernel.parameters[index]
    asked = "-cl-kernel-arg-info" in kernel.program.options
    require(asked and parameter.name, Code.KERNEL_ARG_INFO_NOT_AVAILABLE)
    answers: dict[int, Answer] = {
        KernelInfo.ARG_ADDRESS_QUALIFIER: uint(
            {"global": KernelInfo.ARG_ADDRESS_GLOBAL, "local": KernelInfo.ARG_ADDRESS_LOCAL}.get(
                parameter.passing, KernelInfo.ARG_ADDRESS_PRIVATE
            )
        ),
        KernelInfo.ARG_ACCESS_QUALIFIER: uint(KernelInfo.ARG_ACCESS_NONE),
        KernelInfo.ARG_TYPE_NAME: re.sub(r"^((const|local|global) )+", "", parameter.type),
        KernelInfo.ARG_TYPE_QUALIFIER: word("const " in parameter.type),
        KernelInfo.ARG_NAME: parameter.name,
    }
    return pick(answers, name)


@Query
def clGetKernelWorkGroupInfo(call: Call, kernel: Kernel, device: int, name: U32) -> bytes | str:
    call.check_device(device, optional=True)
    call.repeat = ONCE if name == KernelInfo.LOCAL_MEM_SIZE else REPEAT_ALIKE
    asked = sum(each for each in kernel.arguments if isinstance(each, LocalSize))
    answers: dict[int, Answer] = {
        KernelInfo.WORK_GROUP_SIZE: lambda: word(kernel.limits.max_group_size),
        KernelInfo.COMPILE_WORK_GROUP_SIZE: lambda: word(
            *kernel.limits.required_local_size or (0, 0, 0)
        ),
        KernelInfo.LOCAL_MEM_SIZE: lambda: word(kernel.limits.local_bytes + asked),
        KernelInfo.PREFERRED_WORK_GROUP_SIZE_MULTIPLE: lambda: word(kernel.limits.group_multiple),
        KernelInfo.PRIVATE_MEM_SIZE: word(0),  # The daemon does not tell.
    }
    return pick(answers, name)


@Query
def clGetKernelSubGroupInfo(
    call: Call, kernel: Kernel, device: int, name: U32, size: int, given: int
) -> bytes | str:
    call.check_device(device, optional=True)
    width, most = kernel.limits.sub_group_size, kernel.limits.max_group_size

    def product() -> int:
        require(given and size in (8, 16, 24))
        return math.prod(call.words(given, size // 8))

    answers: dict[int, Answer] = {
        KernelInfo.MAX_SUB_GROUP_SIZE_FOR_NDRANGE: word(width),
        KernelInfo.SUB_GROUP_COUNT_FOR_NDRANGE: lambda: word(-(-product() // width)),
        KernelInfo.MAX_NUM_SUB_GROUPS: word(-(-most // width)),
        KernelInfo.COMPILE_NUM_SUB_GROUPS: word(0),
        KernelInfo.COMPILE_SUB_GROUP_SIZE_INTEL: word(0),
    }
    return pick(answers, name)
