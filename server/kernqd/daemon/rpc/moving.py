"""The calls that stream a buffer's bytes, and take them up again after a cut."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator

import grpc

from kernq.v1.buffer_pb2 import (
    ReadBufferRequest,
    ReadBufferResponse,
    WriteBufferRequest,
    WriteBufferResponse,
)
from kernq.wire.chunks import unwrap, wrap
from kernq.wire.protocol import CHUNK_BYTES, SMALL_CHUNK_BYTES
from kernqd.daemon.jobs.buffers import Buffer
from kernqd.daemon.jobs.clients import Client
from kernqd.daemon.jobs.snapshots import Snapshot
from kernqd.daemon.jobs.transfers import Upload
from kernqd.daemon.rpc import decode
from kernqd.daemon.rpc.status import Context
from kernqd.daemon.state.results import StoredArray


async def write(client: Client, first: WriteBufferRequest, context: Context) -> WriteBufferResponse:
    transfers = client.transfers

    async def chunks() -> AsyncIterator[bytes | memoryview]:
        yield first.data
        while (request := await transfers.patiently(context.read())) is not grpc.aio.EOF:
            client.check_open()
            transfers.note_movement()
            yield unwrap(WriteBufferRequest, request)

    def holder() -> Buffer | StoredArray:
        return client.offered.get(first.buffer_id) or client.buffer(first.buffer_id)

    if not first.transfer:
        await holder().write(first.offset, chunks())
        return WriteBufferResponse()
    upload = transfers.upload(
        decode.checked_id(first.transfer),
        lambda: Upload(holder(), first.offset, first.size, transfers),
    )
    await upload.feed(first.skipped, chunks())
    return WriteBufferResponse(received=upload.received)


async def read(
    client: Client, holder: Buffer | StoredArray, request: ReadBufferRequest, context: Context
) -> None:
    transfers, offset, size = client.transfers, request.offset, request.size
    source: Buffer | StoredArray | Snapshot = holder
    id = request.snapshot and decode.checked_id(request.snapshot)
    if id and isinstance(holder, Buffer) and (transfers.has(id) or holder.is_being_written):
        source = await transfers.snapshot(id, client.user, holder, offset, size)
    step, untold = SMALL_CHUNK_BYTES if request.small_chunks else CHUNK_BYTES, request.versioned
    async with contextlib.aclosing(source.read(offset, size)) as chunks:
        async for chunk in chunks:
            client.check_open()
            if untold and not isinstance(source, StoredArray):  # Only now has the read its turn.
                untold, version = False, ReadBufferResponse(version=source.version)
                await transfers.patiently(context.write(version.SerializeToString()))
            for start in range(0, len(chunk), step):
                part = wrap(ReadBufferResponse, memoryview(chunk)[start : start + step])
                await transfers.patiently(context.write(part))
