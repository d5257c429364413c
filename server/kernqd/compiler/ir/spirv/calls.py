"""Tells Intel's CPU driver which helpers to inline, where its own choice would go wrong.

Its vectoriser scrambles the lanes of a 3-vector that crosses a call, by value or behind a pointer.
It sizes a kernel's stack without its helpers' arrays. And it does not vectorise a kernel into which
the loop that claims a slot for pausing has been inlined.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from kernqd.compiler.ir import flow
from kernqd.compiler.ir.spirv import graph
from kernqd.compiler.ir.spirv.demands import frame_sizes, uses_sub_groups
from kernqd.compiler.ir.spirv.module import Function, Instruction, Module
from kernqd.compiler.ir.spirv.opcodes import SCALAR_CODE, Control, Mode, Op, Storage
from kernqd.compiler.ir.spirv.writer import Library

_LARGE_FRAME = 8 << 10  # The stack has 1 MiB to spare, for as many as 64 work-items at once.
_MAX_INLINED = 100_000  # instructions, beyond which a build takes minutes


def with_safe_calls(module: Module) -> Module:
    callers = flow.reverse(graph.call_graph(module))
    large = [key for key, size in frame_sizes(module).items() if size > _LARGE_FRAME]
    inlined, passing = flow.reach(callers, large), _passing_triples(module, callers)
    if _growth(module, passing) <= _MAX_INLINED or uses_sub_groups(module):
        inlined |= passing
    else:
        module = _unvectorised(module)
    inlined -= {entry.function for entry in module.entry_points}
    controls = {
        key: Control.DONT_INLINE
        for key, function in module.functions.items()
        if module.names.get(key, "").startswith(Library.PREFIX)
        and function.header.operands[0] == Control.NONE
    } | dict.fromkeys(inlined, Control.INLINE)
    changed = {key: _with_control(module.functions[key], each) for key, each in controls.items()}
    return replace(module, functions=module.functions | changed)


def _passing_triples(module: Module, callers: flow.Graph) -> set[int]:
    """Find the functions that take or return a 3-vector, or may reach one through a parameter."""
    triples = {i.result for i in module.declared(Op.TYPE_VECTOR) if i.operands[1] == 3}
    pointers = {i.result: i.operands for i in module.declared(Op.TYPE_POINTER)}
    to_triples = {
        key
        for key, (storage, pointee, *_) in pointers.items()
        if pointee in triples and storage != Storage.INPUT
    }
    functions = {key: function for key, function in module.functions.items() if function.body}
    reaching = flow.reach(
        callers, (key for key, f in functions.items() if any(i.type in to_triples for i in f))
    )
    return {
        key
        for key, function in functions.items()
        if any(i.type in triples for i in (function.header, *function.parameters))
        or (key in reaching and any(i.type in pointers for i in function.parameters))
    }


def _growth(module: Module, inlined: Collection[int]) -> int:
    """Count the most instructions that a function would gain if these were inlined."""
    sizes = {key: len(function.body) for key, function in module.functions.items()}
    for key in flow.post_order(graph.call_graph(module)):
        body = module.functions[key].body
        calls = (i.operands[0] for i in body if i.op == Op.FUNCTION_CALL)
        sizes[key] += sum(sizes[callee] for callee in calls if callee in inlined)
    return max(sizes[key] - len(function.body) for key, function in module.functions.items())


def _unvectorised(module: Module) -> Module:
    kept = (
        i
        for i in module.preamble
        if not (i.op == Op.EXECUTION_MODE and i.operands[1] == Mode.VEC_TYPE_HINT)
    )
    hints = (
        Instruction(Op.EXECUTION_MODE, (entry.function, Mode.VEC_TYPE_HINT, SCALAR_CODE))
        for entry in module.entry_points
    )
    return replace(module, preamble=[*kept, *hints])


def _with_control(function: Function, control: Control) -> Function:
    header = function.header
    return replace(function, header=header._replace(operands=(control, header.operands[1])))
