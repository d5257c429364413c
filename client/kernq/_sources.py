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
Folder = str | os.PathLike[str]

LANGUAGES = {
    ".cl": "opencl",
    ".cu": "cuda",
    ".cuh": "cuda",
    ".ptx": "ptx",
    ".spv": "spirv",
    ".py": "python",
    **dict.fromkeys((".cpp", ".cc", ".cxx", ".sycl"), "sycl"),
}

INCLUDE = re.compile(r'^(\ufeff?[ \t]*#[ \t]*include[ \t]*)("[^"\r\n]+"|<[^>\r\n]+>)', re.MULTILINE)
_PREPROCESSED = ("opencl", "cuda", "sycl")


def language_of(path: Path) -> str | None:
    return LANGUAGES.get(path.suffix.lower())


def compile_request(
    source: Source,
    language: str | None,
    defines: Mapping[str, object] | None,
    headers: Mapping[str, str] | None,
    options: Iterable[str] | str | None,
    include: Iterable[Folder] | Folder | None = None,
) -> CompileRequest:
    if not all(isinstance(given or {}, Mapping) for given in (defines, headers)):
        raise invalid("defines and headers are dicts, by name.")
    texts = dict(headers or {})
    if isinstance(source, str) and re.fullmatch(r"[^\n(){};]+\.\w+", source):
        source = Path(source)  # No source looks like that.
    folders, root = _folders(include), None
    if isinstance(source, os.PathLike):
        path = Path(source)
        language, root = language or language_of(path), path.parent
        source = _read(path) if language == "spirv" else decoded(_read(path))
    elif callable(source):
        from kernq._python_source import module_text

        source, language = module_text(source), language or "python"
    if not language:
        raise invalid("Say which language the source is in, such as language='opencl'.")
    if folders and language in set(LANGUAGES.values()).difference(_PREPROCESSED):
        raise invalid(f"The language {language} has no preprocessor. Drop include.")
    try:
        if language in _PREPROCESSED and (root or folders):
            includes = Includes(texts, folders, root)
            if folders:
                texts |= {name: includes.followed(text) for name, text in list(texts.items())}
            text = source if isinstance(source, str) else decoded(bytes(memoryview(source)))
            source = includes.followed(text, root)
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


def _folders(include: Iterable[Folder] | Folder | None) -> list[Path]:
    given = [include] if isinstance(include, str | os.PathLike) else include or []
    try:
        folders = [Path(folder).expanduser() for folder in given]
    except TypeError:
        raise invalid("include is a list of folders, each a path or text.") from None
    for folder in folders:
        if not os.path.isdir(folder):  # noqa: PTH112 (it raises for no name)
            raise invalid(f"There is no folder {str(folder)!r} to look for headers in.")
    return folders


class Includes:
    """Adds the files that a source includes to its headers.

    Each gets a short name of its own, and the directives are rewritten to match, so that no
    compiler has to know how the folders lay.
    """

    def __init__(self, headers: dict[str, str], folders: list[Path], root: Path | None) -> None:
        self._headers, self._given = headers, set(headers)
        self._folders, self._root = folders, root
        self._names: dict[Path, str] = {}

    def followed(self, text: str, folder: Path | None = None) -> str:
        """Return `text`, which lies in `folder`, once all that it includes has been added."""

        def rewrite(match: re.Match[str]) -> str:
            written = match[2][1:-1]
            places = [*((folder, self._root) if match[2][0] == '"' else ()), *self._folders]
            paths = (place / written for place in places if place)
            found = next((path.resolve() for path in paths if os.path.isfile(path)), None)  # noqa: PTH113
            if written in self._given or found is None:
                return match[0]
            return f'{match[1]}"{self._name(found)}"'

        return INCLUDE.sub(rewrite, text)

    def _name(self, path: Path) -> str:
        if path not in self._names:
            # With its folder's name, a project's math.h does not hide the compiler's.
            name = f"{path.parent.name or '_'}/{path.name}"
            name = re.sub(r"[^\w./+-]", "_", name, flags=re.ASCII)[-200:].lstrip("/")
            name = self._names[path] = f"{len(self._names)}_" * (name in self._headers) + name
            self._headers[name] = ""
            self._headers[name] = self.followed(decoded(_read(path)), path.parent)
        return self._names[path]


def decoded(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("latin-1")


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise invalid(f"The source {path} cannot be read: {error.strerror}.") from None
    except ValueError:
        raise invalid(f"{str(path)!r} cannot be a file's name.") from None
