"""Checks what comes with a source, before any compiler sees it."""

from __future__ import annotations

import codecs
import re
from collections.abc import Mapping, Sequence

from kernq.errors import Error, Reason
from kernqd.compiling import languages
from kernqd.compiling.source import Source

_MACRO = re.compile(r"[A-Za-z_]\w*(\([\w, .]*\))?", re.ASCII)
_HEADER = re.compile(r"[^\x00-\x1f\"<>\\/]+(/[^\x00-\x1f\"<>\\/]+)*")
_BINARY = ("spirv",)
_PREPROCESSED = ("opencl", "cuda")


def checked_source(
    language: str,
    code: bytes,
    defines: Mapping[str, str],
    headers: Mapping[str, str],
    options: Sequence[str],
) -> Source:
    """Return the source in its normal form, or raise `INVALID_ARGUMENT`."""
    if language not in languages.NAMES:
        known = ", ".join(languages.NAMES)
        raise _invalid(f"There is no language {language!r}. Use one of: {known}.")
    if (defines or headers) and language not in _PREPROCESSED:
        raise _invalid(f"The language {language} has no preprocessor. Drop defines and headers.")
    if language not in _BINARY:
        code = _text("The source", code).encode()
    for name, value in defines.items():
        if not _MACRO.fullmatch(name):
            raise _invalid(f"The define {name!r} is not a macro's name.")
        if re.search(r"[\0\r\n]|\\$", value):
            raise _invalid(f"The define {name} must fit on one line. Put it in a header instead.")
    for name in headers:
        if not _HEADER.fullmatch(name) or len(name) > 255:
            raise _invalid(f"The header name {name!r} is not a relative path like 'lib/vec.h'.")
    allowed = languages.language_named(language).OPTIONS
    for option in options:
        if not any(pattern.fullmatch(option) for pattern in allowed.values()):
            hint = {"-D": "Use defines= for that. ", "-I": "Send the files in headers=. "}
            raise _invalid(
                f"The option {option!r} is not allowed. {hint.get(option[:2], '')}"
                f"The options for {language} are: {', '.join(allowed) or 'none'}.",
                option=option,
                allowed=list(allowed),
            )
    texts = {name: _text(f"The header {name}", headers[name].encode()) for name in sorted(headers)}
    return Source(language, code, dict(sorted(defines.items())), texts, tuple(options))


def _text(subject: str, code: bytes) -> str:
    if b"\0" in code:
        raise _invalid(
            f"{subject} holds a NUL byte, so it is not UTF-8 text. "
            "Save it as UTF-8, or if it is SPIR-V say language='spirv'."
        )
    code = code.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
    try:
        return code.decode()
    except UnicodeDecodeError:
        return code.decode("latin-1")  # An older file, most likely with an accent in a comment.


def _invalid(message: str, **details: object) -> Error:
    return Error(Reason.INVALID_ARGUMENT, message, **details)
