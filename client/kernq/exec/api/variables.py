"""SYCL's `device_global`s. The compiler adds kernels that move their bytes: see `--host-access`."""

from __future__ import annotations

from kernq.exec import moves
from kernq.exec.api.buffers import allocate
from kernq.exec.api.calls import U32, Call, Handler, Order, word
from kernq.exec.api.kernels import Kernel
from kernq.exec.api.launches import launch_once
from kernq.exec.api.objects import Memory, Queue
from kernq.exec.api.programs import Program
from kernq.exec.api.transfers import at_pointer
from kernq.exec.codes import Code, Refused, require
from kernq.exec.constants import Command
from kernq.exec.memory import Kind
from kernq.exec.moves import Place
from kernq.exec.timeline import Event
from kernq.wire.addressing import accessor_name


def _access(
    call: Call, program: Program, name: int, size: int, offset: int, host: int, writes: bool
) -> Event:
    require(name and size)
    start = accessor_name(call.peer.string(name).decode(errors="replace"), writes)
    accessor = next((each for each in program.built or () if each.startswith(start)), "")
    if not accessor:
        raise Refused(Code.INVALID_ARG_VALUE, "The program has no device_global of that name.")
    require(offset + size <= int(accessor.removeprefix(start)))
    ends = [Place(staging := allocate(call, size, Kind.BUFFER), 0), at_pointer(call, host, size)]
    kernel = Kernel(call.process, program, accessor)
    kernel.arguments = [Memory(program.context, staging, 0, range(size), 0), word(offset)]
    kernel.destroy(call.process)
    launch = launch_once(call, kernel, (size,))
    source, target = reversed(ends) if writes else ends
    copy = moves.copy(call.peer, source, target, size)
    return moves.in_turn(copy, launch) if writes else moves.in_turn(launch, copy)


@Handler
def clEnqueueReadGlobalVariableINTEL(
    call: Call,
    queue: Queue,
    program: Program,
    name: int,
    blocking: U32,
    size: int,
    offset: int,
    host: int,
    order: Order,
) -> None:
    command = _access(call, program, name, size, offset, host, writes=False)
    call.enqueue(queue, order, Command.READ_GLOBAL_VARIABLE_INTEL, command, blocking)


@Handler
def clEnqueueWriteGlobalVariableINTEL(
    call: Call,
    queue: Queue,
    program: Program,
    name: int,
    blocking: U32,
    size: int,
    offset: int,
    host: int,
    order: Order,
) -> None:
    command = _access(call, program, name, size, offset, host, writes=True)
    call.enqueue(queue, order, Command.WRITE_GLOBAL_VARIABLE_INTEL, command, blocking)
