"""The calls that keep, open and list buffers which outlive their clients."""

from __future__ import annotations

from kernq.errors import invalid
from kernq.v1 import buffer_pb2
from kernqd.core.planning.request import malformed
from kernqd.daemon import limits
from kernqd.daemon.jobs.backing import Backing
from kernqd.daemon.jobs.clients import Clients
from kernqd.daemon.jobs.registry import Jobs
from kernqd.daemon.rpc import decode, encode
from kernqd.daemon.rpc.gate import Gate
from kernqd.daemon.rpc.status import Context
from kernqd.daemon.state.buffers import Label

_MAX_NAME = 128
_MAX_DESCRIPTION = 1 << 16


class Keeping:
    _gate: Gate
    _clients: Clients
    _jobs: Jobs

    async def KeepBuffer(
        self, request: buffer_pb2.KeepBufferRequest, context: Context
    ) -> buffer_pb2.KeptBuffer:
        response = buffer_pb2.KeptBuffer()
        async with self._gate.call(context) as user:
            if len(request.description) > _MAX_DESCRIPTION:
                raise malformed("a description is too long")
            client = self._clients.find(user, request.client_id)
            label = Label(_name(request.name), decode.layout(request.layout), request.description)
            response = _described(await self._jobs.kept.keep(client, request.buffer_id, label))
        return response

    async def OpenBuffer(
        self, request: buffer_pb2.OpenBufferRequest, context: Context
    ) -> buffer_pb2.KeptBuffer:
        response = buffer_pb2.KeptBuffer()
        async with self._gate.call(context) as user:
            client = self._clients.find(user, request.client_id)
            limits.BUFFERS.check(len(client.buffers) + 1)
            id, name = decode.checked_id(request.buffer_id), _name(request.name)
            response = _described(await self._jobs.kept.open(client, id, name, request.key))
            if client.closed:
                client.drop_buffer(id)
        return response

    async def ListBuffers(
        self, request: buffer_pb2.ListBuffersRequest, context: Context
    ) -> buffer_pb2.ListBuffersResponse:
        response = buffer_pb2.ListBuffersResponse()
        async with self._gate.call(context) as user:
            response.buffers.extend(map(_described, await self._jobs.kept.listing(user)))
        return response


def _name(name: str) -> str:
    if not (0 < len(name) <= _MAX_NAME and name.isprintable()):
        raise invalid(
            f"{name[:_MAX_NAME]!r} cannot be a buffer's name. "
            f"Use 1 to {_MAX_NAME} printable characters."
        )
    return name


def _described(backing: Backing) -> buffer_pb2.KeptBuffer:
    if not (label := backing.label):
        return buffer_pb2.KeptBuffer()  # It has just been freed.
    return buffer_pb2.KeptBuffer(
        name=label.name,
        key=backing.files.key,
        layout=encode.layout(label.layout),
        description=label.description,
        device=backing.buffer.device.info.id,
        saved=backing.files.data.head.time if backing.files.data else 0.0,
        state="behind"
        if backing.behind or backing.lost
        else "saved"
        if backing.current
        else "changed",
    )
