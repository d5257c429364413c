"""The state of one job, as a machine that takes events and returns what to do about them.

A job is a row of batches: one for `run` or `submit`, and many for a queue. A batch is staged, which
builds its kernels and waits for its buffers and its memory. It then has one run on the worker, or
one for each tile, and a run takes turns on the device until it is done. Times are the seconds of
device time that the job has been charged, so that it is not blamed for its neighbours.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

from msgspec import Struct

from kernq.errors import Error, Reason

# Once it is asked to pause, a worker has only the slices in flight to finish. More beats than
# these do not put off the watchdog.
_BEATS_AFTER_PAUSE = 4


class State(Enum):
    IDLE = auto()  # It has run all that it was given, and more may come.
    STAGING = auto()
    WAITING = auto()  # for a turn
    RUNNING = auto()
    SAVING = auto()  # Its run is paused while a checkpoint is taken.
    STORING = auto()  # A batch has done all its work, and its results are on their way.
    SUSPENDED = auto()  # It waits for the next daemon.
    ENDED = auto()

    __hash__ = object.__hash__  # Enum's own is written in Python, and this is a hot key.


_WITH_TICKET = (State.WAITING, State.RUNNING)
_UNSTARTED = (State.STAGING, State.WAITING)


class Submitted(Struct):
    last: bool


class Staged(Struct):
    """A run is ready."""

    final: bool  # of its batch


class Granted(Struct):
    charged: float


class Recalled(Struct):
    """The scheduler wants the turn back."""


class Beat(Struct):
    charged: float


class Tick(Struct):
    charged: float


class Paused(Struct):
    pass


class Finished(Struct):
    """The worker has done all of the run."""


class Stored(Struct):
    """The batch is complete, with its results in hand."""


class Unharmed(Struct):
    """What the batch had in its worker is gone, and it can be staged again all the same."""


class Save(Struct):
    """A checkpoint is wanted."""

    last: bool = False  # The daemon is stopping.


class Saved(Struct):
    """The run may go on."""


class Failed(Struct):
    error: Error


class Stop(Struct):
    """A cancel, a limit or a shutdown. Nothing that is on the device is cut short."""

    error: Error
    abandoned: bool = False  # Nobody is left to take the results.


Event = (
    Submitted
    | Staged
    | Granted
    | Recalled
    | Beat
    | Tick
    | Paused
    | Finished
    | Stored
    | Unharmed
    | Save
    | Saved
    | Failed
    | Stop
)


class Action(Enum):
    STAGE = auto()  # the first batch that is not complete
    REQUEST_TURN = auto()
    START = auto()
    RESUME = auto()
    PAUSE = auto()
    KILL = auto()  # the worker, for the watchdog
    LEAVE_TURN = auto()  # or the wait for one
    DROP = auto()  # Have the worker forget the run.
    SAVE = auto()  # the paused run
    SUSPEND = auto()
    PROCEED = auto()  # to the batch's next run, or to its results
    ACKNOWLEDGE = auto()  # a batch that is not the last
    SUCCEED = auto()
    FAIL = auto()  # with `JobMachine.error`

    __hash__ = object.__hash__


Actions = tuple[Action, ...]


class JobMachine:
    def __init__(
        self, time_limit: float, watchdog_seconds: float, out_of_time: Callable[[float], Error]
    ) -> None:
        """`watchdog_seconds` is the longest that the worker may be silent."""
        self.state = State.IDLE
        self.error: Error | None = None
        """Why it is stopping, or has failed."""
        self._time_limit, self._watchdog_seconds = time_limit, watchdog_seconds
        self._out_of_time = out_of_time
        self._batches = 0
        self._closed = self._final = self._in_worker = self._abandoned = self._killed = False
        self._saving = self._suspending = False
        self._beats_left: int | None = None  # None until the worker is asked to end this turn
        self._heard = 0.0

    def handle(self, event: Event) -> Actions:
        """An event that the table does not list is stale, and changes nothing."""
        transition = _TRANSITIONS.get((self.state, type(event)))
        return transition(self, event) if transition else ()

    def patience(self, charged: float) -> float:
        """How much longer it can run before a `Tick` is due."""
        wait = self._heard + self._watchdog_seconds - charged
        return wait if self.error else min(wait, self._time_limit - charged)

    def _submitted(self, event: Submitted) -> Actions:
        self._batches += 1
        self._closed = event.last
        if self.state is not State.IDLE:
            return ()
        self.state = State.STAGING
        return (Action.STAGE,)

    def _staged(self, event: Staged) -> Actions:
        self.state, self._final = State.WAITING, event.final
        return (Action.REQUEST_TURN,)

    def _granted(self, event: Granted) -> Actions:
        if event.charged >= self._time_limit:
            return self._fail(self._out_of_time(event.charged))
        self.state, self._heard, self._beats_left = State.RUNNING, event.charged, None
        resumed, self._in_worker = self._in_worker, True
        return (Action.RESUME,) if resumed else (Action.START,)

    def _pause(self, event: object = None) -> Actions:
        if self._beats_left is not None:
            return ()
        self._beats_left = _BEATS_AFTER_PAUSE
        return (Action.PAUSE,)

    def _beat(self, event: Beat) -> Actions:
        if self._beats_left is not None:
            self._beats_left -= 1
        if self._beats_left is None or self._beats_left >= 0:
            self._heard = event.charged
        return ()

    def _tick(self, event: Tick) -> Actions:
        if event.charged - self._heard >= self._watchdog_seconds and not self._killed:
            self._killed = True
            return (Action.KILL,)
        if event.charged >= self._time_limit and not self.error:
            return self._stop_soon(Stop(self._out_of_time(event.charged)))
        return ()

    def _paused(self, event: Paused) -> Actions:
        if self.error:
            return self._fail(self.error)
        self.state = State.SAVING if self._saving else State.WAITING
        return (Action.LEAVE_TURN, Action.SAVE if self._saving else Action.REQUEST_TURN)

    def _save(self, event: Save) -> Actions:
        self._suspending |= event.last
        if self.state is State.RUNNING:
            self._saving = True
            return self._pause()
        if self.state is State.WAITING and self._in_worker:
            self.state = State.SAVING
            return (Action.LEAVE_TURN, Action.SAVE)
        return self._suspend() if event.last and self.state in _UNSTARTED else ()

    def _saved(self, event: Saved) -> Actions:
        self._saving = False
        if self._suspending:
            return self._suspend()
        self.state = State.WAITING
        return (Action.REQUEST_TURN,)

    def _suspend(self) -> Actions:
        has_ticket, self.state = self.state in _WITH_TICKET, State.SUSPENDED
        return (Action.LEAVE_TURN,) * has_ticket + (Action.SUSPEND,)

    def _finished(self, event: Finished) -> Actions:
        """A stop that came too late is no failure: whoever tried again would do the work twice."""
        self._in_worker = False
        if self.error and (self._abandoned or not self._final):
            return self._fail(self.error)
        if self._suspending and not self._final:
            return self._suspend()
        self.state = State.STORING if self._final else State.STAGING
        return (Action.LEAVE_TURN, Action.PROCEED)

    def _stored(self, event: Stored) -> Actions:
        self._batches -= 1
        if self._closed and not self._batches:
            self._end(None)
            return (Action.SUCCEED,)
        if self.error:
            return (Action.ACKNOWLEDGE, *self._fail(self.error))
        self.state = State.STAGING if self._batches else State.IDLE
        return (Action.ACKNOWLEDGE, Action.STAGE) if self._batches else (Action.ACKNOWLEDGE,)

    def _unharmed(self, event: Unharmed) -> Actions:
        self._in_worker = self._saving = self._killed = False
        if self.error:
            return self._fail(self.error)
        if self._suspending:
            return self._suspend()
        held, self.state = self.state is State.RUNNING, State.STAGING
        return (Action.LEAVE_TURN, Action.STAGE) if held else (Action.STAGE,)

    def _failed(self, event: Failed) -> Actions:
        cancelled = self.error and self.error.reason is Reason.CANCELLED
        if cancelled and event.error.reason is Reason.WATCHDOG:
            message = (
                "The job was cancelled. Its running slice did not end, so its worker was killed, "
                "and your buffers on this device are lost."
            )
            return self._fail(Error(Reason.CANCELLED, message))
        return self._fail(event.error)

    def _stop_now(self, event: Stop) -> Actions:
        return self._fail(event.error)

    def _stop_soon(self, event: Stop) -> Actions:
        self.error = self.error or event.error
        self._abandoned |= event.abandoned
        if self.state is State.RUNNING:
            return self._pause()
        return self._fail(self.error) if event.abandoned else ()

    def _fail(self, error: Error) -> Actions:
        """The one way to end without success."""
        has_ticket = self.state in _WITH_TICKET
        self._end(error)
        return (Action.DROP,) * self._in_worker + (Action.LEAVE_TURN,) * has_ticket + (Action.FAIL,)

    def _end(self, error: Error | None) -> None:
        self.state, self.error = State.ENDED, error
        del self._out_of_time  # It leads back to the driver, which would wait for the collector.


_TRANSITIONS: dict[tuple[State, type], Callable[[JobMachine, Any], Actions]] = {
    (State.IDLE, Submitted): JobMachine._submitted,
    (State.IDLE, Stop): JobMachine._stop_now,
    (State.STAGING, Submitted): JobMachine._submitted,
    (State.STAGING, Staged): JobMachine._staged,
    (State.STAGING, Stored): JobMachine._stored,  # It had nothing to run.
    (State.STAGING, Unharmed): JobMachine._unharmed,
    (State.STAGING, Failed): JobMachine._failed,
    (State.STAGING, Stop): JobMachine._stop_now,
    (State.STAGING, Save): JobMachine._save,
    (State.WAITING, Submitted): JobMachine._submitted,
    (State.WAITING, Granted): JobMachine._granted,
    (State.WAITING, Stop): JobMachine._stop_now,
    (State.WAITING, Save): JobMachine._save,
    (State.RUNNING, Submitted): JobMachine._submitted,
    (State.RUNNING, Recalled): JobMachine._pause,
    (State.RUNNING, Beat): JobMachine._beat,
    (State.RUNNING, Tick): JobMachine._tick,
    (State.RUNNING, Paused): JobMachine._paused,
    (State.RUNNING, Finished): JobMachine._finished,
    (State.RUNNING, Unharmed): JobMachine._unharmed,
    (State.RUNNING, Failed): JobMachine._failed,
    (State.RUNNING, Stop): JobMachine._stop_soon,
    (State.RUNNING, Save): JobMachine._save,
    (State.SAVING, Submitted): JobMachine._submitted,
    (State.SAVING, Save): JobMachine._save,
    (State.SAVING, Saved): JobMachine._saved,
    (State.SAVING, Unharmed): JobMachine._unharmed,
    (State.SAVING, Failed): JobMachine._failed,
    (State.SAVING, Stop): JobMachine._stop_now,
    (State.STORING, Submitted): JobMachine._submitted,
    (State.STORING, Stored): JobMachine._stored,
    (State.STORING, Failed): JobMachine._failed,
    (State.STORING, Stop): JobMachine._stop_soon,
    (State.STORING, Save): JobMachine._save,
    (State.STORING, Unharmed): JobMachine._unharmed,
    (State.SUSPENDED, Stop): JobMachine._stop_now,
}
