"""Moves array bytes to and from buffers: through shared memory if it can, and else over gRPC."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from queue import SimpleQueue

from kernq.session.host import Data, HostArray, copy_bytes
from kernq.session.link import Link
from kernq.session.pack import Pack
from kernq.session.windows import Window, Windows
from kernq.v1.buffer_pb2 import (
    CopyWindowRequest,
    ReadBufferRequest,
    ReadBufferResponse,
    WriteBufferRequest,
    WriteBufferResponse,
)
from kernq.wire.chunks import unwrap, warm_allocator, wrap
from kernq.wire.protocol import CHUNK_BYTES, SMALL_CHUNK_BYTES, WINDOW_BYTES

Sink = Callable[[int, Data], None]
"""Takes the bytes that were read, in order, each lot with its offset from the first."""

_PANES = 3  # One is filled while the others are on their way.
_PANE_BYTES = WINDOW_BYTES // _PANES
_WORTH_A_WINDOW = 1 << 17


@dataclass(frozen=True)
class Span:
    """Some bytes of a buffer."""

    client_id: str
    buffer_id: str
    offset: int
    size: int
    on_device: bool = True  # and not on the daemon's disk


@dataclass(slots=True)
class _Progress:
    id: str = ""  # if the daemon keeps anything for the transfer
    done: int = 0
    attempts: int = 0
    version: int | None = None  # of the contents that have been read so far


class Mover:
    """A transfer is one moment in its buffer's order. One that is cut goes on where it stopped."""

    def __init__(self, link: Link, shared_memory: bool) -> None:
        warm_allocator()
        self._link = link
        self._ids = map(str, itertools.count())
        self.windows = Windows(link.channel, shared_memory)

    def write(self, span: Span, source: HostArray | Pack, start: int = 0) -> None:
        def attempt(progress: _Progress) -> None:
            with self._window(span, wanted=not progress.id) as window:
                if window:
                    for at, pane in self._panes(span, window, to_device=True):
                        copy_bytes(pane, source.view(start + at, len(pane)))
                else:
                    self._write_stream(span, source, start, progress)

        self._carry_out(span, attempt, _Progress(), arriving=0)

    def read(self, span: Span, sink: Sink, settled: bool = False, wait: bool = True) -> None:
        """Nothing can change `settled` bytes. Others are read again if they change during a cut."""

        def attempt(progress: _Progress) -> None:
            with self._window(span, wanted=wait and not progress.done) as window:
                panes = self._panes(span, window, to_device=False) if window else None
                stream = self._read_stream(span, progress, settled)
                for data in (pane for _, pane in panes) if panes else stream:
                    sink(progress.done, data)
                    progress.done += len(data)

        self._carry_out(span, attempt, _Progress("" if wait else next(self._ids)), span.size)

    def _carry_out(
        self, span: Span, attempt: Callable[[_Progress], None], progress: _Progress, arriving: int
    ) -> None:
        def count_and_attempt() -> None:
            progress.attempts += 1
            attempt(progress)

        link = self._link
        link.pulse.transfers[attempt] = arriving
        try:
            link.call(span.client_id, count_and_attempt, lambda: progress.done)
        finally:
            del link.pulse.transfers[attempt]
            if progress.id:
                link.discard("end_transfers", progress.id)

    def _write_stream(
        self, span: Span, source: HostArray | Pack, start: int, progress: _Progress
    ) -> None:
        channel, step = self._link.channel, CHUNK_BYTES
        failure: list[Exception] = []
        first = WriteBufferRequest(
            client_id=span.client_id, buffer_id=span.buffer_id, offset=span.offset
        )
        if span.size > SMALL_CHUNK_BYTES:
            resumed, progress.id = bool(progress.id), progress.id or next(self._ids)
            first.transfer, first.size = progress.id, span.size
            if resumed:
                asking = iter([first.SerializeToString()])
                answer = channel.write_buffer(asking, metadata=channel.metadata)
                first.skipped = progress.done = WriteBufferResponse.FromString(answer).received
                step = SMALL_CHUNK_BYTES

        def requests() -> Iterator[bytes]:
            opening = first.SerializeToString()
            if span.size > step:  # The daemon waits longer for a client that it knows.
                yield opening
                opening = b""
            try:
                for at in range(first.skipped, max(span.size, 1), step):
                    chunk = source.view(start + at, min(step, span.size - at))
                    yield opening + wrap(WriteBufferRequest, chunk)
                    opening = b""
            except Exception as error:  # gRPC would log it, and report a broken connection.
                failure.append(error)

        channel.write_buffer(requests(), metadata=channel.metadata)
        if failure:
            raise failure[0]

    def _read_stream(self, span: Span, progress: _Progress, settled: bool) -> Iterator[memoryview]:
        """Yield the bytes from `progress.done` on, which may first be set back to zero."""
        channel, versioned = self._link.channel, not settled and span.size > SMALL_CHUNK_BYTES
        while progress.done < span.size or not span.size:
            request = ReadBufferRequest(
                client_id=span.client_id,
                buffer_id=span.buffer_id,
                offset=span.offset + progress.done,
                size=span.size - progress.done,
                snapshot=progress.id,
                versioned=versioned,
                small_chunks=progress.attempts > 1,
            )
            responses = channel.read_buffer(request.SerializeToString(), metadata=channel.metadata)
            if versioned:
                version = ReadBufferResponse.FromString(next(responses)).version
                changed, progress.version = version != progress.version, version
                if changed and progress.done:
                    responses.cancel()
                    progress.done = 0
                    continue
            for response in responses:
                self._link.pulse.silent_beats = 0
                yield unwrap(ReadBufferResponse, response)
            return

    def _panes(
        self, span: Span, window: Window, to_device: bool
    ) -> Iterator[tuple[int, memoryview]]:
        """Yield each part of the span in turn, for the caller to fill or to empty."""
        requests: SimpleQueue[CopyWindowRequest | None] = SimpleQueue()
        starts = range(0, span.size, _PANE_BYTES)

        def ask(at: int) -> None:
            requests.put(
                CopyWindowRequest(
                    client_id=span.client_id,
                    buffer_id=span.buffer_id,
                    offset=span.offset + at,
                    size=min(_PANE_BYTES, span.size - at),
                    window=window.number,
                    window_offset=at % WINDOW_BYTES,
                    to_device=to_device,
                )
            )
            if at == starts[-1]:
                requests.put(None)

        channel = self._link.channel
        answers = channel.stub.CopyWindows(iter(requests.get, None), metadata=channel.metadata)
        try:
            for at in () if to_device else starts[:_PANES]:
                ask(at)
            for at in starts:
                if at >= WINDOW_BYTES or not to_device:
                    next(answers)
                yield at, window.memory[at % WINDOW_BYTES :][: min(_PANE_BYTES, span.size - at)]
                if (due := at if to_device else at + WINDOW_BYTES) < span.size:
                    ask(due)
            for _ in answers:
                pass
        finally:
            requests.put(None)
            answers.cancel()

    @contextlib.contextmanager
    def _window(self, span: Span, wanted: bool) -> Iterator[Window | None]:
        wanted, quiet = wanted and span.on_device and span.size >= _WORTH_A_WINDOW, False
        window = self.windows.borrow(span.client_id) if wanted else None
        try:
            yield window
            quiet = True
        finally:
            if window:
                self.windows.give_back(window, quiet)
