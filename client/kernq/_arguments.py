"""Wrappers that say more about an argument than the array alone can."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from kernq.errors import Error, Reason, invalid
from kernq.session.host import wire_dtype

Size = SupportsIndex | Iterable[SupportsIndex]

_NUMPY_PROTOCOLS = ("__array__", "__array_interface__", "__array_struct__")


@dataclass(frozen=True, eq=False, repr=False)
class Directed:
    array: Any
    _: KW_ONLY
    tiled: bool = False
    halo: int = 0

    sent: ClassVar[bool]
    fetched: ClassVar[bool]

    def __post_init__(self) -> None:
        if not isinstance(self.halo, int | np.integer) or not 0 <= self.halo < 1 << 63:
            raise invalid(f"halo is {self.halo!r}. Give a number of rows.")
        if self.halo and not (self.sent and (self.tiled or hasattr(self.array, "__dask_graph__"))):
            if isinstance(self.array, tuple):
                raise invalid("A halo is for one array, and this is a tuple. Unpack it: (a,) = ...")
            raise invalid("A halo is for an input that is tiled: In(a, tiled=True, halo=rows).")

    def __repr__(self) -> str:
        shape = getattr(self.array, "shape", None)
        inner = type(self.array).__name__ if shape is None else f"{self.array.dtype}{list(shape)}"
        tiling = ", tiled=True" * self.tiled + f", halo={self.halo}" * bool(self.halo)
        return f"{type(self).__name__}({inner}{tiling})"


class In(Directed):
    """An array that is sent, and not written back.

    With `tiled=True` it streams through the device by rows, and the kernel may read `halo` rows
    on each side of its own.
    """

    sent, fetched = True, False


class Out(Directed):
    """An array that starts as zeros on the device, and is written back. It may be `tiled`."""

    sent, fetched = False, True


class InOut(Directed):
    """An array that is sent and written back, as a bare one is, but that may be `tiled`."""

    sent, fetched = True, True


@dataclass(frozen=True, eq=False)
class SomeRows:
    """Stands for a tiled array of `total` rows, of which a part of a launch needs only these."""

    rows: NDArray[Any]
    first: int
    total: int

    def __array__(self, dtype: None = None, copy: None = None) -> NDArray[Any]:
        return self.rows


class Local:
    """Work-group local memory."""

    def __init__(self, shape: Size, dtype: DTypeLike) -> None:
        self.shape, self.dtype = shape_and_dtype(shape, dtype, "Local memory")

    def __repr__(self) -> str:
        return f"Local({self.shape}, {self.dtype})"


def sizes(given: Size, name: str, reason: Reason = Reason.INVALID_ARGUMENT) -> tuple[int, ...]:
    if type(given) is int and 0 <= given < 1 << 63:
        return (given,)
    try:
        if isinstance(given, Iterable) and getattr(given, "shape", None) != ():
            numbers = tuple(map(operator.index, given))
        else:
            numbers = (operator.index(given),)  # type: ignore[arg-type]
    except TypeError:
        message = f"{name} is {given!r}. Give an int or a tuple of ints (// divides to an int)."
        if getattr(given, "size", 0) > 3:
            message = f"{name} is an array. Give its len, or its shape."
        raise Error(reason, message) from None
    if numbers and not 0 <= min(numbers) <= max(numbers) < 1 << 63:
        raise Error(reason, f"{name} is {given!r}. Sizes run from 0 to 2^63 - 1.")
    return numbers


def shape_and_dtype(
    shape: Size, dtype: DTypeLike, subject: str
) -> tuple[tuple[int, ...], np.dtype[Any]]:
    try:
        element = np.dtype(dtype)
    except (TypeError, ValueError):
        order = " The shape comes first, and then the dtype." * isinstance(dtype, int | tuple)
        raise invalid(f"{dtype!r} is not a NumPy dtype.{order}") from None
    return sizes(shape, "shape") + element.shape, wire_dtype(element.base, subject)


def as_array(value: object, subject: str) -> tuple[np.ndarray[Any, Any], bool]:
    """Return a NumPy array for this, and whether writing to it reaches the original."""
    if type(value) is np.ndarray:
        return value, value.flags.writeable
    if isinstance(value, np.ma.MaskedArray):
        raise invalid(f"{subject} is a masked array. Pass .filled(value) or .data.")
    try:
        array = _to_numpy(value)
        # What converts by copying gives other memory each time.
        shared = not array.size or np.may_share_memory(array, _to_numpy(value))
    except Exception as error:
        cure = "\nIf it is on a GPU, copy it to the host." * _speaks_only_dlpack(value)
        raise invalid(f"{subject} cannot be made a NumPy array: {error}{cure}") from error
    return array, bool(shared and array.flags.writeable)


def is_array_like(value: object) -> bool:
    if type(value) is np.ndarray:
        return True
    if isinstance(value, np.generic):
        return False
    protocols = (*_NUMPY_PROTOCOLS, "buffer_info", "__dlpack__")
    buffers = (bytes, bytearray, memoryview)
    return isinstance(value, buffers) or any(hasattr(value, name) for name in protocols)


def _speaks_only_dlpack(value: object) -> bool:
    return hasattr(value, "__dlpack__") and not any(hasattr(value, n) for n in _NUMPY_PROTOCOLS)


def _to_numpy(value: Any) -> np.ndarray[Any, Any]:
    if _speaks_only_dlpack(value):
        return np.from_dlpack(value)
    return np.asarray(memoryview(value) if isinstance(value, bytes) else value)


def converted(value: Any, dtype: np.dtype[Any], subject: str) -> NDArray[Any]:
    """Make Python numbers into this type, if they fit it."""
    try:
        return _exactly(value, dtype)
    except (TypeError, ValueError, OverflowError, FloatingPointError) as error:
        raise invalid(f"{subject}, {value!r:.60}, does not fit {dtype}: {error}.") from None


def _exactly(value: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Only floats may be rounded."""
    is_complex = dtype.kind in "iubf" and np.iscomplexobj(value)
    if is_complex or value is None or isinstance(value, str):
        raise TypeError("it is no such number")
    with np.errstate(over="raise", invalid="raise"):
        array = np.array(value, dtype)
    if dtype.kind in "iub" and not np.array_equal(array, value):
        raise ValueError("it would change")
    if dtype.names and getattr(value, "dtype", None) != dtype:
        as_given = np.array(value, [(name, object, dtype[name].shape) for name in dtype.names])
        for name in dtype.names:
            _exactly(as_given[name].tolist(), dtype[name].base)
    return array
