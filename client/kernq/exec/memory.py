"""The program's device memory: allocations, carved from blocks that are the daemon's buffers.

A USM allocation has one address, in the program and in kernels. Where it can, that is the block's
real address on the device, which is then reserved in the program. Otherwise the allocation is
*placed*: it gets a free address, and kernels are built to translate theirs. That serves for memory
over `max_allocation`, for an address that the program cannot have, and for `--checked`.
"""

from __future__ import annotations

import bisect
import mmap
from collections import deque
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

import numpy as np

from kernq._buffer import Buffer
from kernq._memory import Allocation as DaemonBuffer
from kernq.errors import Error, Reason
from kernq.exec.codes import Code, Refused
from kernq.exec.extents import Extents
from kernq.exec.peer import NO_ADDRESSES, PAGE, Bytes, Peer, Thread
from kernq.session.session import Session
from kernq.v1 import job_pb2
from kernq.v1.buffer_pb2 import CreateBufferRequest
from kernq.wire.addressing import CELL_BITS, CELLS

ALIGNMENT = 128
MOST_ALIGNMENT = 1 << 16
_BYTE = np.dtype(np.uint8)
_FIRST_BLOCK, _LARGEST_BLOCK = 1 << 20, 32 << 20
_CELL = 1 << CELL_BITS
_MARGIN = _CELL // 2  # before a placed allocation, so that a negative index stays near it
_MOST_LEAD = 1 << 16


class Kind(Enum):
    BUFFER = auto()  # a `cl_mem`, whose address the program never learns
    DEVICE = auto()
    SHARED = auto()
    HOST = auto()


class Mirror:
    """Memory that the program and the device both have. `twin` is what the device's holds."""

    def __init__(self, mapped: mmap.mmap, buffer: DaemonBuffer, offset: int) -> None:
        self.host: Bytes = np.frombuffer(mapped, np.uint8)
        self.twin: Bytes = np.zeros(len(mapped), np.uint8)
        self.used = 0
        self._mapped, self._buffer, self._offset = mapped, buffer, offset

    def on_device(self, start: int, size: int) -> Buffer:
        return Buffer(self._buffer, (size,), _BYTE, self._offset + start)

    def close(self) -> None:
        self._mapped.madvise(mmap.MADV_REMOVE)


class Block:
    def __init__(self, session: Session, size: int, pool: object) -> None:
        request = CreateBufferRequest(addressed=True)
        self.buffer = DaemonBuffer.create(session, (size,), _BYTE, request)
        self.pool, self.size = pool, size
        self.start = 0  # of the part that is given out
        self.address = 0  # of that part, if it is reserved in the program
        self.mirror: Mirror | None = None
        self.extents = Extents(range(size))
        self.count = 0


class Allocation:
    """Its room is given back once nothing refers to it, so a command in flight keeps it."""

    def __init__(self, heap: Heap, block: Block, extent: range, size: int, kind: Kind) -> None:
        self.lead = _lead(size, kind)
        self.block, self.offset, self.size, self.kind = block, extent.start + self.lead, size, kind
        self.address = block.address and block.address + self.offset - block.start
        self.mirror, self.mirror_offset = block.mirror, self.offset - block.start
        self.cells = range(0)  # if it is placed
        self.placement = b""
        self.owner: Any = None
        self.flags = 0
        self._heap, self._extent = heap, extent
        block.count += 1

    def view(self, offset: int, size: int, dtype: np.dtype[Any] = _BYTE) -> Buffer:
        return Buffer(self.block.buffer, (size // dtype.itemsize,), dtype, self.offset + offset)

    def __del__(self) -> None:
        own_mirror = self.mirror if self.cells else None
        self._heap.released.append((self.block, self._extent, self.cells, own_mirror))


class Heap:
    """Only the thread that serves calls changes it."""

    def __init__(self, session: Session, peer: Peer, max_allocation: int, checked: bool) -> None:
        self._session, self._peer, self._checked = session, peer, checked
        self._largest_block = min(_LARGEST_BLOCK, max_allocation)
        self._blocks: list[Block] = []
        self._cells = Extents(CELLS)
        self._starts: list[int] = []
        self._usm: dict[int, Allocation] = {}
        self._placed: dict[int, Allocation] = {}
        self.mirrors: set[Mirror] = set()
        """Those of whole blocks. A placed allocation has its own."""
        self.released: deque[tuple[Block, range, range, Mirror | None]] = deque()
        self.unwanted: deque[tuple[int, int]] = deque()
        """The address and size of each mapping in the program that is no longer needed."""

    def allocate(self, thread: Thread, size: int, kind: Kind, alignment: int = 0) -> Allocation:
        self.collect(thread)
        alignment = max(alignment, ALIGNMENT)
        lead = _lead(size, kind)
        room = lead + size + self._tail(size, kind)
        pool = Kind.SHARED if kind is Kind.HOST else kind
        for block in self._blocks:
            if block.pool is pool and (extent := _carve(block, room, lead, alignment)):
                break
        else:
            block = self._new_block(thread, room, pool, alignment)
            extent = _carve(block, room, lead, alignment)
        allocation = Allocation(self, block, extent, size, kind)
        real = block.buffer.address if kind is Kind.BUFFER else block.address
        if self._checked or not real:
            self._place(thread, allocation)
        if mirror := allocation.mirror:
            mirror.used = max(mirror.used, allocation.mirror_offset + size)
        if kind is not Kind.BUFFER:
            bisect.insort(self._starts, allocation.address)
            self._usm[allocation.address] = allocation
            if allocation.cells:
                self._placed[allocation.address] = allocation
        return allocation

    def forget(self, allocation: Allocation) -> None:
        """Take a USM allocation's address out of use."""
        del self._starts[bisect.bisect_left(self._starts, allocation.address)]
        del self._usm[allocation.address]

    def retire(self, allocation: Allocation) -> None:
        """Hide a forgotten allocation from kernels too. Any thread may call this."""
        self._placed.pop(allocation.address, None)

    def find(self, address: int) -> Allocation | None:
        """Return the USM allocation that has this address, or that ends there."""
        if index := bisect.bisect_right(self._starts, address):
            allocation = self._usm[self._starts[index - 1]]
            if address <= allocation.address + allocation.size:
                return allocation
        return None

    def find_near(self, address: int) -> Allocation | None:
        """Like `find`, but a kernel's argument may also point into the lead before one."""
        index = bisect.bisect_right(self._starts, address)
        for start in self._starts[index : index + 1]:
            if start - address <= self._usm[start].lead:
                return self._usm[start]
        return self.find(address)

    def usm(self) -> list[Allocation]:
        return list(self._usm.values())

    def placed(self) -> list[Allocation]:
        return list(self._placed.values())

    def anchor(self) -> Block | None:
        """Return a block of USM, whose being alive shows that they all are."""
        return next((block for block in self._blocks[:] if block.pool is not Kind.BUFFER), None)

    def edges(self) -> list[int]:
        """Return, in order, where each stretch of USM starts and stops."""
        blocks = [(b.address, b.size - b.start) for b in self._blocks[:] if b.address]
        placed = [(each.cells.start * _CELL, len(each.cells) * _CELL) for each in self.placed()]
        return sorted(edge for start, size in blocks + placed for edge in (start, start + size))

    def real_span(self) -> range:
        """Return the narrowest range of the device's own addresses that holds every block."""
        real = [(b.buffer.address, b.size) for b in self._blocks[:] if b.buffer.address]
        return range(min(real)[0], sum(max(real))) if real else range(0)

    def collect(self, thread: Thread, thoroughly: bool = False) -> None:
        """Give back what has been released. One small block of each pool stays for what comes.

        It may be done `thoroughly` only while no command is running.
        """
        emptied = thoroughly
        while self.released:
            block, extent, cells, mirror = self.released.popleft()
            block.extents.give_back(extent)
            block.count -= 1
            emptied |= not block.count
            if cells:
                self.unwanted.append((cells.start * _CELL, len(cells) * _CELL))
                self._cells.give_back(cells)
                self._drop(mirror)
        for block in list(self._spare(thoroughly)) if emptied else ():
            self._blocks.remove(block)
            self._drop(block.mirror)
            if thoroughly:
                block.buffer.free()
            if block.address:
                self.unwanted.append((block.address, block.size - block.start))
        while self.unwanted:
            self._peer.unmap(thread, *self.unwanted.popleft())

    def _tail(self, size: int, kind: Kind) -> int:
        """Return how many bytes are kept free after an allocation.

        In USM, one keeps a pointer to the end apart from the next allocation. A buffer has no lead,
        and takes whole pages, so that a range that was rounded up does not reach its neighbour.
        """
        return min(-size % PAGE, max(self._largest_block - size, 0)) if kind is Kind.BUFFER else 1

    def _spare(self, thoroughly: bool) -> Iterator[Block]:
        kept = set()
        for block in reversed(self._blocks):
            if not block.count:
                if thoroughly or block.size > self._largest_block or block.pool in kept:
                    yield block
                else:
                    kept.add(block.pool)

    def _drop(self, mirror: Mirror | None) -> None:
        if mirror:
            self.mirrors.discard(mirror)
            mirror.close()

    def _new_block(self, thread: Thread, room: int, pool: Kind, alignment: int) -> Block:
        # The program can have only whole pages, and the device's address is not aligned to one.
        least = room + -room % ALIGNMENT + (0 if pool is Kind.BUFFER else 2 * PAGE + alignment)
        held = sum(block.size for block in self._blocks if block.pool is pool)
        usual = min(max(_FIRST_BLOCK, held), self._largest_block)
        try:
            block = Block(self._session, max(least, usual), pool)
        except Error as error:
            if error.reason is not Reason.MEMORY_LIMIT or least >= usual:
                raise
            block = Block(self._session, least, pool)
        real = block.buffer.address
        if pool is not Kind.BUFFER and real and not self._checked:
            start = -real % PAGE
            size = (block.size - start) // PAGE * PAGE
            if self._peer.reserve(thread, real + start, size):
                block.start, block.address, block.size = start, real + start, start + size
                block.extents = Extents(range(start, start + size))
                if pool is Kind.SHARED:
                    block.mirror = self._mirror(thread, block.address, size, block, start)
                    self.mirrors.add(block.mirror)
        self._blocks.append(block)
        return block

    def _place(self, thread: Thread, allocation: Allocation) -> None:
        count = (_MARGIN + allocation.size) // _CELL + 1
        # Cells that the program already has are passed over for good.
        while cells := self._cells.take(count):
            if self._peer.reserve(thread, cells.start * _CELL, count * _CELL):
                break
        else:
            raise Refused(Code.OUT_OF_HOST_MEMORY, NO_ADDRESSES)
        allocation.cells, allocation.address = cells, cells.start * _CELL + _MARGIN
        region = job_pb2.Region.FromString(allocation.view(0, allocation.size)._region)
        placement = job_pb2.Placement(region=region, address=allocation.address)
        allocation.placement = job_pb2.Launch(placements=[placement]).SerializeToString()
        if allocation.block.pool is Kind.SHARED:
            where = (allocation.address, allocation.size, allocation.block, allocation.offset)
            allocation.mirror, allocation.mirror_offset = self._mirror(thread, *where), 0
            allocation.view(0, allocation.size).fill(0)  # as its twin is

    def _mirror(self, thread: Thread, address: int, size: int, block: Block, offset: int) -> Mirror:
        return Mirror(self._peer.share(thread, address, size), block.buffer, offset)


def _lead(size: int, kind: Kind) -> int:
    """Return how many bytes are kept free before an allocation.

    Code that counts from 1 passes kernels a pointer to an element or a row before its array. If
    that lay in another allocation, the wrong one would be copied.
    """
    if kind is Kind.BUFFER:
        return 0
    return min((size // 16 // ALIGNMENT + 1) * ALIGNMENT, _MOST_LEAD)


def _carve(block: Block, room: int, lead: int, alignment: int) -> range:
    phase = lead + (block.buffer.address if block.address else 0)
    return block.extents.take(room + -room % ALIGNMENT, alignment, phase)
