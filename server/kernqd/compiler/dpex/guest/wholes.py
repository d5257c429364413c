"""The type of what `math.floor`, `math.ceil` and `math.trunc` return.

Python's integer can index an array, and can also hold 1e300. No machine type does both, so such a
value is a pair: the nearest float, and its low 64 bits. LLVM drops the half that is never used.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from .repairs import load
from .toolchain import target_context, types, typing_context

_EXACT_ON_INTEGERS = {round, slice}


class Whole(types.Float):  # type: ignore[misc]
    """A number that stands for a Python integer, and is a float wherever one will do."""

    def __init__(self, stored: Any) -> None:
        types.Type.__init__(self, f"whole_{stored}")
        self.stored, self.bitwidth = stored, stored.bitwidth

    def can_convert_to(self, context: Any, other: Any) -> Any:
        return context.can_convert(self.stored, as_float(other))

    def can_convert_from(self, context: Any, other: Any) -> Any:
        return context.can_convert(other, self.stored) if _is_integer(other) else None


def _is_integer(kind: Any) -> bool:
    return isinstance(kind, types.Integer | types.Boolean)


def as_float(kind: Any) -> Any:
    return kind.stored if isinstance(kind, Whole) else kind


def as_integer(kind: Any) -> Any:
    if isinstance(kind, types.BaseAnonymousTuple) and any(isinstance(k, Whole) for k in kind):
        return types.Tuple([as_integer(each) for each in kind])
    return types.int64 if isinstance(kind, Whole) else kind


def are_whole(given: Sequence[Any]) -> bool:
    """Tell whether Python would have only integers here, and one may be beyond 64 bits."""
    others = [kind for kind in given if not isinstance(kind, Whole)]
    return len(others) < len(given) and all(map(_is_integer, others))


def readings(callee: Any, function: Any, given: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    """Yield the types that a call's arguments may be taken to have, the best first."""
    if not any(isinstance(kind, Whole) for kind in given):
        yield tuple(given)
    else:
        converts = isinstance(callee, types.NumberClass) and _is_integer(callee.instance_type)
        if not converts and function not in _EXACT_ON_INTEGERS:
            yield tuple(map(as_float, given))
        yield tuple(map(as_integer, given))


def pair(builder: Any, nearest: Any, bits: Any) -> Any:
    return load("numba.core.cgutils").make_anonymous_struct(builder, (nearest, bits))


def halves(builder: Any, value: Any) -> tuple[Any, Any]:
    return builder.extract_value(value, 0), builder.extract_value(value, 1)


def _to_number(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    nearest, bits = halves(builder, value)
    if isinstance(target, types.Integer):
        return context.cast(builder, bits, types.int64, target)
    nearest = context.cast(builder, nearest, source.stored, as_float(target))
    return pair(builder, nearest, bits) if isinstance(target, Whole) else nearest


def _from_integer(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    parts = (context.cast(builder, value, source, kind) for kind in (target.stored, types.int64))
    return pair(builder, *parts)


def install(float_type: Any) -> None:
    """`float_type` returns what stands for Python's float."""
    unify = typing_context.unify_pairs

    def unifying(a: Any, b: Any) -> Any:
        if a != b and are_whole((a, b)):
            return Whole(float_type())
        return a if a == b else unify(as_float(a), as_float(b))

    typing_context.unify_pairs = unifying
    model = load("numba.core.datamodel.models").StructModel
    target_context.data_model_manager.register(
        Whole,
        lambda models, kind: model(models, kind, [("nearest", kind.stored), ("bits", types.int64)]),
    )
    print_item = load("numba_dpex.kernel_api_impl.spirv.printimpl").print_item
    print_item.register(
        Whole,
        lambda kind, context, builder, value: print_item(
            kind.stored, context, builder, halves(builder, value)[0]
        ),
    )
    numbers = (Whole, types.Integer, types.Float, types.Complex, types.Boolean)
    integers = (types.Integer, types.IntegerLiteral, types.Boolean, types.BooleanLiteral)
    target_context._insert_cast_defn(
        [(_to_number, (Whole, kind)) for kind in numbers]
        + [(_from_integer, (kind, Whole)) for kind in integers]
    )
