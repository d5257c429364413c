"""The long-lived stream that carries a client's jobs, and its mending when it breaks."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from typing import NamedTuple, NoReturn, Protocol, TypeVar

import grpc

from kernq.errors import Error, Reason
from kernq.session.channel import Channel, refusal
from kernq.session.config import Target
from kernq.session.credit import Credit
from kernq.session.pulse import Pulse
from kernq.session.stream import BrokenError, Stream, open_stream
from kernq.v1 import job_pb2
from kernq.v1.service_pb2 import ClientMessage, DaemonMessage, Hello, Welcome
from kernq.wire.chunks import ahead_of, split
from kernq.wire.polling import Poller
from kernq.wire.protocol import HEARTBEAT_SECONDS, RESUME_SECONDS, REVISION, decode_error
from kernq.wire.text import harmless

Result = TypeVar("Result")

_HELLO_SECONDS = 20.0
_RETRY_SECONDS = 0.05
_TIDY_SECONDS = 0.05
# How long those who wait for detached jobs wait for a daemon that has vanished, or has stopped.
_OUTAGE_SECONDS, _RESTART_SECONDS = 60.0, 600.0
_REATTACH_SECONDS = 0.25
_FORKED = (
    "This process was forked while a kernq client was open, and gRPC does not survive that.\n"
    "Start child processes with multiprocessing.get_context('spawn'), and connect in each."
)

_TOO_OLD = (
    "The daemon is older than this client, and cannot take its jobs.\n"
    "Ask the admin to upgrade it, or install the version of kernq that it has."
)

_open_links: weakref.WeakSet[Link] = weakref.WeakSet()
_forked = False


def _after_fork() -> None:
    global _forked
    _forked = _forked or bool(_open_links)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Missed(NamedTuple):
    """A message that a broken stream may have lost."""

    number: float  # its place in the order of sending
    message: ClientMessage
    chunks: Sequence[bytes] = ()


class Follower(Protocol):
    """A job, as the link sees it."""

    @property
    def outlasts_client(self) -> bool: ...

    def on_event(self, event: job_pb2.JobEvent, chunks: deque[memoryview]) -> None: ...

    def on_lost(self, error: Error) -> None: ...

    def catch_up(self, same_client: bool) -> list[Missed] | None:
        """Return what a new stream must be told, or None if the job cannot go on."""


class Link:
    """The daemon knows us by `client_id`, which changes if we are away for too long."""

    def __init__(self, target: Target, device: str, side_socket: bool, worker: str) -> None:
        check_not_forked()
        self.channel, self._device, self._side_socket = Channel(target), device, side_socket
        self._worker = worker
        self.client_id = ""  # empty while we are lost
        self._is_remote = not target.socket
        self.welcome = Welcome()
        self.closed = False
        self.on_warning: Callable[[str], None] = _log_warning
        """It is told the warnings of jobs whose events nobody reads."""
        self.poller = Poller()
        self.pulse, self.credit = Pulse(), Credit()
        self._followers: dict[str, Follower] = {}
        self._lock = threading.Lock()
        self._opening = threading.Lock()
        self._stream: Stream
        self._reader: threading.Thread | None = None
        self._loss: Error | None = None
        self._back_by = 0.0
        # Finalisers add to this, so it must need no lock.
        self._discarded: deque[tuple[str, str]] = deque()
        self._recently_discarded: deque[tuple[str, str]] = deque(maxlen=4096)
        self._tidy_bell: SimpleQueue[None] = SimpleQueue()
        self._bell_rung = False
        try:
            self.ensure_open()
        except BaseException:
            self.channel.close()
            raise
        _open_links.add(self)
        threading.Thread(target=self._tidy, name="kernq-tidy", daemon=True).start()

    def ensure_open(self) -> str:
        """Return the client's id, after starting afresh if it was lost."""
        check_not_forked()
        if self.closed:
            raise Error(Reason.UNAVAILABLE, "The client has been closed. Connect again.")
        if client_id := self.client_id:
            return client_id
        with self._opening:
            if not self.client_id:
                try:
                    self._greet("", _HELLO_SECONDS)
                except BrokenError as broken:
                    raise broken.verdict or self.channel.unreachable(broken.cause) from None
                (reader := threading.Thread(target=self._read, name="kernq", daemon=True)).start()
                self._reader = reader  # `close` may join it at any moment.
            return self.client_id

    def follow(
        self,
        id: str,
        follower: Follower,
        message: ClientMessage,
        client_id: str,
        chunks: Sequence[bytes] = (),
        may_join: bool = False,
    ) -> Follower:
        """Send the message that begins a job's events, or return who has them already."""
        with self._lock:
            if client_id != self.client_id:
                raise self.loss()
            if (known := self._followers.setdefault(id, follower)) is follower:
                self._put(message, chunks, may_join)
            return known

    @property
    def unfinished_jobs(self) -> int:
        return len(self._followers)

    def unfollow(self, id: str) -> None:
        self._followers.pop(id, None)
        self.credit.repay(id)
        self.discard("release", id)

    def send(self, message: ClientMessage, chunks: Sequence[bytes] = ()) -> None:
        with self._lock:
            self._put(message, chunks)

    def discard(self, field: str, id: str) -> None:
        """Add an id to a list of `ClientMessage`, to go with the next message or soon."""
        self._discarded.append((field, id))
        if not self._bell_rung:
            self._bell_rung = True
            self._tidy_bell.put(None)

    def dropped_buffers(self) -> list[str]:
        """Those of which the daemon may not have heard yet."""
        with self._lock:
            discarded = [*self._recently_discarded.copy(), *self._discarded.copy()]
        return [id for field, id in discarded[-256:] if field == "drop_buffers"]

    def call(
        self, client_id: str, attempt: Callable[[], Result], done: Callable[[], int] = int
    ) -> Result:
        """Make a call that is safe to repeat, and repeat it while the connection is mended.

        It is not given up while what it has `done` keeps changing.
        """
        failing_since = last_failure = 0.0
        done_before = 0
        while True:
            check_not_forked()
            stub = self.channel.stub
            try:
                return attempt()
            except grpc.RpcError as error:
                if (refused := refusal(error)) and refused.details.get("missing") != "client":
                    raise refused from None
                if (
                    now := time.monotonic()
                ) - last_failure > RESUME_SECONDS or done() != done_before:
                    failing_since = now
                last_failure, done_before = now, done()
                if now - failing_since > 2 * RESUME_SECONDS:
                    raise self.channel.unreachable(error) from None
            except ValueError:  # gRPC's word for a closed channel
                if not self.closed and self.channel.stub is stub:
                    raise
            if self.client_id != client_id:
                raise self.loss()
            time.sleep(_RETRY_SECONDS)

    def loss(self) -> Error:
        """Why we were last lost."""
        loss = self._loss or Error(Reason.UNAVAILABLE, "The connection was lost.")
        return Error(loss.reason, loss.message, **loss.details)

    def close(self) -> None:
        if self.closed or _forked:
            return
        self.closed = True
        self.send(ClientMessage(goodbye=True))
        self._tidy_bell.put(None)
        if self._reader and self._reader is not threading.current_thread():
            self._reader.join(RESUME_SECONDS)
        self._lose(Error(Reason.CANCELLED, "The client was closed before the job ended."))
        self.channel.close()
        _open_links.discard(self)

    def _put(
        self, message: ClientMessage, chunks: Sequence[bytes] = (), may_join: bool = False
    ) -> None:
        while self._discarded:
            field, id = discarded = self._discarded.popleft()
            getattr(message, field).append(id)
            self._recently_discarded.append(discarded)
        try:
            for part in ahead_of(message.SerializeToString(), chunks):
                self._stream.send(part, may_join and not chunks)
        except BaseException:
            self._stream.close()  # Chunks that have gone must not be taken for another job's.
            raise

    def _tidy(self) -> None:
        while not self.closed:
            with contextlib.suppress(Empty):
                self._tidy_bell.get(timeout=HEARTBEAT_SECONDS if self._is_remote else None)
                time.sleep(_TIDY_SECONDS)
                self._bell_rung = False
            beating = self._is_remote and self.client_id and self.pulse.is_due()
            if beating and self.pulse.has_stopped() and not self.closed:
                self.channel.reopen()
            elif beating or self._discarded:
                self.send(ClientMessage(moving=bool(self.pulse.transfers)))

    def _greet(self, client_id: str, seconds: float) -> None:
        """Open a stream, and tell it all that the last one may have lost."""
        self.channel.identify()
        stream = open_stream(self.channel, self._side_socket)
        timer = threading.Timer(seconds, stream.close)
        timer.start()
        try:
            hello = Hello(
                client_id=client_id,
                device=self._device,
                worker=self._worker,
                heartbeat=self._is_remote,
            )
            stream.send(ClientMessage(hello=hello).SerializeToString())
            if (welcome := _parsed(stream.receive()).welcome).revision < REVISION:
                raise BrokenError(Error(Reason.UNSUPPORTED, _TOO_OLD))
        except BaseException:
            stream.close()
            raise
        finally:
            timer.cancel()
        stranded = []
        with self._lock:
            self._stream, self.welcome, self.client_id = stream, welcome, welcome.client_id
            self._discarded.extend(self._recently_discarded)
            self._recently_discarded.clear()
            missed: list[Missed] = []
            for id, follower in list(self._followers.items()):
                if (messages := follower.catch_up(same_client=bool(client_id))) is None:
                    stranded.append(self._followers.pop(id, follower))
                missed += messages or []
            # They must come in their first order, for the sake of the buffers that they share.
            for _, message, chunks in sorted(missed, key=lambda each: each.number):
                self._put(message, chunks)
            if self._discarded or self.closed:
                self._put(ClientMessage(goodbye=self.closed))
        for follower in stranded:
            follower.on_lost(self.loss())

    def _read(self) -> None:
        while True:
            try:
                self._deliver(self._stream)
            except BrokenError as broken:
                verdict = broken.verdict
            self._stream.close()
            if self.closed:
                return
            if verdict and verdict.reason is Reason.UNAVAILABLE:
                self._back_by = time.monotonic() + _RESTART_SECONDS
            if verdict := verdict or self._resume():
                self._lose(verdict, but_detached=verdict.reason is Reason.UNAVAILABLE)
                self._reattach()
                return

    def _deliver(self, stream: Stream) -> NoReturn:
        chunks: deque[memoryview] = deque()
        while True:
            chunk, received = split(DaemonMessage, stream.receive())
            self.pulse.silent_beats = 0
            if chunk is not None:
                chunks.append(chunk)
                if not received:
                    continue
            if not (message := _parsed(received)).events:
                self.pulse.bulk = message.bulk
            for event in message.events:
                self._tell(event, chunks)
            chunks.clear()

    def _tell(self, event: job_pb2.JobEvent, chunks: deque[memoryview]) -> None:
        if follower := self._followers.get(event.job_id):
            follower.on_event(event, chunks)
        elif event.HasField("failed"):  # A batch has crossed with its queue's release.
            self.discard("release", event.job_id)

    def _resume(self) -> Error | None:
        """Mend the stream, or return why that is not to be."""
        deadline, client_id = time.monotonic() + RESUME_SECONDS, self.client_id
        self._loss = Error(
            Reason.UNAVAILABLE,
            f"The connection to {self.channel.target.address} was lost for more than "
            f"{RESUME_SECONDS:g} s, or the daemon has restarted. Jobs and buffers are gone, "
            "except for detached jobs.\nRun it again when the daemon is back.",
            address=self.channel.target.address,
        )
        while not self.closed and (left := deadline - time.monotonic()) > 0:
            try:
                self._greet(client_id, max(left, 1.0))
                return None
            except BrokenError as broken:
                refused = broken.verdict
                if refused and refused.details.get("missing") == "client":
                    client_id = ""
                    continue
                if refused:
                    return refused
            except ValueError:
                break
            time.sleep(_RETRY_SECONDS)
        return self._loss

    def _reattach(self) -> None:
        """Start afresh once the daemon is back, if any detached job is still being followed."""
        deadline, why = max(time.monotonic() + _OUTAGE_SECONDS, self._back_by), self.loss()
        while self._followers and not (self.closed or self.client_id):
            if why.reason is not Reason.UNAVAILABLE or time.monotonic() > deadline:
                with self._opening:
                    if not self.client_id:
                        self._lose(why)
                return
            time.sleep(_REATTACH_SECONDS)
            try:
                self.ensure_open()
            except Error as error:
                why = why if error.reason is Reason.UNAVAILABLE else error
            except ValueError:  # gRPC's word for a closed channel
                return

    def _lose(self, why: Error, but_detached: bool = False) -> None:
        with self._lock:
            self._loss, self.client_id = why, ""
            followers, self._followers = self._followers, {}
            for id, follower in list(followers.items()):
                if but_detached and follower.outlasts_client:
                    self._followers[id] = followers.pop(id)
            self._stream.close()
        for follower in followers.values():
            follower.on_lost(self.loss())


def _parsed(received: bytes) -> DaemonMessage:
    if (message := DaemonMessage.FromString(received)).HasField("error"):
        raise BrokenError(decode_error(message.error))
    return message


def check_not_forked() -> None:
    if _forked:
        raise Error(Reason.UNAVAILABLE, _FORKED)


def _log_warning(text: str) -> None:
    logging.getLogger("kernq").warning("%s", harmless(text))
