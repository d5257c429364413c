"""The account of each user's bytes under `state_dir`, which `result_space` bounds."""

from __future__ import annotations

from collections import Counter

from kernq.errors import Reason
from kernq.wire.units import show_size
from kernqd.daemon.state import DiskError


class Space:
    def __init__(self) -> None:
        self._sizes: dict[tuple[str, object], int] = {}
        self._used: Counter[str] = Counter()

    def used(self, user: str) -> int:
        return self._used[user]

    def hold(self, user: str, holder: object, size: int) -> None:
        """Count `size` bytes for the `holder`, in place of what it had."""
        self._used[user] += size - self._sizes.pop((user, holder), 0)
        if size:
            self._sizes[user, holder] = size

    def check(self, user: str, needed: int, quota: int, subject: str) -> None:
        """Raise `MEMORY_LIMIT` unless so many more bytes fit. `subject` ends with its verb."""
        if needed and (used := self.used(user)) + needed > quota:
            raise DiskError(
                Reason.MEMORY_LIMIT,
                f"{subject} {show_size(needed)} on the daemon's disk. You have "
                f"{show_size(used)} there, and result_space is {show_size(quota)}.\n"
                "Delete results that you have fetched (kernq delete JOB), or free kept buffers "
                "(kernq buffers).",
                needed=needed,
                held=used,
                limit=quota,
            )
