"""What outlives the daemon: accounts, history, detached jobs and kept buffers. All is versioned."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from kernq.errors import Error, Reason

Result = TypeVar("Result")

# A sync can take many seconds, and must not hold up the threads that other jobs wait for.
_threads = ThreadPoolExecutor(16, "disk")


class DiskError(Error):
    """The disk is full or failing, or the user's share of it is used up."""


def disk_trouble(what: str, cause: object) -> DiskError:
    why = cause.strerror if isinstance(cause, OSError) and cause.strerror else cause
    return DiskError(
        Reason.UNAVAILABLE,
        f"The daemon cannot {what}: {why}.\nAsk the admin to check the disk under state_dir.",
    )


def sync(path: Path) -> None:
    """Make a file's bytes, or a folder's names, last through a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def in_thread(work: Callable[..., Result], *arguments: object) -> asyncio.Future[Result]:
    return asyncio.get_running_loop().run_in_executor(_threads, work, *arguments)


async def on_disk(work: Callable[..., Result], *arguments: object) -> Result:
    """Do blocking work off the loop, and raise `DiskError` if the disk fails."""
    return await finished(in_thread(work, *arguments))


async def finished(done: asyncio.Future[Result]) -> Result:
    """A thread cannot be stopped, so even a cancelled caller waits for it."""
    try:
        return await asyncio.shield(done)
    except OSError as error:
        raise disk_trouble("keep your arrays on its disk", error) from None
    except asyncio.CancelledError:
        await asyncio.gather(done, return_exceptions=True)
        raise
