"""Serves one process: reads its calls in order, and gives each to its handler."""

from __future__ import annotations

import contextlib
import itertools
import socket
import struct
import threading
import traceback
from collections import deque
from collections.abc import Iterator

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
        arrivals = self._arrivals()
        if not (first := next(filter(None, arrivals), None)):
            return
        process = self._greet(first.pop(0)[2])
        loops = Loops(process)
        shortcuts = loops.shortcuts
        for requests in itertools.chain([first], arrivals):
            for function, thread, arguments, copies in requests:
                if thread:
                    loops.end()
                    self._answer(process, function, thread, arguments)
                elif function not in shortcuts or not shortcuts[function](arguments, copies):
                    loops.interrupt()
                    self._handle(Call(process, None), function, arguments, copies)
            loops.flush()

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
                other.teach(number, handler.rule)
        self._process = Process(other, self._setup)
        return self._process

    def _arrivals(self) -> Iterator[list[tuple[int, int, Arguments, bytes]]]:
        """Yield the requests that have come: each one's function, thread, arguments and copies."""
        data, unpack, size = b"", REQUEST.unpack_from, REQUEST.size
        while True:
            more, descriptors, _, _ = socket.recv_fds(self._stream, 1 << 18, 2)
            if not more:
                return
            self._descriptors += descriptors
            data += more
            requests, at, length = [], 0, len(data)
            while (start := at + size) <= length:
                fields = unpack(data, at)
                if (end := start + fields[1]) > length:
                    break
                requests.append((fields[0], fields[2], fields[3:], data[start:end]))
                at = end
            data = data[at:]
            yield requests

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
