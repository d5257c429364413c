"""Rules for the functions of `math`.

A function of float32 gives float32, and one of integers gives Python's float.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from . import routines
from .operators import int64, is_wide, uint64
from .rules import (
    RULES,
    Emit,
    Plan,
    Rule,
    Site,
    compiled,
    converted,
    is_integer,
    is_number,
    is_real,
    llvm,
    opencl,
    options,
    promoted,
    unchanged,
)
from .toolchain import types
from .whole_operators import from_float
from .wholes import Whole

UNARY = """acos acosh asin asinh atan atanh cbrt cos cosh erf erfc exp exp2 expm1 fabs lgamma log
    log10 log1p log2 sin sinh sqrt tan tanh"""
_BINARY = "atan2 copysign fmod hypot pow remainder"


def floating(*kinds: Any) -> Any:
    return options.float_type if is_integer(*kinds) else promoted(*kinds)


def of_floats(count: int, emit: Emit, result: Callable[[Any], Any] = lambda kind: kind) -> Rule:
    def rule(*given: Any) -> Plan | None:
        if len(given) != count or not is_real(*given):
            return None
        kind = floating(*given)
        return Plan(result(kind), [kind] * count, emit)

    return rule


def _of_python_floats(count: int, emit: Emit) -> Rule:
    """Make a function whose value, and not only its accuracy, depends on the precision."""
    rule = of_floats(count, emit)
    return lambda *given: rule(*[options.float_type] * len(given)) if is_real(*given) else None


def _of_integers(count: int, function: Any) -> Rule:
    def rule(*given: Any) -> Plan | None:
        if len(given) != count or not is_integer(*given):
            return None
        return Plan(int64, [uint64 if is_wide(k) else int64 for k in given], compiled(function))

    return rule


def first_of(*rules: Rule) -> Rule:
    return lambda *given: next(filter(None, (rule(*given) for rule in rules)), None)


def predicate(emit: Emit) -> Rule:
    """A float32 can tell all that a float64 can about an integer."""
    return lambda *given: (
        Plan(types.boolean, [types.float32 if is_integer(*given) else given[0]], emit)
        if len(given) == 1 and is_real(*given)
        else None
    )


def _against_infinity(sign: str) -> Emit:
    return lambda site, x: site.builder.fcmp_ordered(sign, site.opencl("fabs", x), x.type(math.inf))


def _scaled(factor: float) -> Rule:
    return of_floats(1, lambda site, x: site.builder.fmul(x, x.type(factor)))


def whole(name: str) -> Rule:
    def rule(*given: Any) -> Plan | None:
        if len(given) != 1 or not is_real(*given):
            return None
        kind = types.unliteral(given[0])
        return Plan(kind, [kind], unchanged if is_integer(kind) else opencl(name))

    return rule


def _whole_as_math_does(name: str) -> Rule:
    def rule(x: Any) -> Plan | None:
        if (plan := whole(name)(x)) is None:
            return None
        if is_integer(x):
            return converted(plan, uint64 if is_wide(x) else int64)
        return Plan(Whole(x), [x], lambda site, x: from_float(site, site.opencl(name, x)))

    return rule


def _folded(pair: Callable[[Any, Any], Plan | None], first: int) -> Rule:
    """Make a function of any number of arguments from one of two."""

    def rule(*given: Any) -> Plan | None:
        kinds = [types.unliteral(kind) for kind in given]
        if not kinds or not (start := pair(kinds[0], kinds[0])):
            return None
        results, plans = [start.args[0]], []
        for kind in kinds:
            if not (plan := pair(results[-1], kind)):
                return None
            plans.append(plan)
            results.append(plan.return_type)

        def emit(site: Site, *values: Any) -> Any:
            so_far = site.context.get_constant(results[0], first)
            for plan, value, *sources in zip(plans, values, results, kinds, strict=False):
                so_far = site.carry_out(plan, (so_far, value), sources)
            return so_far

        return Plan(results[-1], kinds, emit)

    return rule


def _divisibility(function: Any) -> Rule:
    def rule(a: Any, b: Any) -> Plan | None:
        plan = _of_integers(2, function)(a, b)
        return plan and Plan(uint64 if uint64 in plan.args else int64, plan.args, plan.emit)

    return rule


def _ldexp(x: Any, exponent: Any) -> Plan | None:
    def emit(site: Site, x: Any, exponent: Any) -> Any:
        builder = site.builder
        for sign, bound in (("<", exponent.type(-9999)), (">", exponent.type(9999))):
            exponent = builder.select(builder.icmp_signed(sign, exponent, bound), bound, exponent)
        return site.opencl("ldexp", x, builder.trunc(exponent, llvm.IntType(32)))

    is_valid = is_real(x) and is_integer(exponent)
    return Plan(floating(x), (floating(x), int64), emit) if is_valid else None


def _frexp(site: Site, x: Any) -> Any:
    builder, int32 = site.builder, llvm.IntType(32)
    is_plain = builder.and_(
        _against_infinity("<")(site, x), builder.fcmp_ordered("!=", x, x.type(0))
    )
    exponent = builder.add(site.opencl("ilogb", x, result=int32), int32(1))
    exponent = builder.select(is_plain, exponent, int32(0))
    pair = site.opencl("ldexp", x, builder.neg(exponent)), site.cast(exponent, types.int32, int64)
    return site.context.make_tuple(builder, site.plan.return_type, pair)


def _logarithm_to_base(site: Site, x: Any, base: Any) -> Any:
    return site.builder.fdiv(site.opencl("log", x), site.opencl("log", base))


def _isclose(a: Any, b: Any, *, rel_tol: Any = None, abs_tol: Any = None) -> Plan | None:
    given = [kind for kind in (a, b, rel_tol, abs_tol) if kind is not None]
    if not is_real(*given):
        return None
    kind = options.float_type
    complete = Plan(types.boolean, [kind] * 4, compiled(routines.isclose))

    def emit(site: Site, a: Any, b: Any, *tolerances: Any) -> Any:
        relative = tolerances[0] if rel_tol else a.type(1e-9)
        absolute = tolerances[-1] if abs_tol else a.type(0)
        return site.carry_out(complete, (a, b, relative, absolute), complete.args)

    return Plan(types.boolean, [kind] * len(given), emit)


def _sequence(kind: Any) -> Any:
    """Return the type in which a tuple or a row of numbers can be looped over."""
    if isinstance(kind, types.BaseTuple) and len(kind) and is_number(*kind):
        elements = [types.unliteral(each) for each in kind]
        return types.UniTuple(promoted(*elements), len(kind))
    return kind if isinstance(kind, types.Array) and kind.ndim == 1 else None


def _reduction(count: int, function: Any, first: int, result: Callable[[Any], Any]) -> Rule:
    def rule(*given: Any, start: Any = None) -> Plan | None:
        sequences, starts = [_sequence(kind) for kind in given], [start] if start else []
        if len(given) != count or None in sequences or not is_number(*starts):
            return None
        kind = result(promoted(*(each.dtype for each in sequences), *starts))
        started = Plan(kind, [*sequences, kind], compiled(function))

        def emit(site: Site, *values: Any) -> Any:
            initial = site.context.get_constant(kind, first)
            return site.carry_out(started, (*values, initial), started.args)

        return started if start else Plan(kind, sequences, emit)

    return rule


def _accumulator(kind: Any) -> Any:
    return int64 if is_integer(kind) and not is_wide(kind) else kind


def _pair(kind: Any) -> Any:
    return types.UniTuple(kind, 2)


def math_rules() -> dict[str, Rule]:
    rules = {name: of_floats(1, opencl(name)) for name in UNARY.split()}
    rules |= {name: of_floats(2, opencl(name)) for name in _BINARY.split()}
    return rules | {
        **{name: _whole_as_math_does(name) for name in ("floor", "ceil", "trunc")},
        "comb": _of_integers(2, routines.comb),
        "degrees": _scaled(180 / math.pi),
        "dist": _reduction(2, routines.dist, 0, floating),
        "factorial": _of_integers(1, routines.factorial),
        "frexp": of_floats(1, _frexp, lambda kind: types.Tuple((kind, int64))),
        "fsum": _reduction(1, routines.fsum, 0, lambda kind: types.float64),
        "gamma": of_floats(1, opencl("tgamma")),
        "gcd": _folded(_divisibility(routines.gcd), 0),
        "hypot": first_of(rules["hypot"], _folded(rules["hypot"], 0)),
        "isclose": _isclose,
        "isfinite": predicate(_against_infinity("<")),
        "isinf": predicate(_against_infinity("==")),
        "isnan": predicate(lambda site, x: site.builder.fcmp_unordered("uno", x, x)),
        "isqrt": _of_integers(1, routines.isqrt),
        "lcm": _folded(_divisibility(routines.lcm), 1),
        "ldexp": _ldexp,
        "log": first_of(rules["log"], of_floats(2, _logarithm_to_base)),
        "modf": of_floats(1, compiled(routines.modf), _pair),
        "perm": first_of(_of_integers(2, routines.perm), _of_integers(1, routines.factorial)),
        "prod": _reduction(1, routines.product, 1, _accumulator),
        "radians": _scaled(math.pi / 180),
        "nextafter": _of_python_floats(2, opencl("nextafter")),
        "ulp": _of_python_floats(1, compiled(routines.ulp)),
    }


def install() -> None:
    RULES.update({getattr(math, name): rule for name, rule in math_rules().items()})
    RULES[sum] = _reduction(1, routines.total, 0, _accumulator)
