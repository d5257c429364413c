"""Detached jobs' results on disk: in `results-1/USER/JOB`, a file for each array and `printed`.

An array's file is named by its index, and the history says what it holds. A job's folder has a dot
before its name until the job has ended, so what a crash leaves behind is never taken for a result.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import shutil
import time
from collections.abc import AsyncGenerator, AsyncIterable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from kernq.errors import Error, Reason, invalid
from kernq.wire.protocol import CHUNK_BYTES
from kernqd.daemon import limits
from kernqd.daemon.state import finished, in_thread, on_disk, sync
from kernqd.daemon.state.space import Space

PREFIX = "results/"
"""Begins the id under which ReadBuffer gives a result."""

_ID = re.compile(rf"{PREFIX}([^/]+)/(\d{{1,9}})", re.ASCII)
_PRINTED = "printed"
_CUT = b"\n[The rest was not kept: your result_space is full. See kernq delete.]\n"


class StoredArray:
    """Read and written as a buffer is."""

    def __init__(self, path: Path, size: int) -> None:
        self.path, self.size = path, size
        self.touched = time.monotonic()
        self.uses = 0

    async def write(self, offset: int, chunks: AsyncIterable[bytes | memoryview]) -> None:
        self.uses += 1
        try:
            async for chunk in chunks:
                self._check_span(offset, len(chunk))
                await on_disk(self._write, offset, chunk)
                offset += len(chunk)
        finally:
            self.uses -= 1

    async def read(self, offset: int, size: int) -> AsyncGenerator[bytes]:
        self._check_span(offset, size)
        for start in range(offset, offset + size, CHUNK_BYTES):
            yield await on_disk(self._read, start, min(CHUNK_BYTES, offset + size - start))

    def _check_span(self, offset: int, size: int) -> None:
        self.touched = time.monotonic()
        if offset + size > self.size:
            raise invalid(f"Bytes {offset} to {offset + size} lie outside an array of {self.size}.")

    def _write(self, offset: int, data: bytes) -> None:
        with self.path.open("r+b") as file:
            file.seek(offset)
            file.write(data)

    def _read(self, offset: int, size: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(offset)
            if len(data := file.read(size)) < size:
                raise OSError("a file has been cut short")
        return data


def allocate(array: StoredArray) -> None:
    """Make its file, with room for all of it. This blocks."""
    with array.path.open("wb") as file:
        if array.size:
            os.posix_fallocate(file.fileno(), 0, array.size)


@dataclass(slots=True)
class _Entry:
    sizes: dict[str, int]  # by the file's name
    finished: float | None = None
    quota: int = 0
    publishing: asyncio.Future[None] | None = None


class Results:
    def __init__(self, state_dir: Path) -> None:
        self.space = Space()
        self._root = state_dir / "results-1"
        self._known: dict[tuple[str, str], _Entry] = {}

    def load(self) -> None:
        """Call this only while the state folder is locked: it clears away unfinished jobs."""
        for folder in self._root.glob("*/*"):
            with contextlib.suppress(OSError):
                if folder.name.startswith("."):
                    shutil.rmtree(folder)
                else:
                    sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
                    entry = _Entry(sizes, folder.stat().st_mtime)
                    self._count(folder.parent.name, folder.name, entry)

    def has(self, user: str, job: str) -> bool:
        return (user, job) in self._known

    async def create(
        self, user: str, job: str, sizes: Mapping[int, int], quota: int
    ) -> dict[int, StoredArray]:
        """Count these arrays, whose files are yet to be made. Call `keep` or `fail` in the end."""
        limits.RESULTS.check(1 + sum(key == user for key, _ in self._known))
        self._count(user, job, _Entry({str(i): size for i, size in sizes.items()}, quota=quota))
        folder = self._root / user / f".{job}"
        await on_disk(self._make, folder)
        return {index: StoredArray(folder / str(index), size) for index, size in sizes.items()}

    async def keep(self, user: str, job: str, indices: Collection[int], printed: str) -> None:
        """Keep these arrays, and as much of the printed text as the quota has room for."""
        await finished(self._publish(user, job, indices, printed))

    def fail(self, user: str, job: str, printed: str) -> None:
        """Keep only what a failed job printed."""
        entry = self._known.get((user, job))
        if entry and printed and not entry.publishing:
            # If the disk fails too, the text is lost and the job's own error stands.
            self._publish(user, job, (), printed).add_done_callback(asyncio.Future.exception)
        else:
            self.delete(user, job)

    async def printed(self, user: str, job: str) -> str:
        entry = self._known.get((user, job))
        if not entry or _PRINTED not in entry.sizes:
            return ""
        if entry.publishing:
            await asyncio.wait([entry.publishing])
        with contextlib.suppress(OSError):
            data = await asyncio.to_thread((self._root / user / job / _PRINTED).read_bytes)
            return data.decode(errors="ignore")  # A cut may fall inside a character.
        return ""

    def open(self, user: str, id: str) -> StoredArray:
        match = _ID.fullmatch(id)
        entry = self._known.get((user, match[1])) if match else None
        if not match or not entry or entry.finished is None or match[2] not in entry.sizes:
            raise gone()
        return StoredArray(self._root / user / match[1] / match[2], entry.sizes[match[2]])

    def delete(self, user: str, job: str) -> asyncio.Future[None]:
        def remove() -> None:
            with contextlib.suppress(OSError):
                (self._root / user / job).rename(self._root / user / f".{job}")
            shutil.rmtree(self._root / user / f".{job}", ignore_errors=True)

        async def remove_after(publishing: asyncio.Future[None]) -> None:
            await asyncio.wait([publishing])
            await in_thread(remove)

        known = self._known.pop((user, job), None)
        self.space.hold(user, job, 0)
        if known and known.publishing and not known.publishing.done():
            return asyncio.ensure_future(remove_after(known.publishing))
        return in_thread(remove if known else lambda: None)

    def expire(self, before: float) -> None:
        for (user, job), entry in list(self._known.items()):
            if entry.finished is not None and entry.finished < before:
                self.delete(user, job)

    def _count(self, user: str, job: str, entry: _Entry) -> None:
        self._known[user, job] = entry
        self.space.hold(user, job, sum(entry.sizes.values()))

    def _make(self, folder: Path) -> None:
        self._root.mkdir(mode=0o700, exist_ok=True)
        folder.mkdir(parents=True)

    def _publish(
        self, user: str, job: str, indices: Collection[int], printed: str
    ) -> asyncio.Future[None]:
        entry = self._known[user, job]
        entry.sizes = {name: entry.sizes[name] for name in map(str, indices)}
        self._count(user, job, entry)
        text, room = printed.encode(errors="replace"), max(0, entry.quota - self.space.used(user))
        if len(text) > room:
            text = text[: max(0, room - len(_CUT))] + _CUT
        if text:
            entry.sizes[_PRINTED] = len(text)
            self._count(user, job, entry)

        def publish(folder: Path) -> None:
            if text:
                (folder / _PRINTED).write_bytes(text)
            for file in list(folder.iterdir()):
                sync(file) if file.name in entry.sizes else file.unlink()
            os.utime(folder)
            sync(folder)
            folder.rename(folder.with_name(job))
            sync(folder.parent)

        def expire_from_now(_: object) -> None:
            entry.finished = time.time()

        entry.publishing = in_thread(publish, self._root / user / f".{job}")
        entry.publishing.add_done_callback(expire_from_now)
        return entry.publishing


def gone() -> Error:
    return Error(
        Reason.NOT_FOUND,
        "The job's arrays are no longer kept: they were deleted, or are older than "
        "result_seconds.\nRun the job again.",
    )
