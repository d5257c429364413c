"""The side socket beside each Unix socket. It does what gRPC cannot, or does slowly.

It tells a caller's uid, carries descriptors, and can stand in for the `Connect` call.
A caller sends one JSON object and gets one:

    {"ask": "token"}                                ->  {"token": ...}
    {"ask": "open", "client": ID} and a descriptor  ->  {"window": N}
    {"ask": "close", "client": ID, "window": N}     ->  {}
    {"ask": "connect", "token": TOKEN}              ->  {"connected": true}, and then the stream
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import socket
import struct
from collections import Counter
from pathlib import Path
from typing import Any

from kernq.errors import Error
from kernq.wire.protocol import PEER_SUFFIX
from kernqd.daemon.jobs.clients import Clients
from kernqd.daemon.rpc.service import Service
from kernqd.daemon.rpc.socket_call import SocketCall
from kernqd.daemon.users import Users

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_PATIENCE_SECONDS = 5.0
_MAX_WAITING = 256  # for one uid


class PeerSocket:
    def __init__(self, beside: Path, users: Users, clients: Clients, service: Service) -> None:
        self._path, self._users, self._clients = Path(f"{beside}{PEER_SUFFIX}"), users, clients
        self._service = service
        self._calls: set[asyncio.Task[None]] = set()
        self._loop = asyncio.get_running_loop()
        self._waiting: Counter[int] = Counter()
        self._path.unlink(missing_ok=True)
        self._socket = socket.create_server(str(self._path), family=socket.AF_UNIX, backlog=1024)
        self._socket.setblocking(False)
        self._path.chmod(0o666)
        self._loop.add_reader(self._socket, self._accept)

    def close(self) -> None:
        self._loop.remove_reader(self._socket)
        self._socket.close()
        for call in self._calls:
            call.cancel()
        self._path.unlink(missing_ok=True)

    def _accept(self) -> None:
        try:
            caller, _ = self._socket.accept()
        except OSError:
            return
        caller.setblocking(False)
        known = caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        _, uid, _ = _CREDENTIALS.unpack(known)
        if self._waiting[uid] >= _MAX_WAITING:
            caller.close()
            return

        def serve() -> None:
            timer.cancel()
            self._loop.remove_reader(caller)
            self._waiting[uid] -= 1
            with caller, contextlib.suppress(OSError):
                self._answer(caller, uid)

        self._waiting[uid] += 1
        timer = self._loop.call_later(_PATIENCE_SECONDS, serve)
        self._loop.add_reader(caller, serve)

    def _answer(self, caller: socket.socket, uid: int) -> None:
        data, descriptors, _, _ = socket.recv_fds(caller, 1024, 1)
        try:
            reply = self._act(json.loads(data), descriptors, caller, uid)
        except (Error, ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
            reply = {"error": str(error)}
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        caller.send(json.dumps(reply).encode())

    def _act(
        self, request: Any, descriptors: list[int], caller: socket.socket, uid: int
    ) -> dict[str, object]:
        if request["ask"] == "token":
            return {"token": self._users.local_token(uid)}
        if request["ask"] == "connect":
            call = SocketCall(str(request["token"])).serve(caller.dup(), self._service.Connect)
            self._calls.add(task := asyncio.create_task(call))
            task.add_done_callback(self._calls.discard)
            return {"connected": True}
        client = self._clients.find(None, request["client"])
        if request["ask"] == "open":
            return {"window": client.open_window(descriptors[0])}
        client.close_window(int(request["window"]))
        return {}
