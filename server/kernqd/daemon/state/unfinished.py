"""Detached jobs that have not ended, on disk: in `unfinished-1/USER/JOB/`.

| `job`          | an archive whose head is a `Manifest`. Without it, the folder is no job's |
| `input-N`      | the raw bytes of array N, as they were uploaded                           |
| `begun`        | an empty file: the job's buffers were saved when its turn at them came    |
| `buffer-N`     | a link to that archive of the buffer in slot N, which the job may write   |
| `checkpoint-N` | an archive of the slots that the job may write, and of its `Position`     |
| `setbacks`     | a byte for each time that it was cut off since its last checkpoint        |
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from kernqd.daemon.state import in_thread, on_disk, sync
from kernqd.daemon.state.archive import DRAFT, Archive, DamagedError, Part, whole_part, write_head
from kernqd.daemon.state.results import StoredArray, allocate
from kernqd.protocol.source import Source

RUN = "run"
"""The part of a checkpoint that holds the worker's own account of the run."""

_CHECKPOINT = "checkpoint-"


class StoredProgram(Struct, frozen=True):
    source: Source
    checked: bool


class StoredBuffer(Struct, frozen=True):
    key: str  # in the user's `BufferStore`
    written: bool


class Manifest(Struct, frozen=True):
    """All that it takes to admit a job again. Programs and buffers go by the request's ids."""

    request: bytes  # a `JobRequest`
    programs: dict[str, StoredProgram]
    buffers: dict[str, StoredBuffer]
    inputs: dict[int, Part]
    follows_client: bool  # Its buffers awaited writes that end with their client.
    awaits: tuple[str, ...] = ()  # the earlier detached jobs that were to write its buffers
    damaged_by: tuple[str, ...] = ()  # the jobs that failed while it waited for their writes


class Position(Struct, frozen=True):
    """What a job had done by the time of a checkpoint."""

    fraction: float
    device_seconds: float
    output: str
    notes: list[str]
    warnings: list[str]
    geometry: int  # a CRC-32 of how its launches were cut into groups


class JobFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.user, self.id = path, path.parent.name, path.name
        self.manifest: Manifest | None = None
        self.begun = False
        self.setbacks = self._number = 0
        self.checkpoints: dict[Path, int] = {}
        """The size of each, oldest first."""

    @property
    def can_resume(self) -> bool:
        return self.manifest is not None and (self.begun or not self.manifest.follows_client)

    async def create(self, inputs: Mapping[int, int]) -> dict[int, StoredArray]:
        """Set room aside for inputs of these sizes."""
        arrays = {index: StoredArray(self.input(index), size) for index, size in inputs.items()}
        await on_disk(self._make, arrays)
        return arrays

    async def settle_input(self, index: int) -> Part:
        """Return once an input that has been uploaded would outlast a power cut."""
        await on_disk(sync, self.input(index))
        return await on_disk(whole_part, self.input(index))

    async def describe(self, manifest: Manifest) -> None:
        await write_head(self.path / "job", manifest)
        await on_disk(sync, self.path.parent)
        self.manifest = manifest

    async def begin(self, buffers: Mapping[int, Path]) -> None:
        """Hold on to these archives of its buffers, whatever is saved under their names later."""
        await on_disk(self._begin, buffers)
        self.begun = True

    def input(self, index: int) -> Path:
        return self.path / f"input-{index}"

    def buffer(self, slot: int) -> Path:
        return self.path / f"buffer-{slot}"

    def next_checkpoint(self) -> Path:
        self._number = max([self._number, *map(_number, self.checkpoints)]) + 1
        return self.path / f"{_CHECKPOINT}{self._number}"

    def drop_checkpoint(self, path: Path) -> asyncio.Future[None]:
        del self.checkpoints[path]
        return in_thread(_remove, path)

    async def count_setbacks(self, setbacks: int) -> None:
        """On a full disk, only this daemon knows."""

        def write() -> None:
            with contextlib.suppress(OSError):
                (self.path / "setbacks").write_bytes(b"." * setbacks)

        self.setbacks = setbacks
        await on_disk(write)

    def revoke(self) -> None:
        """See to it, at once, that no later daemon takes the job up."""
        if self.manifest:
            self.manifest = None
            _remove(self.path / "job")

    def delete(self) -> None:
        """This blocks."""
        self.revoke()
        shutil.rmtree(self.path, ignore_errors=True)

    def load(self) -> None:
        """This blocks."""
        with contextlib.suppress(DamagedError):
            self.manifest = Archive.open(self.path / "job", Manifest).head
        for draft in self.path.glob(f"*{DRAFT}"):
            _remove(draft)
        self.begun = (self.path / "begun").exists()
        with contextlib.suppress(OSError):
            self.setbacks = (self.path / "setbacks").stat().st_size
        for path in sorted(self.path.glob(f"{_CHECKPOINT}*[0-9]"), key=_number):
            self.checkpoints[path] = path.stat().st_size

    def _make(self, arrays: Mapping[int, StoredArray]) -> None:
        self.path.parent.parent.mkdir(mode=0o700, exist_ok=True)
        self.path.mkdir(parents=True)
        for array in arrays.values():
            allocate(array)

    def _begin(self, buffers: Mapping[int, Path]) -> None:
        for slot, archive in buffers.items():
            _remove(self.buffer(slot))
            os.link(archive, self.buffer(slot))
        (self.path / "begun").touch()
        sync(self.path)


class JobStore:
    def __init__(self, state_dir: Path) -> None:
        self._root = state_dir / "unfinished-1"

    def new(self, user: str, job: str) -> JobFolder:
        return JobFolder(self._root / user / job)

    def load(self) -> list[JobFolder]:
        """Call this only while the state folder is locked: it clears away drafts."""
        found = [JobFolder(path) for path in self._root.glob("*/*/")]
        for folder in found:
            folder.load()
        return found


def _number(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
