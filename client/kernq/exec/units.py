"""A program's code as the daemon takes it: with its options parsed and its headers gathered."""

from __future__ import annotations

import re
import shlex
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from google.protobuf.message import DecodeError

from kernq._sources import INCLUDE, Includes
from kernq.exec.codes import Code, Refused
from kernq.v1.program_pb2 import CompileRequest

Unit = CompileRequest

SPIRV = struct.pack("<I", 0x07230203)
_BINARY = b"kernq program 1\n"
# These change no result, or are what the compiler does anyway.
_IGNORED = re.compile(r"-g|-cl-(strict-aliasing|no-subgroup-ifp)|-O[0-3s]")
# In options, a character constant keeps its quotes. Text in double quotes is passed over.
_CHARACTER = re.compile(r""""(?:\\.|[^"\\])*"|(?<==)('\\?.')""")
_DEFINE = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)(.*)", re.MULTILINE)
_GUARD = re.compile(r"#\s*pragma\s+once|#\s*if\w*[^\n]*?(\w+)\W*#\s*define\s+\1[ \t1]*\r?\n")
_DECORATE, _SPEC_ID, _FUNCTION = 71, 1, 54
_TRUE, _FALSE, _CONSTANT = 48, 49, 50


def from_source(text: str, options: str, headers: dict[str, str], folder: Path) -> Unit:
    """Raises `ValueError` if the options cannot be read. Paths are taken from `folder`."""
    unit, folders = Unit(language="opencl"), [folder]
    options = _CHARACTER.sub(lambda found: shlex.quote(found[1]) if found[1] else found[0], options)
    words = iter(shlex.split(options))
    for option in words:
        if option[:2] in ("-D", "-I"):
            if not (value := option[2:] or next(words, "")):
                raise ValueError(f"{option} needs a value")
            if option[:2] == "-I":
                folders.append(folder / value)
            else:
                name, equals, meaning = value.partition("=")
                unit.defines[name] = meaning if equals else "1"
        elif not _IGNORED.fullmatch(option):
            unit.options.append(option)
    unit.text = Includes(headers, folders, folder).followed(text)
    unit.headers.update(headers)
    return unit


def from_spirv(code: bytes) -> Unit:
    has_variables = b"SPV_INTEL_global_variable_decorations" in code
    return Unit(language="spirv", binary=code, options=["--host-access"] * has_variables)


def linked(units: Sequence[Unit]) -> Unit:
    """Join units. Sources become one text, in which each has only its own macros."""
    if len(units) == 1:
        return units[0]
    if all(unit.language == "spirv" for unit in units):
        whole = from_spirv(b"".join(unit.binary for unit in units))
        whole.options.append("--link")
        return whole
    if any(unit.language == "spirv" for unit in units):
        raise Refused(Code.LINK_PROGRAM_FAILURE, "Source cannot be linked with SPIR-V.")
    whole = Unit(language="opencl", options=units[0].options)
    included = [_included(unit) for unit in units]
    _check_guarded_headers(units, included)
    for index, unit in enumerate(units):
        clash = any(whole.headers.get(name, text) != text for name, text in unit.headers.items())
        if clash or unit.options != whole.options:
            raise Refused(
                Code.LINK_PROGRAM_FAILURE,
                "Linked sources are compiled as one, so they need the same options, but for -D "
                "and -I, and no two headers of one name.",
            )
        whole.headers.update(unit.headers)
        defines = "".join(f"#define {name} {value}\n" for name, value in unit.defines.items())
        # A header that a later source includes keeps its macros: its guard may skip it there.
        later = set[str]().union(*included[index + 1 :])
        shared = later & set[str]().union(*included[: index + 1])
        dropped = _macros(whole, included[index] - later) - _macros(whole, shared)
        own = sorted(dropped.union(dict(_DEFINE.findall(defines + unit.text))))
        whole.text += f"{defines}#line 1\n{unit.text}\n" + "".join(f"#undef {n}\n" for n in own)
    return whole


def _included(unit: Unit) -> set[str]:
    """Name the headers that a source includes, directly or through others."""
    found, texts = set[str](), [unit.text]
    while texts:
        named = {quoted[1:-1] for _, quoted in INCLUDE.findall(texts.pop())}
        new = named.intersection(unit.headers) - found
        found |= new
        texts += [unit.headers[name] for name in new]
    return found


def _macros(unit: Unit, headers: set[str]) -> set[str]:
    return {macro for name in headers for macro, _ in _DEFINE.findall(unit.headers[name])}


def _check_guarded_headers(units: Sequence[Unit], included: Sequence[set[str]]) -> None:
    """A header with a guard is read only for the first source, so it must mean the same to all."""
    first: dict[str, dict[str, str]] = {}
    for unit, headers in zip(units, included, strict=True):
        head = unit.text[: max((each.start() for each in INCLUDE.finditer(unit.text)), default=0)]
        own = dict(unit.defines) | {name: rest.strip() for name, rest in _DEFINE.findall(head)}
        for name in sorted(headers):
            text = unit.headers[name]
            differing = {macro for macro, _ in first.setdefault(name, own).items() ^ own.items()}
            if _GUARD.search(text) and (used := differing & _expanded_in(text)):
                raise Refused(
                    Code.LINK_PROGRAM_FAILURE,
                    f"Linked sources are compiled as one, so they read {name} only once, but "
                    f"they define {min(used)} differently.\nDefine it alike, or move what uses it "
                    "to a header without an include guard.",
                )


def _expanded_in(header: str) -> set[str]:
    """Return the words that count as a header is read. A macro's count only where it is used."""
    code = re.sub(r"\\\r?\n|//.*|/\*(?s:.*?)\*/", " ", header)
    bodies = _DEFINE.findall(code)
    words, text = set[str](), _DEFINE.sub("", code)
    while new := set(re.findall(r"\w+", text)) - words:
        words |= new
        text = " ".join(body for name, body in bodies if name in new)
    return words


def to_binary(unit: Unit, type: int) -> bytes:
    """A binary is only the unit. Building it again is quick, since the daemon has a cache."""
    return _BINARY + bytes([type]) + unit.SerializeToString(deterministic=True)


def from_binary(binary: bytes) -> tuple[Unit, int]:
    if binary.startswith(SPIRV):
        return from_spirv(binary), 1
    try:
        if binary.startswith(_BINARY):
            unit = Unit.FromString(binary[len(_BINARY) + 1 :])
            if unit.language:
                return unit, binary[len(_BINARY)]
    except DecodeError:
        pass
    raise Refused(
        Code.INVALID_BINARY,
        "This binary was compiled ahead of time for another device, and kernq takes source or "
        "SPIR-V.\nFor SYCL, use -fsycl-targets=spir64, or leave that option out.",
    )


def constant_sizes(module: bytes) -> dict[int, int]:
    """Return the size in bytes of each specialisation constant, by its id."""
    words = memoryview(module).cast("I")
    widths = {words[at + 1]: words[at + 2] // 8 for at, op in _preamble(words) if op in (21, 22)}
    return {id: widths.get(words[at + 1], 1) for id, at in _constants(words)}


def specialised(module: bytes, values: Mapping[int, bytes]) -> bytes:
    """Give specialisation constants new defaults."""
    changed = bytearray(module)
    words = memoryview(changed).cast("I")
    for id, at in _constants(words) if values else ():
        if (value := values.get(id)) is None:
            continue
        if words[at] & 0xFFFF == _CONSTANT:
            room = 4 * ((words[at] >> 16) - 3)
            changed[4 * at + 12 : 4 * at + 12 + room] = value.ljust(room, b"\0")
        else:
            words[at] = 3 << 16 | (_TRUE if any(value) else _FALSE)
    return bytes(changed)


def _constants(words: memoryview) -> list[tuple[int, int]]:
    """List each specialisation constant's id, and the word at which it is declared."""
    ids, found = {}, []
    for at, op in _preamble(words):
        if op == _DECORATE and words[at + 2] == _SPEC_ID and words[at] >> 16 == 4:
            ids[words[at + 1]] = words[at + 3]
        elif op in (_TRUE, _FALSE, _CONSTANT) and words[at + 2] in ids:
            found.append((ids[words[at + 2]], at))
    return found


def _preamble(words: memoryview) -> Iterator[tuple[int, int]]:
    """Yield the place and opcode of each declaration with operands. The daemon checks the rest."""
    at = 5
    while at < len(words):
        count, op = divmod(words[at], 1 << 16)
        if op == _FUNCTION or not 0 < count <= len(words) - at:
            return
        if count >= 3:
            yield at, op
        at += count
