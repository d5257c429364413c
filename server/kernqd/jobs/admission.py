"""Checks a job as far as can be done before its kernels are built, and chooses its device."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from kernq.errors import Error
from kernqd.ir.signature import Signature
from kernqd.jobs.buffers import Buffer
from kernqd.jobs.holdings import Holdings
from kernqd.jobs.programs import Program
from kernqd.planning.arguments import bind_arguments, name_argument
from kernqd.planning.geometry import check_features
from kernqd.planning.plan import Bound
from kernqd.planning.request import JobRequest, Launch, Slot
from kernqd.scheduling.memory import Claim
from kernqd.workers.device import SharedDevice

Item = TypeVar("Item")

_STEPS_AT_A_TIME = 64


@dataclass(slots=True)
class BoundLaunch:
    launch: Launch
    kernel: int  # an index into `Admitted.kernels`
    arguments: tuple[Bound, ...]


@dataclass(slots=True)
class Admitted:
    device: SharedDevice
    kernels: list[tuple[Program, Signature]]
    steps: list[BoundLaunch]
    buffers: list[Buffer]
    written: set[int]  # the slots that a kernel may write
    claim: Claim

    def describe(self, step: int) -> str:
        return self.kernels[self.steps[step].kernel][1].name


async def admit(request: JobRequest, holdings: Holdings) -> Admitted:
    buffers = [holdings.buffer(id) for id in request.buffer_ids]
    programs = {id: holdings.program(id) for id in {step.program_id for step in request.steps}}
    device = holdings.place(programs.values(), buffers)
    layouts = [array.layout for array in request.arrays] + [buffer.layout for buffer in buffers]
    claim = device.claim(holdings.user, sum(a.layout.size for a in request.arrays), lasting=False)

    admitted = Admitted(device, [], [], buffers, set(), claim)
    indices: dict[tuple[str, str], int] = {}
    async for number, launch in in_batches(request.steps):
        try:
            name = (launch.program_id, launch.kernel)
            if name not in indices:
                program = programs[launch.program_id]
                kernel = program.kernel(launch.kernel, device)
                check_features(kernel, device.info)
                indices[name] = len(admitted.kernels)
                admitted.kernels.append((program, kernel))
            kernel = admitted.kernels[indices[name]][1]
            bound = bind_arguments(kernel, launch.arguments, layouts)
            for position, argument in enumerate(launch.arguments):
                if isinstance(argument, Slot):
                    if (size := layouts[argument.index].size) > device.max_allocation:
                        device.check_allocation(name_argument(kernel, position), size)
                    if kernel.parameters[position].writable or argument.clear:
                        admitted.written.add(argument.index)
            admitted.steps.append(BoundLaunch(launch, indices[name], bound))
        except Error as error:
            raise at_step(error, number, len(request.steps)) from None
    return admitted


async def in_batches(steps: Sequence[Item]) -> AsyncIterator[tuple[int, Item]]:
    """Number the steps, and let other clients be served in the course of a long list."""
    for number, step in enumerate(steps):
        if number % _STEPS_AT_A_TIME == _STEPS_AT_A_TIME - 1:
            await asyncio.sleep(0)
        yield number, step


def at_step(error: Error, step: int, steps: int) -> Error:
    """Have an error name its step, if the job has several."""
    if steps < 2:
        return error
    details = error.details | {"step": step}
    return Error(error.reason, f"In step {step} (of {steps}): {error.message}", **details)
