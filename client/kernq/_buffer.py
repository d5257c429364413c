"""Memory that stays on the device."""

from __future__ import annotations

import math
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from kernq._arguments import Size, as_array, converted, shape_and_dtype
from kernq._job import start_job
from kernq._memory import Allocation, DeviceArray, shape_and_type
from kernq._records import BufferInfo
from kernq._steps import Copy, Fill
from kernq.errors import invalid
from kernq.session.follower import warn_of_doubt
from kernq.session.host import UNWRITABLE, HostArray, overlaps_itself
from kernq.session.session import Session
from kernq.session.transfer import Span
from kernq.v1.buffer_pb2 import CreateBufferRequest, ListBuffersRequest

_NUMBERS = (list, tuple, int, float, complex)
_READ_IT = "Its values are on the device: use buffer.item() or buffer.read()."


def zeros(session: Session, shape: Size, dtype: DTypeLike) -> Buffer:
    axes, element = shape_and_dtype(shape, dtype, "The buffer")
    return Buffer(Allocation.create(session, axes, element), axes, element)


def to_device(session: Session, array: ArrayLike) -> Buffer:
    data, _ = as_array(array, "The array")
    axes, element = shape_and_dtype(data.shape, data.dtype, "The buffer")
    request = CreateBufferRequest(uninitialized=True)
    buffer = Buffer(Allocation.create(session, axes, element, request), axes, element)
    buffer.write(data)
    return buffer


def open_kept(session: Session, name: str) -> Buffer:
    allocation = Allocation.open(session, _name(name))
    assert allocation.kept
    return Buffer(allocation, *shape_and_type(allocation.kept))


def list_kept(session: Session) -> list[BufferInfo]:
    def info(kept: Any) -> BufferInfo:
        shape, dtype = shape_and_type(kept)
        told = {name: getattr(kept, name) for name in ("name", "device", "saved", "state")}
        return BufferInfo(
            shape=shape, dtype=dtype, nbytes=math.prod(shape) * dtype.itemsize, **told
        )

    return list(map(info, session.call("ListBuffers", ListBuffersRequest()).buffers))


def _name(name: object) -> str:
    if not isinstance(name, str) or not name.isprintable():
        raise invalid(f"{name!r} cannot be a buffer's name. Give some printable text.")
    return name


class Buffer(DeviceArray):
    """An array on the device, made by `Client.to_device` or `Client.zeros`.

    `buffer[a:b]`, `view` and `reshape` share its memory, and do all that it does.
    Reads and writes wait for the jobs and commands that were given earlier and use it.
    """

    @property
    def device(self) -> str:
        return self._allocation.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def read(self, out: NDArray[Any] | None = None, *, wait: bool = True) -> NDArray[Any]:
        """Return the contents, in a new array or in `out`.

        Unless it is to `wait` for earlier jobs, they are as between two slices of the running one.
        """
        out, target = self._target(out)
        self._allocation.session.mover.read(self._span(wait), target.put, wait=wait)
        return out

    def item(self) -> Any:
        """Return the one element of a buffer of size 1, as a Python number."""
        if self.size != 1:
            raise invalid(
                f"item() takes a buffer of one element, and this one has the shape {self.shape}.\n"
                "Pick one, as in buffer[3].item(), or call read()."
            )
        return self.read().item()

    def write(self, array: ArrayLike) -> None:
        """Replace the contents with an array of the same shape and dtype."""
        source = self._source(array)
        self._allocation.session.mover.write(self._span(), source)

    def fill(self, value: Any) -> None:
        start_job(self._allocation.session, [Fill(self, value)]).result()

    def copy_from(self, source: Buffer) -> None:
        """Take another buffer's contents, without their leaving the device."""
        start_job(self._allocation.session, [Copy(source, to=self)]).result()

    def copy(self) -> Buffer:
        twin = zeros(self._allocation.session, self.shape, self.dtype)
        twin.copy_from(self)
        return twin

    def view(self, dtype: DTypeLike) -> Buffer:
        """Return the same bytes as another type. As in NumPy, the last axis changes to suit."""
        inner, element = shape_and_dtype((), dtype, "The view")
        if element != np.dtype(dtype).base:
            raise invalid(f"The device is little-endian, so it has no view as {dtype}.")
        shape, old, new = self.shape, self.dtype.itemsize, math.prod(inner) * element.itemsize
        if new != old:
            if not (shape and new) or shape[-1] * old % new:
                raise invalid(
                    f"A buffer of {self.dtype}{list(shape)} cannot be viewed as {dtype}: its last "
                    f"axis must divide into elements of {new} bytes.\nUse reshape(-1) first."
                )
            shape = (*shape[:-1], shape[-1] * old // new)
        if self._offset % element.alignment:
            raise invalid(
                f"The range starts at byte {self._offset}, and {element} must start at a multiple "
                f"of {element.alignment}.\nTake the view first, and then the range."
            )
        return Buffer(self._allocation, shape + inner, element, self._offset)

    def reshape(self, shape: Any, *more: int) -> Buffer:
        """Return the same elements in another shape. One axis may be -1."""
        try:
            axes = np.broadcast_to(False, self.size).reshape(shape, *more).shape
        except (TypeError, ValueError) as error:
            raise invalid(f"A buffer of shape {self.shape} cannot be reshaped: {error}.") from None
        return Buffer(self._allocation, axes, self.dtype, self._offset)

    def keep(self, name: str) -> Self:
        """Have it outlive this client and the daemon, until `free`. `Client.buffer` finds it."""
        self._allocation.keep(_name(name), self.shape, self.dtype)
        return self

    def free(self) -> None:
        """Give the memory back, once the jobs that use it have ended. This waits for queues."""
        if self.nbytes != self._allocation.nbytes:
            raise invalid("A range of rows cannot be freed alone. Free the whole buffer.")
        self._allocation.free()

    def __getitem__(self, rows: int | slice) -> Buffer:
        try:
            picked = range(len(self))[rows]
        except (TypeError, IndexError, ValueError):
            picked = range(0, 0, 2)
        if isinstance(picked, range) and picked.step != 1:
            raise invalid(
                f"{rows!r} is no row, or range of rows, of a buffer of shape {self.shape}.\n"
                "Take one axis at a time, as in buffer[i][a:b], or index what read() returns."
            )
        row = self.shape[1:]
        first, shape = (
            (picked, row) if isinstance(picked, int) else (picked.start, (len(picked), *row))
        )
        offset = self._offset + first * math.prod(row) * self.dtype.itemsize
        return Buffer(self._allocation, shape, self.dtype, offset)

    def __setitem__(self, rows: int | slice, values: ArrayLike) -> None:
        """As in NumPy the values are broadcast, but one that the dtype cannot hold is refused."""
        part = self[rows]
        if isinstance(values, Buffer) and (values.shape, values.dtype) == (part.shape, part.dtype):
            apart = abs(values._offset - part._offset) >= part.nbytes
            if apart or values._allocation is not part._allocation:
                part.copy_from(values)
                return
        given = values if isinstance(values, _NUMBERS) else as_array(values, "The values")[0]
        if not isinstance(given, np.ndarray) or given.dtype != self.dtype:
            given = converted(given, self.dtype, "The values")
        try:
            extra = max(0, given.ndim - part.ndim)
            spread = np.broadcast_to(given.reshape(given.shape[extra:]), part.shape)
        except ValueError:
            message = f"Values of the shape {given.shape} do not fit rows of {part.shape}."
            raise invalid(message) from None
        if given.size == 1 < part.size:
            part.fill(given.reshape(()))
        else:
            part.write(spread)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d buffer has no rows")
        return self.shape[0]

    def __bool__(self) -> bool:
        if self.size == 1:
            warn_of_doubt(f"A Buffer of one element is true, whatever it holds. {_READ_IT}")
        return not self.shape or self.shape[0] > 0

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int | float | complex):
            warn_of_doubt(f"A Buffer never equals a number. {_READ_IT}")
        return super().__eq__(other)

    __hash__ = DeviceArray.__hash__

    def __copy__(self) -> Buffer:
        return self.copy()

    def __iter__(self) -> Any:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("A buffer is on the device, so it cannot be had without a copy.")
        return np.asarray(self.read(), dtype)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        """Export a copy on the host: the device's memory is the daemon's, and cannot be shared."""
        if copy is False:
            raise BufferError("A buffer is on the device, so it cannot be had without a copy.")
        return self.read().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.nbytes == self._allocation.nbytes and not self._allocation.kept:
            self.free()

    def __repr__(self) -> str:
        where = f"on {self.device}" if self._allocation.dropper.alive else "freed"
        if kept := self._allocation.kept:
            where = f"{kept.name!r} {where}"
        return f"<Buffer {self.dtype}{list(self.shape)} {where}>"

    def _span(self, wait: bool = True) -> Span:
        allocation = self._allocation
        allocation.check(allocation.session)
        (allocation.resource.settle if wait else allocation.resource.flush)()
        return Span(allocation.client_id, allocation.id, self._offset, self.nbytes)

    def _source(self, array: ArrayLike) -> HostArray:
        if isinstance(array, _NUMBERS):
            array = converted(array, self.dtype, "The data")
        return self._matching(as_array(array, "The array")[0], "The array")

    def _target(self, out: NDArray[Any] | None) -> tuple[NDArray[Any], HostArray]:
        if out is None:
            out = np.empty(self.shape, self.dtype)
        array, writable = as_array(out, "out")
        if not writable or overlaps_itself(array):
            raise invalid(f"The contents cannot be written to out: {UNWRITABLE}")
        return out, self._matching(array, "out")

    def _matching(self, array: NDArray[Any], subject: str) -> HostArray:
        host = HostArray(array, subject)
        if array.shape != self.shape or host.dtype != self.dtype:
            raise invalid(
                f"{subject} is {array.dtype}{list(array.shape)}, and the buffer is "
                f"{self.dtype}{list(self.shape)}.\nMake them match, or use a range such as "
                "buffer[:10].",
            )
        return host
