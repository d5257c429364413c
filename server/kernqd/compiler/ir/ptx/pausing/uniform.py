"""Keeps a loop's counter in the warp's uniform registers, where the assembler had it.

Arithmetic there costs the lanes nothing. But the assembler uses them only while it can see that a
warp stays together, and never for a number that has been loaded. So where a counter is provably the
same in all lanes, the warp votes on each step towards a pause, and on its return counts up to the
saved value instead of loading it.
"""

from __future__ import annotations

from collections.abc import Iterable, Set

from kernqd.compiler.ir import flow
from kernqd.compiler.ir.ptx.pausing.blocks import Body, synchronises, uses
from kernqd.compiler.ir.ptx.pausing.counting import Count
from kernqd.compiler.ir.ptx.syntax import Instruction, names_in

LEAST_CAPABILITY = 70
"""For older targets, a vote does not wait for lanes that have gone another way."""

_PURE = frozenset(
    {"mov", "add", "sub", "mul", "mad", "neg", "shl", "shr", "and", "not", "min", "max"}
)
_COMMON = frozenset({"%ntid", "%ctaid", "%nctaid"})


def uniform_counter(body: Body, loop: flow.Loop, count: Count, parameters: Set[str]) -> str:
    """Name the counter of a kernel's only long loop, if that is both safe and of any use.

    Nothing may synchronise, so that no lane keeps another waiting at a vote. Then all that pause
    have made as many turns.
    """
    counter, code = count.compared.root, _code(body, body.jumps())
    if loop.parent or not body.registers[counter].endswith("32") or any(map(synchronises, code)):
        return ""
    readers = [each for each in _code(body, loop.blocks) if counter in uses(each)[0]]
    starts = [each for number, each in body.makers(counter) if number not in loop.blocks]
    if len(readers) <= 2 or len(starts) != 1:  # It is only stepped and tested.
        return ""
    terms = [*names_in((count.bound,)), *count.compared.invariants, *count.step.invariants]
    is_common = _is_pure(starts[0]) and _are_common(body, [*terms, *uses(starts[0])[0]], parameters)
    return counter if is_common else ""


def _code(body: Body, blocks: Iterable[int]) -> list[Instruction]:
    return [each for number in blocks for each in body.blocks[number].instructions()]


def _are_common(body: Body, names: list[str], parameters: Set[str]) -> bool:
    """Tell whether they follow from parameters and the block's place alone."""
    known, pending = {*_COMMON, *parameters}, list(names)
    while pending:
        if (name := pending.pop()) not in known:
            if len(makers := body.makers(name)) != 1 or not _is_pure(maker := makers[0][1]):
                return False
            known.add(name)
            pending += uses(maker)[0]
    return True


def _is_pure(instruction: Instruction) -> bool:
    is_parameter = instruction.operation == "ld" and ".param" in instruction.modifiers
    return not instruction.guard and (is_parameter or instruction.operation in _PURE)
