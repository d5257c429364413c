"""Launches through dpctl's C interface, with arguments that are laid out once.

Its Python one works out the type of each argument at every launch, which adds half to a small one.

SYCL's last dimension is SPIR-V's x, so dpctl gets ranges in the reverse of kernq's order.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kernq.errors import Error, Reason
from kernqd.worker.devices.interface import LocalMemory
from kernqd.worker.devices.sycl.discovery import runtime

# These are from DPCTLKernelArgType, and the first are its unsigned integers by their sizes.
_WORDS = {1: 1, 2: 3, 4: 5, 8: 7}
_POINTER, _LOCAL_ACCESSOR, _RAW = 10, 11, 13
_COMPLETE = 3  # DPCTL_COMPLETE
_WORD_BYTES = 8

_Range = ctypes.c_size_t * 3


class Reference(ctypes.c_void_p):
    """Points to an object of dpctl's. Being a subclass, it is not made a plain int on return."""


class Pointer(NamedTuple):
    address: int
    allocation: Any  # keeps the memory alive


Value = bytes | Pointer | LocalMemory


class _LocalAccessor(ctypes.Structure):
    _fields_ = (("ndim", ctypes.c_size_t), ("type", ctypes.c_int), ("extents", _Range))


@functools.cache
def api() -> ctypes.CDLL:
    library = ctypes.CDLL(str(Path(runtime().__file__).with_name("libDPCTLSyclInterface.so")))
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    library.DPCTLQueue_Memcpy.argtypes = [pointer, pointer, pointer, size]
    library.DPCTLQueue_Memset.argtypes = [pointer, pointer, ctypes.c_uint8, size]
    for name in ("Memcpy", "Memset", "SubmitNDRange"):
        getattr(library, f"DPCTLQueue_{name}").restype = Reference
    return library


def finish(event: Reference) -> bool:
    """Wait for an event and free it, and tell whether its work was done."""
    library = api()
    library.DPCTLEvent_Wait(event)  # It swallows errors, so the status must tell.
    status = library.DPCTLEvent_GetCommandExecutionStatus(event)
    library.DPCTLEvent_Delete(event)
    return bool(status == _COMPLETE)


class Call:
    """One call to the driver, which may be made again and again."""

    def __init__(
        self, queue: Any, kernel: Any, values: Sequence[Value], items: list[int], group: list[int]
    ) -> None:
        """The ranges are in SYCL's order, with the fastest dimension last."""
        count = len(values)
        self.items, self.group = items, group
        self._held: list[object] = [*values, queue, kernel]
        self._words = words = (ctypes.c_uint64 * count)()
        self._bytes = memoryview(words).cast("B")
        self._addresses, kinds = (ctypes.c_void_p * count)(), (ctypes.c_int * count)()
        for position, value in enumerate(values):
            if isinstance(value, Pointer):
                kinds[position], self._addresses[position] = _POINTER, value.address
            elif isinstance(value, LocalMemory):
                local = self._held[position] = _LocalAccessor(1, _WORDS[1], (max(value.size, 1),))
                kinds[position], self._addresses[position] = (
                    _LOCAL_ACCESSOR,
                    ctypes.addressof(local),
                )
            else:
                kinds[position] = _WORDS.get(len(value), _RAW)
                self._addresses[position] = ctypes.addressof(words) + _WORD_BYTES * position
                self.change(((position, value),))
        self._submit = functools.partial(
            api().DPCTLQueue_SubmitNDRange,
            Reference(kernel.addressof_ref()),
            Reference(queue.addressof_ref()),
            self._addresses,
            kinds,
            ctypes.c_size_t(count),
            _Range(*items),
            _Range(*group),
            ctypes.c_size_t(len(items)),
            None,
            ctypes.c_size_t(0),
        )

    def change(self, changes: Iterable[tuple[int, bytes]]) -> None:
        """Give some arguments that go by value new values of the same sizes."""
        for position, value in changes:
            if (size := len(value)) in _WORDS:
                start = _WORD_BYTES * position
                self._bytes[start : start + size] = value
            else:
                raw = self._held[position] = _raw(value)
                self._addresses[position] = raw._ref

    def submit(self) -> Reference:
        """Return its event, for `finish`."""
        event: Reference = self._submit()
        if not event:
            raise Error(
                Reason.INVALID_LAUNCH,
                f"The driver refused {self.items[::-1]} work-items in groups of "
                f"{self.group[::-1]}, and gives no cause. Try a smaller local_size, or less "
                "local or private memory.",
            )
        return event


@functools.lru_cache(maxsize=64)
def _raw(value: bytes) -> Any:
    return runtime().RawKernelArg(value)
