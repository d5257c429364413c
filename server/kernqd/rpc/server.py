"""The gRPC server and the sockets that it listens on."""

from __future__ import annotations

import ipaddress
import os
import socket
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kernq._protocol import KEEPALIVE
from kernq.v1 import service_pb2, service_pb2_grpc
from kernqd.rpc.service import Service
from kernqd.settings import SettingsError

MAX_REQUEST = 32 << 20
"""Arrays come in chunks, but a source or a long list of steps comes in one message."""

_SERVICE = service_pb2.DESCRIPTOR.services_by_name["Kernq"].full_name
_MAX_SOCKET_PATH = 107


class Server:
    def __init__(self, listen: Sequence[str]) -> None:
        """Take the sockets. Callers wait at them until `start`."""
        self._server = grpc.aio.server(
            options=[
                *KEEPALIVE,
                ("grpc.max_receive_message_length", MAX_REQUEST),
                ("grpc.http2.min_ping_interval_without_data_ms", 1000),
                ("grpc.so_reuseport", 0),
            ]
        )
        self._health = health.aio.HealthServicer()
        self.addresses = [self._listen(address) for address in listen]

    async def start(self, service: Service) -> None:
        service_pb2_grpc.add_KernqServicer_to_server(cast(Any, service), self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = [_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._server)
        await self._health.set(_SERVICE, health_pb2.HealthCheckResponse.SERVING)
        await self._server.start()

    async def stop(self, grace: float) -> None:
        await self._health.enter_graceful_shutdown()
        await self._server.stop(grace)

    def _listen(self, address: str) -> str:
        """Listen, and return the address with the port that was given out."""
        try:
            if address.startswith("unix:"):
                path = Path(address.removeprefix("unix:")).absolute()
                _prepare_socket(path)
                self._server.add_insecure_port(f"unix:{path}")
                path.chmod(0o600)
                return f"unix:{path}"
            host, _, port = address.rpartition(":")
            if not host or not port.isdecimal() or int(port) > 65535:
                raise ValueError("it is neither HOST:PORT nor unix:PATH")
            if not _is_loopback(host):
                raise ValueError("anyone could connect there. Use 127.0.0.1 or a Unix socket")
            return f"{host}:{self._server.add_insecure_port(address)}"
        except RuntimeError:
            why = "the address is in use, or not to be had"
        except (OSError, ValueError) as error:
            why = str(error)
        raise SettingsError(f"The setting listen cannot be {address!r}: {why}.")


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def _prepare_socket(path: Path) -> None:
    """gRPC removes whatever socket is in its way, so make sure that nobody is using it."""
    if len(os.fsencode(path)) > _MAX_SOCKET_PATH:
        raise ValueError(f"a socket's path may have at most {_MAX_SOCKET_PATH} bytes")
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not path.exists():
        return
    if not stat.S_ISSOCK(path.stat().st_mode):
        raise ValueError("a file that is no socket is in the way")
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(str(path)) == 0:
            raise ValueError("another daemon is listening there")
