"""Measures and removes a scratch folder, whose contents an enemy may have chosen."""

from __future__ import annotations

import contextlib
import os
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path

_MAY_VANISH = contextlib.suppress(FileNotFoundError, NotADirectoryError)


def files_in(scratch: Path) -> Iterator[os.stat_result]:
    """Raises `OSError` where folders are nested too deep to be named."""
    folders = [str(scratch)]
    while folders:
        with _MAY_VANISH, os.scandir(folders.pop()) as entries:
            for entry in entries:
                with _MAY_VANISH:
                    yield entry.stat(follow_symlinks=False)
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)


def remove(scratch: Path) -> None:
    """Most are empty. The others may take seconds, so they get a thread, which exit waits for."""
    try:
        scratch.rmdir()
    except OSError:
        threading.Thread(target=_remove_tree, args=[scratch], name="scratch").start()


def _remove_tree(scratch: Path) -> None:
    """Folders are moved up before they are emptied: deep ones would overflow `shutil.rmtree`."""
    folders = [scratch]
    while folders:
        folder = folders.pop()
        with contextlib.suppress(OSError):
            for entry in list(folder.iterdir()):
                if entry.is_symlink() or not entry.is_dir():
                    entry.unlink()
                elif folder == scratch:
                    folders.append(entry)
                else:
                    folders.append(entry.rename(scratch / uuid.uuid4().hex))
            folder.rmdir()
    with contextlib.suppress(OSError):
        scratch.rmdir()
