"""Rules for Python's operators and built-in functions.

Integers are computed in 64 bits, as in numba, so that narrow ones give Python's exact value. At 64
bits they wrap, as in NumPy. `overflows.py` warns where a kernel could tell that from NumPy's rule.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

from . import routines
from .rules import (
    RULES,
    Plan,
    Rule,
    Site,
    compiled,
    constant,
    instruction,
    is_integer,
    is_number,
    is_real,
    numbas,
    opencl,
    options,
    promoted,
    unchanged,
)
from .toolchain import target_context, types, typing_context

int64, uint64 = types.int64, types.uint64

_AUGMENTED = "add sub mul floordiv mod pow lshift rshift and_ or_ xor"
IN_PLACE = {
    getattr(operator, f"i{name.rstrip('_')}"): getattr(operator, name)
    for name in _AUGMENTED.split()
}
COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_MOST_FACTORS = 8  # a float's error grows with each, so a higher power calls `pow`


def is_wide(kind: Any) -> bool:
    return bool(types.unliteral(kind) == uint64)


def is_natural(kind: Any) -> bool:
    """Tell whether no value of this integer type is negative."""
    value = constant(kind)
    return not getattr(kind, "signed", False) if value is None else value >= 0


def _bits(kind: Any) -> int:
    value = constant(kind)
    return int(getattr(kind, "bitwidth", 1)) if value is None else value.bit_length()


def _is_unsigned_variable(kind: Any) -> bool:
    return is_natural(kind) and constant(kind) is None


def _holding(a: Any, b: Any, bits: int) -> Any:
    """Return the type for a result of so many bits: signed, unless only unsigned can hold it."""
    return uint64 if is_natural(a) and is_natural(b) and bits > 63 else int64


def _no_larger(a: Any, b: Any) -> Any:
    """Return the type for a result that has no more bits than its operands."""
    if _is_unsigned_variable(a) and _is_unsigned_variable(b):
        return promoted(a, b, types.uint8)
    return _holding(a, b, max(_bits(a), _bits(b)))


def _plain(kind: Any, name: str) -> Plan:
    """numba promises LLVM that signed integers never overflow. In NumPy they wrap."""
    return Plan(kind, (kind, kind), instruction(name))


def _add(a: Any, b: Any) -> Plan | None:
    return _plain(_holding(a, b, max(_bits(a), _bits(b))), "add") if is_integer(a, b) else None


def _subtract(a: Any, b: Any) -> Plan | None:
    if not is_integer(a, b):
        return None
    wraps = _is_unsigned_variable(a) and _is_unsigned_variable(b) and (is_wide(a) or is_wide(b))
    return _plain(uint64 if wraps else int64, "sub")


def _multiply(a: Any, b: Any) -> Plan | None:
    return _plain(_holding(a, b, _bits(a) + _bits(b)), "mul") if is_integer(a, b) else None


def _negate(a: Any) -> Plan | None:
    """numba's `-` of any unsigned integer is a uint64."""
    if not is_integer(a):
        return None
    kind = uint64 if is_wide(a) else int64
    return Plan(kind, (kind,), instruction("neg"))


def _invert(a: Any) -> Plan | None:
    return Plan(a, (a,), instruction("not_")) if type(a) is types.Integer else None


def _bitwise(name: str) -> Rule:
    def rule(a: Any, b: Any) -> Plan | None:
        if not is_integer(a, b) or promoted(a, b) == types.boolean:
            return None
        return _plain(uint64 if is_wide(a) or is_wide(b) else _no_larger(a, b), name)

    return rule


def _shift_left(a: Any, b: Any) -> Plan | None:
    if not is_integer(a, b):
        return None
    count = constant(b)
    bits = _bits(a) + (64 if count is None else count)
    is_unsigned = (_is_unsigned_variable(a) and bits > 63) or is_wide(a)
    kind = uint64 if is_unsigned or (is_natural(a) and is_wide(b)) else int64
    return Plan(kind, (kind, uint64), functools.partial(_shifted, "shl"))


def _shift_right(a: Any, b: Any) -> Plan | None:
    if not is_integer(a, b):
        return None
    kind = promoted(a, types.uint8) if _is_unsigned_variable(a) or is_wide(a) else int64
    return Plan(
        kind, (kind, uint64), functools.partial(_shifted, "ashr" if kind.signed else "lshr")
    )


def _shifted(name: str, site: Site, value: Any, count: Any) -> Any:
    """Hardware takes the count modulo the width. Python shifts every bit out."""
    builder, last = site.builder, count.type(value.type.width - 1)
    fits = builder.icmp_unsigned("<=", count, last)
    count = site.cast(builder.select(fits, count, last), uint64, site.plan.return_type)
    shifted = getattr(builder, name)(value, count)
    return shifted if name == "ashr" else builder.select(fits, shifted, value.type(0))


def _divmod(a: Any, b: Any) -> Plan | None:
    if not is_real(a, b):
        return None
    if not is_integer(a, b):
        kind = promoted(a, b)
        return Plan(types.UniTuple(kind, 2), (kind, kind), compiled(routines.float_divmod))
    if is_wide(a) and not is_natural(b):
        pair, emit = types.UniTuple(int64, 2), compiled(routines.unsigned_by_signed)
        return Plan(pair, (uint64, int64), emit)
    if is_wide(b) and not is_natural(a):
        pair, emit = types.Tuple((int64, uint64)), compiled(routines.signed_by_unsigned)
        return Plan(pair, (int64, uint64), emit)
    kind = _no_larger(a, b)
    return Plan(types.UniTuple(kind, 2), (kind, kind), _integer_divmod)


def _integer_divmod(site: Site, a: Any, b: Any) -> Any:
    """A divisor of 0 gives 0, and one of -1 may wrap, as in NumPy. Hardware may trap on both."""
    builder, zero = site.builder, a.type(0)
    is_zero = builder.icmp_signed("==", b, zero)
    if site.plan.args[0].signed:
        negates = builder.icmp_signed("==", b, a.type(-1))
        divisor = builder.select(builder.or_(is_zero, negates), a.type(1), b)
        quotient, rest = builder.sdiv(a, divisor), builder.srem(a, divisor)
        differs = builder.icmp_signed("<", builder.xor(rest, b), zero)
        is_high = builder.and_(builder.icmp_signed("!=", rest, zero), differs)
        quotient = builder.sub(quotient, builder.zext(is_high, a.type))
        quotient = builder.select(negates, builder.neg(a), quotient)
        rest = builder.select(is_high, builder.add(rest, b), rest)
    else:
        divisor = builder.select(is_zero, a.type(1), b)
        quotient, rest = builder.udiv(a, divisor), builder.urem(a, divisor)
    pair = builder.select(is_zero, zero, quotient), rest
    return site.context.make_tuple(builder, site.plan.return_type, pair)


def _part_of_divmod(part: int) -> Rule:
    def rule(a: Any, b: Any) -> Plan | None:
        if (both := _divmod(a, b)) is None:
            return None

        def emit(site: Site, *values: Any) -> Any:
            return site.builder.extract_value(site.carry_out(both, values, both.args), part)

        return Plan(both.return_type[part], both.args, emit)

    return rule


def _power(a: Any, b: Any, modulus: Any = None) -> Plan | None:
    if modulus is not None:
        if not is_integer(a, b, modulus):
            return None
        kinds = [uint64 if is_wide(kind) else int64 for kind in (a, b, modulus)]
        return Plan(kinds[2], kinds, compiled(routines.modular_power))
    if not is_number(a, b):
        return None
    count = constant(b)
    if not is_real(a, b):
        kind = types.unliteral(a) if count is not None else promoted(a, b)
        return Plan(kind, (kind, kind), compiled(routines.complex_power))
    if not is_integer(b):
        kind = promoted(a, b)
        return Plan(kind, (kind, kind), opencl("pow"))
    exponent = uint64 if is_natural(b) else int64
    if is_integer(a) and (count is None or count >= 0):
        bits = 64 if count is None else _bits(a) * count
        kind = _holding(a, b, bits) if constant(a) is None else int64
        kind = uint64 if is_wide(a) else kind
        if count is None:
            return Plan(kind, (kind, exponent), compiled(routines.integer_power))
    else:
        kind = options.float_type if is_integer(a) else a
        if count is None or abs(count) > _MOST_FACTORS:
            return Plan(kind, (kind, exponent), compiled(routines.float_to_integer_power))
    return Plan(kind, (kind, exponent), functools.partial(_multiplied_out, count))


def _multiplied_out(count: int, site: Site, base: Any, _: Any) -> Any:
    multiply = site.builder.mul if is_integer(site.plan.return_type) else site.builder.fmul
    result = one = base.type(1)
    for bit in f"{abs(count):b}":
        result = multiply(result, result)
        result = multiply(result, base) if bit == "1" else result
    return site.builder.fdiv(one, result) if count < 0 else result


def _comparison(sign: str) -> Rule:
    """numba compares a uint64 and a signed integer as floats."""

    def mixed(site: Site, a: Any, b: Any) -> Any:
        builder, zero = site.builder, a.type(0)
        signed, signs = (a, (a, zero)) if site.plan.args[0].signed else (b, (zero, b))
        return builder.select(
            builder.icmp_signed("<", signed, zero),
            builder.icmp_signed(sign, *signs),
            builder.icmp_unsigned(sign, a, b),
        )

    def rule(a: Any, b: Any) -> Plan | None:
        if not is_integer(a, b):
            return None
        if is_natural(a) and is_natural(b):
            return Plan(types.boolean, (uint64, uint64), instruction("icmp_unsigned", sign))
        if is_wide(a) or is_wide(b):
            return Plan(types.boolean, (uint64, int64) if is_wide(a) else (int64, uint64), mixed)
        return Plan(types.boolean, (int64, int64), instruction("icmp_signed", sign))

    return rule


def _extreme(compare: Any) -> Rule:
    """Make `min` or `max`. numba has none for bools, and may make a uint64 a float."""

    def rule(*given: Any) -> Plan | None:
        if len(given) < 2 or not is_real(*given):
            return None
        if is_integer(*given) and any(map(is_wide, given)):
            kinds = [uint64 if is_natural(kind) else int64 for kind in given]
            result = int64 if compare is operator.lt and int64 in kinds else uint64
        else:
            result = promoted(*given)
            kinds = [result] * len(given)

        def emit(site: Site, *values: Any) -> Any:
            # Begun with one of the result's type, the best so far always fits it.
            best = values[kinds.index(result)]
            for value, kind in zip(values, kinds, strict=True):
                pair = (kind, result), (value, best)
                is_better = site.context.generic_compare(site.builder, compare, *pair)
                best = site.builder.select(is_better, value, best)
            return best

        return Plan(result, kinds, emit)

    return rule


def _contains(members: Any, a: Any) -> Plan | None:
    """numba searches only a tuple whose members have one type."""
    if not isinstance(members, types.Tuple) or not is_number(a, *members):
        return None

    def emit(site: Site, values: Any, value: Any) -> Any:
        builder, found = site.builder, site.context.get_constant(types.boolean, False)
        for at, kind in enumerate(members):
            pair = value, builder.extract_value(values, at)
            is_equal = site.context.generic_compare(builder, operator.eq, (a, kind), pair)
            found = builder.or_(found, is_equal)
        return found

    return Plan(types.boolean, (members, a), emit)


def _absolute(a: Any) -> Plan | None:
    if isinstance(a, types.Complex):
        return Plan(a.underlying_float, (a,), compiled(routines.magnitude))
    if isinstance(a, types.Boolean):
        return Plan(int64, (int64,), unchanged)
    return Plan(a, (a,), opencl("fabs")) if isinstance(a, types.Float) else None


def _round(a: Any, digits: Any = None) -> Plan | None:
    if not is_real(a) or not (digits is None or is_integer(digits)):
        return None
    if is_integer(a):
        kind = uint64 if is_wide(a) else int64
        if digits is None:
            return Plan(kind, (kind,), unchanged)
        return Plan(kind, (kind, int64), compiled(routines.round_integer))
    if digits is None:
        return Plan(int64, (a,), lambda site, x: site.cast(site.opencl("rint", x), a, int64))
    return Plan(a, (a, int64), compiled(routines.round_float))


def _int(a: Any) -> Plan | None:
    """numba leaves an integer's type alone, so that `int(a) - int(b)` could not be negative."""
    return Plan(int64, (int64,), unchanged) if is_integer(a) and not is_wide(a) else None


def _float(a: Any) -> Plan | None:
    kind = options.float_type
    if isinstance(a, types.StringLiteral):  # as in float("inf")
        number = float(a.literal_value)
        return Plan(kind, (a,), lambda site, _: site.context.get_constant(kind, number))
    return Plan(kind, (kind,), unchanged) if is_real(a) else None


def _range(*given: Any) -> Plan | None:
    """numba counts in uint64 up to any unsigned bound. Python's counter has a sign."""
    if not 1 <= len(given) <= 3 or not is_integer(*given):
        return None
    if len(given) > 1 and is_wide(given[0]) and all(map(is_natural, given)):
        return None
    if not any(map(_is_unsigned_variable, given)):
        return None
    return Plan(types.range_state64_type, [int64] * len(given), numbas(range))


def _unify_integers_as_integers() -> None:
    """A variable that holds now a uint64 and now a signed integer is a float64 in numba."""
    unify = typing_context.unify_pairs

    def unifying(a: Any, b: Any) -> Any:
        if a != b and is_integer(a, b) and (is_wide(a) or is_wide(b)):
            return _holding(a, b, 64)
        return unify(a, b)

    typing_context.unify_pairs = unifying


def _compare_tuples_by_the_rules() -> None:
    """numba would first convert each pair of members to one type."""
    compare = type(target_context).generic_compare

    def comparing(context: Any, builder: Any, sign: Any, kinds: Any, values: Any) -> Any:
        if plan := RULES[sign](*kinds):
            return Site(context, builder, plan).carry_out(plan, values, kinds)
        return compare(context, builder, sign, kinds, values)

    type(target_context).generic_compare = comparing


def install() -> None:
    RULES.update({getattr(operator, name): _comparison(sign) for name, sign in COMPARISONS.items()})
    RULES.update({getattr(operator, name): _bitwise(name) for name in ("and_", "or_", "xor")})
    RULES.update(
        {
            operator.add: _add,
            operator.sub: _subtract,
            operator.mul: _multiply,
            operator.floordiv: _part_of_divmod(0),
            operator.mod: _part_of_divmod(1),
            operator.pow: _power,
            operator.neg: _negate,
            operator.invert: _invert,
            operator.contains: _contains,
            operator.lshift: _shift_left,
            operator.rshift: _shift_right,
            abs: _absolute,
            divmod: _divmod,
            float: _float,
            int: _int,
            max: _extreme(operator.gt),
            min: _extreme(operator.lt),
            pow: _power,
            range: _range,
            round: _round,
        }
    )
    RULES.update({in_place: RULES[plain] for in_place, plain in IN_PLACE.items()})
    _unify_integers_as_integers()
    _compare_tuples_by_the_rules()
