"""The `Connect` call over the side socket, where a message costs a fifth of what gRPC's does."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, cast

from kernq.v1 import error_pb2
from kernq.v1.service_pb2 import DaemonMessage
from kernq.wire.protocol import FRAME, MAX_REQUEST
from kernqd.core.planning.request import malformed

_MAX_UNREAD = FRAME.size + MAX_REQUEST


class SocketCall(asyncio.Protocol):
    """Offers the service those methods of gRPC's context that it uses."""

    def __init__(self, token: str) -> None:
        self._token = token
        self._unread = bytearray()
        self._readable: asyncio.Future[None] | None = None
        self._writable = asyncio.Event()
        self._writable.set()
        self._transport: asyncio.Transport
        self._task: asyncio.Task[Any] | None = None

    async def serve(
        self, caller: socket.socket, method: Callable[[object, Any], Awaitable[None]]
    ) -> None:
        self._task = asyncio.current_task()
        await asyncio.get_running_loop().connect_accepted_socket(lambda: self, caller)
        try:
            await method(None, self)
        finally:
            self._task = None
            self._transport.abort()  # What a client leaves unread must not keep its socket open.

    @property
    def writable(self) -> bool:
        return self._writable.is_set()

    def invocation_metadata(self) -> Sequence[tuple[str, str]]:
        return [("authorization", self._token)] if self._token else []

    def peer(self) -> str:
        return "unix:"

    async def read(self) -> bytes:
        unread = self._unread
        while True:
            if len(unread) >= FRAME.size:
                if (end := FRAME.size + FRAME.unpack_from(unread)[0]) > _MAX_UNREAD:
                    raise malformed(f"a message has more than {MAX_REQUEST} bytes")
                if len(unread) >= end:
                    message = bytes(memoryview(unread)[FRAME.size : end])
                    del unread[:end]
                    return message
            self._transport.resume_reading()
            self._readable = asyncio.get_running_loop().create_future()
            await self._readable

    async def write(self, message: bytes) -> None:
        self.send(message)
        await self._writable.wait()

    async def abort(self, code: object, text: str, trailers: Sequence[tuple[str, bytes]]) -> None:
        error = error_pb2.Error.FromString(trailers[0][1])
        self.send(DaemonMessage(error=error).SerializeToString())
        raise asyncio.CancelledError  # As with gRPC's, the call goes no further.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._unread += data
        if self._readable and not self._readable.done():
            self._readable.set_result(None)
        else:
            self._transport.pause_reading()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._task:
            self._task.cancel()

    def send(self, message: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(FRAME.pack(len(message)) + message)
