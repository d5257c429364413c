"""The tree that the reader builds and the passes rewrite.

It is shallow on purpose. Statements keep their tokens, so what no pass looks at is written back
as it came, and judging it is left to the assembler.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from string import ascii_lowercase

Tokens = tuple[str, ...]


def is_name(token: str) -> bool:
    return token[0].isalpha() or token[0] in "_$" or (token[0] == "%" and len(token) > 1)


def stem(token: str) -> str:
    """Drop a vector's component: `%tid` from `%tid.x`."""
    return token.partition(".")[0]


def names_in(tokens: Tokens) -> Iterator[str]:
    return (stem(token) for token in tokens if is_name(token))


@dataclass(frozen=True, slots=True)
class Instruction:
    operation: str  # "ld"
    modifiers: Tokens  # (".global", ".f32")
    operands: tuple[Tokens, ...]  # (("%f1",), ("[", "%rd1", "+", "4", "]"))
    guard: Tokens = ()  # ("@", "!", "%p1")
    line: int = 0  # in the source; it means nothing in what a pass has added

    def names(self) -> Iterator[str]:
        for tokens in (self.guard, *self.operands):
            yield from names_in(tokens)


@dataclass(frozen=True, slots=True)
class Label:
    name: str
    line: int = 0


@dataclass(frozen=True, slots=True)
class Directive:
    """Whatever has no class of its own, with its semicolon if it has one. A scope's braces too."""

    tokens: Tokens
    line: int = 0


@dataclass(frozen=True, slots=True)
class Variable:
    name: str
    size: int  # in bytes; 0 for an opaque type or an array of unstated length
    is_array: bool
    initializer: Tokens


@dataclass(frozen=True, slots=True)
class Declaration:
    """Variables of one state space and type, or one parameter."""

    tokens: Tokens  # all of it, less the semicolon
    qualifiers: Tokens  # the dotted words ahead of the first name
    space: str  # ".shared"
    type: str  # ".f32"
    lanes: int
    alignment: int
    variables: tuple[Variable, ...]
    line: int = 0


Statement = Instruction | Label | Directive | Declaration


@dataclass(frozen=True, slots=True)
class Function:
    name: str
    is_kernel: bool
    head: Tokens  # linkage, `.entry` or `.func`, and attributes
    results: tuple[Declaration, ...]
    parameters: tuple[Declaration, ...]
    tuning: Tokens  # between the parameters and the body: `.maxntid 256, 1, 1`
    body: tuple[Statement, ...] | None  # flat, nested scopes included; None in a prototype
    line: int = 0

    def instructions(self) -> Iterator[Instruction]:
        return (each for each in self.body or () if isinstance(each, Instruction))


Item = Directive | Declaration | Function


@dataclass(frozen=True, slots=True)
class Module:
    version: tuple[int, int]
    target: str  # "sm_90"
    items: tuple[Item, ...]

    @property
    def capability(self) -> int:
        """The target's number: 90 for "sm_90a"."""
        return int(self.target[3:].rstrip(ascii_lowercase))

    def kernels(self) -> list[Function]:
        return [
            item
            for item in self.items
            if isinstance(item, Function) and item.is_kernel and item.body is not None
        ]
