"""PTX: the `Passes` of NVIDIA's intermediate form."""

from __future__ import annotations

from collections.abc import Collection

from kernqd.compiler.ir.ptx import isolation, pausing, slicing, virtual
from kernqd.compiler.ir.ptx.description import describe
from kernqd.compiler.ir.ptx.graph import Graph
from kernqd.compiler.ir.ptx.reader import read
from kernqd.compiler.ir.ptx.traits import SYSTEM_CALLS
from kernqd.compiler.ir.ptx.writer import write
from kernqd.protocol.pausing import Frame
from kernqd.protocol.signature import Signature


def signatures(code: bytes) -> list[Signature]:
    return describe(read(code))


def has_state(code: bytes) -> bool:
    return isolation.has_state(read(code))


def undefined_names(code: bytes) -> list[str]:
    functions = Graph(read(code)).functions.values()
    return [each.name for each in functions if each.body is None and each.name not in SYSTEM_CALLS]


def isolate(code: bytes, symbols: Collection[str]) -> bytes:
    return write(isolation.isolate(read(code), symbols))


def make_sliceable(code: bytes, stoppable: bool = True) -> bytes:
    return write(slicing.make_sliceable(read(code), stoppable))


def make_pausable(code: bytes) -> tuple[bytes, dict[str, Frame | str]]:
    module, verdicts = pausing.make_pausable(read(code))
    return write(module), verdicts


def make_virtual(code: bytes) -> bytes:
    return write(virtual.make_virtual(read(code)))
