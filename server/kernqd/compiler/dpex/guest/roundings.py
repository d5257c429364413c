"""Finds 64-bit integers that are rounded because they share a variable or a result with a float.

Python would keep them whole. numba gives each variable one type, so that rule must stay.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .body import Body, ir, is_expression
from .reports import Remark
from .rules import constant
from .toolchain import types

_CURE = (
    "Make them all integers, as with a start of -2**63 in place of -math.inf, or write float(...) "
    "round the integer."
)


def warnings(body: Body) -> Iterator[Remark]:
    large = _may_be_large(body)
    for statement in body.statements(ir.Assign):
        if type(body.kind(statement.target)) is types.Float:
            value = statement.value
            is_copy = isinstance(value, ir.Var) or is_expression(value, "cast")
            is_element = is_expression(value, "getitem", "static_getitem")
            if (is_copy and _is_data(body, value, large)) or (
                is_element and _holds_wide(body, value)
            ):
                yield _remark(statement, f"'{body.name(statement.target) or 'this'}'")
    returns = list(body.statements(ir.Return))
    if any(type(body.kind(each.value)) is types.Float for each in returns):
        yield from (_remark(each, "the result") for each in returns if each.value.name in large)


def _remark(statement: Any, subject: str) -> Remark:
    what = f"{subject} may also be a float, so an integer in it is rounded if it is over 2**53"
    return Remark(statement.loc, what, _CURE)


def _may_be_large(body: Body) -> set[str]:
    """Name the integers that come from 64-bit data, and not only from ids, sizes and constants."""
    large: set[str] = set()
    known = -1
    while known < (known := len(large)):
        for statement in body.statements(ir.Assign):
            if _is_wide(body.kind(statement.target)) and _is_data(body, statement.value, large):
                large.add(statement.target.name)
    return large


def _is_wide(kind: Any) -> bool:
    return isinstance(kind, types.Integer) and kind.bitwidth == 64 and constant(kind) is None


def _holds_wide(body: Body, element: Any) -> bool:
    kind = body.kind(element.value)
    return isinstance(kind, types.Array) and _is_wide(kind.dtype)


def _is_data(body: Body, value: Any, large: set[str]) -> bool:
    if is_expression(value, "getitem", "static_getitem"):
        return _holds_wide(body, value)
    if isinstance(value, ir.Expr):
        return body.applied(value) is not range and any(v.name in large for v in value.list_vars())
    return isinstance(value, ir.Arg) or (isinstance(value, ir.Var) and value.name in large)
