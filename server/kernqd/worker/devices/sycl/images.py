"""What the compiler hands a worker for a SYCL device: all that the driver needs for a build.

For the CPU device it also has the machine code that came of the trial build, which loads a hundred
times as fast.
"""

from __future__ import annotations

from msgspec import Struct, msgpack


class Image(Struct, frozen=True):
    spirv: bytes
    options: str
    machine_code: bytes = b""

    @classmethod
    def decode(cls, data: bytes) -> Image:
        return msgpack.decode(data, type=cls)

    def encode(self) -> bytes:
        return msgpack.encode(self)
