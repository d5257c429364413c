"""Words for a pointer that a kernel cannot follow."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from kernq.errors import Error, Reason
from kernq.exec.memory import Allocation, Heap, Kind
from kernq.exec.peer import Peer
from kernq.wire.units import counted

USE_USM = "Kernels reach only USM. Allocate it with malloc_shared, or copy it to malloc_device."
_NEAR = 1 << 26
_MAKERS = {Kind.DEVICE: "malloc_device", Kind.SHARED: "malloc_shared", Kind.HOST: "malloc_host"}


def whereabouts(region: str) -> str:
    return f"to the program's {region}" if region else "to no memory that the program has"


def explained(error: Error, actions: Iterable[Any], heap: Heap, peer: Peer, stray: int) -> Error:
    """Add what only this side knows to the daemon's account of a kernel that strayed or crashed."""
    name = error.details.get("kernel")
    rows = [action for action in actions if hasattr(action, "launches_of")]
    launches = [launch for row in rows for launch in row.launches_of(name)]
    if error.reason is Reason.OUT_OF_BOUNDS and (address := error.details.get("address")):
        attempt = error.message.partition(" through the pointer")[0]
        return Error(error.reason, attempt + _stray(address, launches, heap, peer))
    crashed = error.reason is Reason.KERNEL_FAULT and "assertion" not in error.details
    if crashed and stray and not all(launch.kernel.direct for launch in launches):
        where = whereabouts(peer.region_of(stray))
        suspect = f"The device has been given {stray:#x}, a pointer {where}."
        return Error(error.reason, f"{error.message}\n{suspect}\n{USE_USM}")
    return error


def _stray(address: int, launches: list[Any], heap: Heap, peer: Peer) -> str:
    named = {a: f"argument {label}" for launch in launches for a, label in launch.labelled()}

    def distance(allocation: Allocation) -> int:
        return max(allocation.address - address, address - allocation.address - allocation.size)

    region = peer.region_of(address)
    nearest = min([*named, *heap.usm()], key=distance, default=None)
    if nearest and distance(nearest) < _NEAR and region not in ("stack", "heap"):
        return (
            f" at offset {address - nearest.address:,} of {named.get(nearest) or _name(nearest)}, "
            f"which has {counted(nearest.size, 'byte')}.\n"
            "Check the index, and that the range is no larger than the kernel expects."
        )
    if region:
        return f" through {address:#x}, a pointer {whereabouts(region)}.\n{USE_USM}"
    return f" through {address:#x}, which is in no allocation.\nIt is null, freed or never set."


def _name(allocation: Allocation) -> str:
    return f"the memory from {_MAKERS[allocation.kind]} at {allocation.address:#x}"
