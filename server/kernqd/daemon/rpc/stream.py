"""One `Connect` call: a client's requests in, and its jobs' events out."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import cast

import grpc
from msgspec.structs import replace

from kernq.errors import Error, Reason
from kernq.v1 import job_pb2, service_pb2
from kernq.wire.chunks import ahead_of, split, wrap_all
from kernq.wire.protocol import (
    HEARTBEAT_SECONDS,
    INLINE_BYTES,
    LARGE_INLINE_BYTES,
    REVISION,
    SCRIPT_INLINE_BYTES,
)
from kernqd.core.planning.request import malformed
from kernqd.daemon import limits
from kernqd.daemon.jobs import events
from kernqd.daemon.jobs.clients import Client
from kernqd.daemon.jobs.job import Job
from kernqd.daemon.jobs.pacing import paced
from kernqd.daemon.jobs.registry import Jobs
from kernqd.daemon.rpc import decode, encode
from kernqd.daemon.rpc.admission import admit
from kernqd.daemon.rpc.silence import TcpPeer
from kernqd.daemon.rpc.socket_call import SocketCall
from kernqd.daemon.rpc.status import Context
from kernqd.daemon.users import Users

_LINGER_SECONDS, _LONGEST_LINGER, _LINGER_SHARE = 0.005, 0.025, 0.25
_SEVERAL = 3
_UNAWAITED = (events.Started, events.Progress)
_LEAST_CHUNK = 1 << 10  # what keeping one costs


class ClientStream:
    """Events wait in their jobs' own logs, so a client that stops reading costs no more memory."""

    def __init__(self, client: Client, context: Context, jobs: Jobs, users: Users) -> None:
        self._client, self._context, self._jobs, self._users = client, context, jobs, users
        self._news: dict[Job, None] = {}
        self._sent: dict[Job, int] = {}
        self._on_credit: dict[Job, None] = {}  # those that have not ended, oldest first
        self._wake = asyncio.Event()
        self._socket = context if isinstance(context, SocketCall) else None
        self._over = self._lingering = self._writer_idle = False
        self._heartbeat = self._beat_due = self._told_of_bulk = self._heard = False
        self._chunks: deque[memoryview] = deque()
        self._chunk_bytes = 0
        self._why: BaseException | None = None

    async def serve(self, first: service_pb2.ClientMessage) -> None:
        client = self._client
        client.attach(self)
        reader = asyncio.create_task(self._read(first))
        self._heartbeat = first.hello.heartbeat
        if (peer := self._context.peer()).startswith("ip"):
            asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS, self._beat, TcpPeer(peer))
        try:
            devices = map(encode.device, client.devices)
            welcome = service_pb2.Welcome(client_id=client.id, devices=devices, revision=REVISION)
            await self._context.write(
                service_pb2.DaemonMessage(welcome=welcome).SerializeToString()
            )
            await self._write()
        finally:
            self._over = True
            reader.cancel()
            client.detach(self)
        if self._why:
            raise self._why

    def notify(self, job: Job) -> None:
        self._news[job] = None
        is_urgent = self._is_urgent(job)
        if job.ended:
            self._on_credit.pop(job, None)
        if is_urgent:
            if (
                (socket := self._socket)
                and socket.writable
                and self._writer_idle
                and not self._over
            ):
                for message in self._next_messages():  # Waking the writer costs more than this.
                    socket.send(message)
            else:
                self._wake.set()
        elif not self._lingering:
            self._lingering = True
            asyncio.get_running_loop().call_later(self._linger_seconds(), self._stop_lingering)

    def _linger_seconds(self) -> float:
        """Jobs that have waited long in the queue lose little if their news waits for company."""
        oldest = next(iter(self._on_credit), None)
        waited = time.time() - oldest.submitted if oldest else 0.0
        return min(max(_LINGER_SHARE * waited, _LINGER_SECONDS), _LONGEST_LINGER)

    def _is_urgent(self, job: Job) -> bool:
        """Tell whether the client may be waiting for the job's latest event.

        A message costs more than a short job. So its start is told with its end, and that with the
        ends of others, while the client has several more on credit.
        """
        latest = job.events.latest
        if job not in self._on_credit:
            return latest is not None and not isinstance(latest, _UNAWAITED)
        if not job.ended:
            return not isinstance(latest, (events.Queued, *_UNAWAITED))
        is_long = job.device_seconds > self._linger_seconds() / _SEVERAL
        return is_long or len(self._on_credit) <= _SEVERAL

    def _beat(self, peer: TcpPeer) -> None:
        if self._over:
            return
        if not (self._heard or self._client.may_stop):
            peer.hang_up_if_silent()
        self._heard, self._beat_due = False, self._heartbeat
        self._wake.set()
        asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS, self._beat, peer)

    def _stop_lingering(self) -> None:
        self._lingering = False
        if self._news:
            self._wake.set()

    def forget(self, job: Job) -> None:
        self._news.pop(job, None)
        self._sent.pop(job, None)
        self._on_credit.pop(job, None)

    def hang_up(self, why: BaseException | None) -> None:
        self._over, self._why = True, why
        self._wake.set()

    async def _write(self) -> None:
        while not self._over:
            self._writer_idle = True
            await self._wake.wait()
            self._writer_idle = False
            self._wake.clear()
            for message in () if self._over else self._next_messages():
                await self._context.write(message)

    def _next_messages(self) -> Iterator[bytes]:
        """Gather events into one message. One with large arrays ends it, and they go ahead."""
        message, size = service_pb2.DaemonMessage(), 0
        large: list[bytes] = []
        while self._news and size <= INLINE_BYTES and not large:
            job = next(iter(self._news))
            for sequence, happened in job.events.after(self._sent.get(job, 0)):
                if size > INLINE_BYTES or large:
                    break
                if job.chunked and job.owner is self._client:
                    happened, large = _without_large_arrays(happened)
                event = message.events.add(job_id=job.id, sequence=sequence)
                encode.event(event, happened)
                self._sent[job] = sequence
                size += event.ByteSize()
            else:
                del self._news[job]
        if self._news:
            self._wake.set()
        if self._beat_due:
            self._beat_due = self._told_of_bulk = False
            yield b""
        if (large or size > LARGE_INLINE_BYTES) and self._heartbeat and not self._told_of_bulk:
            self._told_of_bulk = True
            yield service_pb2.DaemonMessage(bulk=True).SerializeToString()
        last: list[bytes] = []
        for array in large:
            for chunk in wrap_all(service_pb2.DaemonMessage, array):
                yield from last
                last = [chunk]
        if size:
            yield from ahead_of(message.SerializeToString(), last)

    async def _read(self, first: service_pb2.ClientMessage) -> None:
        """Act on messages until the client half-closes, after which it may still listen."""
        try:
            await self._act(first)
            while not self._over and (message := await self._context.read()) is not grpc.aio.EOF:
                if self._over:
                    return
                self._heard = True
                chunk, message = split(service_pb2.ClientMessage, message)
                if chunk is not None:
                    self._keep(chunk)
                if message:
                    await self._act(service_pb2.ClientMessage.FromString(message))
        except Error as error:
            self._client.close(error)
        except Exception as error:
            self.hang_up(error)

    def _keep(self, chunk: memoryview) -> None:
        self._client.transfers.note_movement()
        self._chunks.append(chunk)
        message = cast(bytes, chunk.obj)  # which the chunk keeps in memory
        self._chunk_bytes += max(len(message), _LEAST_CHUNK)
        if self._chunk_bytes > 2 * SCRIPT_INLINE_BYTES:
            raise malformed("more data came ahead of a job than it may have inline")

    async def _act(self, message: service_pb2.ClientMessage) -> None:
        client = self._client
        submit = message.submit
        lists = (
            message.release,
            message.end_transfers,
            message.drop_programs,
            message.drop_buffers,
            submit,
        )
        limits.ITEMS.check(sum(map(len, (*lists, message.watch, message.moved, message.cancel))))
        for id in message.release:
            client.release(id)
        for id in message.drop_programs:
            client.drop_program(id)
        for id in message.drop_buffers:
            client.drop_buffer(id)
        if len(submit) == 1:
            await self._submit(submit[0])
        else:
            async for _, request in paced(submit):
                await self._submit(request)
        for id in message.watch:
            if id not in client.jobs and not client.closed:
                client.follow(await self._jobs.watch(client.user, id))
        for moved in message.moved:
            if (job := client.jobs.get(moved.job_id)) and job.owner is client:
                job.moved(moved.sequence)
        for id in message.cancel:
            if job := client.jobs.get(id):
                job.stop(Error(Reason.CANCELLED, "The job was cancelled."))
        for id in message.end_transfers:
            client.transfers.end(decode.checked_id(id))
        if message.moving:
            client.transfers.note_movement()
        if message.goodbye:
            client.close()

    async def _submit(self, message: job_pb2.JobRequest) -> None:
        client, id = self._client, decode.checked_id(message.id)
        chunks, self._chunks, self._chunk_bytes = self._chunks, deque(), 0
        self._users.refresh()  # This closes the client if its token has been taken away.
        if client.closed:
            return
        job, admission = client.jobs.get(id), partial(admit, message, chunks, client)
        if not job and message.batch:
            client.follow(past := Job(id, client.user, lambda job: None))
            past.end(Error(Reason.NOT_FOUND, "The queue has ended, or has had no first batch."))
        elif not job:
            job = await self._jobs.submit(
                id, admission, client, on_credit=message.on_credit, dry_run=message.dry_run
            )
            if message.on_credit:
                self._on_credit[job] = None
            client.follow(job)
        elif job.owner is client and not job.ended:
            job.heard(min(message.heard, self._sent.get(job, 0)))
            await self._jobs.extend(job, message.batch, not message.more, admission)


def _without_large_arrays(event: events.Event) -> tuple[events.Event, list[bytes]]:
    if not isinstance(event, events.Finished | events.Done):
        return event, []
    large = {index: data for index, data in event.arrays.items() if len(data) > LARGE_INLINE_BYTES}
    if large:
        event = replace(event, arrays=event.arrays | dict.fromkeys(large, b""))
    return event, list(large.values())
