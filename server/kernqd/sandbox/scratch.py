"""Measures and removes a scratch folder, whose contents an enemy may have chosen."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


def files_in(scratch: Path) -> Iterator[os.stat_result]:
    """Raises `OSError` where folders are nested too deep to be named."""
    folders = [str(scratch)]
    while folders:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            with os.scandir(folders.pop()) as entries:
                for entry in entries:
                    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                        yield entry.stat(follow_symlinks=False)
                        if entry.is_dir(follow_symlinks=False):
                            folders.append(entry.path)


def remove(scratch: Path) -> None:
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
                    folders.append(entry.rename(tempfile.mkdtemp(dir=scratch)))
            folder.rmdir()
    with contextlib.suppress(OSError):
        scratch.rmdir()
