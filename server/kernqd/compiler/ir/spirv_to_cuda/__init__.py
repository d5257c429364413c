"""Translates SPIR-V kernels into CUDA C++, which is how they reach NVIDIA GPUs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from importlib import resources

from kernq.errors import Error, Reason
from kernqd.compiler.ir import UntranslatableError, flow
from kernqd.compiler.ir.spirv import graph
from kernqd.compiler.ir.spirv.asserts import ASSERT_FAIL
from kernqd.compiler.ir.spirv.binary import read
from kernqd.compiler.ir.spirv.module import Module, malformed
from kernqd.compiler.ir.spirv.opcodes import Mode, Op, Std
from kernqd.compiler.ir.spirv_to_cuda import variables
from kernqd.compiler.ir.spirv_to_cuda.functions import Functions
from kernqd.compiler.ir.spirv_to_cuda.kernels import (
    FROM_GRID,
    built_in_names,
    entry,
    entry_name,
    item_type,
)
from kernqd.compiler.ir.spirv_to_cuda.values import Values
from kernqd.protocol import assertions
from kernqd.protocol.signature import Signature

__all__ = ["entry_name", "printers", "readers_of_global_size", "refusal", "runtime", "translate"]

_HEADERS = ("ptx.cuh", "values.cuh", "numbers.cuh", "maths.cuh", "groups.cuh")


def runtime() -> dict[str, str]:
    """Return the headers that the C++ includes, by name."""
    folder = resources.files(__name__) / "runtime"
    return {name: (folder / name).read_text() for name in _HEADERS}


def translate(code: bytes, kernels: Sequence[Signature]) -> str:
    """Return C++ in which these kernels have the names that `entry_name` gives.

    Nothing in it is marked `__device__`, so it needs NVRTC's `-default-device`.
    """
    module = read(code)
    try:
        return "\n".join(filter(None, _lines(module, kernels))) + "\n"
    except (LookupError, ValueError, RecursionError) as error:
        # The reader checks the module's shape, but not that operands have the right types.
        raise malformed("an instruction does not fit its operands") from error


def readers_of_global_size(code: bytes) -> set[str]:
    """Return the symbols of the kernels that could tell if their launch were padded."""
    module = read(code)
    sizes = [key for key, name in built_in_names(module).items() if name in FROM_GRID]
    readers = flow.reach(flow.reverse(graph.dependencies(module)), sizes)
    return {point.symbol for point in module.entry_points if point.function in readers}


def printers(code: bytes) -> set[str]:
    """Return the symbols of the kernels that may call `printf`."""
    module = read(code)
    printing = [
        key
        for key, function in module.functions.items()
        if any(i.op == Op.EXT_INST and i.operands[1] == Std.PRINTF for i in function.body)
    ]
    callers = flow.reach(flow.reverse(graph.call_graph(module)), printing)
    return {point.symbol for point in module.entry_points if point.function in callers}


def refusal(kernel: Signature, thing: str) -> Error:
    return Error(
        Reason.UNSUPPORTED,
        f"Kernel '{kernel.name}' cannot run on an NVIDIA GPU, because it uses {thing}.\n"
        "Do without that, write this kernel in CUDA C++, or choose a SYCL device.",
        kernel=kernel.name,
    )


def _lines(module: Module, kernels: Sequence[Signature]) -> Iterator[str]:
    modes = {i.operands[1] for i in module.declared(Op.EXECUTION_MODE)}
    values = Values(module, contracts=Mode.CONTRACTION_OFF not in modes)
    built_ins = built_in_names(module)
    functions = Functions(values, built_ins)
    dependencies = graph.dependencies(module)
    points = {point.symbol: point for point in module.entry_points}

    if ASSERT_FAIL in module.imports.values():
        yield assertions.CUDA
    yield "namespace kernq {"
    yield from (f'#include "{name}"' for name in _HEADERS)
    yield "extern __shared__ __align__(128) u8 dynamic_local[];"
    yield item_type(values, built_ins)
    done: set[int] = set(built_ins)
    for position, kernel in enumerate(kernels):
        point = points[kernel.symbol]
        used = flow.reach(dependencies, [point.function])
        pending = used - done
        new = [each for key, each in module.functions.items() if key in pending and each.body]
        try:
            for variable in module.declared(Op.VARIABLE):
                if variable.result in pending:
                    yield variables.define(values, variable)
            yield from (f"{functions.head(function)};" for function in new)
            for function in new:
                yield f"{functions.head(function)} {{"
                yield from functions.body(function)
                yield "}"
            own = {key: name for key, name in built_ins.items() if key in used}
            yield from entry(values, point, kernel, entry_name(position), own)
        except UntranslatableError as error:
            raise refusal(kernel, str(error)) from None
        done |= used
    yield "}"
