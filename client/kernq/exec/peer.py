"""The process at the other end of the shim: its memory, and its threads that wait for answers."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import mmap
import os
import socket
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernq.exec.codes import Code, Refused

Bytes = NDArray[np.uint8]
Callback = tuple[int, ...]
"""The address of a function in the program, and its arguments."""

REQUEST = struct.Struct("<IIQ14Q")
HELLO, NEW_THREAD, END_THREAD, NEXT_CALLBACKS = range(256, 260)
ONCE, REPEAT_ALIKE, REPEAT_SAME = range(3)
MOST_ANSWER = 24
PAGE = mmap.PAGESIZE
NO_ADDRESSES = (
    "The program can map no more memory.\n"
    "Raise ulimit -v or vm.max_map_count, or make fewer allocations."
)

_ORDER = struct.Struct("<8Q")
_RETURN, _CALL = range(2)
_RULE = struct.Struct("<HHBBBBBB16s")
_HANDLE_BYTES = 1 << 18
_FIXED_NOREPLACE, _NORESERVE = 0x100000, 0x4000
_ANONYMOUS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NORESERVE
_FIXED_SHARED = mmap.MAP_SHARED | 0x10
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_PIDFD_OPEN, _PIDFD_GETFD = 434, 438  # system calls, with these numbers on x86 and Arm
_ALL_ONES = (1 << 64) - 1
_VECTORS = struct.Struct("<4Q")
_MOST_VECTORS = 1024  # that Linux takes in one call

_TEXT, _LONG = ctypes.c_char_p, ctypes.c_ulong
_libc = ctypes.CDLL(None, use_errno=True)
for _function in (_libc.process_vm_readv, _libc.process_vm_writev):
    _function.argtypes = [ctypes.c_int, _TEXT, _LONG, _TEXT, _LONG, _LONG]
    _function.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [_LONG, _LONG, ctypes.c_int, ctypes.c_int, ctypes.c_int, _LONG]
_libc.mmap.restype = _LONG


class Span(NamedTuple):
    """Memory that a call points to: the positions of the pointer and of its count of units."""

    pointer: int
    length: int
    unit: int
    keyed: bool


class Rule(NamedTuple):
    """How the shim repeats a function without waiting for an answer. See `struct rule`."""

    keyed: tuple[int, ...] = ()
    narrow: tuple[int, ...] = ()
    spans: tuple[Span, ...] = ()
    event: int = 0
    urgent: bool = False
    answer: int = 0
    sets: bool = False
    releases: bool = False


class Thread:
    """One of the program's threads. It can be given orders while it waits in a call."""

    def __init__(self, descriptor: int) -> None:
        self.socket = socket.socket(fileno=descriptor)

    def call(self, function: int, *arguments: int) -> int:
        """Have it call a function that makes no OpenCL calls."""
        self.socket.sendall(_order(_CALL, function, *arguments))
        return int.from_bytes(self.socket.recv(8, socket.MSG_WAITALL), "little")

    def answer(self, result: int, repeat: int = ONCE, callbacks: Sequence[Callback] = ()) -> None:
        orders = _ORDER.pack(_RETURN, 0, result & _ALL_ONES, repeat, len(callbacks), 0, 0, 0)
        for callback in callbacks:
            orders += _order(_CALL, *callback)
        with contextlib.suppress(OSError):  # The program has ended.
            self.socket.sendall(orders)


class Peer:
    def __init__(self, pid: int, hello: Sequence[int], memory: int, stdout: int) -> None:
        """`memory` is a file that both sides map, and `stdout` is the program's."""
        self.pid, self._memory, self._stdout = pid, memory, stdout
        self._dispatch, self.platform, self._rules, self._mmap, self._munmap = hello[:5]
        self.device, self._their_memory = self.platform + 8, hello[5]
        self._handles: Iterator[int] = iter(())
        self._size = _HANDLE_BYTES
        os.pwrite(memory, struct.pack("<Q", self._dispatch) * (_HANDLE_BYTES // 8), 0)

    def close(self) -> None:
        memory, stdout, self._memory, self._stdout = self._memory, self._stdout, -1, -1
        os.close(memory)
        os.close(stdout)

    def teach(self, function: int, rule: Rule, count: int) -> None:
        """`count` is the number of the function's arguments."""
        keyed, narrow = (sum(1 << n for n in each) for each in (rule.keyed, rule.narrow))
        spans = b"".join(map(bytes, rule.spans))
        small = (count, rule.urgent, rule.event, rule.answer, rule.sets, rule.releases)
        packed = _RULE.pack(keyed, narrow, *small, spans)
        self.write(self._rules + function * _RULE.size, packed)

    def function_address(self, number: int) -> int:
        return self.words(self._dispatch + 8 * number, 1)[0]

    def print(self, text: str) -> None:
        with contextlib.suppress(OSError), os.fdopen(self._open_stdout(), "wb") as stdout:
            stdout.write(text.encode())

    def _open_stdout(self) -> int:
        """The program may have redirected it. Where Linux does not tell, its first one serves."""
        descriptor = -1
        if (process := _libc.syscall(_PIDFD_OPEN, self.pid, 0)) >= 0:
            descriptor = _libc.syscall(_PIDFD_GETFD, process, 1, 0)
            os.close(process)
        return descriptor if descriptor >= 0 else os.dup(self._stdout)

    def read(self, address: int, size: int) -> bytes:
        into = ctypes.create_string_buffer(size)
        self._move(ctypes.addressof(into), address, size, writes=False)
        return into.raw

    def write(self, address: int, data: bytes) -> None:
        own = ctypes.create_string_buffer(data, len(data))
        self._move(ctypes.addressof(own), address, len(data), writes=True)

    def load(self, address: int, into: Bytes) -> Bytes:
        self._move(into.ctypes.data, address, into.size, writes=False)
        return into

    def store(self, address: int, data: Bytes) -> None:
        self._move(data.ctypes.data, address, data.size, writes=True)

    def move_rows(self, starts: NDArray[np.int64], rows: Bytes, writes: bool) -> None:
        """Load or store rows of one width, which lie at these addresses in the program."""
        move = _libc.process_vm_writev if writes else _libc.process_vm_readv
        rows = rows.reshape(len(starts), -1)
        for at in range(0, len(starts), _MOST_VECTORS):
            some, part = starts[at : at + _MOST_VECTORS], rows[at : at + _MOST_VECTORS]
            own = np.array([part.ctypes.data, part.size]).tobytes()
            theirs = np.column_stack([some, np.full_like(some, part.shape[1])]).tobytes()
            if move(self.pid, own, 1, theirs, len(some), 0) != part.size:
                for start, row in zip(some.tolist(), part, strict=True):  # This tells why.
                    self._move(row.ctypes.data, start, row.size, writes)

    def words(self, address: int, count: int) -> tuple[int, ...]:
        return struct.unpack(f"<{count}Q", self.read(address, 8 * count))

    def string(self, address: int) -> bytes:
        text = b""
        while True:
            more, end, _ = self.read(address, PAGE - address % PAGE).partition(b"\0")
            text, address = text + more, address + len(more)
            if end:
                return text

    def region_of(self, address: int) -> str:
        """Say what an address belongs to: "stack", "heap", "host memory", or "" for nothing."""
        return next((name for span, name in self.regions() if address in span), "")

    def regions(self) -> list[tuple[range, str]]:
        regions = []
        with contextlib.suppress(OSError):
            for line in Path(f"/proc/{self.pid}/maps").read_bytes().splitlines():
                low, high = (int(end, 16) for end in line.split()[0].split(b"-"))
                name = {b"[stack]": "stack", b"[heap]": "heap"}.get(line.split()[-1], "host memory")
                regions.append((range(low, high), name))
        return regions

    def new_handle(self, thread: Thread) -> int:
        while not (handle := next(self._handles, 0)):
            how = (mmap.PROT_READ, mmap.MAP_SHARED, self._their_memory, 0)
            if not (first := self._map(thread, 0, _HANDLE_BYTES, *how)):
                raise Refused(Code.OUT_OF_HOST_MEMORY, NO_ADDRESSES)
            self._handles = iter(range(first, first + _HANDLE_BYTES, 8))
        return handle

    def allocate(self, thread: Thread, size: int) -> int:
        """Return the address of new, private memory."""
        if not (address := self._map(thread, 0, size, _READ_WRITE, _ANONYMOUS, -1, 0)):
            raise Refused(Code.OUT_OF_HOST_MEMORY, NO_ADDRESSES)
        return address

    def reserve(self, thread: Thread, address: int, size: int) -> bool:
        """Keep these addresses from any other use, if they have none yet."""
        return bool(self._map(thread, address, size, 0, _ANONYMOUS | _FIXED_NOREPLACE, -1, 0))

    def share(self, thread: Thread, address: int, size: int) -> mmap.mmap:
        """Put zeros, which both sides can reach, at reserved addresses."""
        offset, self._size = self._size, self._size + size + -size % PAGE
        os.ftruncate(self._memory, self._size)
        how = (_READ_WRITE, _FIXED_SHARED, self._their_memory, offset)
        if not self._map(thread, address, size, *how):
            raise Refused(Code.OUT_OF_HOST_MEMORY, NO_ADDRESSES)
        # Python would keep a descriptor for each map of a file, and a process has few.
        mapped = mmap.mmap(-1, size, _ANONYMOUS)
        own = np.frombuffer(mapped, np.uint8).ctypes.data
        if _libc.mmap(own, size, _READ_WRITE, _FIXED_SHARED, self._memory, offset) != own:
            raise Refused(Code.OUT_OF_HOST_MEMORY, NO_ADDRESSES)
        return mapped

    def unmap(self, thread: Thread, address: int, size: int) -> None:
        thread.call(self._munmap, address, size)

    def _map(self, thread: Thread, address: int, size: int, *how: int) -> int:
        mapped = thread.call(self._mmap, address, size, *how)
        if mapped != _ALL_ONES and address not in (0, mapped):  # An old Linux took it for a hint.
            self.unmap(thread, mapped, size)
            return 0
        return 0 if mapped == _ALL_ONES else mapped

    def _move(self, own: int, address: int, size: int, writes: bool) -> None:
        move = _libc.process_vm_writev if writes else _libc.process_vm_readv
        vectors = _VECTORS.pack(own, size, address & _ALL_ONES, size)
        if size and (moved := move(self.pid, vectors, 1, vectors[16:], 1, 0)) != size:
            if moved < 0 and ctypes.get_errno() in (errno.EPERM, errno.ENOSYS):
                raise Refused(
                    Code.OUT_OF_HOST_MEMORY,
                    "This system does not let kernq exec reach the program's memory.\nIt needs "
                    "kernel.yama.ptrace_scope at 0 or 1, and a program that is not set-uid.",
                )
            if moved < 0 and ctypes.get_errno() == errno.ESRCH:
                raise Refused(Code.OUT_OF_HOST_MEMORY)
            raise Refused(
                Code.INVALID_VALUE,
                f"The program cannot {'write' if writes else 'read'} its memory at "
                f"{address + max(moved, 0):#x}.\nCheck the host pointer and the size.",
            )


def _order(kind: int, function: int, *arguments: int) -> bytes:
    padded = (*(argument & _ALL_ONES for argument in arguments), *[0] * (6 - len(arguments)))
    return _ORDER.pack(kind, function, *padded)
