"""Buffers on disk, in `buffers-1/USER/`. Each has up to three files, named by its key.

`KEY.data` is an archive of its contents when it was last saved. `KEY.name` is an archive that gives
a kept buffer its name. The empty `KEY.current` is removed before the buffer is changed, which even
a full disk allows, so the next daemon knows whether the saved contents are the latest.
"""

from __future__ import annotations

import contextlib
import secrets
import time
from collections.abc import AsyncGenerator
from pathlib import Path

import structlog
from msgspec import Struct

from kernqd.core.planning.request import Layout
from kernqd.daemon.state import on_disk, sync
from kernqd.daemon.state.archive import DRAFT, Archive, DamagedError, Draft, write_head

CONTENTS = "contents"
"""The one part of a buffer's archive."""

log = structlog.get_logger()


class Saved(Struct, frozen=True):
    layout: Layout
    device: str
    time: float


class Label(Struct, frozen=True):
    """A kept buffer's name, and the type and shape that it was kept as."""

    name: str
    layout: Layout
    description: str


class BufferFiles:
    def __init__(self, folder: Path, key: str) -> None:
        self.user, self.key = folder.name, key
        self.data: Archive[Saved] | None = None
        self.label: Label | None = None
        self.marked_current = False
        self._folder = folder

    async def save(self, layout: Layout, device: str, contents: AsyncGenerator[bytes]) -> None:
        """Replace the saved contents. If that fails, the earlier ones stay."""
        await on_disk(self._make_folder)
        draft = Draft(self._path("data"))
        try:
            await draft.add(CONTENTS, contents)
            self.data = await draft.seal(Saved(layout, device, time.time()))
        finally:
            await draft.discard()

    async def mark_current(self) -> None:
        self.marked_current = True  # If this is cut short, the mark may be there.
        await on_disk(self._path("current").touch)

    async def mark_changed(self) -> None:
        if self.marked_current:
            await on_disk(self._remove, "current")
            self.marked_current = False

    async def name(self, label: Label) -> None:
        await write_head(self._path("name"), label)
        self.label = label

    async def forget_name(self) -> None:
        await on_disk(self._remove, "name")
        self.label = None

    def delete(self) -> None:
        """This blocks."""
        with contextlib.suppress(OSError):
            self._remove("name", "current", "data")

    def load(self) -> None:
        """This blocks. Damaged contents count as missing, and a damaged name is made up."""
        with contextlib.suppress(DamagedError):
            self.data = Archive.open(self._path("data"), Saved)
        try:
            self.label = Archive.open(self._path("name"), Label).head
        except DamagedError:
            if self._path("name").exists():
                name = f"recovered-{self.key}"
                self.label = Label(name, self.data.head.layout, "") if self.data else None
                log.warning("kept buffer's name damaged", user=self.user, name=self.label and name)
        self.marked_current = self._path("current").exists()

    def _path(self, kind: str) -> Path:
        return self._folder / f"{self.key}.{kind}"

    def _make_folder(self) -> None:
        self._folder.parent.mkdir(mode=0o700, exist_ok=True)
        self._folder.mkdir(exist_ok=True)

    def _remove(self, *kinds: str) -> None:
        for kind in kinds:
            self._path(kind).unlink(missing_ok=True)
        sync(self._folder)


class BufferStore:
    def __init__(self, state_dir: Path) -> None:
        self._root = state_dir / "buffers-1"

    def new(self, user: str) -> BufferFiles:
        return BufferFiles(self._root / user, secrets.token_hex(8))

    def load(self) -> list[BufferFiles]:
        """Call this only while the state folder is locked: it clears away drafts."""
        for draft in self._root.glob(f"*/*{DRAFT}"):
            with contextlib.suppress(OSError):
                draft.unlink()
        places = {(path.parent, path.name.partition(".")[0]) for path in self._root.glob("*/*")}
        found = [BufferFiles(folder, key) for folder, key in sorted(places)]
        for files in found:
            files.load()
        return found
