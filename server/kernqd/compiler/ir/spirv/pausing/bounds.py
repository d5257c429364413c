"""Bounds the fuel of counted loops before they begin.

Most loops are counted, and most runs of them are short. What would not use up its fuel could never
pause, so it runs as it was written, at full speed: a whole kernel if parameters and ids bound all
its loops, or else an inner loop. A wrong bound makes a slice too long, and never a result wrong.
`runs` changes a loop's test by its `Count`, and so checks that further.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from kernqd.compiler.ir.flow import Loop, reach
from kernqd.compiler.ir.spirv.built_ins import built_in_variables
from kernqd.compiler.ir.spirv.opcodes import BuiltIn, Op
from kernqd.compiler.ir.spirv.pausing.body import Body, incoming
from kernqd.compiler.ir.spirv.pausing.values import Values
from kernqd.compiler.ir.spirv.writer import Writer
from kernqd.protocol.pausing import MAX_FUEL

_PLENTY = MAX_FUEL + 1  # Figures are capped at this, so that no product of two overflows.
_CONVERSIONS = (Op.S_CONVERT, Op.U_CONVERT)

_U_LT, _U_LE = Op.U_LESS_THAN, Op.U_LESS_THAN_EQUAL
_U_GT, _U_GE = Op.U_GREATER_THAN, Op.U_GREATER_THAN_EQUAL
_S_LT, _S_LE = Op.S_LESS_THAN, Op.S_LESS_THAN_EQUAL
_S_GT, _S_GE = Op.S_GREATER_THAN, Op.S_GREATER_THAN_EQUAL
_STRICT = (_U_LT, _U_GT, _S_LT, _S_GT)
_LESS = (_U_LT, _U_LE, _S_LT, _S_LE)
_SIGNED = (_S_LT, _S_LE, _S_GT, _S_GE)


def _both_ways(*pairs: tuple[int, int]) -> dict[int, int]:
    return dict(pairs) | {second: first for first, second in pairs}


_MIRRORED = _both_ways((_U_LT, _U_GT), (_U_LE, _U_GE), (_S_LT, _S_GT), (_S_LE, _S_GE))
_MIRRORED[Op.I_NOT_EQUAL] = Op.I_NOT_EQUAL
_NEGATED = _both_ways((_U_LT, _U_GE), (_U_LE, _U_GT), (_S_LT, _S_GE), (_S_LE, _S_GT))
_NEGATED[Op.I_EQUAL] = Op.I_NOT_EQUAL


class Count(NamedTuple):
    """A loop goes from `start` to `limit` by `step`. None of the three changes within it."""

    start: int
    limit: int
    step: int  # It may be of a wider type than the counter.
    test: int  # the comparison's opcode, as it would be with the counter on the left
    subtracts: bool
    rises: bool
    is_late: bool  # The counter is tested after its step.
    counter: int  # its phi
    comparison: int
    block: int  # whose jump goes by the comparison


class Bounds:
    def __init__(
        self, body: Body, values: Values, long: dict[Loop, int], varying: set[int]
    ) -> None:
        self._body, self._values, self._long, self._varying = body, values, long, varying
        self._counts = {loop: count for loop in long if (count := next(self._find(loop), None))}

    def __contains__(self, loop: Loop) -> bool:
        return loop in self._counts

    def __getitem__(self, loop: Loop) -> Count:
        return self._counts[loop]

    @property
    def cover_kernel(self) -> bool:
        terms = (value for count in self._counts.values() for value in count[:3])
        return len(self._counts) == len(self._long) and all(map(self._values.is_fixed, terms))

    @property
    def are_common(self) -> bool:
        """Whether all of a group's work-items get the same bound for the kernel."""
        return self._varying.isdisjoint(self._terms())

    @property
    def are_launch_wide(self) -> bool:
        """Whether all of a launch's groups do."""
        body, built_ins = self._body, built_in_variables(self._body.module)
        computed = filter(self._values.is_computed, body.home)
        inputs = {value: body.inputs(body.definitions[value]) for value in computed}
        used = reach(inputs, self._terms()) & built_ins.keys()
        # The launch's other sizes are in a parameter by now.
        return all(built_ins[each] == BuiltIn.WorkgroupSize for each in used)

    def _terms(self) -> list[int]:
        """List the values from which the kernel's bound is computed."""
        counts = self._counts.values()
        return [value for count in counts for value in count[self.is_stride(count) : 3]]

    def fuel(self, code: Writer, read: Callable[[int], int], loop: Loop | None = None) -> int:
        """Write the bound for a loop, or for the kernel. `read` gives a value of the kernel's."""
        total = code.number(self._long[loop] if loop else 0)
        for child in self._long:
            if child.parent is loop:
                total = _capped(code, code.add(total, self.fuel(code, read, child)))
        if loop is None:
            return total
        return _capped(
            code, code.size(Op.I_MUL, total, self._turns(code, read, self._counts[loop]))
        )

    def _turns(self, code: Writer, read: Callable[[int], int], count: Count) -> int:
        def widened(value: int, is_signed: bool) -> int:
            if self._bits(value) == 64:
                return read(value)
            return code.size(Op.S_CONVERT if is_signed else Op.U_CONVERT, read(value))

        is_signed = count.test in _SIGNED or count.test == Op.I_NOT_EQUAL
        start, limit = (widened(each, is_signed) for each in (count.start, count.limit))
        start = code.number(0) if self.is_stride(count) else start
        low, high = (start, limit) if count.rises else (limit, start)
        distance, two = code.subtract(high, low), code.number(2)
        if count.test == Op.I_NOT_EQUAL:  # Past its limit, it goes all the way round.
            return code.add(_capped(code, code.subtract(distance, code.number(count.is_late))), two)
        step, zero, one = widened(count.step, True), code.number(0), code.number(1)
        step = code.subtract(zero, step) if count.subtracts == count.rises else step
        is_past = code.truth(Op.S_LESS_THAN if is_signed else Op.U_LESS_THAN, high, low)

        # A last step that leaves the counter's type would begin it all again.
        bits = self._bits(count.counter)
        least = -(1 << bits - 1) if is_signed else 0
        edge = code.number((least + count.rises * ((1 << bits) - 1)) % (1 << 64))
        room = code.subtract(edge, limit) if count.rises else code.subtract(limit, edge)
        wraps = code.less(room, code.subtract(step, code.number(count.test in _STRICT)))
        ends = code.both(code.truth(Op.S_GREATER_THAN, step, zero), code.negate(wraps))
        turns = code.size(
            Op.U_DIV, code.choose(is_past, zero, distance), code.choose(ends, step, one)
        )
        return code.choose(ends, code.add(_capped(code, turns), two), code.number(_PLENTY))

    def is_stride(self, count: Count) -> bool:
        """Tell whether a loop strides up from an id to a limit that the whole group shares.

        Its turns are counted from zero, so that a group has one bound.
        """
        values, (start, limit, step) = self._values, count[:3]
        if start not in self._varying or limit in self._varying or count.test not in _LESS:
            return False
        is_long = self._body.module.integer(step) != 1
        return is_long and values.is_fixed(start) and values.is_from_ids(start)

    def _find(self, loop: Loop) -> Iterator[Count]:
        body = self._body
        for label in sorted(loop.own_blocks):
            op, operands, _, _ = body.blocks[label][-1]
            if op == Op.BRANCH_CONDITIONAL and body.dominators.dominates(label, loop.latches[0]):
                stays = [target in loop.blocks for target in operands[1:3]]
                for test, holds in self._implied(operands[0], stays[0]) if not all(stays) else ():
                    yield from self._read(loop, label, test, holds)

    def _implied(self, condition: int, holds: bool) -> Iterator[tuple[int, bool]]:
        """Yield what is known when a condition is true, or when it is false."""
        body = self._body
        op, operands, _, _ = definition = body.definitions[condition]
        yield condition, holds
        against = body.definitions[operands[1]].op if op == Op.LOGICAL_NOT_EQUAL else None
        if op == Op.LOGICAL_NOT or against == Op.CONSTANT_TRUE:
            yield from self._implied(operands[0], not holds)
        elif op == (Op.LOGICAL_AND if holds else Op.LOGICAL_OR):
            for operand in operands:
                yield from self._implied(operand, holds)
        elif op == Op.PHI and holds:  # an `&&`, whose first half may have jumped here
            before = body.dominators.parent[block := body.home[condition]]
            jump, early = body.blocks[before][-1], incoming(definition).get(before)
            is_false = early and body.definitions[early].op == Op.CONSTANT_FALSE
            if is_false and jump.op == Op.BRANCH_CONDITIONAL:
                yield from self._implied(jump.operands[0], jump.operands[1] != block)

    def _read(self, loop: Loop, block: int, comparison: int, holds: bool) -> Iterator[Count]:
        """Yield how a loop counts, if it goes on only while this comparison `holds`."""
        body = self._body

        def is_steady(value: int) -> bool:
            return self._values.is_fixed(value) or body.home[value] not in loop.blocks

        op, operands, _, _ = body.definitions[comparison]
        op = op if holds else _NEGATED.get(op, 0)
        for side, test in enumerate((op, _MIRRORED[op])) if op in _MIRRORED else ():
            counter, limit = operands[side], operands[1 - side]
            if body.definitions[counter].op in _CONVERSIONS:
                counter = body.definitions[counter].operands[0]
            for phi in body.phis(loop.head) if is_steady(limit) else ():
                start, following = (incoming(phi)[b] for b in (body.preheader(loop), *loop.latches))
                step, subtracts = self._step(phi.result, following)
                if counter not in (phi.result, following) or not (step and is_steady(step)):
                    continue
                rises = test in _LESS
                if test == Op.I_NOT_EQUAL:
                    if (unit := body.module.integer(step)) not in (1, (1 << self._bits(step)) - 1):
                        continue
                    rises = (unit == 1) != subtracts
                way = test, subtracts, rises, counter == following
                yield Count(start, limit, step, *way, phi.result, comparison, block)

    def _step(self, counter: int, following: int) -> tuple[int, bool]:
        """Return what moves a counter on, or 0, and whether it is subtracted.

        The sum may be made in a wider type, as when an `int` goes by the global size.
        """
        definitions = self._body.definitions

        def unconverted(value: int) -> int:
            op, operands, _, _ = definitions[value]
            return operands[0] if op in _CONVERSIONS else value

        move, terms, _, total = definitions[unconverted(following)]
        if move not in (Op.I_ADD, Op.I_SUB) or not 32 <= self._bits(counter) <= self._bits(total):
            return 0, False
        sides = (terms, terms[::-1])[: 1 + (move == Op.I_ADD)]
        steps = (step for own, step in sides if unconverted(own) == counter)
        return next(steps, 0), move == Op.I_SUB

    def _bits(self, value: int) -> int:
        return self._body.type_of(value).operands[0]


def _capped(code: Writer, value: int) -> int:
    most = code.number(_PLENTY)
    return code.choose(code.less(value, most), value, most)
