"""Gives the kernels in the SPIR-V the names and types that they have in C++.

SPIR-V keeps neither signs, nor element types, nor the number of dimensions. They come from the
integration header, which DPC++ writes for a host compiler. Sizes of structs come from a second
pass, as template arguments in error messages, so that it generates no code.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from kernqd.compiler.dpcpp import datatypes, unit
from kernqd.compiler.dpcpp.declarations import Declared
from kernqd.protocol.diagnostics import compile_failed
from kernqd.protocol.signature import Parameter, Passing, Signature
from kernqd.protocol.source import Source

_VALUE_NAME = re.compile(r"__arg_(\w*)")
_HIDDEN_PARAMETERS = (
    "It has parameters that only a SYCL queue can fill, such as accessors inside a struct or "
    "work-group scratch memory. Take numbers, plain structs, pointers and work_group_memory."
)


def signatures(
    source: Source, declared: Sequence[Declared], raw: Sequence[Signature]
) -> list[Signature]:
    by_symbol = {each.symbol: each for each in raw}
    questions: dict[str, None] = {}

    def note(spelling: str) -> int:
        questions[f"sizeof({spelling})"] = None
        return 0

    # A dry run gathers the questions, so that one more compile answers them all.
    for kernel in declared:
        _signature(kernel, by_symbol[kernel.symbol], note)
    instances = {each.name: dict(_candidates(each.name, declared)) for each in source.instances}
    questions.update((test, None) for tests in instances.values() for test in tests if test)
    answers = unit.evaluate(source, list(questions))

    def size_of(spelling: str) -> int:
        return answers.get(f"sizeof({spelling})", 0)

    typed = {each.symbol: _signature(each, by_symbol[each.symbol], size_of) for each in declared}
    uses = Counter(kernel.name for kernel in declared)
    named = {_title(each, uses[each.name] > 1): typed[each.symbol] for each in declared}
    for name, tests in instances.items():
        symbol = next((s for test, s in tests.items() if not test or answers.get(test)), None)
        if symbol is None:
            raise compile_failed("", f"{name} is not a kernel: it has no nd_range_kernel property.")
        named[name] = typed[symbol]
    return [replace(kernel, name=name) for name, kernel in named.items()]


def _candidates(instance: str, declared: Sequence[Declared]) -> Iterator[tuple[str, str]]:
    """Yield the symbols that `instance` may be, each after a test for it; none if it is plain."""
    for kernel in declared:
        if kernel.name.replace(" ", "") == instance.replace(" ", ""):
            yield "", kernel.symbol
            return
    for kernel in declared:
        if "<" in kernel.name:
            yield f"&{instance} == {kernel.address}", kernel.symbol


def _title(kernel: Declared, is_overloaded: bool) -> str:
    types = f"({', '.join(kernel.types)})" if is_overloaded else ""
    return datatypes.shown(kernel.name + types).replace("(anonymous namespace)::", "")


def _signature(kernel: Declared, raw: Signature, size_of: datatypes.SizeOf) -> Signature:
    raw = replace(
        raw, slowest_first=True, dimensions=kernel.dimensions, single_task=kernel.single_task
    )
    for place, (name, spelling) in enumerate(zip(kernel.names, kernel.types, strict=True), 1):
        if why := datatypes.refusal(spelling):
            label = repr(name) if name else place
            return replace(raw, parameters=(), unsupported=f"Parameter {label} is {why}")
    if len(kernel.types) != len(raw.parameters):
        return replace(raw, parameters=(), unsupported=_HIDDEN_PARAMETERS)

    parameters = []
    for name, spelling, compiled in zip(kernel.names, kernel.types, raw.parameters, strict=True):
        passing, type = datatypes.parameter_type(spelling, compiled.type.size, size_of)
        if passing is not compiled.passing or (
            passing is Passing.VALUE and type.size != compiled.type.size
        ):
            return replace(raw, parameters=(), unsupported=_HIDDEN_PARAMETERS)
        # Local memory is named after a member of its class, and the rest after the parameter.
        if not name and passing is not Passing.LOCAL and (kept := _VALUE_NAME.match(compiled.name)):
            name = kept[1]
        # The optimiser marks what is never written. It does not look at the rows of a table.
        writable = compiled.writable or type.target is not None
        parameters.append(Parameter(name, passing, type, writable))
    return replace(raw, parameters=tuple(parameters))
