"""Work on the daemon's device, a round at a time: commands, and then one wait for them all.

Shared memory is brought into step around each round. Before a command uses some, the pages that
the program has changed go to the device. After the round, the bytes that the device has changed
come back, and no others, since the program may be writing those meanwhile.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from kernq._batch import Batch
from kernq._buffer import Buffer
from kernq._commands import Commands
from kernq._records import Report
from kernq._script import CopyForm, FillForm
from kernq._steps import Encoded
from kernq._transport import BATCH_BYTES
from kernq.exec.memory import Allocation, Mirror
from kernq.exec.peer import PAGE, Bytes
from kernq.exec.strays import Strays
from kernq.session.host import HostArray
from kernq.session.session import Session

CHUNK = 64 << 20
"""The most of a transfer that is held at once."""
SEARCHED = 256 << 10
"""How much of an upload is searched for the program's own addresses."""

_MOST_AT_ONCE = 1024
_COMPARED = 1 << 20
_INLINE = min(BATCH_BYTES, 1 << 20)
_GAP_PAGES = 8  # Changed pages that are this close travel together.

_Part = tuple[Mirror, int, int]
Key = TypeVar("Key")


class Device:
    """Only the timeline's thread uses it."""

    def __init__(
        self, session: Session, time_limit: float | None, label: str, strays: Strays
    ) -> None:
        self.strays = strays
        self._commands = Commands(session, time_limit, label)
        self._sent: set[_Part] = set()
        self._written: set[_Part] = set()
        self._deliveries: list[Callable[[], None]] = []
        session.sender.start()

    def add(self, step: Encoded) -> None:
        self._commands.add(lambda batch: batch.add(step), step.size)

    def add_launches(self, steps: Mapping[Key, Encoded], row: Sequence[tuple[Key, bytes]]) -> None:
        """Add each launch of the row: one of the `steps`, with scalars of its own."""

        def put(part: Sequence[tuple[Key, bytes]], batch: Batch) -> None:
            calls, indices = batch.calls, dict[Key, int]()
            for key, scalars in part:
                if key in indices:
                    calls.append((indices[key], scalars))
                else:
                    batch.add(Encoded(steps[key].form, scalars, steps[key].size))
                    indices[key] = calls[-1][0]

        largest = max(step.size + len(step.scalars) for step in steps.values())
        count = max(1, min(_MOST_AT_ONCE, _INLINE // (largest or 1)))
        # The round's end sends them at once, so small first batches would gain nothing.
        self._commands.room = max(self._commands.room, _MOST_AT_ONCE)
        for at in range(0, len(row), count):
            part = row[at : at + count]
            self._commands.add(partial(put, part), largest * len(part))

    def use(self, allocation: Allocation, offset: int, size: int, writes: bool) -> None:
        """Say that the next command reads these bytes, and perhaps writes them."""
        if allocation.mirror:
            self.use_mirror(allocation.mirror, allocation.mirror_offset + offset, size, writes)

    def use_mirror(self, mirror: Mirror, start: int, size: int, writes: bool) -> None:
        # All of a round's commands were given before it began, so one look serves them all.
        if (part := (mirror, start, size)) not in self._sent:
            self._sent.add(part)
            for low, high in _changed(mirror, start, start + size):
                # Whole pages travel, and they must not undo what earlier commands have written.
                if any(m is mirror and at < high and low < at + n for m, at, n in self._written):
                    _take_changes(mirror, low, 0, self.read(mirror.on_device(low, high - low)))
                mirror.twin[low:high] = mirror.host[low:high]
                self.strays.look_at(mirror.twin[low + SEARCHED : high])  # `write` does the rest.
                self.write(mirror.on_device(low, high - low), mirror.twin[low:high])
        if writes:
            self._written.add(part)

    def copy(self, source: Buffer, target: Buffer) -> None:
        self.add(Encoded(CopyForm(source._region, target._region)))

    def fill(self, target: Buffer, pattern: bytes) -> None:
        self.strays.look_at(pattern)
        self.add(Encoded(FillForm(target._region, pattern)))

    def write(self, target: Buffer, data: Bytes) -> None:
        self.strays.look_at(data[:SEARCHED])
        if data.size <= _INLINE:
            source = HostArray(data.copy(), "")
            self._commands.add(lambda batch: batch.add_write(target, source), data.size)
        else:
            self._drain()
            target.write(data)

    def read(self, source: Buffer) -> Bytes:
        self._drain()
        return source.read()

    def deliver(self, source: Buffer, sink: Callable[[int, Bytes], None]) -> None:
        """By the round's end, give `sink` the bytes as they are now, in parts with offsets."""
        if source.nbytes <= _INLINE:
            data = np.empty(source.nbytes, np.uint8)
            self._commands.add(lambda batch: batch.add_read(source, HostArray(data, "")), data.size)
            self._deliveries.append(partial(sink, 0, data))
        else:
            for at in range(0, source.nbytes, CHUNK):
                sink(at, self.read(source[at : at + CHUNK]))

    @property
    def uses_shared_memory(self) -> bool:
        """This round has looked at some, so no command that is given later can join it."""
        return bool(self._sent)

    def flush(self) -> None:
        """Have the commands so far start now."""
        self._commands.send_if_due()

    def finish(self) -> Report:
        """End the round. What was to be delivered is in `take_deliveries` then."""
        written, self._written, self._sent = self._written, set(), set()
        for mirror, start, size in written:
            self.deliver(mirror.on_device(start, size), partial(_take_changes, mirror, start))
        return self._commands.wait()

    def take_deliveries(self) -> list[Callable[[], None]]:
        deliveries, self._deliveries = self._deliveries, []
        return deliveries

    def abandon(self) -> None:
        self._commands.abandon()

    def _drain(self) -> None:
        if not self._commands.drain():
            self._commands.wait()  # It raises the cause.


def _changed(mirror: Mirror, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Yield spans that hold all that the program has changed."""
    for at in range(start, stop, 8 * _COMPARED):
        end = min(at + 8 * _COMPARED, stop)
        words = (end - at) // 8 * 8
        host, twin = mirror.host[at:end], mirror.twin[at:end]
        differ = host[:words].view(np.uint64) != twin[:words].view(np.uint64)
        if differ.any():
            by_page = np.logical_or.reduceat(differ, np.arange(0, len(differ), PAGE // 8))
            pages = np.flatnonzero(by_page)
            for run in np.split(pages, np.flatnonzero(np.diff(pages) > _GAP_PAGES) + 1):
                yield at + int(run[0]) * PAGE, min(at + (int(run[-1]) + 1) * PAGE, end)
        if (host[words:] != twin[words:]).any():
            yield at + words, end


def _take_changes(mirror: Mirror, start: int, offset: int, data: Bytes) -> None:
    for at in range(0, data.size, _COMPARED):
        new = data[at : at + _COMPARED]
        span = slice(start + offset + at, start + offset + at + new.size)
        if (changed := new != mirror.twin[span]).any():
            np.copyto(mirror.host[span], new, where=changed)
            mirror.twin[span] = new
