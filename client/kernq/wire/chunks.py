"""Messages whose first field is a chunk of an array, written and read without protobuf.

They are the same on the wire. Protobuf would copy the chunk twice more at each end.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from kernq.v1.buffer_pb2 import ReadBufferResponse, WriteBufferRequest
from kernq.v1.service_pb2 import ClientMessage, DaemonMessage
from kernq.wire.protocol import CHUNK_BYTES

Carrier = type[ReadBufferResponse | WriteBufferRequest | ClientMessage | DaemonMessage]

_LENGTH_DELIMITED = 2
_LEAST_STEP = 512 << 10  # A message costs about as much as these bytes do.


@functools.cache
def warm_allocator() -> None:
    """Keep glibc from giving each chunk's pages back to the kernel, to fault them in again.

    It raises its thresholds to the largest block that it has seen freed. This one is never touched.
    """
    bytes(24 << 20)


def wrap(kind: Carrier, data: Any) -> bytes:
    """`data` is any flat buffer of bytes. Other fields may be put round the result."""
    return b"".join((_header(kind, len(data)), data))


def wrap_all(kind: Carrier, data: Any) -> Iterator[bytes]:
    """Cut one array into a few messages, so that one is sent while the last is taken in."""
    whole, step = memoryview(data), min(max(len(data) // 4, _LEAST_STEP), CHUNK_BYTES)
    return (wrap(kind, whole[start : start + step]) for start in range(0, len(whole), step))


def ahead_of(message: bytes, chunks: Sequence[bytes]) -> Sequence[bytes]:
    """Return the messages that send these wrapped chunks first. The last chunk shares its own."""
    return [*chunks[:-1], chunks[-1] + message] if chunks else (message,)


def split(kind: Carrier, message: bytes) -> tuple[memoryview | None, bytes]:
    """Return the chunk that a message starts with, if any, and the rest of the message."""
    if not message or message[0] != kind.DATA_FIELD_NUMBER << 3 | _LENGTH_DELIMITED:
        return None, message
    size = 0
    for count, byte in enumerate(message[1:6]):
        size |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            if (stop := count + 2 + size) <= len(message):
                return memoryview(message)[count + 2 : stop], message[stop:]
            break
    return None, message


def take_array(chunks: deque[memoryview], size: int) -> list[memoryview]:
    """Take the chunks of the next array. If they are wrong, they do not come to its `size`."""
    taken = []
    while chunks and size > 0:
        taken.append(chunks.popleft())
        size -= len(taken[-1])
    return taken


def unwrap(kind: Carrier, message: bytes) -> memoryview:
    chunk, rest = split(kind, message)
    return memoryview(kind.FromString(message).data) if chunk is None or rest else chunk


def _header(kind: Carrier, size: int) -> bytes:
    header = [kind.DATA_FIELD_NUMBER << 3 | _LENGTH_DELIMITED]
    while size >= 0x80:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size])
