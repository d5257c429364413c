"""The `Kernq` service."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Sequence

import grpc

from kernq._protocol import encode_error
from kernq.errors import Error, Reason
from kernq.v1 import buffer_pb2, device_pb2, program_pb2
from kernqd.compiling.compiler import Compiler
from kernqd.compiling.validation import checked_source
from kernqd.jobs.buffers import Buffer
from kernqd.jobs.clients import Clients
from kernqd.jobs.programs import Program
from kernqd.rpc import decode, encode
from kernqd.rpc.status import Context, refusals
from kernqd.rpc.stream import ClientStream
from kernqd.settings import Settings
from kernqd.users import User
from kernqd.workers.device import SharedDevice

_TRIED_AND_FAILED = (Reason.COMPILE_FAILED, Reason.COMPILE_LIMIT, Reason.COMPILER_CRASHED)


class Service:
    def __init__(
        self,
        settings: Settings,
        user: User,
        devices: Sequence[SharedDevice],
        compiler: Compiler,
        clients: Clients,
    ) -> None:
        self._settings, self._user, self._devices = settings, user, devices
        self._compiler, self._clients = compiler, clients

    async def ListDevices(
        self, request: device_pb2.ListDevicesRequest, context: Context
    ) -> device_pb2.ListDevicesResponse:
        response = device_pb2.ListDevicesResponse()
        async with self._call(context):
            response.devices.extend(map(encode.device, self._devices))
        return response

    async def Connect(self, requests: object, context: Context) -> None:
        async with self._call(context) as user:
            first = await context.read()
            if first is grpc.aio.EOF or not first.HasField("hello"):
                raise Error(Reason.INVALID_ARGUMENT, "The first message must have a hello.")
            if first.hello.client_id:
                client = self._clients.find(user, first.hello.client_id)
            else:
                client = self._clients.open(user, self._named(first.hello.device))
            await ClientStream(client, context, self._settings).serve(first)

    async def Compile(
        self, request: program_pb2.CompileRequest, context: Context
    ) -> program_pb2.CompileResponse:
        response = program_pb2.CompileResponse()
        async with self._call(context) as user:
            client = self._clients.find(user, request.client_id) if request.client_id else None
            code = request.binary or request.text.encode()
            source = checked_source(
                request.language, code, request.defines, request.headers, request.options
            )
            devices = client.devices if client else self._devices
            try:
                program = await Program.compile(self._compiler, user, source, devices)
            except Error as error:
                if error.reason not in _TRIED_AND_FAILED:
                    raise
                response.error.CopyFrom(encode_error(encode.with_bounded_log(error)))
            else:
                if client:
                    client.programs.setdefault(decode.checked_id(request.program_id), program)
                response.program.CopyFrom(encode.program(program))
        return response

    async def CreateBuffer(
        self, request: buffer_pb2.CreateBufferRequest, context: Context
    ) -> buffer_pb2.CreateBufferResponse:
        response = buffer_pb2.CreateBufferResponse()
        async with self._call(context) as user:
            client = self._clients.find(user, request.client_id)
            for id in request.drop_buffers:
                client.drop_buffer(id)
            id = decode.checked_id(request.buffer_id)
            if id not in client.buffers:
                buffer = await Buffer.create(user, client.home(), decode.layout(request.layout))
                if client.closed or client.buffers.setdefault(id, buffer) is not buffer:
                    buffer.drop()
            response.device = client.buffer(id).device.info.id
        return response

    async def WriteBuffer(
        self, requests: AsyncIterator[buffer_pb2.WriteBufferRequest], context: Context
    ) -> buffer_pb2.WriteBufferResponse:
        async with self._call(context) as user:
            first = await anext(requests, None)
            if first is None:
                raise Error(Reason.INVALID_ARGUMENT, "The call had no message.")

            async def chunks() -> AsyncIterator[bytes]:
                yield first.data
                async for request in requests:
                    yield request.data

            buffer = self._clients.find(user, first.client_id).buffer(first.buffer_id)
            await buffer.write(first.offset, chunks())
        return buffer_pb2.WriteBufferResponse()

    async def ReadBuffer(self, request: buffer_pb2.ReadBufferRequest, context: Context) -> None:
        async with self._call(context) as user:
            buffer = self._clients.find(user, request.client_id).buffer(request.buffer_id)
            async with contextlib.aclosing(buffer.read(request.offset, request.size)) as chunks:
                async for chunk in chunks:
                    await context.write(buffer_pb2.ReadBufferResponse(data=chunk))

    async def FreeBuffer(
        self, request: buffer_pb2.FreeBufferRequest, context: Context
    ) -> buffer_pb2.FreeBufferResponse:
        async with self._call(context) as user:
            self._clients.find(user, request.client_id).drop_buffer(request.buffer_id)
        return buffer_pb2.FreeBufferResponse()

    @contextlib.asynccontextmanager
    async def _call(self, context: Context) -> AsyncIterator[User]:
        async with refusals(context):
            yield self._user

    def _named(self, name: str) -> Sequence[SharedDevice]:
        devices = [d for d in self._devices if name in ("", d.info.id, d.info.backend)]
        if not devices:
            ids = [device.info.id for device in self._devices]
            raise Error(
                Reason.NOT_FOUND,
                f"There is no device {name!r}. This daemon has: {', '.join(ids)}.",
                devices=ids,
            )
        return devices
