"""Rules for arithmetic on the pairs of `wholes.py`, with each other and with integers.

A result is exact if it fits an int64. Beyond that it has a float's digits, and the right low bits.
"""

from __future__ import annotations

import math
import operator
from typing import Any

from . import routines, wholes
from .operators import COMPARISONS, IN_PLACE, int64
from .rules import (
    RULES,
    WHOLE_RULES,
    Emit,
    Plan,
    Rule,
    Site,
    compiled,
    constant,
    llvm,
    options,
    unchanged,
)
from .toolchain import types
from .wholes import Whole, halves, pair


def from_float(site: Site, x: Any) -> Any:
    """Make a pair of a float that has no fraction."""
    builder, word = site.builder, llvm.IntType(64)
    turns = site.opencl("rint", builder.fmul(x, x.type(2.0**-64)))
    low = builder.fsub(x, builder.fmul(turns, x.type(2.0**64)))
    fits = builder.fcmp_ordered("<", low, x.type(2.0**63))
    return pair(builder, x, builder.select(fits, builder.fptosi(low, word), word(-(2**63))))


def _settled(site: Site, estimate: Any, bits: Any) -> Any:
    """Make a pair. Bits that have wrapped are 2**64 or more from the estimate."""
    builder = site.builder
    exact = builder.sitofp(bits, estimate.type)
    error = site.opencl("fabs", builder.fsub(estimate, exact))
    fits = builder.fcmp_ordered("<", error, error.type(2.0**63))
    return pair(builder, builder.select(fits, exact, estimate), bits)


def _rule(emit: Emit, result: Any = lambda kind: kind) -> Rule:
    def rule(*given: Any) -> Plan:
        kind = given[0] if len(given) == 1 else Whole(options.float_type)
        return Plan(result(kind), [kind] * len(given), emit)

    return rule


def _on_both_halves(name: str) -> Emit:
    def emit(site: Site, *values: Any) -> Any:
        floats, bits = zip(*(halves(site.builder, value) for value in values), strict=True)
        estimate = getattr(site.builder, f"f{name}")(*floats)
        return _settled(site, estimate, getattr(site.builder, name)(*bits))

    return emit


def _negate(site: Site, value: Any) -> Any:
    return _on_both_halves("sub")(site, value.type(None), value)


def _power(base: Any, exponent: Any, modulus: Any = None) -> Plan | None:
    if modulus is not None or (count := constant(exponent)) is None or count < 1:
        return None

    def emit(site: Site, value: Any, _: Any) -> Any:
        result, multiply = value, _on_both_halves("mul")
        for bit in f"{count:b}"[1:]:
            result = multiply(site, result, result)
            result = multiply(site, result, value) if bit == "1" else result
        return result

    kind = Whole(options.float_type)
    return Plan(kind, (kind, int64), emit)


def _compare(sign: str) -> Emit:
    """Only where the floats are the same do the bits decide."""

    def emit(site: Site, a: Any, b: Any) -> Any:
        builder = site.builder
        (x, i), (y, j) = halves(builder, a), halves(builder, b)
        of_floats = builder.fcmp_unordered if sign == "!=" else builder.fcmp_ordered
        of_bits = builder.icmp_signed(sign, builder.sub(i, j), i.type(0))
        return builder.select(builder.fcmp_ordered("==", x, y), of_bits, of_floats(sign, x, y))

    return emit


def _choose(site: Site, condition: Any, a: Any, b: Any) -> Any:
    both = zip(halves(site.builder, a), halves(site.builder, b), strict=True)
    return pair(site.builder, *(site.builder.select(condition, *half) for half in both))


def _extreme(sign: str) -> Emit:
    def emit(site: Site, best: Any, *others: Any) -> Any:
        for other in others:
            best = _choose(site, _compare(sign)(site, other, best), other, best)
        return best

    return emit


def _absolute(site: Site, value: Any) -> Any:
    return _extreme(">")(site, value, _negate(site, value))


def _divmod(site: Site, a: Any, b: Any) -> list[Any]:
    builder, kind = site.builder, site.plan.args[0].stored
    (x, i), (y, j) = halves(builder, a), halves(builder, b)
    lost = builder.sub(i, halves(builder, from_float(site, x))[1])
    given = (kind, int64, kind, int64, int64)
    plan = Plan(
        types.Tuple((types.boolean, kind, int64, kind, int64)),
        given,
        compiled(routines.whole_divmod),
    )
    result = site.carry_out(plan, (x, i, y, j, lost), given)
    is_exact, quotient, bits, *rest = (builder.extract_value(result, n) for n in range(5))
    exact = _settled(site, quotient, bits)
    return [_choose(site, is_exact, exact, from_float(site, quotient)), pair(builder, *rest)]


def _both_of_divmod(site: Site, a: Any, b: Any) -> Any:
    return site.context.make_tuple(site.builder, site.plan.return_type, _divmod(site, a, b))


def _range(*given: Any) -> Plan | None:
    """A bound beyond int64 stops at its end, which no loop reaches."""
    if (counting := RULES[range](*[types.uint32] * len(given))) is None:
        return None

    def emit(site: Site, *values: Any) -> Any:
        kind = site.plan.args[0]
        low, high = (site.cast(llvm.IntType(64)(end), int64, kind) for end in (-(2**63), 2**63 - 1))
        bounds = [_extreme("<")(site, _extreme(">")(site, each, low), high) for each in values]
        return site.carry_out(counting, bounds, site.plan.args)

    return _rule(emit, lambda _: counting.return_type)(*given)


def install() -> None:
    rules = {
        operator.add: _rule(_on_both_halves("add")),
        operator.sub: _rule(_on_both_halves("sub")),
        operator.mul: _rule(_on_both_halves("mul")),
        operator.floordiv: _rule(lambda *given: _divmod(*given)[0]),
        operator.mod: _rule(lambda *given: _divmod(*given)[1]),
        operator.neg: _rule(_negate),
        operator.pow: _power,
        abs: _rule(_absolute),
        divmod: _rule(_both_of_divmod, lambda kind: types.UniTuple(kind, 2)),
        max: _rule(_extreme(">")),
        min: _rule(_extreme("<")),
        pow: _power,
        range: _range,
    }
    for name, sign in COMPARISONS.items():
        rules[getattr(operator, name)] = _rule(_compare(sign), lambda _: types.boolean)
    for same in (operator.pos, int, round, math.floor, math.ceil, math.trunc):
        rules[same] = lambda a, *digits: None if digits else Plan(a, (a,), unchanged)
    WHOLE_RULES.update(rules)
    WHOLE_RULES.update({same: rules[plain] for same, plain in IN_PLACE.items() if plain in rules})
    wholes.install(lambda: options.float_type)
