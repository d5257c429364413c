"""What a long job says of its progress, and of its time limit."""

from __future__ import annotations

from kernq.errors import Error, Reason
from kernq.wire.units import show_seconds
from kernqd.core.scheduling.forecast import Forecast
from kernqd.daemon.jobs import events
from kernqd.daemon.jobs.batch import Numbering
from kernqd.daemon.jobs.job import Job


class ProgressReporter:
    """Tells a job's client how far it is, and warns once of each sign that it will not finish.

    Times are seconds of device time. A job that ends within its first slices never has one.
    """

    def __init__(self, job: Job, time_limit: float, capped: bool) -> None:
        """The limit is `capped` if it is the user's quota, and not what the job asked for."""
        self._job, self._meter, self._time_limit = job, job.meter, time_limit
        self._more_time = "ask the admin to raise job_seconds" if capped else "raise time_limit"
        self._forecast = Forecast(time_limit)
        self._warned_of_limit = self._warned_of_group = False
        self._group_seconds = 0

    def forget_rate(self) -> None:
        self._forecast = Forecast(self._time_limit)

    def advance(self, fraction: float, charged: float, numbering: Numbering) -> None:
        self._meter.fraction = fraction
        is_queue = numbering.steps is None  # Nobody knows how long a queue will be.
        note = "" if is_queue else self._foresee(fraction, charged)
        self._job.emit(events.Progress(fraction, note))

    def tell_of_groups(self, seconds: float, watchdog: float) -> None:
        """The fraction stands still while long groups run, so say how long they have."""
        if seconds > watchdog and not self._warned_of_group:
            self._warned_of_group = True
            text = (
                f"One work-group has run for more than {show_seconds(watchdog)}. It goes on until "
                f"it ends or the job's limit of {show_seconds(self._time_limit)} is used up.\n"
                "If that is not meant, cancel the job and look for an endless loop."
            )
            self._job.emit(events.Warned(text))
        if int(seconds) not in (0, self._group_seconds):
            self._group_seconds = int(seconds)
            note = f"groups have run for {show_seconds(int(seconds))}"
            self._job.emit(events.Progress(self._meter.fraction, note))

    def out_of_time(self, charged: float, numbering: Numbering) -> Error:
        fraction = self._meter.fraction
        if numbering.steps is None:
            what, how_far = "queue", f"in command {numbering.before:,} or a later one."
        elif fraction:
            needed = f"At that rate it needs about {charged / fraction:.3g} s."
            what, how_far = "job", f"when {fraction:.0%} done. {needed}"
        else:
            what, how_far = "job", "before any work-group was seen to end."
        return Error(
            Reason.TIME_LIMIT,
            f"The {what} used up its {self._time_limit:g} s of device time, and was stopped "
            f"{how_far}\nDo less in one {what}, or {self._more_time}.",
            limit=self._time_limit,
            fraction=fraction,
        )

    def _foresee(self, fraction: float, charged: float) -> str:
        """Warn once if the job will overrun its limit, and return a note for as long as it will."""
        if not (needed := self._forecast.overrun(charged, fraction)):
            return ""
        needs, limit = show_seconds(needed), show_seconds(self._time_limit)
        if not self._warned_of_limit:
            self._warned_of_limit = True
            text = (
                f"At this rate the job needs about {needs} of device time, and it will be stopped "
                f"at its limit of {limit}.\nDo less in one job, or {self._more_time}."
            )
            self._job.emit(events.Warned(text))
        return f"needs {needs}, over its limit of {limit}"
