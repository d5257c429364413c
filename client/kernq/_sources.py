"""Gathers a program's text: from a string, a file with its includes, or a Python function."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from kernq.errors import invalid
from kernq.v1.program_pb2 import CompileRequest

Source = str | bytes | os.PathLike[str] | Callable[..., Any]

LANGUAGES = {
    ".cl": "opencl",
    ".cu": "cuda",
    ".ptx": "ptx",
    ".spv": "spirv",
    ".py": "python",
    **dict.fromkeys((".cpp", ".cc", ".cxx", ".sycl"), "sycl"),
}

_INCLUDE = re.compile(r'^(\ufeff?[ \t]*#[ \t]*include[ \t]*)"([^"\r\n]+)"', re.MULTILINE)


def compile_request(
    source: Source,
    language: str | None,
    defines: Mapping[str, object] | None,
    headers: Mapping[str, str] | None,
    options: Iterable[str] | str | None,
) -> CompileRequest:
    if not all(isinstance(given or {}, Mapping) for given in (defines, headers)):
        raise invalid("defines and headers are dicts, by name.")
    texts = dict(headers or {})
    if isinstance(source, str) and re.fullmatch(r"[^\n(){};]+\.\w+", source):
        source = Path(source)  # No source looks like that.
    if isinstance(source, os.PathLike):
        path = Path(source)
        language = language or LANGUAGES.get(path.suffix)
        source = _read(path) if language == "spirv" else _Includes(texts).text(path)
    elif callable(source):
        from kernq._python_source import module_text

        source, language = module_text(source), language or "python"
    if not language:
        raise invalid("Say which language the source is in, such as language='opencl'.")
    try:
        request = CompileRequest(
            language=language,
            defines={name: _macro_value(value) for name, value in (defines or {}).items()},
            headers=texts,
            options=options.split() if isinstance(options, str) else options,
        )
        if isinstance(source, str):
            request.text = source
        else:
            request.binary = bytes(memoryview(source))
    except (TypeError, ValueError) as error:
        raise invalid(
            "The source must be text, bytes, a path or a function, and the language, names, "
            f"headers and options must be text ({error})."
        ) from None
    return request


def _macro_value(value: object) -> str:
    if value is None or isinstance(value, bool):
        return "0" if value is False else "1"
    return str(value)


class _Includes:
    """Adds the files that a source includes to its headers.

    Each gets a flat name of its own, and the directives are rewritten to match, so that no
    compiler has to know how the folders lay.
    """

    def __init__(self, headers: dict[str, str]) -> None:
        self._headers, self._given = headers, set(headers)
        self._names: dict[Path, str] = {}
        self._root: Path | None = None

    def text(self, path: Path) -> str:
        self._root = self._root or path.parent
        data = _read(path)
        try:
            text = data.decode()
        except UnicodeDecodeError:
            text = data.decode("latin-1")
        return _INCLUDE.sub(lambda match: f'{match[1]}"{self._name(path, match[2])}"', text)

    def _name(self, includer: Path, written: str) -> str:
        places = [folder / written for folder in (includer.parent, self._root) if folder]
        found = next((place.resolve() for place in places if place.is_file()), None)
        if written in self._given or found is None:
            return written
        if found not in self._names:
            taken = found.name in self._headers
            name = self._names[found] = f"{len(self._names)}_" * taken + found.name
            self._headers[name] = ""
            self._headers[name] = self.text(found)
        return self._names[found]


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise invalid(f"The source {path} cannot be read: {error.strerror}.") from None
    except ValueError:
        raise invalid(f"{str(path)!r} cannot be a file's name.") from None
