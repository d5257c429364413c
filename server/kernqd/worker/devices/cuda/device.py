"""Finds GPUs and opens them."""

from __future__ import annotations

from cuda.bindings import driver as cu

from kernq.errors import Error, Reason
from kernqd.protocol.hardware import DeviceInfo, Form
from kernqd.protocol.signature import Triple
from kernqd.worker.devices.cuda.driver import checked, finish
from kernqd.worker.devices.cuda.joined import Joined, page_bytes
from kernqd.worker.devices.cuda.launch import Lanes
from kernqd.worker.devices.cuda.memory import Allocation, Heap
from kernqd.worker.devices.cuda.module import CudaModule
from kernqd.worker.devices.cuda.toolkit import assembler_version, can_assemble

_OLDEST_DRIVER = 13000  # machine code from a 13.x assembler needs a 13.x driver
# When this buffer is full, lines are overwritten unseen. So it should hold more of them than a job
# may print: the daemon then makes the cut, and notes it.
_PRINTF_BYTES = 64 << 20
_ANY_PROCESS = "As root, run: nvidia-smi -c DEFAULT"


def discover() -> list[DeviceInfo]:
    _start_driver()
    version = checked(cu.cuDriverGetVersion(), Reason.UNAVAILABLE)
    driver = f"CUDA {version // 1000}.{version % 1000 // 10}"
    if version < _OLDEST_DRIVER:
        raise Error(
            Reason.UNAVAILABLE,
            f"The NVIDIA driver supports {driver}, and kernq needs CUDA 13. Install 580 or later.",
        )
    try:
        driver += f", {assembler_version()}"
    except RuntimeError as error:
        message = f"NVIDIA's assembler, nvJitLink, cannot be loaded: {error}\nInstall kernq[cuda]."
        raise Error(Reason.UNAVAILABLE, message) from error
    count = checked(cu.cuDeviceGetCount(), Reason.UNAVAILABLE)
    # The driver numbers devices fastest first, unless the operator has asked for another order.
    return [_describe(index, driver) for index in range(count)]


class CudaDevice:
    def __init__(self, info: DeviceInfo) -> None:
        _start_driver()
        self._info = info
        device = checked(cu.cuDeviceGet(info.index), Reason.UNAVAILABLE)
        # By default a wait spins, and every worker with a long job would burn a core.
        flags = cu.CUctx_flags.CU_CTX_SCHED_BLOCKING_SYNC
        checked(cu.cuDevicePrimaryCtxSetFlags(device, flags), Reason.UNAVAILABLE)
        self._context = checked(cu.cuDevicePrimaryCtxRetain(device), Reason.UNAVAILABLE)
        checked(cu.cuCtxSetCurrent(self._context))
        self._heap = Heap(device, self._context)
        self._lanes = Lanes()
        self._prints = False

    def allocate(self, size: int) -> Allocation:
        return self._heap.allocate(size)

    def allocate_joined(self, size: int, part: int) -> Joined:
        return Joined(self._heap, self._info.index, size, part, self._info.page_bytes)

    def load(self, image: bytes, sliceable: bool) -> CudaModule:
        if not self._prints and b"vprintf" in image:
            self._prints = True
            # The driver may refuse, if an assert has needed the buffer. Then its own size must do.
            cu.cuCtxSetCurrent(self._context)
            cu.cuCtxSetLimit(cu.CUlimit.CU_LIMIT_PRINTF_FIFO_SIZE, _PRINTF_BYTES)
        return CudaModule(self._info, self._heap, self._lanes, image, sliceable)

    def share(self, memory: memoryview) -> None:
        self._heap.pins.offer(memory)

    def unshare(self, memory: memoryview) -> None:
        self._heap.pins.withdraw(memory)

    def drain(self) -> None:
        finish(self._lanes.in_order.stream)


def _start_driver() -> None:
    try:
        result = cu.cuInit(0)
    except RuntimeError as error:  # how the bindings say that libcuda is missing
        message = "There is no NVIDIA GPU to use: no NVIDIA driver is installed."
        raise Error(Reason.UNAVAILABLE, message) from error
    try:
        checked(result)
    except Error as error:
        message = f"There is no NVIDIA GPU to use. {error.message}"
        raise Error(Reason.UNAVAILABLE, message, **error.details) from None


def _describe(index: int, driver: str) -> DeviceInfo:
    device = checked(cu.cuDeviceGet(index), Reason.UNAVAILABLE)

    def get(name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(cu.cuDeviceGetAttribute(attribute, device), Reason.UNAVAILABLE))

    def triple(name: str) -> Triple:
        return get(f"{name}_X"), get(f"{name}_Y"), get(f"{name}_Z")

    name = checked(cu.cuDeviceGetName(256, device), Reason.UNAVAILABLE)
    memory = int(checked(cu.cuDeviceTotalMem(device), Reason.UNAVAILABLE))
    architecture = f"sm_{get('COMPUTE_CAPABILITY_MAJOR')}{get('COMPUTE_CAPABILITY_MINOR')}"
    mode, unusable, unshareable = get("COMPUTE_MODE"), "", ""
    if not can_assemble(architecture):
        unusable = (
            f"is {architecture}, for which {assembler_version()} cannot build.\nkernq needs "
            "sm_75 (Turing) or later. For a card that is newer than that, upgrade kernq[cuda]."
        )
    elif mode == cu.CUcomputemode.CU_COMPUTEMODE_PROHIBITED:
        unusable = f"is in the compute mode that prohibits all work.\n{_ANY_PROCESS}"
    elif mode == cu.CUcomputemode.CU_COMPUTEMODE_EXCLUSIVE_PROCESS:
        unshareable = f"is in exclusive-process mode, so it serves one user only.\n{_ANY_PROCESS}"
    return DeviceInfo(
        backend="cuda",
        index=index,
        name=name.partition(b"\0")[0].decode().strip(),
        is_gpu=True,
        form=Form.PTX,
        architecture=architecture,
        driver=driver,
        memory=memory,
        max_allocation=memory,
        compute_units=get("MULTIPROCESSOR_COUNT"),
        max_group=get("MAX_THREADS_PER_BLOCK"),
        max_local_size=triple("MAX_BLOCK_DIM"),
        local_memory=get("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        # Slicing could count further, but NVVM optimises on the range that ids have in hardware.
        max_groups=triple("MAX_GRID_DIM"),
        max_box=triple("MAX_GRID_DIM"),
        max_slice_items=1 << 62,  # only the grid's dimensions bound a launch
        fp64=True,
        fp16=True,
        cache_bytes=get("L2_CACHE_SIZE"),
        cache_line=128,
        sub_group_sizes=(32,),
        page_bytes=page_bytes(device),
        integrated=bool(get("INTEGRATED")),
        unusable=unusable,
        unshareable=unshareable,
    )
