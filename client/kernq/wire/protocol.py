"""What the client and the daemon must agree on, beyond the protos."""

from __future__ import annotations

import ipaddress
import itertools
import json
import os
import struct
import tempfile
from collections.abc import Iterable
from pathlib import Path

from kernq.errors import Error, invalid
from kernq.v1 import buffer_pb2, error_pb2
from kernq.wire.records import MAX_FIELDS
from kernq.wire.units import show_size

ERROR_KEY = "kernq-error-bin"

CHUNK_BYTES = 1 << 20
"""Array bytes in one message: well under gRPC's default limit of 4 MiB."""

SMALL_CHUNK_BYTES = 64 << 10
"""The same once a transfer has been cut. A transfer of no more than this simply begins again."""

INLINE_BYTES = 1 << 20
"""The most that a job's inline arrays may come to, if it has no script."""

SCRIPT_INLINE_BYTES = 8 << 20
"""The same if it has one, and no window."""

LARGE_INLINE_BYTES = 128 << 10
"""An inline array beyond this may travel in chunks, which overlap and are copied less often."""

REVISION = 2

FRAME = struct.Struct("<I")
"""The length that comes before each message of a stream on the side socket."""

RESUME_SECONDS = 5.0
"""How long a dropped connection has to come back."""

HEARTBEAT_SECONDS = 2.0
"""Over TCP both ends speak this often, so that something is always arriving."""

SILENCE_SECONDS = 20.0
"""A peer from which nothing has come for so long has vanished."""


def keepalive(watchful: bool) -> list[tuple[str, int]]:
    """Return gRPC's options for pings. A peer that is not watched may stop for any time.

    On a slow link the answer to a ping queues behind data, so its deadline is only a last resort.
    """
    never = 2**31 - 1
    between, patience = (10_000, 600_000) if watchful else (never, never)
    return [
        ("grpc.keepalive_time_ms", between),
        ("grpc.keepalive_timeout_ms", patience),
        ("grpc.http2.ping_timeout_ms", patience),
        ("grpc.http2.settings_timeout", patience),
        ("grpc.http2.max_pings_without_data", 0),
    ]


LAYOUT_KINDS = {
    "i": buffer_pb2.Layout.KIND_INT,
    "u": buffer_pb2.Layout.KIND_UINT,
    "f": buffer_pb2.Layout.KIND_FLOAT,
    "c": buffer_pb2.Layout.KIND_COMPLEX,
    "b": buffer_pb2.Layout.KIND_BOOL,
    "V": buffer_pb2.Layout.KIND_RECORD,
}
"""By NumPy's letter for each kind of dtype."""

MAX_REQUEST = 32 << 20
"""Arrays come in chunks, but a source or a long list of steps comes in one message."""

WINDOW_BYTES = 24 << 20
"""The size of the shared memory through which a client on the daemon's host moves arrays."""

MAX_WINDOWS = 4

MAX_SCALAR_BYTES = 1024

PEER_SUFFIX = ".peer"
"""Added to a Unix socket's path, it names the side socket that does what gRPC cannot."""

SYSTEM_SOCKET = Path("/run/kernq/kernq.sock")


def own_socket() -> Path:
    """Where a daemon that this Unix user starts listens by default."""
    if os.getuid() == 0:
        return SYSTEM_SOCKET
    if runtime := os.environ.get("XDG_RUNTIME_DIR"):
        return Path(runtime, "kernq", "kernq.sock")
    return Path(tempfile.gettempdir(), f"kernq-{os.getuid()}", "kernq.sock")


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def check_request_size(size: int, subject: str) -> None:
    if size > (limit := MAX_REQUEST - (1 << 20)):
        raise invalid(
            f"{subject} comes to {show_size(size)}, and one request may have {show_size(limit)}.",
            size=size,
            limit=limit,
        )


def inline_offsets(sizes: Iterable[int]) -> list[int]:
    """Where inline arrays of these sizes start in shared memory, and then where they end."""
    return [0, *itertools.accumulate(size + -size % 64 for size in sizes)]


def count_fields(layout: buffer_pb2.Layout) -> int:
    """Count a record's fields, nested ones included. It stops early beyond `MAX_FIELDS`."""
    count, records = 0, [layout]
    while records and (count := count + len(records[-1].fields)) <= MAX_FIELDS:
        records += [field.layout for field in records.pop().fields]
    return count


def encode_error(error: Error) -> error_pb2.Error:
    return error_pb2.Error(
        reason=error.reason,
        message=error.message,
        details_json=json.dumps(error.details, ensure_ascii=False),
    )


def decode_error(message: error_pb2.Error) -> Error:
    return Error(message.reason, message.message, **json.loads(message.details_json or "{}"))
