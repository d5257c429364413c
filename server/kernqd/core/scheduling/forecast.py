"""Tells from a job's progress whether it will run out of time."""

from __future__ import annotations

_SETTLE_SECONDS, _SETTLE_SHARE = 2.0, 0.1  # The first slices are small, and run cold.
_DOUBT = 0.1  # of the time that the rest seems to need


class Forecast:
    """A job overruns only if both its rate so far and its latest rate say so.

    Times are seconds of device time, so a busy neighbour changes nothing.
    """

    def __init__(self, limit: float) -> None:
        self._limit = limit
        # Seconds and fractions. The older lies between a quarter and a half of the way to now.
        self._older = self._newer = (0.0, 0.0)

    def overrun(self, seconds: float, fraction: float) -> float | None:
        """Take a reading, and return the seconds that the job needs if they exceed its limit."""
        if seconds >= 2 * self._newer[0]:
            self._older, self._newer = self._newer, (seconds, fraction)
        if not fraction or seconds < min(_SETTLE_SECONDS, _SETTLE_SHARE * self._limit):
            return None
        pace = seconds / fraction
        if fraction > self._older[1]:
            pace = min(pace, (seconds - self._older[0]) / (fraction - self._older[1]))
        rest = pace * (1 - fraction)
        return seconds + rest if seconds + rest * (1 - _DOUBT) > self._limit else None
