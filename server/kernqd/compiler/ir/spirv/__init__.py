"""The passes on SPIR-V, in its dialect for OpenCL and SYCL. See `kernqd.compiler.ir.Passes`."""

from __future__ import annotations

from collections.abc import Collection
from functools import reduce

from kernqd.compiler.ir.spirv import (
    asserts,
    calls,
    fusing,
    host_access,
    isolation,
    linker,
    local_bases,
    pausing,
    plain,
    signature,
    slicing,
    tile_loops,
    virtual,
)
from kernqd.compiler.ir.spirv.binary import read, read_several, write
from kernqd.compiler.ir.spirv.demands import Demands, demands
from kernqd.protocol.pausing import Frame
from kernqd.protocol.signature import Signature


def signatures(code: bytes) -> list[Signature]:
    return signature.signatures(read(code))


def entry_points(code: bytes) -> set[str]:
    return {entry.symbol for entry in read(code).entry_points}


def has_state(code: bytes) -> bool:
    return signature.has_state(read(code))


def written_parameters(code: bytes) -> dict[str, set[int]]:
    return signature.written_parameters(read(code))


def undefined_names(code: bytes) -> list[str]:
    return signature.undefined_names(read(code))


def demands_of(code: bytes) -> Demands:
    return demands(read(code))


def for_the_cpu_driver(code: bytes) -> bytes:
    module = local_bases.with_hidden_local_bases(calls.with_safe_calls(read(code)))
    module = tile_loops.with_tile_addresses_in_place(module)
    return write(fusing.with_intrinsic_mads(module))


def link(code: bytes) -> bytes:
    return write(reduce(linker.link, read_several(code)))


def with_drivers_assert(code: bytes) -> bytes:
    if asserts.ASSERT_FAIL.encode() not in code:
        return code
    return write(asserts.without_stand_in(read(code)))


def add_accessors(code: bytes) -> bytes:
    return write(host_access.add_accessors(read(code)))


def isolate(code: bytes, symbols: Collection[str]) -> bytes:
    return write(isolation.isolate(read(code), symbols))


def make_sliceable(code: bytes, stoppable: bool = True) -> bytes:
    return write(slicing.make_sliceable(read(code), stoppable))


def make_pausable(code: bytes) -> tuple[bytes, dict[str, Frame | str]]:
    module, outcomes = pausing.make_pausable(read(code))
    return write(module), outcomes


def make_plain(code: bytes) -> bytes:
    return write(plain.make_plain(read(code)))


def make_virtual(code: bytes) -> bytes:
    return write(virtual.make_virtual(read(code)))
