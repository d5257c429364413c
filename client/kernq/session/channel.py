"""The sockets to a daemon, and the one place where gRPC's errors become kernq's."""

from __future__ import annotations

import json
import socket
from collections.abc import Sequence
from typing import Any, cast

import grpc

from kernq.errors import Error, Reason
from kernq.session.config import USE_ANOTHER_HOST, Target, can_host_daemon
from kernq.v1 import error_pb2, service_pb2_grpc
from kernq.wire.protocol import ERROR_KEY, PEER_SUFFIX, decode_error, is_loopback, keepalive

_PEER_SECONDS = 10.0
_START_ONE = "Start one with `kernqd serve`, name one in KERNQ_ADDRESS, or use kernq.local()."

_REASONS = {
    grpc.StatusCode.UNIMPLEMENTED: Reason.UNSUPPORTED,
    grpc.StatusCode.UNAUTHENTICATED: Reason.UNAUTHENTICATED,
    grpc.StatusCode.RESOURCE_EXHAUSTED: Reason.INVALID_ARGUMENT,
}


class Channel:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.metadata: tuple[tuple[str, str], ...] = ()
        self._token = ""
        self._open()

    def reopen(self) -> None:
        """Give up a connection that has gone silent. The calls on it fail, as after a cut."""
        silent = self._channel
        self._open()
        silent.close()

    def _open(self) -> None:
        target = self.target
        options = [
            *keepalive(watchful=not target.socket),
            ("grpc.max_receive_message_length", 64 << 20),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 250),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_http_proxy", 0),
            ("grpc.enable_retries", 0),
        ]
        if self.secure:
            own = target.client_certificate.encode() or None
            credentials = grpc.ssl_channel_credentials(
                target.certificate.encode() or None, own, own
            )
            self._channel = grpc.secure_channel(target.address, credentials, options)
        else:
            self._channel = grpc.insecure_channel(target.address, options)
        self.stub = service_pb2_grpc.KernqStub(self._channel)
        # These take and give bytes. See `kernq.wire.chunks`.
        self.connect: Any = self._channel.stream_stream("/kernq.v1.Kernq/Connect")
        self.write_buffer: Any = self._channel.stream_unary("/kernq.v1.Kernq/WriteBuffer")
        self.read_buffer: Any = self._channel.unary_stream("/kernq.v1.Kernq/ReadBuffer")

    @property
    def secure(self) -> bool:
        """A token never leaves this host in the clear."""
        target = self.target
        host = target.address.rpartition(":")[0]
        return not target.socket and bool(target.certificate or not is_loopback(host))

    def identify(self) -> None:
        """Settle on a token. On a Unix socket the daemon gives one out for our uid."""
        self._token = token = self.target.token or self.ask_peer({"ask": "token"}).get("token", "")
        self.metadata = (("authorization", f"Bearer {token}"),) if token else ()

    def ask_peer(self, request: dict[str, str], descriptors: Sequence[int] = ()) -> dict[str, Any]:
        """Use the side socket. The reply is empty if there is none to be had."""
        if not self.target.socket:
            return {}
        with socket.socket(socket.AF_UNIX) as peer:
            return self._ask(peer, request, descriptors)

    def connect_side_socket(self) -> socket.socket | None:
        """Return a socket that stands in for the `Connect` call, if one is to be had."""
        if not self.target.socket:
            return None
        peer = socket.socket(socket.AF_UNIX)
        if not self._ask(peer, {"ask": "connect", "token": self._token}, ()).get("connected"):
            peer.close()
            return None
        peer.settimeout(None)
        return peer

    def _ask(
        self, peer: socket.socket, request: dict[str, str], descriptors: Sequence[int]
    ) -> dict[str, Any]:
        try:
            peer.settimeout(_PEER_SECONDS)
            peer.connect(f"{self.target.socket}{PEER_SUFFIX}")
            socket.send_fds(peer, [json.dumps(request).encode()], descriptors)
            return cast(dict[str, Any], json.loads(peer.recv(4096)))
        except (OSError, ValueError):
            return {}

    def close(self) -> None:
        self._channel.close()

    def unreachable(self, error: grpc.RpcError | None) -> Error:
        details = (error and error.details()) or ""
        if any(sign in details.lower() for sign in ("ssl", "handshake", "peer name", "hostname")):
            advice = "TLS failed: check the certificate, and that it names this host."
        elif "refused" in details or "No such file" in details or self.target.socket:
            advice = _START_ONE if can_host_daemon() else USE_ANOTHER_HOST
        elif self.secure:
            advice = "Check the address. If it asks for mutual TLS, give client_certificate."
        else:
            advice = "Check the address. If it uses TLS, give its certificate."
        return Error(
            Reason.UNAVAILABLE,
            f"No daemon answers at {self.target.address}.\n{advice}",
            address=self.target.address,
            cause=details,
        )


def refusal(error: grpc.RpcError) -> Error | None:
    """Return what the daemon said, or None if the connection failed instead."""
    for key, value in cast(Any, error.trailing_metadata()) or ():
        if key == ERROR_KEY:
            return decode_error(error_pb2.Error.FromString(value))
    if reason := _REASONS.get(error.code()):
        return Error(reason, f"The daemon refused the call: {error.details()}")
    return None
