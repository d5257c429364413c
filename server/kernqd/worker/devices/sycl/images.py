"""What the compiler hands a worker for a SYCL device: all that the driver needs for a build.

For the CPU device it also has the machine code that came of the trial build, which loads a hundred
times as fast. A cache may outlive a host or a setting, so that code says what it is good for.
"""

from __future__ import annotations

import functools
import hashlib
import os
import re
from pathlib import Path

from msgspec import Struct, msgpack


class Image(Struct, frozen=True):
    spirv: bytes
    options: str
    machine_code: bytes = b""
    made_for: bytes = b""  # the `host_digest` of the process that built it

    @classmethod
    def decode(cls, data: bytes) -> Image:
        return msgpack.decode(data, type=cls)

    def encode(self) -> bytes:
        return msgpack.encode(self)


@functools.cache
def host_digest() -> bytes:
    """Name the processor's instructions and the driver's settings. The cache's key has the rest."""
    flags = re.findall(r"^flags.*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)[:1]
    settings = sorted(item for item in os.environ.items() if item[0].startswith("CL_CONFIG_"))
    return hashlib.sha256(repr([flags, settings]).encode()).digest()
