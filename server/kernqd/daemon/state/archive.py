"""The file format of checkpoints, saved buffers and the descriptions of both.

An archive is the bytes of its parts, then an index in JSON, then the index's length and CRC-32 and
eight bytes that name the format. It gets its name only once all of it is on the disk, and is never
changed afterwards.
"""

from __future__ import annotations

import contextlib
import os
import struct
import zlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Generic, TypeVar

from msgspec import MsgspecError, Raw, Struct, json

from kernq.wire.protocol import CHUNK_BYTES
from kernqd.daemon.state import on_disk, sync

Head = TypeVar("Head")

DRAFT = ".draft"
"""Ends the name of an archive that is still being written."""

_FORMAT = b"kernq 1\n"
_FOOTER = struct.Struct("<QI8s")


class DamagedError(Exception):
    """A stored file is missing, or does not hold what was written."""


class Part(Struct, frozen=True):
    offset: int
    size: int
    crc: int


class _Index(Struct):
    head: Raw
    parts: dict[str, Part]


@dataclass(frozen=True)
class Archive(Generic[Head]):
    path: Path
    head: Head
    """What the writer had to say of the parts."""
    parts: dict[str, Part]

    @staticmethod
    def open(path: Path, kind: type[Head]) -> Archive[Head]:
        """Read the index, or raise `DamagedError`. This blocks."""
        try:
            with path.open("rb") as file:
                end = file.seek(-_FOOTER.size, os.SEEK_END)
                length, crc, format = _FOOTER.unpack(file.read())
                if format != _FORMAT or length > end:
                    raise DamagedError(path)
                file.seek(end - length)
                if zlib.crc32(text := file.read(length)) != crc:
                    raise DamagedError(path)
            index = json.decode(text, type=_Index)
            return Archive(path, json.decode(index.head, type=kind), index.parts)
        except (OSError, MsgspecError):
            raise DamagedError(path) from None

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts.values())

    async def read(self, name: str) -> AsyncGenerator[bytes]:
        async for chunk in read_part(self.path, self.parts[name]):
            yield chunk


class Draft:
    """An archive in the making. Call `seal` or `discard`."""

    def __init__(self, path: Path) -> None:
        self._path, self._draft = path, path.with_name(path.name + DRAFT)
        self._file: BinaryIO | None = None
        self._parts: dict[str, Part] = {}

    async def add(self, name: str, chunks: AsyncGenerator[bytes]) -> None:
        offset, size, crc = sum(part.size for part in self._parts.values()), 0, 0
        async with contextlib.aclosing(chunks):
            async for chunk in chunks:
                size, crc = size + len(chunk), await on_disk(self._append, chunk, crc)
        self._parts[name] = Part(offset, size, crc)

    async def seal(self, head: Head) -> Archive[Head]:
        """Return once it would outlast a power cut."""
        await on_disk(self._seal, head)
        return Archive(self._path, head, self._parts)

    async def discard(self) -> None:
        """Remove what has been written, unless it was sealed."""
        await on_disk(self._discard)

    def _append(self, data: bytes, crc: int) -> int:
        if self._file is None:
            self._file = self._draft.open("wb")
        self._file.write(data)
        return zlib.crc32(data, crc)

    def _seal(self, head: object) -> None:
        text = json.encode(_Index(Raw(json.encode(head)), self._parts))
        self._append(text + _FOOTER.pack(len(text), zlib.crc32(text), _FORMAT), 0)
        assert self._file
        self._file.close()
        sync(self._draft)
        self._draft.rename(self._path)
        self._file = None
        sync(self._path.parent)

    def _discard(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()
            with contextlib.suppress(OSError):
                self._draft.unlink()


async def write_head(path: Path, head: Head) -> None:
    """Write an archive that has no parts."""
    draft = Draft(path)
    try:
        await draft.seal(head)
    finally:
        await draft.discard()


def whole_part(path: Path) -> Part:
    """Describe all of a plain file, so that `read_part` can check it. This blocks."""
    size = crc = 0
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            size, crc = size + len(chunk), zlib.crc32(chunk, crc)
    return Part(0, size, crc)


async def read_part(path: Path, part: Part) -> AsyncGenerator[bytes]:
    """Yield its bytes. If they are wrong this ends with `DamagedError`, so use none before then."""

    def read(start: int, crc: int) -> tuple[bytes, int]:
        try:
            with path.open("rb") as file:
                file.seek(part.offset + start)
                data = file.read(min(CHUNK_BYTES, part.size - start))
        except OSError:
            raise DamagedError(path) from None
        return data, zlib.crc32(data, crc)

    size = crc = 0
    for start in range(0, part.size, CHUNK_BYTES):
        chunk, crc = await on_disk(read, start, crc)
        size += len(chunk)
        yield chunk
    if (size, crc) != (part.size, part.crc):
        raise DamagedError(path)
