"""Makes a batch of a request. A script that its client has sent before is not checked again."""

from __future__ import annotations

import sys
from collections import deque

from msgspec.structs import replace

from kernq.errors import Error
from kernq.v1 import job_pb2
from kernq.wire.chunks import take_array
from kernqd.daemon.jobs.batch import Batch, Numbering
from kernqd.daemon.jobs.clients import Client
from kernqd.daemon.jobs.script import CheckedScript, StepError
from kernqd.daemon.jobs.script_cache import Prepared
from kernqd.daemon.rpc import decode


async def admit(
    message: job_pb2.JobRequest, chunks: deque[memoryview], client: Client, steps_before: int
) -> Batch:
    """`chunks` have come just ahead of the request."""
    request, key = decode.request(message), message.script
    is_queue, refusal = message.queue or message.batch or not request.last, None
    numbering = Numbering(steps_before, None if is_queue else len(request.order))
    if (prepared := client.scripts.find(key)) and prepared.script.is_current(client):
        if prepared.script.size and prepared.script.needs_claim:
            prepared.script.check_room()
    else:
        prepared = Prepared(CheckedScript(await decode.script(message, client.layout_of), client))
        try:
            await prepared.script.check()
        except StepError as wrong:
            refusal = Error(wrong.reason, wrong.message, **wrong.details)
            if wrong.index in request.order:
                refusal = numbering.name(refusal, request.order.index(wrong.index))
            if not (is_queue and key):
                raise refusal from None
            # The commands before it still run.
            message = decode.before_steps(message, range(wrong.index, sys.maxsize))
            if not (order := message.order[:]):
                raise refusal from None
            prepared = await _checked(message, client)
            size = sum(map(prepared.script.scalar_bytes.__getitem__, order))
            request = replace(request, order=order, scalars=request.scalars[:size])
        if key and not refusal and prepared.script.is_held_by(client):
            client.scripts.add(key, prepared)
    if chunks and request.chunked:
        data = [
            given if given[0] or not array.size else take_array(chunks, array.size)
            for array, given in zip(prepared.script.uploads, request.data, strict=False)
        ]
        request = replace(request, data=data)
    prepared.script.check_fit(request)
    window = client.window(request.window) if request.window else None
    try:
        return Batch(prepared, request, window, numbering, refusal=refusal)
    except Error as error:
        if not is_queue or not request.order:
            raise
        cause = error
    # The commands before the one that names a lost buffer still run.
    lost = {id for id, buffer in client.buffers.items() if buffer.is_lost}
    before = await decode.before_first_use(message, lost, client.layout_of)
    if not (order := before.order[:]):
        raise numbering.name(cause, 0)
    if order == request.order:
        whole = Error(cause.reason, f"{cause.message}\nNone of those ran.", **cause.details)
        raise numbering.name(whole, 0, len(order) - 1)
    request, refusal = replace(request, order=order), numbering.name(cause, len(order))
    return Batch(await _checked(before, client), request, window, numbering, refusal=refusal)


async def _checked(message: job_pb2.JobRequest, client: Client) -> Prepared:
    script = CheckedScript(await decode.script(message, client.layout_of), client)
    await script.check()
    return Prepared(script)
