"""The order in which jobs, reads and writes get at memory that they share."""

from __future__ import annotations

from collections.abc import Callable, Mapping


class Timeline:
    """The unfinished uses of one buffer, or of one program's variables, oldest first."""

    __slots__ = ("uses", "writes")

    def __init__(self) -> None:
        self.uses: dict[Use, bool] = {}
        """Each with whether it writes."""
        self.writes = 0
        """How many that write have ended."""

    def ready(self) -> list[Use]:
        """Those that no earlier use holds up: one writer, or the readers at the front."""
        ready: list[Use] = []
        for use, writes in self.uses.items():
            if writes:
                return ready or [use]
            ready.append(use)
        return ready


class Use:
    """One place on each of several timelines, all taken at one moment, so none can deadlock.

    It may go ahead once every earlier use that it could upset, or be upset by, has ended.
    """

    __slots__ = ("_blocked_on", "_timelines", "damaged_by", "on_ready")

    def __init__(self, timelines: Mapping[Timeline, bool]) -> None:
        """Each timeline comes with whether this use writes to it."""
        self.on_ready: Callable[[], None] | None = None
        self.damaged_by: list[str] = []
        """The failed jobs that it waited for, and that may have left its memory part-written."""
        self._timelines = timelines
        self._blocked_on: set[Timeline] = set()
        for timeline, writes in timelines.items():
            if timeline.uses and (writes or any(timeline.uses.values())):
                self._blocked_on.add(timeline)
            timeline.uses[self] = writes

    @property
    def ready(self) -> bool:
        return not self._blocked_on

    def end(self, failed_job: str = "") -> None:
        """Give up its places. `failed_job` names it if later uses must know that it failed."""
        timelines, self._timelines = self._timelines, {}
        for timeline, writes in timelines.items():
            del timeline.uses[self]
            timeline.writes += writes
            if failed_job and writes:
                for later in timeline.uses:
                    if failed_job not in later.damaged_by:
                        later.damaged_by.append(failed_job)
        for timeline in timelines:
            for use in timeline.ready() if timeline.uses else ():
                if timeline in use._blocked_on:
                    use._blocked_on.remove(timeline)
                    if use.ready and use.on_ready:
                        use.on_ready()
