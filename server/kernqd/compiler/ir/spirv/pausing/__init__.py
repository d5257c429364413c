"""Lets a kernel pause inside its work-groups, as `kernqd.protocol.pausing` lays down.

Its calls are inlined and its variables turned into values. `plan` then chooses where work-items
may stop, and `state` what they keep there. `rewriting` makes the kernel a coroutine, which runs
until its fuel is spent, and `scheduler` puts round it the loop that votes, saves and restores.
Where `bounds` shows that the fuel will last, its `short` form runs instead.
"""

from __future__ import annotations

from dataclasses import replace

from msgspec import structs

from kernqd.compiler.ir import UntranslatableError
from kernqd.compiler.ir.spirv.builder import Builder
from kernqd.compiler.ir.spirv.isolation import isolate
from kernqd.compiler.ir.spirv.module import EntryPoint, Function, Module
from kernqd.compiler.ir.spirv.pausing.bounds import Bounds
from kernqd.compiler.ir.spirv.pausing.calls import Calls
from kernqd.compiler.ir.spirv.pausing.costs import long_loops
from kernqd.compiler.ir.spirv.pausing.flattening import flatten
from kernqd.compiler.ir.spirv.pausing.plan import Plan
from kernqd.compiler.ir.spirv.pausing.promotion import promote
from kernqd.compiler.ir.spirv.pausing.rewriting import Rewriter
from kernqd.compiler.ir.spirv.pausing.short import ShortForm
from kernqd.compiler.ir.spirv.pausing.state import State
from kernqd.compiler.ir.spirv.pausing.values import Values
from kernqd.protocol.pausing import Frame


def make_pausable(module: Module) -> tuple[Module, dict[str, Frame | str]]:
    calls, builder = Calls(module), Builder(module)
    functions = dict(module.functions)
    outcomes: dict[str, Frame | str] = {}
    for entry in module.entry_points:
        try:
            made, outcomes[entry.symbol] = _pausable(module, builder, calls, entry)
            functions |= made
        except UntranslatableError as error:
            outcomes[entry.symbol] = str(error)
    if not any(isinstance(outcome, Frame) for outcome in outcomes.values()):
        return module, outcomes
    module = replace(module, bound=builder.bound, preamble=builder.preamble, functions=functions)
    return isolate(module, [entry.symbol for entry in module.entry_points]), outcomes


def _pausable(
    module: Module, builder: Builder, calls: Calls, entry: EntryPoint
) -> tuple[dict[int, Function], Frame | str]:
    calls.refuse_hidden_loops(kernel := entry.function)
    if kernel not in calls.looping:
        return {}, ""
    body = promote(flatten(module, builder, calls, module.functions[kernel])).with_simple_loops()
    body, tags = Values(body, calls).with_tags()
    if not (long := long_loops(body, calls)):
        return {}, ""
    calls.refuse_obstacles(kernel)
    values = Values(body, calls)
    plan = Plan(body, calls, values, long)
    state = State(body, calls, values, tags, plan)
    bounds = Bounds(body, values, long, plan.proven.varying)
    rewriter = Rewriter(body, values, plan, state, bounds)
    if not bounds.cover_kernel:
        return rewriter.rewrite(None)
    short = ShortForm(module.functions[kernel], body, values, plan, bounds)
    functions, frame = rewriter.rewrite(short)
    if short.suits_whole_launches:
        function = short.entry_point_beside(entry)
        functions[function.header.result] = function
    return functions, structs.replace(frame, has_short_form=short.suits_whole_launches)
