"""An ordered queue of commands that run without a round trip for each."""

from __future__ import annotations

import weakref
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kernq._arguments import Directed, Local, converted
from kernq._batch import Batch
from kernq._buffer import Buffer
from kernq._commands import BYTES_ASIDE, Commands
from kernq._job import seconds, start_job
from kernq._memory import DeviceArray
from kernq._program import GEOMETRY_WORDS, Kernel
from kernq._records import Report
from kernq._steps import Copy, Fill, Launch
from kernq._templates import MISFIT, template_for
from kernq._transport import BATCH_BYTES
from kernq.errors import Error, Reason, invalid
from kernq.session.host import HostArray
from kernq.session.pack import ALIGNMENT
from kernq.session.session import Session

_MAX_CHECKED = 4096
_UNPREPARED = (KeyError, TypeError, AttributeError, *MISFIT)

_checked: set[object] = set()


class Queue:
    """Made by `Client.queue`. Its commands run in order, and start soon after they are given.

    A command that fails drops those behind it, and the next `read` or `wait` raises its error.
    After that the queue takes commands again. Leaving its `with` block waits for it.
    """

    def __init__(self, session: Session, time_limit: float | None) -> None:
        self._session, self._lock = session, session.sender.lock
        self._commands = commands = Commands(session, seconds(time_limit))
        session.sender.start()
        weakref.finalize(self, session.sender.do, commands.drop).atexit = False

    def launch(self, kernel: Kernel, /, *args: Any, **more: Any) -> None:
        """Add a launch. It takes what `Kernel.step` does, with buffers in place of arrays.

        The first launch with arguments of new types waits until the daemon has checked it.
        """
        commands = self._commands
        kinds = [a._region if type(a) is Buffer else type(a) for a in args]
        with self._lock:
            try:
                index, pack, calls, room = commands.prepared[kernel._key, *more.items(), *kinds]
                if len(calls) < room:
                    calls.append((index, pack(args)))
                    return
            except _UNPREPARED:
                pass
        if not isinstance(kernel, Kernel):
            raise invalid(
                f"launch takes a kernel, such as program['name'], and got {kernel!r:.60}."
            )
        step = kernel.step(*args, **more)
        plain = GEOMETRY_WORDS.issuperset(more) and len(step.arguments) == len(args)
        plain = plain and all(map(_is_fixed, more.values()))
        self._add(step, (kernel._key, *more.items(), *kinds) if plain else None)

    def write(self, buffer: Buffer, array: ArrayLike) -> None:
        """Replace a buffer's contents. The array may be changed as soon as this returns.

        It is copied aside. One over 256 MiB is not, and so holds the caller back.
        """
        source = _buffer(buffer, "write")._source(array)
        if source.size <= BYTES_ASIDE:
            copy = HostArray(source.array.copy(), "The array")
            self._commands.add(lambda batch: batch.add_write(buffer, copy), source.size)
        elif self._commands.drain():
            buffer.write(source.array)

    def fill(self, buffer: Buffer, value: Any) -> None:
        # The value may be a buffer's. To read that sends the batch, so it must not wait for `add`.
        dtype = _buffer(buffer, "fill").dtype
        step = Fill(buffer, converted(value, dtype, "The value to fill with"))
        self._commands.add(lambda batch: batch.add(step))

    def copy(self, source: Buffer, *, to: Buffer) -> None:
        self._add(Copy(_buffer(source, "copy"), to=_buffer(to, "copy")), None)

    def read(self, buffer: Buffer, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """Wait for the commands so far, and return a buffer's contents as they are then."""
        out, target = _buffer(buffer, "read")._target(out)
        commands = self._commands
        if target.size > BATCH_BYTES:
            if commands.drain():
                return buffer.read(out)
        elif commands.drain(lambda batch: batch.add_read(buffer, target), target.size):
            return out
        commands.wait()
        raise Error(Reason.CANCELLED, "The read was dropped, because a command before it failed.")

    def wait(self) -> Report:
        """Wait for the commands so far. The report covers those since the last `wait`."""
        return self._commands.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, raised: BaseException | None, traceback: object) -> None:
        if raised is None:
            self.wait()
        elif not isinstance(raised, Exception):
            self._commands.abandon()
        else:
            try:
                self.wait()
            except Error as error:
                raised.add_note(f"The queue failed too: {error}")

    def __repr__(self) -> str:
        follower = self._commands.follower
        return f"<Queue: job {follower.id}>" if follower else "<Queue>"

    def _add(self, step: Launch | Copy, key: object) -> None:
        self._check(step)

        def add(batch: Batch) -> None:
            if (prepared := batch.add(step)) and key:
                self._commands.prepared[key] = (*prepared, batch.calls, self._commands.room)

        self._commands.add(add)

    def _check(self, step: Launch | Copy) -> None:
        """Have the daemon check a step now, unless it has passed one that is like it."""
        kind = _copy_kind(step) if isinstance(step, Copy) else _launch_kind(step, self._session)
        if kind in _checked:
            return
        try:
            start_job(self._session, [step], dry_run=True).result()
        except Error as error:
            # An earlier command may be the cause, and it should be the one to be reported.
            if error.reason is not Reason.BUFFER_LOST or self._commands.drain():
                raise
        else:
            if len(_checked) >= _MAX_CHECKED:
                _checked.clear()
            _checked.add(kind)


def _buffer(value: object, command: str) -> Buffer:
    if not isinstance(value, Buffer):
        raise invalid(
            f"A queue's {command} takes a Buffer, and got a {type(value).__name__}.\n"
            "Make one with to_device(array) or zeros(shape, dtype)."
        )
    return value


def _is_fixed(size: object) -> bool:
    return type(size) in (int, bool, type(None)) or (
        type(size) is tuple and all(type(n) is int for n in size)
    )


def _copy_kind(step: Copy) -> object:
    source, target = step.source, step.to
    same = source._allocation is target._allocation
    overlap = same and abs(source._offset - target._offset) < source.nbytes
    return (source.nbytes == target.nbytes, overlap)


def _launch_kind(step: Launch, session: Session) -> object:
    """All of a launch that the daemon's checks go by, but for its sizes and its numbers."""
    kernel = step.kernel._for(step, session)
    sizes = [parameter.size for parameter in kernel.parameters] + [0] * len(step.arguments)
    # A number that could not be packed may be one that the daemon refuses.
    others = template_for(step, kernel)[0].others
    numbers = [n for n in others if isinstance(step.arguments[n], int | float)]
    divides = [n % max(m, 1) == 0 for n, m in zip(step.global_size, step.local_size, strict=False)]
    return (
        (kernel._key, len(step.global_size), len(step.global_offset), step.local_size, *divides),
        (step.shared_bytes, step.split, step.checked),
        *[
            (type(value), value) if n in numbers else _argument_kind(value, sizes[n])
            for n, value in enumerate(step.arguments)
        ],
    )


def _argument_kind(value: Any, size: int) -> object:
    if isinstance(value, Directed):
        return _argument_kind(value.array, size)
    if isinstance(value, DeviceArray):
        plain = value.dtype.itemsize == size
        return (value.dtype,) if plain else (value.dtype, value.shape, value._offset % ALIGNMENT)
    if isinstance(value, list | tuple):
        return (len(value) if size else 0, frozenset(_argument_kind(item, 0) for item in value))
    if isinstance(value, np.ndarray | np.generic | Local):
        return (type(value), value.dtype, value.shape)
    return type(value)
