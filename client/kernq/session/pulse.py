"""Tells a daemon that has vanished from one that is at the far end of a slow link."""

from __future__ import annotations

from time import monotonic

from kernq.wire.protocol import HEARTBEAT_SECONDS, LARGE_INLINE_BYTES, SILENCE_SECONDS

_BULK_SECONDS = 150.0  # A message is heard only once it is whole, and may have 2 MiB.


class Pulse:
    """Silence is counted in our own heartbeats, so a pause of this process adds none."""

    def __init__(self) -> None:
        self.silent_beats = 0
        self.bulk = False
        """The daemon has said that large messages are on their way."""
        self.transfers: dict[object, int] = {}
        """Those that are under way, each with the bytes that it will bring."""
        self._beaten = monotonic()

    def is_due(self) -> bool:
        return monotonic() - self._beaten >= HEARTBEAT_SECONDS

    def has_stopped(self) -> bool:
        """Count one heartbeat of ours, and tell whether the daemon's have failed for too long."""
        self._beaten, self.silent_beats = monotonic(), self.silent_beats + 1
        bulk = self.bulk or sum(self.transfers.copy().values()) > LARGE_INLINE_BYTES
        if self.silent_beats * HEARTBEAT_SECONDS <= (_BULK_SECONDS if bulk else SILENCE_SECONDS):
            return False
        self.silent_beats = 0
        return True
