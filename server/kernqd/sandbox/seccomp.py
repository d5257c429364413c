"""Turns rules about system calls into a seccomp filter, and installs it."""

from __future__ import annotations

import ctypes
import errno
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kernqd.sandbox.syscalls import Architecture, native, syscall

_ERRNO = 0x0005_0000
ALLOW = 0x7FFF_0000
DENY = _ERRNO | errno.EPERM
IGNORE = _ERRNO  # The call does nothing, and seems to succeed.
ABSENT = _ERRNO | errno.ENOSYS
KILL = 0x8000_0000

# The C library falls back from calls as new as this only if they seem not to exist.
_FIRST_RECENT_CALL = 424

_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16  # offsets in `struct seccomp_data`
_WORD = 0xFFFF_FFFF
_SET_MODE_FILTER = 1
# Older kernels would slow a filtered process down, to guard it from code in its own memory.
_FLAG_SPEC_ALLOW = 4


class Arg(NamedTuple):
    """Holds if an argument's low 32 bits, under `mask`, are one of `values`."""

    position: int
    values: Sequence[int]
    mask: int = _WORD


class Rule(NamedTuple):
    call: str
    verdict: int
    when: Sequence[Arg] = ()


class Instruction(NamedTuple):
    code: int
    operand: int
    skip_if_true: int = 0
    skip_if_false: int = 0


def assemble(rules: Iterable[Rule], architecture: Architecture) -> list[Instruction]:
    """The first rule that holds decides. A call that meets none is refused."""
    program = [
        Instruction(_LOAD, _ARCHITECTURE),
        Instruction(_IF_EQUAL, architecture.audit, skip_if_true=1),
        Instruction(_RETURN, KILL),
        Instruction(_LOAD, _NUMBER),
    ]
    for rule in rules:
        if (number := architecture.numbers[rule.call]) is not None:
            body = _body(rule)
            program += [Instruction(_IF_EQUAL, number, skip_if_false=len(body)), *body]
    return [
        *program,
        Instruction(_IF_AT_LEAST, _FIRST_RECENT_CALL, skip_if_false=1),
        Instruction(_RETURN, ABSENT),
        Instruction(_RETURN, DENY),
    ]


def _body(rule: Rule) -> list[Instruction]:
    """Built from the end, so that each test knows how far it is to the next rule."""
    body = [Instruction(_RETURN, rule.verdict)]
    for position, values, mask in reversed(rule.when):
        tests = [
            Instruction(_IF_EQUAL, value & _WORD, later, 0 if later else len(body))
            for later, value in reversed(list(enumerate(values)))
        ]
        body = [
            Instruction(_LOAD, _ARGUMENTS + 8 * position),
            Instruction(_AND, mask),
            *tests,
            *body,
        ]
    return [*body, Instruction(_LOAD, _NUMBER)] if rule.when else body


def install(rules: Iterable[Rule]) -> None:
    program = assemble(rules, native())
    code = ctypes.create_string_buffer(
        b"".join(struct.pack("=HBBI", op, true, false, k) for op, k, true, false in program)
    )
    header = struct.pack("@HP", len(program), ctypes.addressof(code))
    syscall("seccomp", _SET_MODE_FILTER, _FLAG_SPEC_ALLOW, header)
