"""Lets kernq, and not numba, decide what an operator or a function does with numbers.

A rule takes the types of a call's arguments and returns a `Plan`, or None to leave the call to
numba. `operators.py`, `functions.py` and `ufuncs.py` have the rules.
"""

from __future__ import annotations

import contextlib
import inspect
import operator
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import Any

from . import routines, wholes
from .repairs import load
from .toolchain import numba, numpy, types, typing_context

llvm = load("llvmlite.ir")
_templates = load("numba.core.typing.templates")
_AtomicRef = load("numba_dpex.core.types.kernel_api.atomic_ref").AtomicRefType

Emit = Callable[..., Any]
"""Takes the `Site` and a value for each operand, and returns the result's value."""


@dataclass
class Options:
    """What one compile may choose. It has a process to itself."""

    float_type: Any = types.float64  # what stands for Python's float
    python_floats: Container[tuple[Any, str]] = ()  # the arguments, as (function, parameter)


options = Options()


class Plan(_templates.Signature):  # type: ignore[misc, name-defined]
    """The type of a call's result, those to which its arguments are converted, and its code."""

    def __init__(self, result: Any, operands: Iterable[Any], emit: Emit) -> None:
        super().__init__(result, tuple(operands), None)
        self.emit = emit
        self.keywords: list[str] = []  # the last operands, if they were given by name


Rule = Callable[..., Plan | None]
RULES: dict[Any, Rule] = {}
WHOLE_RULES: dict[Any, Rule] = {}
"""These come first where the arguments are integers, and one is from `math.floor`."""
_OF_BITS = {
    getattr(operator, name)
    for name in "and_ or_ xor invert lshift rshift iand ior ixor ilshift irshift".split()  # noqa: SIM905
}


@dataclass
class Site:
    """The place in the LLVM code where a plan is carried out."""

    context: Any
    builder: Any
    plan: Plan

    def cast(self, value: Any, source: Any, target: Any) -> Any:
        return self.context.cast(self.builder, value, source, target)

    def carry_out(self, plan: Plan, values: Iterable[Any], given: Iterable[Any]) -> Any:
        operands = map(self.cast, values, given, plan.args)
        return plan.emit(Site(self.context, self.builder, plan), *operands)

    def opencl(self, name: str, *operands: Any, result: Any = None) -> Any:
        """Call OpenCL's maths by the name that makes llvm-spirv write an instruction.

        By its plain name it stays a call of unknown code, which rules out padding the launch.
        """
        name, kinds = f"__spirv_ocl_{name}", [each.type for each in operands]
        symbol = f"_Z{len(name)}{name}{''.join(str(kind)[0] for kind in kinds)}"
        function = load("numba.core.cgutils").get_or_insert_function(
            self.builder.module, llvm.FunctionType(result or kinds[0], kinds), symbol
        )
        function.calling_convention = "spir_func"
        for attribute in ("readnone", "nounwind"):
            function.attributes.add(attribute)
        return self.builder.call(function, operands)


def instruction(name: str, *leading: Any) -> Emit:
    return lambda site, *values: getattr(site.builder, name)(*leading, *values)


def opencl(name: str) -> Emit:
    return lambda site, *values: site.opencl(name, *values)


def compiled(function: Callable[..., Any]) -> Emit:
    """Emit a call of a Python function, which is compiled for the plan's types."""

    def emit(site: Site, *values: Any) -> Any:
        signature = site.plan.return_type(*site.plan.args)
        return site.context.compile_internal(site.builder, function, signature, values)

    return emit


def numbas(function: Any) -> Emit:
    """Emit numba's own code for a function, at the plan's types."""

    def emit(site: Site, *values: Any) -> Any:
        return site.context.get_function(function, site.plan)(site.builder, values)

    return emit


def unchanged(site: Site, value: Any) -> Any:
    return value


def converted(plan: Plan, result: Any) -> Plan:
    def emit(site: Site, *values: Any) -> Any:
        return site.cast(site.carry_out(plan, values, plan.args), plan.return_type, result)

    return Plan(result, plan.args, emit)


def is_integer(*kinds: Any) -> bool:
    return all(isinstance(kind, types.Integer | types.Boolean) for kind in kinds)


def is_real(*kinds: Any) -> bool:
    return all(isinstance(kind, types.Integer | types.Boolean | types.Float) for kind in kinds)


def is_number(*kinds: Any) -> bool:
    return all(isinstance(kind, types.Number | types.Boolean) for kind in kinds)


def constant(kind: Any) -> int | None:
    return int(kind.literal_value) if isinstance(kind, types.IntegerLiteral) else None


def promoted(*kinds: Any) -> Any:
    """Return the type in which NumPy combines arrays of these."""
    names = (str(wholes.as_float(types.unliteral(kind))) for kind in kinds)
    return numba.from_dtype(numpy.result_type(*names))


def _plan_for(rule: Rule | None, arguments: Any, keywords: Any) -> Plan | None:
    if rule is None:
        return None
    try:
        bound = inspect.signature(rule).bind(*arguments, **dict(keywords))
    except TypeError:
        return None
    if plan := rule(*bound.args, **bound.kwargs):
        plan.keywords = [name for name in bound.arguments if name in keywords]
    return plan


def _with_exact_wholes(plan: Plan, arguments: Any) -> Plan:
    """Fail the job where a plan for integers is given a whole number that no int64 holds."""
    kinds = list(plan.args)
    for at, (given, taken) in enumerate(zip(arguments, plan.args, strict=False)):
        if isinstance(given, wholes.Whole) and is_integer(taken):
            kinds[at] = given

    def emit(site: Site, *values: Any) -> Any:
        operands, given = list(values), list(kinds)
        for at, kind in enumerate(kinds):
            if kind != plan.args[at]:
                parts = kind.stored, types.int64
                check = Plan(types.int64, parts, compiled(routines.exact_integer))
                operands[at] = site.carry_out(check, wholes.halves(site.builder, values[at]), parts)
                given[at] = types.int64
        return site.carry_out(plan, operands, given)

    exact = Plan(plan.return_type, kinds, emit)
    exact.keywords = plan.keywords
    return exact


def _uniform(container: Any, index: Any) -> Any:
    """numba takes a variable index only into a tuple whose members have one type."""
    is_variable = isinstance(index, types.Number) and constant(index) is None
    if is_variable and isinstance(container, types.Tuple) and container and is_number(*container):
        kind = typing_context.unify_types(*map(types.unliteral, container))
        return types.UniTuple(kind, len(container))
    return container


def _for_atomic(callee: Any, arguments: Any) -> Any:
    """Convert an atomic's operand as a store would. numba-dpex wants the array's very type."""
    reference = getattr(callee, "this", None)
    if not isinstance(reference, _AtomicRef) or len(arguments) != 1:
        return arguments
    fits = is_integer if is_integer(reference.dtype) else is_real
    return [reference.dtype] if fits(wholes.as_integer(*arguments)) else arguments


def install() -> None:
    """Put the rules ahead of numba's own, in type inference and in lowering."""
    with load("numba.core.target_extension").target_override("spirv"):
        typing_context.refresh()
    for function in RULES:
        if typing_context._lookup_global(function) is None:
            template = _templates.make_concrete_template(function.__name__, function, [])
            typing_context.insert_global(function, types.Function(template))

    resolve, lower = typing_context.resolve_function_type, load("numba.core.lowering").Lower
    lower_expr, resolve_setitem = lower.lower_expr, typing_context.resolve_setitem

    def resolving(callee: Any, arguments: Any, keywords: Any) -> Any:
        if isinstance(callee, types.Dispatcher | str):  # a helper, or an operator's constant form
            return resolve(callee, arguments, keywords)
        function = callee.typing_key if isinstance(callee, types.Function) else callee

        if function is operator.getitem:
            container, index = arguments
            return resolve(callee, (_uniform(container, index), wholes.as_integer(index)), keywords)
        if wholes.are_whole(arguments) and (
            plan := _plan_for(WHOLE_RULES.get(function), arguments, keywords)
        ):
            return plan

        def attempt(given: Any) -> Any:
            plan = _plan_for(RULES.get(function), given, keywords)
            if plan and wholes.are_whole(arguments) and function not in _OF_BITS:
                return _with_exact_wholes(plan, arguments)
            return plan or resolve(callee, given, keywords)

        *preferred, last = wholes.readings(callee, function, _for_atomic(callee, arguments))
        for given in preferred:
            with contextlib.suppress(numba.errors.TypingError):
                if signature := attempt(given):
                    return signature
        return attempt(last)

    def resolving_setitem(target: Any, index: Any, value: Any) -> Any:
        return resolve_setitem(target, wholes.as_integer(index), value)

    def lowering(self: Any, result: Any, expression: Any) -> Any:
        plan = self.fndesc.calltypes.get(expression)
        if not isinstance(plan, Plan):
            return lower_expr(self, result, expression)
        if expression.op == "call":
            named = [dict(expression.kws)[name] for name in plan.keywords]
            values = self.fold_call_args(
                None, plan, [*expression.args, *named], expression.vararg, ()
            )
        else:
            values = map(self._cast_var, operands(expression), plan.args)
        site = Site(self.context, self.builder, plan)
        return site.cast(plan.emit(site, *values), plan.return_type, result)

    typing_context.resolve_function_type, lower.lower_expr = resolving, lowering
    typing_context.resolve_setitem = resolving_setitem


def operands(expression: Any) -> list[Any]:
    """Return the variables that an operator or a call in numba's IR is applied to."""
    if expression.op == "call":
        return list(expression.args)
    return [expression.value] if expression.op == "unary" else [expression.lhs, expression.rhs]
