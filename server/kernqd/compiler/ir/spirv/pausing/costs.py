"""Finds the loops that may run long, and the fuel that one of their turns takes.

A wrong answer here makes a slice too long or a kernel slower, and never a result wrong.
"""

from __future__ import annotations

import operator
from collections.abc import Callable

from kernqd.compiler.ir.flow import SHORT_LOOP, Loop
from kernqd.compiler.ir.spirv.built_ins import built_in_variables
from kernqd.compiler.ir.spirv.opcodes import BuiltIn, Op
from kernqd.compiler.ir.spirv.pausing.body import Body, incoming
from kernqd.compiler.ir.spirv.pausing.calls import Calls

_MAX_TURN = 1 << 16  # so that no sum of charges overflows
_MAX_DEPTH = 24  # of an expression that is worked out
_LOCAL_IDS = (0, 1023)  # A loop that goes by its local id is longest at one end of the group.

_Operators = dict[int, Callable[..., int]]
_UNSIGNED: _Operators = {
    Op.COPY_OBJECT: int,
    Op.U_CONVERT: int,
    Op.I_ADD: operator.add,
    Op.I_SUB: operator.sub,
    Op.I_MUL: operator.mul,
    Op.U_DIV: lambda a, b: a // (b or 1),
    Op.SHIFT_LEFT_LOGICAL: lambda a, b: a << b % 64,
    Op.SHIFT_RIGHT_LOGICAL: operator.rshift,
    Op.BITWISE_AND: operator.and_,
    Op.LOGICAL_EQUAL: operator.eq,
    Op.LOGICAL_NOT_EQUAL: operator.ne,
    Op.I_EQUAL: operator.eq,
    Op.I_NOT_EQUAL: operator.ne,
    Op.U_LESS_THAN: operator.lt,
    Op.U_LESS_THAN_EQUAL: operator.le,
    Op.U_GREATER_THAN: operator.gt,
    Op.U_GREATER_THAN_EQUAL: operator.ge,
}
_SIGNED: _Operators = {
    Op.S_CONVERT: int,
    Op.S_DIV: lambda a, b: int(a / (b or 1)),
    Op.SHIFT_RIGHT_ARITHMETIC: lambda a, b: a >> b % 64,
    Op.S_LESS_THAN: operator.lt,
    Op.S_LESS_THAN_EQUAL: operator.le,
    Op.S_GREATER_THAN: operator.gt,
    Op.S_GREATER_THAN_EQUAL: operator.ge,
}
# For each, the least constant with which it at least halves a number.
_HALVING: dict[int, int] = {
    **dict.fromkeys((Op.SHIFT_RIGHT_LOGICAL, Op.SHIFT_RIGHT_ARITHMETIC), 1),
    **dict.fromkeys((Op.U_DIV, Op.S_DIV), 2),
}
_COMPARISONS = range(Op.I_EQUAL, Op.S_LESS_THAN_EQUAL + 1)
_ORDERINGS = set(_COMPARISONS) - {Op.I_EQUAL, Op.I_NOT_EQUAL}


def long_loops(body: Body, calls: Calls) -> dict[Loop, int]:
    """Give the fuel of a turn, with the short loops inside it. Outer loops come first."""
    short: dict[Loop, int] = {}
    long: dict[Loop, int] = {}
    for loop in reversed(body.loops):
        turn = sum(calls.fuel(each) for label in loop.own_blocks for each in body.blocks[label])
        turn = max(1, turn + sum(short.get(child, 0) for child in loop.children))
        is_simple = all(child in short for child in loop.children)
        if is_simple and (turns := _most_turns(body, loop, SHORT_LOOP // turn)):
            short[loop] = turns * turn
        else:
            long[loop] = turn
    return {loop: min(turn, _MAX_TURN) for loop, turn in reversed(long.items())}


def _most_turns(body: Body, loop: Loop, most: int) -> int | None:
    found = [_Trial(body, loop, local_id).turns(most) or 0 for local_id in _LOCAL_IDS]
    return max(found) if all(found) else None


class _Trial:
    """Runs a loop on what is constant in it, as the work-item with that local id would."""

    def __init__(self, body: Body, loop: Loop, local_id: int) -> None:
        self._body, self._loop, self._local_id = body, loop, local_id
        self._known: dict[int, int | None] = {}
        self._moving: set[int] = {phi.result for phi in body.phis(loop.head)}
        """The counters, and the values that have been worked out from them."""
        built_ins = built_in_variables(body.module).items()
        self._local_ids = {key for key, kind in built_ins if kind == BuiltIn.LocalInvocationId}
        (self._latch,) = loop.latches
        self._exits: list[tuple[int, bool]] = []
        """Conditions that each turn tests, and the value with which each ends the loop."""
        for label in loop.own_blocks:
            op, operands, _, _ = body.blocks[label][-1]
            if op == Op.BRANCH_CONDITIONAL and body.dominators.dominates(label, self._latch):
                leaves = [target not in loop.blocks for target in operands[1:3]]
                self._exits += [(operands[0], leaves[0])] * any(leaves)

    def turns(self, most: int) -> int | None:
        """Return a bound on the turns, if there is one within `most`."""
        phis = {phi.result: incoming(phi) for phi in self._body.phis(self._loop.head)}
        before = self._body.preheader(self._loop)
        state = starts = {phi: self._value(sources[before]) for phi, sources in phis.items()}
        for turn in range(1, most + 1):
            self._known = dict(state)
            if self._ends():
                return turn
            following = {
                phi: None if state[phi] is None else self._value(sources[self._latch])
                for phi, sources in phis.items()
            }
            if following == state:
                break
            state = following
        scaled = (phi for phi in phis if self._scales(phi, phis[phi][self._latch], starts[phi]))
        return min((bound for bound in map(self._bits, scaled) if bound <= most), default=None)

    def _ends(self) -> bool:
        return any(self._value(condition) == ending for condition, ending in self._exits)

    def _scales(self, phi: int, following: int, start: int | None) -> bool:
        """Tell whether a counter is doubled or halved until that ends the loop."""
        body = self._body
        op, operands, _, _ = body.definitions[following]
        if body.type_of(phi).op != Op.TYPE_INT:
            return False
        if op not in (*_HALVING, Op.SHIFT_LEFT_LOGICAL, Op.I_MUL) or operands[0] != phi:
            return False
        if (by := body.module.integer(operands[1]) or 0) < _HALVING.get(op, 1):
            return False
        if op == Op.I_MUL and by % 2:  # It may take every odd value, as a random generator does.
            return False
        if op == Op.SHIFT_RIGHT_ARITHMETIC and not self._ends_at(phi, -1):
            return False
        if self._ends_at(phi, 0):
            return True
        tests = (body.definitions[condition] for condition, _ in self._exits)
        has_limit = any(t.op in _ORDERINGS and {phi, following} & set(t.operands) for t in tests)
        return has_limit and op not in _HALVING and bool(start)

    def _ends_at(self, phi: int, number: int) -> bool:
        self._known = dict.fromkeys(each.result for each in self._body.phis(self._loop.head))
        self._known[phi] = number % (1 << self._bits(phi))
        return self._ends()

    def _bits(self, value: int) -> int:
        declared = self._body.type_of(value)
        return declared.operands[0] if declared.op == Op.TYPE_INT else 1

    def _value(self, value: int, depth: int = 0) -> int | None:
        if value not in self._known:
            self._known[value] = None
            if depth < _MAX_DEPTH and (found := self._work_out(value, depth + 1)) is not None:
                self._known[value] = found % (1 << self._bits(value))
        return self._known[value]

    def _work_out(self, value: int, depth: int) -> int | None:
        body = self._body
        op, operands, _, _ = body.definitions[value]
        if body.type_of(value).op not in (Op.TYPE_INT, Op.TYPE_BOOL):
            return None
        if op in (Op.CONSTANT_TRUE, Op.CONSTANT_FALSE, Op.CONSTANT_NULL):
            return op == Op.CONSTANT_TRUE
        if op == Op.COMPOSITE_EXTRACT:
            source = body.definitions[operands[0]]
            is_id = source.op == Op.LOAD and source.operands[0] in self._local_ids
            return self._local_id if is_id else None
        if op == Op.PHI:
            return self._short_circuit(value, depth)
        if op == Op.SELECT:
            if (condition := self._value(operands[0], depth)) is None:
                return None
            chosen = self._value(operands[2 - condition], depth)
            if not self._moving.isdisjoint(operands):
                self._moving.add(value)
            return chosen
        if op in (Op.LOGICAL_AND, Op.LOGICAL_OR):
            sides, decisive = {self._value(each, depth) for each in operands}, op == Op.LOGICAL_OR
            return decisive if decisive in sides else None if None in sides else not decisive
        if op not in _UNSIGNED and op not in _SIGNED:
            return body.module.integer(value)
        numbers = []
        for operand in operands:
            if (number := self._value(operand, depth)) is None:
                return None
            sign = 1 << self._bits(operand) - 1 if op in _SIGNED else 0
            numbers.append((number ^ sign) - sign)
        if not self._moving.isdisjoint(operands):
            self._moving.add(value)
        elif op in _COMPARISONS and None in map(body.module.integer, operands):
            return None  # It may pick out any one work-item.
        return (_SIGNED.get(op) or _UNSIGNED[op])(*numbers)

    def _short_circuit(self, phi: int, depth: int) -> int | None:
        """Work out an `&&` or an `||` that its first half decides."""
        body = self._body
        block = body.home[phi]
        before = body.dominators.parent[block]
        op, operands, _, _ = body.blocks[before][-1]
        if op != Op.BRANCH_CONDITIONAL or (condition := self._value(operands[0], depth)) is None:
            return None
        if operands[2 - condition] != block:
            return None
        return self._value(incoming(body.definitions[phi])[before], depth)
