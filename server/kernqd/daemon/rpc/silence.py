"""Hangs up on a TCP peer from which no byte has come for too long.

gRPC goes by the answers to its pings, which on a slow link queue behind minutes of data. The kernel
knows when the last byte came, so this asks it, through the socket that gRPC holds.
"""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
import struct
from urllib.parse import unquote

from kernq.wire.protocol import SILENCE_SECONDS

_SINCE_LAST_DATA = struct.Struct("52xI")  # `tcp_info.tcpi_last_data_recv`, in milliseconds

_Address = tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, int]


class TcpPeer:
    def __init__(self, name: str) -> None:
        """`name` is gRPC's, such as `ipv4:10.0.0.7:50312`."""
        host, _, port = unquote(name).partition(":")[2].rpartition(":")
        self._address = _address(host.strip("[]"), int(port))
        self._descriptor: int | None = None
        self._was_silent = False

    def hang_up_if_silent(self) -> None:
        """It takes two looks in a row, since the daemon itself may have been standing still."""
        if not (connection := self._connection()):
            return
        with connection, contextlib.suppress(OSError):
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _SINCE_LAST_DATA.size)
            silent = _SINCE_LAST_DATA.unpack(info)[0] > 1000 * SILENCE_SECONDS
            if silent and self._was_silent:
                connection.shutdown(socket.SHUT_RDWR)
            self._was_silent = silent

    def _connection(self) -> socket.socket | None:
        known = self._descriptor
        for number in map(int, os.listdir("/proc/self/fd")) if known is None else [known]:  # noqa: PTH208
            if (connection := _duplicate(number)) is None:
                continue
            with contextlib.suppress(OSError):
                is_ip = connection.family in (socket.AF_INET, socket.AF_INET6)
                if is_ip and _address(*connection.getpeername()[:2]) == self._address:
                    self._descriptor = number
                    return connection
            connection.close()
        return None


def _duplicate(descriptor: int) -> socket.socket | None:
    """gRPC may close its own at any moment, and the number may then stand for something else."""
    with contextlib.suppress(OSError):
        if os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):  # noqa: PTH115
            copy = os.dup(descriptor)
            try:
                return socket.socket(fileno=copy)
            except OSError:
                os.close(copy)
    return None


def _address(host: str, port: int) -> _Address:
    address = ipaddress.ip_address(host.partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address, port
