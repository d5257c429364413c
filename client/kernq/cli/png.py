"""Pictures as PNG files, with nothing but zlib."""

from __future__ import annotations

import struct
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray


def png(picture: NDArray[np.floating[Any]]) -> bytes:
    """Encode rows of red, green and blue, each from 0 to 1."""
    height, width, _ = picture.shape
    levels = np.rint(picture.clip(0, 1) * 255).astype(np.uint8).reshape(height, -1)
    # Filter 2 gives each byte as its difference from the one above.
    rows = np.insert(np.diff(levels, axis=0, prepend=np.uint8(0)), 0, 2, axis=1)
    chunks = (
        b"IHDR" + struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(rows.tobytes()),
        b"IEND",
    )
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
