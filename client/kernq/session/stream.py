"""The two carriers of a client's messages: a gRPC call, and on one host the side socket."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Any, Protocol, cast

import grpc

from kernq.errors import Error
from kernq.session.channel import Channel, refusal
from kernq.wire.protocol import FRAME

_JOINED_BYTES = 128 << 10


class BrokenError(Exception):
    """The stream has ended. `verdict` is what the daemon said, if it said anything."""

    def __init__(self, verdict: Error | None = None, cause: grpc.RpcError | None = None) -> None:
        self.verdict, self.cause = verdict, cause


class Stream(Protocol):
    def send(self, message: bytes, may_join: bool = False) -> None:
        """A message that cannot be sent is lost, and `receive` then raises.

        Those in a row that `may_join` can go as one, whose lists are then each in their order.
        """

    def receive(self) -> bytes:
        """Wait for the next message, or raise `BrokenError`."""

    def close(self) -> None:
        """End it, from any thread."""


def open_stream(channel: Channel, side_socket: bool) -> Stream:
    if side_socket and (connected := channel.connect_side_socket()):
        return _SocketStream(connected)
    return _GrpcStream(channel)


class _GrpcStream:
    def __init__(self, channel: Channel) -> None:
        self._outbox: SimpleQueue[tuple[bytes, bool] | None] = SimpleQueue()
        self._call: Any = channel.connect(_joined(self._outbox), metadata=channel.metadata)

    def send(self, message: bytes, may_join: bool = False) -> None:
        self._outbox.put((message, may_join))

    def receive(self) -> bytes:
        try:
            return cast(bytes, next(self._call))
        except StopIteration:
            raise BrokenError from None
        except grpc.RpcError as error:
            raise BrokenError(refusal(error), error) from None

    def close(self) -> None:
        self._outbox.put(None)
        self._call.cancel()


class _SocketStream:
    def __init__(self, connected: socket.socket) -> None:
        self._socket, self._file = connected, connected.makefile("rb", 1 << 16)

    def send(self, message: bytes, may_join: bool = False) -> None:
        try:
            self._socket.sendall(FRAME.pack(len(message)) + message)
        except OSError:
            pass  # The daemon's last words may still be there to read.
        except BaseException:
            self.close()  # Half a message has gone, so only a new stream will do.
            raise

    def receive(self) -> bytes:
        with contextlib.suppress(OSError):
            if len(head := self._file.read(FRAME.size)) == FRAME.size:
                (size,) = FRAME.unpack(head)
                if len(body := self._file.read(size)) == size:
                    return body
        raise BrokenError

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        """Only now can no thread be using the descriptor."""
        self._file.close()
        self._socket.close()


def _joined(outbox: SimpleQueue[tuple[bytes, bool] | None]) -> Iterator[bytes]:
    """A message costs gRPC more than a small job costs kernq, so join those that are waiting."""
    row = b""
    while item := outbox.get():
        message, may_join = item
        if may_join:
            row += message
        if row and (not may_join or outbox.empty() or len(row) > _JOINED_BYTES):
            yield row
            row = b""
        if not may_join:
            yield message
