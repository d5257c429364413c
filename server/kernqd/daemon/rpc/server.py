"""The gRPC server and the sockets that it listens on."""

from __future__ import annotations

import asyncio
import os
import socket
import stat
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2_grpc

from kernq.v1 import buffer_pb2, service_pb2
from kernq.wire.chunks import warm_allocator
from kernq.wire.protocol import (
    MAX_REQUEST,
    PEER_SUFFIX,
    SYSTEM_SOCKET,
    is_loopback,
    keepalive,
    own_socket,
)
from kernqd.daemon.rpc.gate import Gate
from kernqd.daemon.rpc.service import Service
from kernqd.daemon.rpc.tls import Tls
from kernqd.settings import Settings, SettingsError

_SERVICE = service_pb2.DESCRIPTOR.services_by_name["Kernq"].full_name
_AS_BYTES = (
    buffer_pb2.WriteBufferRequest,
    buffer_pb2.ReadBufferResponse,
    service_pb2.ClientMessage,
    service_pb2.DaemonMessage,
)
_MAX_SOCKET_PATH = 107 - len(PEER_SUFFIX)


class Server:
    def __init__(self, settings: Settings, private: bool) -> None:
        """Take the sockets. Callers wait at them until `start`."""
        warm_allocator()
        self._server = grpc.aio.server(
            options=[
                *keepalive(watchful=not private),
                ("grpc.max_receive_message_length", MAX_REQUEST),
                ("grpc.http2.min_ping_interval_without_data_ms", 1000),
                ("grpc.max_concurrent_streams", 1024),
                ("grpc.so_reuseport", 0),
            ]
        )
        self._health = health.aio.HealthServicer()
        self.tls = (
            Tls(settings)
            if settings.tls_certificate or settings.tls_key or settings.tls_client_ca
            else None
        )
        self.sockets: list[Path] = []
        self.addresses = [self._listen(address) for address in settings.listen]

    async def start(self, service: Service, gate: Gate) -> None:
        self._server.add_generic_rpc_handlers([_handlers(service)])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflector = _GuardedReflection(gate)
        reflection_pb2_grpc.add_ServerReflectionServicer_to_server(reflector, self._server)
        await self.set_serving(True)
        await self._server.start()

    async def set_serving(self, serving: bool) -> None:
        answers = health_pb2.HealthCheckResponse
        for name in ("", _SERVICE):
            await self._health.set(name, answers.SERVING if serving else answers.NOT_SERVING)

    async def stop(self, grace: float) -> None:
        await self._health.enter_graceful_shutdown()
        # gRPC waits for a write to a peer that has half closed and reads no more.
        await asyncio.wait([asyncio.ensure_future(self._server.stop(grace))], timeout=grace + 5)

    def _listen(self, address: str) -> str:
        """Listen, and return the address with the port that was given out."""
        try:
            if address.startswith("unix:"):
                path = Path(address.removeprefix("unix:")).absolute()
                _prepare_socket(path)
                self._server.add_insecure_port(f"unix:{path}")
                path.chmod(0o666)  # Callers are known by their uid, and the folder may bar some.
                self.sockets.append(path)
                return f"unix:{path}"
            host, _, port = address.rpartition(":")
            if not host or not port.isdecimal() or int(port) > 65535:
                raise ValueError("it is neither HOST:PORT nor unix:PATH")
            if self.tls:
                credentials = self.tls.new_credentials()
                return f"{host}:{self._server.add_secure_port(address, credentials)}"
            if not is_loopback(host):
                raise ValueError(
                    "beyond loopback it needs TLS. Set tls_certificate and tls_key: "
                    "`kernqd certificate HOST` makes a pair to start with"
                )
            return f"{host}:{self._server.add_insecure_port(address)}"
        except RuntimeError:
            why = "the address is in use, or not to be had"
        except (OSError, ValueError) as error:
            why = str(error)
        raise SettingsError(f"The setting listen cannot be {address!r}: {why}.")


def _handlers(service: Service) -> Any:
    """As the generated code would make them, except that chunks of arrays stay plain bytes."""
    handlers, arity = {}, {False: "unary", True: "stream"}
    for method in service_pb2.DESCRIPTOR.services_by_name["Kernq"].methods:
        request, response = map(GetMessageClass, (method.input_type, method.output_type))
        kind = f"{arity[method.client_streaming]}_{arity[method.server_streaming]}"
        handlers[method.name] = getattr(grpc, f"{kind}_rpc_method_handler")(
            getattr(service, method.name),
            None if request in _AS_BYTES else request.FromString,
            None if response in _AS_BYTES else response.SerializeToString,
        )
    return grpc.method_handlers_generic_handler(_SERVICE, handlers)


class _GuardedReflection:
    def __init__(self, gate: Gate) -> None:
        names = [_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        self._gate, self._inner = gate, reflection.aio.ReflectionServicer(names)

    async def ServerReflectionInfo(self, requests: Any, context: Any) -> None:
        async with self._gate.call(context):
            async for response in self._inner.ServerReflectionInfo(requests, context):
                await context.write(response)


def _prepare_socket(path: Path) -> None:
    """gRPC removes whatever socket is in its way, so make sure that nobody is using it."""
    if len(os.fsencode(path)) > _MAX_SOCKET_PATH:
        raise ValueError(f"a socket's path may have at most {_MAX_SOCKET_PATH} bytes")
    private = path == own_socket() != SYSTEM_SOCKET
    path.parent.mkdir(mode=0o700 if private else 0o755, parents=True, exist_ok=True)
    if private and path.parent.stat().st_uid != os.getuid():
        raise ValueError("its folder belongs to someone else")
    if not path.exists():
        return
    if not stat.S_ISSOCK(path.stat().st_mode):
        raise ValueError("a file that is no socket is in the way")
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(str(path)) == 0:
            raise ValueError("another daemon is listening there")
