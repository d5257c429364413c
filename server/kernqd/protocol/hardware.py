"""Facts about devices and loaded kernels, as children report them to the daemon."""

from __future__ import annotations

from enum import StrEnum

from msgspec import Struct

from kernqd.protocol.signature import Triple

_GRAIN_BYTES = 64 << 20  # Smaller buffers would waste too much of their last page.


class Form(StrEnum):
    """An intermediate form, named as the package in `kernqd.compiler.ir` that handles it."""

    SPIRV = "spirv"
    PTX = "ptx"


class DeviceInfo(Struct, frozen=True):
    backend: str  # the module in `kernqd.worker.devices`
    index: int  # among that back end's devices
    name: str
    is_gpu: bool
    form: Form
    architecture: str  # what code is built for, such as "sm_90"; empty where the driver decides
    driver: str  # the versions of all that turns `form` into machine code
    memory: int
    max_allocation: int
    compute_units: int
    max_group: int  # work-items in one group
    max_local_size: Triple
    local_memory: int  # the most that one group can have, in bytes
    max_groups: Triple  # the most that a kernel's own ids can count to
    max_box: Triple  # the most groups in one call to the driver
    max_slice_items: int  # the most work-items in one call to the driver
    fp64: bool
    fp16: bool
    page_bytes: int = 0  # allocations of whole pages can be joined end to end; 0 if none can
    integrated: bool = False  # it is a GPU whose memory is the host's
    stoppable: bool = True  # a running kernel can learn that its time is up
    unusable: str = ""  # why kernq cannot use it at all, to follow its name
    unshareable: str = ""  # why only one user at a time can, likewise
    sub_group_sizes: tuple[int, ...] = ()
    cache_bytes: int = 0
    cache_line: int = 0
    build_settings: str = ""  # a digest of what decides the machine code, beside `driver`

    @property
    def id(self) -> str:
        return f"{self.backend}:{self.index}"

    def can_join(self, max_allocation: int) -> bool:
        return 0 < self.page_bytes <= max_allocation

    def grain(self, size: int, max_allocation: int) -> int:
        """Return the parts in which a buffer can leave the device and keep its address, or 0."""
        if not self.can_join(max_allocation):
            return 0
        grain = min(_GRAIN_BYTES, max_allocation) // self.page_bytes * self.page_bytes
        return grain if size >= grain else 0


class KernelLimits(Struct, frozen=True):
    """The limits of one kernel as it was built, with all that the passes added."""

    max_group: int
    group_multiple: int  # groups run best at a multiple of this: the warp or vector width
    local_bytes: int  # local memory taken before any that the launch asks for
    registers: int = 0  # per work-item; 0 where the driver does not tell
    declared_max_group: int = 0  # a bound set in the source, such as `__launch_bounds__`
    sub_group_size: int = 0
    items_per_unit: int = 0  # the most that a compute unit runs at once; 0 if it is one group
