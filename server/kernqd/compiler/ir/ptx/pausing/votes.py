"""Finds the barriers and warp operations at which a paused thread could be missed."""

from __future__ import annotations

from collections.abc import Collection

from kernqd.compiler.ir import UntranslatableError, flow
from kernqd.compiler.ir.ptx.pausing import runtime
from kernqd.compiler.ir.ptx.pausing.barriers import Barriers
from kernqd.compiler.ir.ptx.pausing.blocks import Block, Body, is_barrier, synchronises, uses
from kernqd.compiler.ir.ptx.reader import read_statements
from kernqd.compiler.ir.ptx.syntax import Instruction

_MASKED = frozenset({"shfl", "vote", "match", "redux", "elect", "bar"})
_WHOLE_WARP = frozenset({"mma", "wmma", "ldmatrix", "stmatrix", "movmatrix"})


def voting_blocks(body: Body, looks: Collection[int], in_step: bool) -> list[int]:
    """List the blocks whose first instruction a thread can reach while another is at a look.

    Unless threads are `in_step`, they may meet at different barriers, which must all do the same.
    """
    barriers = Barriers(body)
    jumps, found = barriers.jumps, {}
    for number in jumps:
        first = next(body.blocks[number].instructions(), None)
        if first and synchronises(first):
            _check(first)
            found[number] = first
    before, reached = flow.reverse(jumps), barriers.beside(looks) if in_step else found

    def follows_its_like(number: int) -> bool:
        """The lanes have just been together, in an operation with the same mask."""
        if number in barriers.blocks or len(before[number]) != 1:
            return False
        (previous,) = before[number]
        if previous not in found or previous in barriers.blocks or len(jumps[previous]) != 1:
            return False
        mask = _mask(found[number])
        return mask == _mask(found[previous]) and mask not in body.written([previous])

    return [number for number in found if number in reached and not follows_its_like(number)]


def bypass_count(body: Body, looks: Collection[int]) -> None:
    """Let threads simply exit once the block has passed a barrier after which none can pause."""
    barriers = Barriers(body)
    sources = flow.reach(flow.reverse(barriers.jumps), looks)
    counted = sources | (barriers.after(sources) - barriers.blocks)
    body.redirect(barriers.jumps.keys() - counted, body.end, body.add(Block([])))


def add_vote(body: Body, number: int, point: int) -> None:
    statements = body.blocks[number].statements
    first = statements[0]
    assert isinstance(first, Instruction)
    if not is_barrier(first):
        statements[:0] = read_statements(runtime.warp_vote(point, _mask(first)))
    else:  # The vote takes the place of a barrier that has no result.
        statements[: not uses(first)[1]] = read_statements(runtime.barrier_vote(point, first))


def _mask(instruction: Instruction) -> str:
    return "-1" if instruction.operation in _WHOLE_WARP else "".join(instruction.operands[-1])


def _check(instruction: Instruction) -> None:
    operands, modifiers = instruction.operands, instruction.modifiers
    if instruction.guard:
        raise UntranslatableError(f"line {instruction.line} synchronises under a predicate")
    if not is_barrier(instruction):
        if instruction.operation not in _MASKED | _WHOLE_WARP:
            raise UntranslatableError(f"it uses the instruction {instruction.operation}")
    elif ".arrive" in modifiers or len(operands) != (3 if ".red" in modifiers else 1):
        raise UntranslatableError("it has a barrier for only some of a block's threads")
