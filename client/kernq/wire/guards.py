"""The bytes that lie round an array, to betray a write that just misses it."""

from __future__ import annotations

import random
from typing import Any

_PERIOD = 4093
# No kernel is likely to write these, and as floats they are so tiny that adding to them shows.
_BYTES = 2 * bytes(random.Random(0).choices(range(0x81, 0x9F), k=_PERIOD))


def pattern(place: int, size: int) -> bytes:
    """Return up to 4,093 bytes. Places differ, so a copy from one guard to another shows too."""
    start = place % _PERIOD
    return _BYTES[start : start + size]


def patterns(places: Any, sizes: Any) -> list[bytes]:
    """Do the same for NumPy arrays of places and sizes."""
    starts = places % _PERIOD
    return [_BYTES[a:b] for a, b in zip(starts.tolist(), (starts + sizes).tolist(), strict=True)]
