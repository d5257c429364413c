"""Serves one process: reads its calls in order, and gives each to its handler."""

from __future__ import annotations

import contextlib
import socket
import struct
import threading
import traceback
from collections import deque

from kernq.errors import Error, Reason
from kernq.exec import peer
from kernq.exec.api import HANDLERS
from kernq.exec.api.calls import Call
from kernq.exec.api.loops import Arguments, Loops
from kernq.exec.codes import Code, Refused, code_for
from kernq.exec.messages import reworded
from kernq.exec.peer import REQUEST, Peer, Thread
from kernq.exec.process import Process, Setup

_CREDENTIALS = struct.Struct("3i")
_HEAD = struct.Struct("<IIQ")  # a request without its arguments


class Server:
    def __init__(self, stream: socket.socket, setup: Setup) -> None:
        self._stream, self._setup = stream, setup
        self._descriptors: deque[int] = deque()
        self._threads: dict[int, Thread] = {}
        self._process: Process | None = None
        self._closing = threading.Lock()

    def serve(self) -> None:
        try:
            with contextlib.suppress(OSError):  # The process has died.
                self._serve()
        except Error as error:
            self._setup.messages.error(error)
        except Refused as refusal:
            self._setup.messages.say(refusal.why or "The program ended as it began.")
        finally:
            self.close()
            self._stream.close()
            for thread in self._threads.values():
                thread.socket.close()
            if self._process:
                self._process.peer.close()

    def close(self) -> None:
        """End the process's work on the device. Any thread may call this."""
        with self._closing:
            with contextlib.suppress(OSError):
                self._stream.shutdown(socket.SHUT_RDWR)
            if self._process:
                self._process.close()

    def _serve(self) -> None:
        data = b""
        while len(data) < REQUEST.size:
            data += self._receive()
        process = self._greet(REQUEST.unpack_from(data)[3:])
        loops, at = Loops(process), REQUEST.size
        while True:
            data = data[self._take_requests(process, loops, data, at) :]
            loops.flush()
            data, at = data + self._receive(), 0

    def _take_requests(self, process: Process, loops: Loops, data: bytes, at: int) -> int:
        """Serve those that are whole, from this offset on, and return where the next begins."""
        shortcuts, unpack = loops.shortcuts, _HEAD.unpack_from
        size, length = REQUEST.size, len(data)
        while (copies := at + size) <= length:
            function, copied, thread = unpack(data, at)
            if (end := copies + copied) > length:
                break
            if thread:
                loops.end()
                self._answer(process, function, thread, REQUEST.unpack_from(data, at)[3:])
            elif function not in shortcuts or not shortcuts[function](data, at, data[copies:end]):
                loops.interrupt()
                arguments = REQUEST.unpack_from(data, at)[3:]
                self._handle(Call(process, None), function, arguments, data[copies:end])
            at = end
        return at

    def _answer(self, process: Process, function: int, thread: int, arguments: Arguments) -> None:
        if function < peer.HELLO:
            self._handle(Call(process, self._threads[thread]), function, arguments, b"")
        elif function == peer.NEW_THREAD:
            self._threads[thread] = Thread(self._descriptors.popleft())
        elif function == peer.END_THREAD:
            self._threads.pop(thread).socket.close()
        else:
            process.call_back(idle=self._threads[thread])

    def _greet(self, hello: Arguments) -> Process:
        credentials = self._stream.getsockopt(
            socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
        )
        memory, stdout = self._descriptors.popleft(), self._descriptors.popleft()
        other = Peer(_CREDENTIALS.unpack(credentials)[0], hello, memory, stdout)
        for number, handler in enumerate(HANDLERS):
            if handler.rule:
                other.teach(number, handler.rule, handler.count)
        self._process = Process(other, self._setup)
        return self._process

    def _receive(self) -> bytes:
        data, descriptors, _, _ = socket.recv_fds(self._stream, 1 << 18, 2)
        if not data:
            raise ConnectionResetError  # as if it had died, which for `serve` is the same
        self._descriptors += descriptors
        return data

    def _handle(self, call: Call, function: int, arguments: Arguments, copies: bytes) -> None:
        handler, process = HANDLERS[function], call.process
        try:
            handler.serve(call, arguments, copies)
            return
        except Refused as refusal:
            code = refusal.code
            if refusal.why:
                process.messages.say(f"{handler.name}: {reworded(refusal.why)}")
        except Error as error:
            code = code_for(error)
            process.show_failure(error, [])
        except MemoryError:
            code = Code.OUT_OF_HOST_MEMORY
        except ConnectionError:
            raise
        except Exception:
            code = Code.OUT_OF_RESOURCES
            process.show_failure(Error(Reason.INTERNAL, traceback.format_exc()), [])
        handler.refuse(call, arguments, code)
