"""The driver's results as values or as errors in words, and its streams."""

from __future__ import annotations

import time
from typing import Any

from cuda.bindings import driver as cu

from kernq.errors import Error, Reason

_SUCCESS = cu.CUresult.CUDA_SUCCESS
_NOT_READY = cu.CUresult.CUDA_ERROR_NOT_READY

# Waking from a sleep in the driver costs more than a small job takes, so a wait begins by polling.
_POLL_SECONDS = 0.002
_NAP_SECONDS, _EARLY = 0.0005, 0.0015

_CHECK_INDICES = "Check its indices against the sizes of its arrays."
_FAULTS = {
    "ILLEGAL_ADDRESS": (
        f"The kernel read or wrote an illegal address. {_CHECK_INDICES} "
        "Deep recursion ends so too, by overflowing the stack."
    ),
    "MISALIGNED_ADDRESS": (
        "The kernel used a misaligned address. A value must lie at a multiple of its own size, "
        "so check pointer casts, above all to vector types."
    ),
    "INVALID_ADDRESS_SPACE": (
        "The kernel used an address in the wrong kind of memory, such as an atomic operation on "
        "a thread's own variable. Check where its pointers point."
    ),
    "HARDWARE_STACK_ERROR": (
        "The kernel overflowed or damaged its stack. Look for deep recursion, and for writes "
        "beyond the end of a local array."
    ),
    "INVALID_PC": "The kernel jumped to an invalid address. Check its function pointers.",
    "ASSERT": "An assert in the kernel failed.",
    "ILLEGAL_INSTRUCTION": (
        "The kernel ran an illegal instruction. Look for a trap, or a misused barrier or warp mask."
    ),
    "LAUNCH_FAILED": (
        "The kernel stopped at a trap, or accessed shared or local memory out of range. "
        f"{_CHECK_INDICES}"
    ),
    "LAUNCH_TIMEOUT": (
        "The driver ended the kernel, because this GPU also drives a display and the kernel held "
        "it too long. Give each block less work."
    ),
}
_REFUSALS = {
    "OUT_OF_MEMORY": (
        Reason.MEMORY_LIMIT,
        "The GPU is out of memory. Free some buffers, use smaller arrays, also inside the "
        "kernel, or try again later.",
    ),
    "LAUNCH_OUT_OF_RESOURCES": (
        Reason.INVALID_LAUNCH,
        "A block of this size needs more registers or shared memory than the GPU has. "
        "Use a smaller block.",
    ),
    "INVALID_CLUSTER_SIZE": (
        Reason.INVALID_LAUNCH,
        "The grid does not suit the kernel's clusters. In each dimension, make the number of "
        "blocks a multiple of the cluster's size.",
    ),
    "DEVICE_UNAVAILABLE": (
        Reason.UNAVAILABLE,
        "The GPU's compute mode admits one process, and another has it: see nvidia-smi -c.",
    ),
    "NO_BINARY_FOR_GPU": (Reason.UNSUPPORTED, "The kernel was built for another kind of GPU."),
}
_UNFORESEEN = {
    Reason.INVALID_LAUNCH: (
        "The NVIDIA driver refused the launch",
        "Try a smaller block, less shared memory, or smaller arrays inside the kernel.",
    ),
    Reason.UNSUPPORTED: (
        "The NVIDIA driver would not load the kernel",
        "Make its global variables smaller, or ask the admin to run kernqd doctor.",
    ),
    Reason.KERNEL_FAULT: (
        "The NVIDIA driver failed",
        "Try again, and if it fails again ask the admin to run kernqd doctor.",
    ),
}


def checked(result: tuple[Any, ...], otherwise: Reason = Reason.KERNEL_FAULT) -> Any:
    """Return a driver call's value, or raise what its status means.

    `otherwise` is the reason for a status that has no meaning of its own here. The default
    assumes the worst, which is that the context is lost.
    """
    if result[0] == _SUCCESS:
        return result[-1]
    name = result[0].name.removeprefix("CUDA_ERROR_")
    if name in _FAULTS:
        raise Error(Reason.KERNEL_FAULT, _FAULTS[name], driver_status=name)
    if name in _REFUSALS:
        raise Error(*_REFUSALS[name], driver_status=name)
    text = cu.cuGetErrorString(result[0])[1]
    cause = text.decode() if text else name.replace("_", " ").lower()
    meaning, cure = _UNFORESEEN.get(otherwise, _UNFORESEEN[Reason.KERNEL_FAULT])
    raise Error(otherwise, f'{meaning}, saying only "{cause}".\n{cure}', driver_status=name)


def new_stream(urgent: bool = False) -> Any:
    """Make a stream that waits for no other. An urgent one's blocks go ahead of those queued."""
    priority = checked(cu.cuCtxGetStreamPriorityRange()) if urgent else 0
    return checked(
        cu.cuStreamCreateWithPriority(cu.CUstream_flags.CU_STREAM_NON_BLOCKING, priority)
    )


def finish(stream: Any, due: float | None = None) -> None:
    """Wait for all that is queued. This also makes the driver write out what kernels printed.

    The driver wakes a thread late. So where the end is `due` at a known time, it naps until then.
    """
    while due and time.monotonic() < due - _EARLY and cu.cuStreamQuery(stream)[0] == _NOT_READY:
        time.sleep(_NAP_SECONDS)
    give_up = time.monotonic() + _POLL_SECONDS + (2 * _EARLY if due else 0)
    while cu.cuStreamQuery(stream)[0] == _NOT_READY and time.monotonic() < give_up:
        pass
    checked(cu.cuStreamSynchronize(stream))
