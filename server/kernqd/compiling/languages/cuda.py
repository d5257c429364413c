"""CUDA C++, compiled to PTX by NVRTC."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence
from functools import partial

from kernq.errors import Error, Reason
from kernqd.compiling.nvrtc import declarations, kernels, probe
from kernqd.compiling.source import Source, Translation
from kernqd.hardware import DeviceInfo
from kernqd.ir import Form

FORM = Form.PTX

OPTIONS = {
    shown: re.compile(pattern)
    for shown, pattern in {
        "--std=c++11|14|17|20": r"--?std=c\+\+(11|14|17|20)",
        "--use_fast_math": r"--?use_fast_math",
        "--ftz=true|false": r"--?ftz=(true|false)",
        "--fmad=true|false": r"--?fmad=(true|false)",
        "--prec-div=true|false": r"--?prec-div=(true|false)",
        "--prec-sqrt=true|false": r"--?prec-sqrt=(true|false)",
        "--restrict": r"--?restrict",
        "--extra-device-vectorization": r"--?extra-device-vectorization",
        "-default-device": r"-default-device|--device-as-default-execution-space",
        "--device-int128": r"--?device-int128",
        "--generate-line-info": r"--generate-line-info|-lineinfo",
        "--disable-warnings": r"--disable-warnings|-w",
        "--diag-suppress=NUMBER,...": r"--?diag-suppress=[0-9]{1,5}(,[0-9]{1,5})*",
    }.items()
}

_DEFINES_HEADER = "__kernq_defines.h"
_INCLUDE = re.compile(r'^([ \t]*#[ \t]*include[ \t]*)"([^"\n]+)"', re.MULTILINE)

_INTEGER_TYPES = "#pragma once\n" + "".join(
    f"typedef signed {base} {name}_t; typedef unsigned {base} u{name}_t;\n"
    f"namespace std {{ using ::{name}_t; using ::u{name}_t; }}\n"
    for name, base in [
        ("int8", "char"),
        ("int16", "short"),
        ("int32", "int"),
        ("int64", "long long"),  # as libcu++ has it, and the two must agree
        ("intptr", "long long"),
    ]
)

# Kernels include these out of habit. NVRTC has no C library, but has most of it built in.
_STANDARD_HEADERS = {
    **dict.fromkeys(("assert.h", "cassert", "math.h", "stddef.h", "stdio.h", "cstdio"), "\n"),
    **dict.fromkeys(("stdint.h", "cstdint"), _INTEGER_TYPES),
}


def version(device: DeviceInfo) -> str:
    if device.form is not FORM:
        raise Error(
            Reason.UNSUPPORTED,
            f"CUDA C++ runs on NVIDIA GPUs only, and this device is {device.name}. "
            "Choose another device, or send the kernel as OpenCL C.",
        )
    try:
        from kernqd.compiling.nvrtc import compiler

        return compiler.identity()
    except (ImportError, RuntimeError) as error:
        raise Error(
            Reason.UNSUPPORTED,
            f"The daemon cannot load NVRTC, the CUDA C++ compiler: {error}\n"
            "Install kernq[cuda] where the daemon runs.",
        ) from error


def translate(source: Source, device: DeviceInfo) -> Translation:
    from kernqd.compiling.nvrtc import compiler

    # As options, defines would reach NVRTC's built-in header too, which a name like `T` breaks.
    defines = "".join(f"#define {name} {value}\n\n" for name, value in source.defines.items())
    headers = {
        **_STANDARD_HEADERS,
        **_with_full_paths(source.headers),
        _DEFINES_HEADER: defines + "\n",
    }
    options = [
        f"--gpu-architecture=compute_{_capability(device, compiler.architectures())}",
        f"--pre-include={_DEFINES_HEADER}",
        *source.options,
    ]
    output = compiler.compile_source(source.code, headers, options)

    def lower(expressions: Sequence[str]) -> dict[str, str]:
        code = source.code + probe.TEMPLATES
        only_parse = [*options, "--fdevice-syntax-only"]
        return compiler.compile_source(code, headers, only_parse, expressions).symbols

    declared = declarations.kernels_in([source.code.decode(), *source.headers.values()])
    signatures = kernels.signatures(output.ptx, declared, lower)
    return Translation(output.ptx, tuple(signatures), output.log)


def _with_full_paths(headers: dict[str, str]) -> dict[str, str]:
    """Spell out includes between neighbours. NVRTC finds a named header by its exact name only."""

    def resolve(folder: str, include: re.Match[str]) -> str:
        path = posixpath.normpath(posixpath.join(folder, include[2]))
        return f'{include[1]}"{path}"' if path in headers else include[0]

    return {
        name: _INCLUDE.sub(partial(resolve, posixpath.dirname(name)), text)
        for name, text in headers.items()
    }


def _capability(device: DeviceInfo, supported: list[int]) -> int:
    """Choose the newest target that the device can run: PTX also runs on later devices."""
    own = int(device.architecture.removeprefix("sm_"))
    if own < min(supported):
        raise Error(
            Reason.UNSUPPORTED,
            f"{device.name} is {device.architecture}, and this NVRTC builds for "
            f"sm_{min(supported)} and later. Use a newer GPU.",
        )
    return max(each for each in supported if each <= own)
