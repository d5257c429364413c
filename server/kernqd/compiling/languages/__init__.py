"""Front ends, one module a language. Importing one loads no compiler; calling it does."""

from __future__ import annotations

import importlib
import re
from typing import Protocol, cast

from kernqd.compiling.source import Source, Translation
from kernqd.hardware import DeviceInfo
from kernqd.ir import Form

NAMES = ("opencl", "sycl", "python", "cuda", "spirv", "ptx")


class Language(Protocol):
    """What each front end's module offers. It may add a `warm_up()`, which no cap counts."""

    FORM: Form
    """What `translate` yields. SPIR-V reaches NVIDIA GPUs through `retarget`."""

    OPTIONS: dict[str, re.Pattern[str]]
    """The compiler options that users may pass: how to show each, and what it must match."""

    def version(self, device: DeviceInfo) -> str:
        """Name the compiler exactly, or raise `UNSUPPORTED` to say why this device has none."""

    def translate(self, source: Source, device: DeviceInfo) -> Translation:
        """Compile, in a compiler process. A wrong source raises `compile_failed(log)`."""


def language_named(name: str) -> Language:
    return cast(Language, importlib.import_module(f"{__name__}.{name}"))
