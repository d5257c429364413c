"""SPIR-V that the user compiled: it needs only to be read."""

from __future__ import annotations

import re

from kernqd.compiler import link_errors
from kernqd.compiler.ir import spirv
from kernqd.protocol.diagnostics import compile_failed
from kernqd.protocol.hardware import DeviceInfo, Form
from kernqd.protocol.source import Source, Translation

FORM = Form.SPIRV


_RESERVED = re.compile(r"_[_A-Z]|llvm\.")
"""Names that a driver may define. If it does not, its own build names them."""


def version(device: DeviceInfo) -> str:
    return "spirv"


def translate(source: Source, device: DeviceInfo) -> Translation:
    code = spirv.link(source.code) if "--link" in source.options else source.code
    code = spirv.with_drivers_assert(code)
    return describe(spirv.add_accessors(code) if "--host-access" in source.options else code)


def describe(code: bytes, log: str = "") -> Translation:
    """Finish the work of any front end that makes SPIR-V."""
    kernels = spirv.signatures(code)
    if not kernels:
        raise compile_failed(log, "The program has no kernel. In OpenCL C, mark one with __kernel.")
    if undefined := [name for name in spirv.undefined_names(code) if not _RESERVED.match(name)]:
        raise link_errors.undefined(undefined, log)
    return Translation(code, tuple(kernels), log)
