"""The `Kernq` service."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

import grpc

from kernq.errors import Error, Reason, invalid
from kernq.v1 import buffer_pb2, device_pb2, program_pb2
from kernq.v1.service_pb2 import ClientMessage
from kernq.wire.protocol import encode_error
from kernqd.core.planning.geometry import check_features, in_own_order
from kernqd.daemon import limits
from kernqd.daemon.compiling.compiler import Compiler
from kernqd.daemon.jobs.buffers import Buffer
from kernqd.daemon.jobs.clients import Client, Clients
from kernqd.daemon.jobs.programs import Program
from kernqd.daemon.jobs.registry import Jobs
from kernqd.daemon.jobs.transfers import Transfers
from kernqd.daemon.rpc import decode, encode, moving
from kernqd.daemon.rpc.gate import Gate, credential
from kernqd.daemon.rpc.keeping import Keeping
from kernqd.daemon.rpc.oversight import Oversight
from kernqd.daemon.rpc.status import Context
from kernqd.daemon.rpc.stream import ClientStream
from kernqd.daemon.state import results
from kernqd.daemon.workers.device import SharedDevice

_TRIED_AND_FAILED = (Reason.COMPILE_FAILED, Reason.COMPILE_LIMIT, Reason.COMPILER_CRASHED)


class Service(Oversight, Keeping):
    def __init__(
        self,
        gate: Gate,
        devices: Sequence[SharedDevice],
        compiler: Compiler,
        clients: Clients,
        jobs: Jobs,
    ) -> None:
        super().__init__(gate, devices, jobs)
        self._compiler, self._clients = compiler, clients
        self._patiently = Transfers(clients.stall_seconds).patiently  # whoever is calling

    async def ListDevices(
        self, request: device_pb2.ListDevicesRequest, context: Context
    ) -> device_pb2.ListDevicesResponse:
        response = device_pb2.ListDevicesResponse()
        async with self._gate.call(context):
            response.devices.extend(map(encode.device, self._devices))
        return response

    async def Connect(self, requests: object, context: Context) -> None:
        async with self._gate.call(context) as user:
            opening = await self._patiently(context.read())
            first = ClientMessage.FromString(b"" if opening is grpc.aio.EOF else opening)
            if not first.HasField("hello"):
                raise invalid("The first message must have a hello.")
            if first.hello.client_id:
                client = self._clients.find(user, first.hello.client_id)
                client.credential = credential(context)
            else:
                devices = self._named(first.hello.device)
                worker = first.hello.worker and decode.checked_id(first.hello.worker)
                client = self._clients.open(user, credential(context), devices, worker)
            await ClientStream(client, context, self._jobs, self._gate.users).serve(first)

    async def Compile(
        self, request: program_pb2.CompileRequest, context: Context
    ) -> program_pb2.CompileResponse:
        response = program_pb2.CompileResponse()
        async with self._gate.call(context) as user:
            client = self._clients.find(user, request.client_id) if request.client_id else None
            if client:
                decode.checked_id(request.program_id)
                limits.PROGRAMS.check(len(client.programs) + 1)
            devices = client.devices if client else self._devices
            try:
                with user.holding(request.ByteSize()):
                    program = await Program.compile(
                        self._compiler, user, decode.source(request), devices
                    )
            except Error as error:
                if error.reason not in _TRIED_AND_FAILED:
                    raise
                response.error.CopyFrom(encode_error(encode.with_bounded_log(error)))
            else:
                program.checked = request.checked
                if (
                    not client
                    or client.closed
                    or client.programs.setdefault(request.program_id, program) is not program
                ):
                    program.let_go()
                response.program.CopyFrom(encode.program(program))
        return response

    async def DescribeKernel(
        self, request: program_pb2.DescribeKernelRequest, context: Context
    ) -> program_pb2.DescribeKernelResponse:
        response = program_pb2.DescribeKernelResponse()
        async with self._gate.call(context) as user:
            client = self._clients.find(user, request.client_id)
            program = client.program(request.program_id)
            device = client.place([program], [])
            kernel = program.kernel(request.kernel, device)
            check_features(kernel, device.info)
            module = await program.build_only(kernel, device, client.tenant)
            built, required = module.limits[kernel.symbol], kernel.required_group
            response = program_pb2.DescribeKernelResponse(
                device=device.info.id,
                max_group_size=min(built.max_group, device.info.max_group),
                group_multiple=built.group_multiple,
                local_bytes=built.local_bytes,
                registers=built.registers,
                sub_group_size=built.sub_group_size,
                required_local_size=required
                and in_own_order(kernel, required, kernel.dimensions or 3),
                why_whole=kernel.unsplittable or module.why_whole,
                why_no_pause=kernel.unsplittable
                or module.why_whole
                or module.why_no_pause.get(kernel.symbol, ""),
            )
        return response

    async def CreateBuffer(
        self, request: buffer_pb2.CreateBufferRequest, context: Context
    ) -> buffer_pb2.CreateBufferResponse:
        response = buffer_pb2.CreateBufferResponse()
        async with self._gate.call(context) as user:
            client = self._clients.find(user, request.client_id)
            for id in request.drop_buffers:
                client.drop_buffer(id)
            id, layout = decode.checked_id(request.buffer_id), decode.layout(request.layout)
            if id not in client.buffers:
                limits.BUFFERS.check(len(client.buffers) + 1)
                if request.variable:
                    program = client.program(request.program_id)
                    buffer = await program.variable(
                        request.variable, layout, client.place([program], []), client.tenant
                    )
                else:
                    buffer = await Buffer.create(
                        client.tenant, client.home(), layout, not request.uninitialized
                    )
                if client.closed or client.buffers.setdefault(id, buffer) is not buffer:
                    buffer.drop()
            response.device = client.buffer(id).device.info.id
            if request.addressed:
                response.address = await client.buffer(id).expose_address()
        return response

    async def WriteBuffer(
        self, requests: object, context: Context
    ) -> buffer_pb2.WriteBufferResponse:
        async with self._gate.call(context) as user:
            if (opening := await self._patiently(context.read())) is grpc.aio.EOF:
                raise invalid("The call had no message.")
            first = buffer_pb2.WriteBufferRequest.FromString(opening)
            client = self._clients.find(user, first.client_id)
            response = await moving.write(client, first, context)
        return response

    async def ReadBuffer(self, request: buffer_pb2.ReadBufferRequest, context: Context) -> None:
        async with self._gate.call(context) as user:
            client = self._clients.find(user, request.client_id)
            await moving.read(client, self._holder(client, request.buffer_id), request, context)

    async def CopyWindow(
        self, request: buffer_pb2.CopyWindowRequest, context: Context
    ) -> buffer_pb2.CopyWindowResponse:
        async with self._gate.call(context) as user:
            client = self._clients.find(user, request.client_id)
            async with self._window_copier(client, request) as copy:
                await copy(request)
        return buffer_pb2.CopyWindowResponse()

    async def CopyWindows(self, requests: object, context: Context) -> None:
        async with self._gate.call(context) as user:
            if (request := await self._patiently(context.read())) is grpc.aio.EOF:
                raise invalid("The call had no message.")
            client = self._clients.find(user, request.client_id)
            async with self._window_copier(client, request) as copy:
                copies: asyncio.Queue[asyncio.Future[None] | None] = asyncio.Queue()
                starting = asyncio.create_task(self._start_copies(request, context, copy, copies))
                starting.add_done_callback(lambda _: copies.put_nowait(None))
                try:
                    while copying := await copies.get():
                        await copying
                        client.check_open()
                        await self._patiently(context.write(buffer_pb2.CopyWindowResponse()))
                    await starting
                finally:
                    left = [
                        starting,
                        *filter(None, (copies.get_nowait() for _ in range(copies.qsize()))),
                    ]
                    for task in left:
                        task.cancel()
                    await asyncio.gather(*left, return_exceptions=True)

    async def FreeBuffer(
        self, request: buffer_pb2.FreeBufferRequest, context: Context
    ) -> buffer_pb2.FreeBufferResponse:
        async with self._gate.call(context) as user:
            client = self._clients.find(user, request.client_id)
            await self._jobs.kept.free(client, request.buffer_id)
        return buffer_pb2.FreeBufferResponse()

    async def _start_copies(
        self,
        request: Any,
        context: Context,
        copy: Callable[[buffer_pb2.CopyWindowRequest], Awaitable[None]],
        copies: asyncio.Queue[asyncio.Future[None] | None],
    ) -> None:
        """Hand each to the worker as it comes, so that it need not wait between two."""
        while request is not grpc.aio.EOF:
            limits.COPIES.check(copies.qsize() + 1)
            copies.put_nowait(asyncio.ensure_future(copy(request)))
            request = await self._patiently(context.read())

    @contextlib.asynccontextmanager
    async def _window_copier(
        self, client: Client, first: buffer_pb2.CopyWindowRequest
    ) -> AsyncIterator[Callable[[buffer_pb2.CopyWindowRequest], Awaitable[None]]]:
        buffer, window = self._holder(client, first.buffer_id), client.window(first.window)
        if not isinstance(buffer, Buffer):
            raise invalid("Those bytes are not on a device, so they cannot go through a window.")
        async with buffer.turn(writes=first.to_device):
            yield lambda part: buffer.copy_window(
                part.offset, part.size, window, part.window_offset, first.to_device
            )

    def _holder(self, client: Client, id: str) -> Buffer | results.StoredArray:
        if id.startswith(results.PREFIX) and id not in client.offered:
            return self._jobs.results.open(client.user.key, id)
        return client.offered.get(id) or client.buffer(id)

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
