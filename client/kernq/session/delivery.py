"""Carries a job's arrays to the daemon, and its results back into them."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernq.errors import Error, Reason, invalid
from kernq.session.host import Data, HostArray, described_dtype
from kernq.session.pack import Pack
from kernq.session.transfer import Mover, Span
from kernq.session.updates import Updates
from kernq.session.windows import Window
from kernq.v1 import job_pb2
from kernq.v1.service_pb2 import ClientMessage
from kernq.wire.chunks import take_array, wrap_all
from kernq.wire.protocol import LARGE_INLINE_BYTES, inline_offsets

_LOST_UPDATE = (
    "An update was lost: this job wrote '{}' back over what another job had changed in that array "
    "while both were in flight. To add up the work of several jobs, use a buffer: to_device(array)."
)
_OVERRUN = (
    "Argument '{}' was written beyond its end, or the next array before its start. Other arrays "
    "may be damaged. Check the index and global_size, or run it with checked=True, which names "
    "the work-item."
)


@dataclass(eq=False, slots=True)
class JobArray:
    name: str
    host: HostArray | Pack
    writable: bool  # If it is not, and comes back, that is only to see that it has not changed.
    upload: bool
    download: bool = False
    inline: bool = False
    on_host: bool = False
    tiled: bool = False
    halo: int = 0


class Delivery:
    def __init__(
        self,
        mover: Mover,
        arrays: Sequence[JobArray] = (),
        window: Window | None = None,
        detached: bool = False,
    ) -> None:
        """With a `window`, the inline arrays travel in that. It is given back by `close`."""
        self._mover, self._arrays, self._window, self._detached = mover, arrays, window, detached
        self.updates: Updates | None = None
        self.chunks: list[bytes] = []
        """The messages that go ahead of the request."""
        self._results: dict[int, Sequence[Data]] = {}  # those that are in no event, in chunks
        self._snapshots: dict[int, HostArray] = {}
        self._written: dict[int, list[tuple[int, int]]] = {}  # [start, stop) in bytes
        self._writing = threading.Lock()
        self._shut = False

    @property
    def bytes_to_upload(self) -> int:
        """The size of the inputs that are sent whole, and only when the daemon asks for them."""
        return sum([a.host.size for a in self._arrays if a.upload and not (a.inline or a.tiled)])

    def enclose(self, request: job_pb2.JobRequest) -> int:
        """Add the inline inputs to the request or its window. Count the bytes in messages."""
        request.chunked = True
        if not (window := self._window):
            size = 0
            for array in self._arrays:
                size += array.host.size if array.inline else 0
                if array.inline and array.upload:
                    data = array.host.view(0, array.host.size)
                    if large := len(data) > LARGE_INLINE_BYTES:
                        self.chunks += wrap_all(ClientMessage, data)
                    request.data.append(b"" if large else bytes(data))
            return size
        inline = {index: array for index, array in enumerate(self._arrays) if array.inline}
        request.window = window.number
        offsets = inline_offsets(array.host.size for array in inline.values())
        for (index, array), start in zip(inline.items(), offsets, strict=False):
            place = window.memory[start : start + array.host.size]
            if array.upload:
                array.host.copy_to(place)
            if array.download:
                self._results[index] = [place]
        return 0

    def receive(self, inline: Mapping[int, bytes], chunks: deque[memoryview]) -> None:
        """Keep the chunks that have come ahead of the event that has these `inline` results."""
        for index in sorted(inline):
            if (size := self._arrays[index].host.size) > LARGE_INLINE_BYTES:
                self._results[index] = take_array(chunks, size)

    def snapshot(self) -> None:
        """Copy the inputs that are still to go, so that the caller may change them meanwhile."""
        for index, array in enumerate(self._arrays):
            if array.upload and not (array.tiled or array.inline):
                self._snapshots[index] = array.host.snapshot()

    def upload(self, client_id: str, parts: Iterable[job_pb2.Part]) -> None:
        for part in parts:
            source = self._snapshots.pop(part.array, self._arrays[part.array].host)
            self._mover.write(self._span(client_id, part), source, part.array_offset)

    def download(self, client_id: str, parts: Iterable[job_pb2.Part]) -> None:
        for part in parts:

            def sink(at: int, data: Data, part: job_pb2.Part = part) -> None:
                self._take(part.array, part.array_offset + at, data)

            self._mover.read(self._span(client_id, part), sink, settled=True)

    def finish(
        self, client_id: str, inline: Mapping[int, bytes], parts: Sequence[job_pb2.Part] = ()
    ) -> None:
        """Take the results. Read-only arrays go first: if one has changed, nothing is written."""
        results, self._results = self._results, {}
        for index in inline:
            if index not in results:
                results[index] = [inline[index]]
        for writable in (False, True):
            if parts:
                wanted = [part for part in parts if self._arrays[part.array].writable == writable]
                self.download(client_id, wanted)
            for index, chunks in results.items():
                if self._arrays[index].writable == writable:
                    offset = 0
                    for chunk in chunks:
                        self._take(index, offset, chunk)
                        offset += len(chunk)

    def stored(
        self, client_id: str, finished: job_pb2.JobEvent.Finished
    ) -> dict[str, NDArray[Any]]:
        """Return a detached job's results, in the caller's own arrays if it submitted the job."""
        if self._arrays:
            self.finish(client_id, {}, finished.parts)
        results: dict[str, NDArray[Any]] = {}
        for part, array in zip(finished.parts, finished.stored, strict=True):
            if self._arrays:
                host = self._arrays[part.array].host
                assert isinstance(host, HostArray)
            else:
                host = HostArray(
                    np.empty(
                        tuple(array.layout.shape), described_dtype(array.layout, array.description)
                    ),
                    array.name,
                )
                self._mover.read(self._span(client_id, part), host.put, settled=True)
            results[_free_name(array.name, part.array, results)] = host.array
        return results

    def close(self, quiet: bool) -> None:
        """Write nothing more. It is `quiet` if the daemon has said that the job is over."""
        with self._writing:
            self._shut, window, self._window = True, self._window, None
        if window:
            self._mover.windows.give_back(window, quiet)
        if self.updates:
            self.updates.close()

    def doubts(self) -> list[str]:
        """What the client itself has noticed that may make the results wrong."""
        doubts = []
        if self.updates and self.updates.overwritten:
            doubts.append(_LOST_UPDATE.format(self.updates.overwritten[0]))
        for array in self._arrays:
            if isinstance(array.host, Pack) and array.host.overrun:
                doubts.append(_OVERRUN.format(array.host.overrun))
        return doubts

    def with_written(self, error: Error) -> Error:
        """Have the error say which results had been written by then."""
        written: dict[str, list[list[int]]] = {}
        for index, spans in sorted(self._written.items()):
            array = self._arrays[index]
            written[_free_name(array.name, index, written)] = _rows(array, spans)
        if not written:
            return error
        listed = "; ".join(
            f"'{name}' rows {', '.join(f'{a} to {b - 1}' for a, b in rows)}"
            for name, rows in written.items()
        )
        return Error(
            error.reason,
            f"{error.message}\nSome results had already been written: {listed}.",
            **error.details | {"written": written},
        )

    def _take(self, index: int, offset: int, data: Data) -> None:
        array = self._arrays[index]
        if not array.writable:
            if not (isinstance(array.host, HostArray) and array.host.holds(offset, data)):
                raise invalid(
                    f"The kernel wrote to '{array.name}', which cannot take results: it is "
                    "read-only, broadcast, or converts to NumPy only by copying.\n"
                    "Pass a writable NumPy array, or kernq.In(array) to drop the changes.",
                    argument=array.name,
                )
            return
        with self._writing:
            if self._shut:
                raise Error(Reason.CANCELLED, "The job has ended.")
            if self.updates:
                self.updates.before_write(array.host, offset, data)
            array.host.put(offset, data)
            self._written.setdefault(index, []).append((offset, offset + len(data)))

    def _span(self, client_id: str, part: job_pb2.Part) -> Span:
        return Span(client_id, part.buffer_id, part.buffer_offset, part.size, not self._detached)


def _free_name(name: str, index: int, taken: Container[str]) -> str:
    """Different steps may have different arrays under one parameter's name."""
    return f"{name}.{index}" if name in taken else name


def _rows(array: JobArray, spans: list[tuple[int, int]]) -> list[list[int]]:
    """The [start, stop) ranges of rows that these bytes touch."""
    row = max(1, array.host.size // max([1, *array.host.shape[:1]]))
    ranges: list[list[int]] = []
    for low, high in sorted(spans):
        start, stop = low // row, -(-high // row)
        if ranges and start <= ranges[-1][1]:
            ranges[-1][1] = max(stop, ranges[-1][1])
        else:
            ranges.append([start, stop])
    return ranges
