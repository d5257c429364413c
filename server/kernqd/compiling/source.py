"""What goes into a front end, and what comes out."""

from __future__ import annotations

from msgspec import Struct

from kernqd.ir.signature import Signature


class Source(Struct, frozen=True):
    """A program as the user sent it, once names and options have been checked.

    Text is UTF-8 with no byte-order mark and no NUL. Header names are relative paths.
    """

    language: str
    code: bytes
    defines: dict[str, str] = {}
    headers: dict[str, str] = {}
    options: tuple[str, ...] = ()


class Translation(Struct, frozen=True):
    """A program in the device's intermediate form."""

    code: bytes
    kernels: tuple[Signature, ...]
    log: str = ""
