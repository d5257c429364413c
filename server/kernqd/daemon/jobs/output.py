"""What a job's kernels print, on its way to becoming events."""

from __future__ import annotations

import codecs

from kernq.wire.units import show_size
from kernqd.daemon.jobs import events
from kernqd.daemon.jobs.job import Job

MAX_OUTPUT = 1 << 20


class Output:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._unsent = bytearray()
        self._room = MAX_OUTPUT - len(job.events.output().encode())
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, data: bytes) -> None:
        if len(data) > self._room >= 0:
            self._job.meter.note([f"The output was cut off after {show_size(MAX_OUTPUT)}."])
        self._unsent += data[: max(0, self._room)]
        self._room -= len(data)

    def flush(self) -> None:
        if self._unsent:
            self._job.emit(events.Output(self._decoder.decode(bytes(self._unsent))))
            self._unsent.clear()
