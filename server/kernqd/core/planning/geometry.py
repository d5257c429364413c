"""Checks a launch's sizes against the device and the kernel as it was built."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import add, floordiv

from kernq.errors import Error, Reason, cannot_run
from kernq.wire.units import counted, show_size
from kernqd.core.planning.groups import choose_local_size, divisors, narrowed, preferred_size
from kernqd.core.planning.request import LaunchRequest, Local
from kernqd.protocol.addresses import ALIGNMENT
from kernqd.protocol.hardware import DeviceInfo, KernelLimits
from kernqd.protocol.plan import Geometry
from kernqd.protocol.signature import INT_IDS, Signature, Triple

_MAX_ITEMS = 1 << 62
_NO_OFFSET = (0, 0, 0)
_LEAVE_IT_OUT = "leave it out and kernq will choose"
_GRID = " If you gave a grid, give global_size in its place."
_FP32_IN_C = "Use float, and write constants as 1.0f: a plain 1.0 is a double."
_FP32_IN_PYTHON = (
    "Pass float32 arrays, and write constants as np.float32(1.0): a plain 1.0 is a float64. So is "
    "an integer that is divided with /, or mixed with a float, unless it is made np.float32(i)."
)


def check_supported(kernel: Signature) -> None:
    """Raise `UNSUPPORTED` if this kernel can run nowhere. That comes before any other refusal."""
    if kernel.unsupported:
        raise cannot_run(kernel.name, kernel.unsupported)


def check_features(kernel: Signature, device: DeviceInfo) -> None:
    """Raise `UNSUPPORTED` if this kernel cannot run on this device, whatever the launch."""
    check_supported(kernel)
    if kernel.needs_fp64 and not device.fp64:
        feature, advice = "fp64", _FP32_IN_PYTHON if kernel.is_python else _FP32_IN_C
    elif kernel.needs_fp16 and not device.fp16:
        feature, advice = "fp16", "Compute in float, or choose another device."
    else:
        return
    raise Error(
        Reason.UNSUPPORTED,
        f"Kernel '{kernel.name}' uses {feature}, which {device.name} lacks.\n{advice}",
        kernel=kernel.name,
        feature=feature,
    )


@dataclass(frozen=True, slots=True)
class Planner:
    """Plans the launches of one built kernel."""

    kernel: Signature
    limits: KernelLimits
    device: DeviceInfo
    unsliceable: str = ""  # why its module was built without the slicing pass

    def plan(self, launch: LaunchRequest) -> tuple[Geometry, list[str]]:
        """Return the geometry and notes for the report, or raise `INVALID_LAUNCH`."""
        dimensions = len(launch.global_size)
        self._check_shape(launch)
        global_size = self._triple(launch.global_size)
        offset = self._offset(launch)
        local_arrays = [a.layout for a in launch.arguments if isinstance(a, Local)]
        asked_bytes = launch.shared_bytes + sum(_aligned(layout.size) for layout in local_arrays)
        self._check_local_memory(asked_bytes)

        notes = [*self._check_int_ids(global_size, offset), *self._doubts(launch)]
        cut_for = launch.part.local_size if launch.part else ()
        asked = launch.local_size or (cut_for if self.kernel.uses_groups else ())
        if asked or self.kernel.required_group:
            given = self._triple(asked) if asked else None
            local_size = given or self.kernel.required_group or (1, 1, 1)
            self._check_group(local_size, dimensions)
            self._check_divides(global_size, local_size, dimensions)
        else:
            local_size = self._choose(global_size, [layout.count for layout in local_arrays])
            if not self.kernel.has_global_ids:
                local_size = narrowed(local_size, offset, global_size, self._may_pad)
            if cut_for:  # A group must not reach across a cut.
                x, y, z = (n * (a == dimensions - 1) for a, n in enumerate(self._triple(cut_for)))
                local_size = narrowed(local_size, (x, y, z), global_size, pad=True)
            if asked_bytes or self.kernel.local_bytes:
                notes.append(
                    f"Kernel '{self.kernel.name}' uses local memory, and kernq chose local_size "
                    f"{self._show(local_size, dimensions)}. Give one if it counts on a size."
                )
        (gx, gy, gz), (lx, ly, lz) = global_size, local_size
        groups = (-(-gx // lx), -(-gy // ly), -(-gz // lz))
        blocks = _NO_OFFSET
        if not self.kernel.has_global_ids:
            offset, blocks = _NO_OFFSET, self._in_blocks(offset, local_size)
        self._check_counts(groups, blocks, dimensions)

        why_whole = "split=False was given" if launch.whole else self._unsplittable
        if why_whole:
            self._check_fits_whole(groups, local_size, why_whole)
            notes.append(f"Kernel '{self.kernel.name}' ran whole, because {why_whole}.")
        count, is_deliberate = math.prod(groups), self.kernel.single_task or gx * gy * gz == 1
        if 0 < 2 * count <= self.device.compute_units and not is_deliberate:
            notes.append(
                f"Kernel '{self.kernel.name}' ran as {counted(count, 'work-group')}, which left "
                f"most of the device idle: {self.device.name} has {self.device.compute_units} "
                "compute units, and a group runs on one. Use more groups to go faster."
            )
        geometry = Geometry(
            global_size,
            local_size,
            groups,
            dimensions,
            launch.shared_bytes,
            bool(why_whole),
            offset,
            blocks,
        )
        return geometry, notes

    @property
    def _max_group(self) -> int:
        return min(self.limits.max_group, self.device.max_group)

    @property
    def _unsplittable(self) -> str:
        return self.kernel.unsplittable or self.unsliceable

    @property
    def _may_pad(self) -> bool:
        return not self.kernel.uses_groups and not self._unsplittable

    def _refuse(self, message: str, **details: object) -> Error:
        return Error(Reason.INVALID_LAUNCH, message, kernel=self.kernel.name, **details)

    def _check_shape(self, launch: LaunchRequest) -> None:
        sizes, local = launch.global_size, launch.local_size
        if not 1 <= len(sizes) <= 3:
            raise self._refuse(f"global_size has {len(sizes)} dimensions. Give one, two or three.")
        if self.kernel.dimensions not in (0, len(sizes)):
            raise self._refuse(
                f"Kernel '{self.kernel.name}' is declared for "
                f"{counted(self.kernel.dimensions, 'dimension')}, and global_size has {len(sizes)}."
                f"\nGive that many sizes, or declare it as nd_range_kernel<{len(sizes)}>."
            )
        if local and len(local) != len(sizes):
            raise self._refuse(
                f"local_size {local} and global_size {sizes} differ in their number of "
                f"dimensions.\nGive as many, or {_LEAVE_IT_OUT}."
            )
        if 0 in local:
            raise self._refuse(f"local_size {local} has a zero. Mend it, or {_LEAVE_IT_OUT}.")
        if math.prod(sizes) > _MAX_ITEMS or max(sizes) > _MAX_ITEMS:
            raise self._refuse(f"global_size {sizes} has more than 2^62 work-items.")
        if launch.shared_bytes and self.device.backend != "cuda":
            raise self._refuse(
                "shared_bytes is for CUDA kernels. Give this one a parameter in local memory, and "
                "pass kernq.Local(shape, dtype) for it."
            )
        if self.kernel.needs_shared_bytes and not launch.shared_bytes and all(sizes):
            raise self._refuse(
                f"Kernel '{self.kernel.name}' uses an extern __shared__ array, and the launch "
                "gives it no room.\nGive shared_bytes: the array's size for one block, which is "
                "the third number in <<<grid, block, bytes>>>."
            )

    def _doubts(self, launch: LaunchRequest) -> Iterator[str]:
        """Yield notes on what may be meant, but is more often a slip."""
        kernel, items = self.kernel, math.prod(launch.global_size)
        if kernel.single_task and items > 1:
            yield (
                f"Kernel '{kernel.name}' is a single_task_kernel, and ran {items:,} times: once "
                "for each work-item. To run it once, give global_size=1."
            )
        if kernel.may_need_shared_bytes and not launch.shared_bytes and items:
            yield (
                f"Kernel '{kernel.name}' has an extern __shared__ array, and the launch gave it "
                "no room. If it used the array its results may be wrong: give shared_bytes."
            )

    def _offset(self, launch: LaunchRequest) -> Triple:
        """Check the global offset. It is the slicing pass that makes a kernel see one."""
        offset, sizes = launch.global_offset, launch.global_size
        if not any(offset):
            return _NO_OFFSET
        if len(offset) != len(sizes):
            raise self._refuse(
                f"global_offset {offset} and global_size {sizes} differ in their number of "
                "dimensions.\nGive as many, with 0 where ids start at 0."
            )
        if max(map(add, offset, sizes)) > _MAX_ITEMS:
            raise self._refuse(f"global_offset {offset} and global_size {sizes} pass id 2^62.")
        # Barriers across a grid or a cluster go by the blocks' true numbers.
        if why := self.unsliceable if self.kernel.has_global_ids else self._unsplittable:
            raise Error(
                Reason.UNSUPPORTED,
                f"Kernel '{self.kernel.name}' cannot take a global_offset, because {why}.\n"
                "Pass the offset as an argument, and add it in the kernel.",
                kernel=self.kernel.name,
            )
        return self._triple(offset, rest=0)

    def _check_int_ids(self, global_size: Triple, offset: Triple) -> list[str]:
        """Where ids pass what the compiler assumed, refuse an offset, and note a large range."""
        last = max(math.prod(global_size), *map(add, offset, global_size)) - 1
        if not self.kernel.assumes_int_ids or last < INT_IDS:
            return []
        message = (
            f"Kernel '{self.kernel.name}' was compiled for ids below 2^31, and this launch's reach "
            f"{last:,}, so its results may be wrong.\nCompile it with "
            "-fno-sycl-id-queries-fit-in-int, or send its source."
        )
        if any(offset):
            raise self._refuse(message, limit=INT_IDS)
        return [message]

    def _in_blocks(self, offset: Triple, local_size: Triple) -> Triple:
        """Turn an offset into what is added to `blockIdx`, for a kernel without global ids."""
        for axis, (first, width) in enumerate(zip(offset, local_size, strict=True)):
            if rest := first % width:
                nearest = [first - rest, first - rest + width]
                raise self._refuse(
                    f"CUDA has no global ids, so global_offset shifts blockIdx, and {first} is not "
                    f"a multiple of the block's {width} in dimension {axis}.\n"
                    f"The nearest offsets that are: {_either(nearest)}. Or use a block that "
                    "divides it, or pass the offset as an argument.",
                    dimension=axis,
                    global_offsets=nearest,
                )
        x, y, z = map(floordiv, offset, local_size)
        return x, y, z

    def _check_local_memory(self, asked: int) -> None:
        own, limit = self.limits.local_bytes, self.device.local_memory
        if own + asked > limit:
            raise self._refuse(
                f"Kernel '{self.kernel.name}' needs {show_size(own + asked)} of local memory for "
                f"each group, and {self.device.name} has {show_size(limit)}.\n"
                f"The kernel itself takes {own:,} bytes and the launch asks for {asked:,}. "
                + (f"Ask for at most {limit - own:,}." if own <= limit else "Declare less."),
                needed=own + asked,
                limit=limit,
            )

    def _choose(self, global_size: Triple, local_lengths: Sequence[int]) -> Triple:
        items = math.prod(global_size)
        if items == 0:
            return (1, 1, 1)
        multiple = max(1, self.limits.group_multiple)
        return choose_local_size(
            global_size,
            self.device,
            target=preferred_size(self.device, items, multiple, self.kernel.has_loops),
            # A local array is most often indexed by the local id.
            limit=min([self._max_group, *(n for n in local_lengths if n > 1)]),
            multiple=multiple,
            pad=self._may_pad,
        )

    def _check_group(self, local_size: Triple, dimensions: int) -> None:
        name, shown = self.kernel.name, self._show(local_size, dimensions)
        required = self.kernel.required_group
        if required and local_size != required:
            needed = max([dimensions, *(axis + 1 for axis in range(3) if required[axis] > 1)])
            raise self._refuse(
                f"local_size {shown} does not suit kernel '{name}', which requires "
                f"{self._show(required, needed)}.\nUse that, or {_LEAVE_IT_OUT}.",
                required=in_own_order(self.kernel, required, needed),
            )
        if math.prod(local_size) > (most := self._max_group):
            fitting = self._show(_halved(local_size, most), dimensions) if dimensions > 1 else most
            is_cuda = self.device.backend == "cuda" and not self.kernel.slowest_first
            raise self._refuse(
                f"local_size {shown} is too large for kernel '{name}' on {self.device.name}.\n"
                f"{self._why_limited()} at most {most} fit in a group.\n"
                + (
                    "Lower the size that the kernel requires."
                    if required
                    else f"Use local_size={fitting} or less, or {_LEAVE_IT_OUT}.{_GRID * is_cuda}"
                ),
                local_size=in_own_order(self.kernel, local_size, dimensions),
                max_local_size=most,
                registers=self.limits.registers,
            )
        for axis, widest in enumerate(self.device.max_local_size):
            if local_size[axis] > widest:
                dimension = self._dimension(axis, dimensions)
                raise self._refuse(
                    f"local_size {shown} is too large in dimension {dimension}, where "
                    f"{self.device.name} allows {widest}.\nUse less there, or {_LEAVE_IT_OUT}.",
                    dimension=dimension,
                    max_local_size=widest,
                )

    def _why_limited(self) -> str:
        if self.limits.max_group >= self.device.max_group:
            return "On this device"
        if self.limits.max_group == self.limits.declared_max_group:
            return "Its source declares that"
        if self.limits.registers:
            return f"It uses {self.limits.registers} registers per work-item, so"
        return "With the registers and local memory that it uses,"

    def _check_divides(self, global_size: Triple, local_size: Triple, dimensions: int) -> None:
        axis = next((a for a in range(3) if global_size[a] % local_size[a]), None)
        if axis is None:
            return
        size, width = global_size[axis], local_size[axis]
        below = size - size % width
        globals_ = [n for n in (below, below + width) if n]
        room = self._max_group * width // math.prod(local_size)
        fitting = divisors(size, min(room, self.device.max_local_size[axis]))
        locals_ = [d for d in fitting if d < width][-1:] + [d for d in fitting if d > width][:1]
        if self.kernel.required_group:
            locals_ = []
        dimension = self._dimension(axis, dimensions)
        where = f" in dimension {dimension}" if dimensions > 1 or axis else ""
        raise self._refuse(
            f"global_size {self._show(global_size, dimensions)} is not a multiple of local_size "
            f"{self._show(local_size, max(dimensions, axis + 1))}{where}.\n"
            f"The nearest global sizes that are: {_either(globals_)}. "
            "If you round up, have the kernel skip the extra work-items."
            + (
                f"\nThe nearest local sizes that divide {size}: {_either(locals_)}. "
                f"Or {_LEAVE_IT_OUT}."
                if locals_
                else ""
            ),
            dimension=dimension,
            global_sizes=globals_,
            local_sizes=locals_,
        )

    def _check_counts(self, groups: Triple, skipped: Triple, dimensions: int) -> None:
        for axis, most in enumerate(self.device.max_groups):
            if skipped[axis] + groups[axis] > most:
                dimension = self._dimension(axis, dimensions)
                after = f", after the {skipped[axis]:,} of global_offset" if skipped[axis] else ""
                raise self._refuse(
                    f"The launch has {groups[axis]:,} groups in dimension {dimension}{after}, and "
                    f"a kernel on {self.device.name} can count to {most:,} there.\n"
                    "Use larger groups, or spread the range over the dimensions differently.",
                    dimension=dimension,
                    groups=groups[axis],
                    limit=most,
                )

    def _check_fits_whole(self, groups: Triple, local_size: Triple, why: str) -> None:
        items, device = math.prod(groups) * math.prod(local_size), self.device
        too_wide = any(n > most for n, most in zip(groups, device.max_box, strict=True))
        if too_wide or items > device.max_slice_items:
            raise self._refuse(
                f"{items:,} work-items in {groups} groups are more than {device.name} takes in "
                f"one piece, and kernel '{self.kernel.name}' must run whole, because {why}.\n"
                "Use a smaller range, or let it be split.",
                limit=device.max_slice_items,
            )

    def _triple(self, sizes: Sequence[int], rest: int = 1) -> Triple:
        x, y, z = (*(sizes[::-1] if self.kernel.slowest_first else sizes), rest, rest)[:3]
        return x, y, z

    def _dimension(self, axis: int, dimensions: int) -> int:
        return abs(dimensions - 1 - axis) if self.kernel.slowest_first else axis

    def _show(self, sizes: Triple, dimensions: int) -> str:
        return str(sizes[0] if dimensions == 1 else in_own_order(self.kernel, sizes, dimensions))


def in_own_order(kernel: Signature, xyz: Triple, dimensions: int) -> tuple[int, ...]:
    """Write a size or a position as the kernel's language does."""
    return xyz[:dimensions][::-1] if kernel.slowest_first else xyz[:dimensions]


def _halved(sizes: Triple, most: int) -> Triple:
    """Halve the longest side until the group fits."""
    sides = list(sizes)
    while math.prod(sides) > max(most, 1):
        sides[sides.index(max(sides))] //= 2
    x, y, z = sides
    return x, y, z


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def _either(numbers: Sequence[int]) -> str:
    return " and ".join(map(str, numbers))
