"""Sizes, times and counts as people write and read them."""

from __future__ import annotations

import re

_BINARY = ("KiB", "MiB", "GiB", "TiB")
_FACTORS = {"": 1, "b": 1}
_FACTORS |= {unit.lower(): 1024**power for power, unit in enumerate(_BINARY, 1)}
_FACTORS |= {unit: 1000**power for power, unit in enumerate(("kb", "mb", "gb", "tb"), 1)}


def parse_size(text: str) -> int:
    """Read a number of bytes, such as `4096`, `1.5GiB` or `200 MB`."""
    match = re.fullmatch(r"(\d+)(\.\d+)?\s*([a-z]*)", text.strip().lower())
    if not match or match[3] not in _FACTORS:
        raise ValueError(f"{text!r} is not a size such as 4096, 512MiB or 4GiB")
    factor = _FACTORS[match[3]]
    return int(match[1]) * factor + int(float(match[2] or 0) * factor)


def show_size(size: int) -> str:
    for power, unit in reversed(list(enumerate(_BINARY, 1))):
        if size >= 1024**power:
            return f"{size / 1024**power:.4g} {unit}"
    return counted(size, "byte")


def show_seconds(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds * 1000:.3g} ms" if seconds > 0 else "0 s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")
