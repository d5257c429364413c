"""Runs a user's module, finds its kernels, and compiles one of them."""

from __future__ import annotations

import base64
import gc
import linecache
import re
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from . import (
    diagnosis,
    functions,
    hooks,
    listing,
    operators,
    reports,
    review,
    rules,
    ufuncs,
    whole_operators,
)
from .reports import Place, Refusal
from .rules import options
from .syntax import Text
from .toolchain import Dispatcher, Item, LocalAccessor, NdItem, dpex, numba, numpy

_FILE = "<source>"
_ITEM_METHODS = {"get_id", "get_linear_id", "get_range", "get_linear_range"}
_DEVICE_FUNCTION = re.compile(r"llvm\.|_Z\d|__spirv")
_OTHER_ITEM = re.compile(r"Unknown attribute 'get_\w+' of type (Nd)?Item")

_WARM_UP = """
def flat(item, a):
    a[item.get_id(0)] += 1

def grouped(item, a):
    a[item.get_global_id(0)] += 1
"""


def warm_up() -> None:
    """Most of numba loads during the first compile, so have that over before any fork."""
    for part in (operators, functions, ufuncs, whole_operators, rules, hooks):
        part.install()
    array = {"passing": "global", "dtype": "float32", "axes": 1}
    for kernel in listing.kernels(_execute(_WARM_UP)).values():
        _compile(kernel, [array], 1)
    gc.freeze()  # or each fork's collector copies every page


def answer(request: dict[str, Any]) -> dict[str, Any]:
    try:
        module = _execute(request["source"])
        kernels = listing.kernels(module)
    except BaseException as error:
        # A decorator that lists signatures compiles at once.
        failure = next(iter(diagnosis.failures.values()), None)
        if remark := error.remark if isinstance(error, Refusal) else failure:
            return {"failure": "The module did not compile.", "log": remark.shown("error")}
        return reports.of_module(error)
    reply: dict[str, Any] = {"kernels": {n: listing.parameters(k)[1:] for n, k in kernels.items()}}
    if not kernels:
        reply["log"] = "".join(remark.shown("note") for remark in listing.why_none(module))
    instance = request["instance"]
    if instance and (kernel := kernels.get(instance["function"])):
        options.float_type = getattr(numba, request["float_type"])
        try:
            reply |= _instantiate(kernel, instance["arguments"], instance["dimensions"])
        except Refusal as refusal:
            summary = f"Kernel '{instance['function']}' did not compile for these arguments."
            return {"failure": summary, "log": refusal.remark.shown("error")}
    return reply


def _execute(source: str) -> ModuleType:
    module = sys.modules[listing.MODULE] = ModuleType(listing.MODULE)
    vars(module).update(dpex=dpex, kapi=dpex.kernel_api)
    linecache.cache[_FILE] = (len(source), None, f"{source}\n".splitlines(True), _FILE)
    exec(compile(source, _FILE, "exec", dont_inherit=True), vars(module))
    return module


def _instantiate(kernel: Any, arguments: list[dict[str, Any]], dimensions: int) -> dict[str, Any]:
    function = listing.function_of(kernel)
    if remark := listing.other_api(function):
        raise Refusal(*remark)
    if len(arguments) != len(listing.parameters(kernel)[1:]):
        return {}
    used = _decorate_helpers(function, [])
    try:
        built = _compile(kernel, arguments, dimensions)
    except (Exception, Refusal) as error:
        remarks = [remark for each in used for remark in Text(each).unsupported()]
        remarks.append(getattr(error, "remark", None) or diagnosis.of_kernel(function, error))
        raise Refusal(*remarks[0]) from None
    warnings = dict.fromkeys(remark.shown("warning") for remark in review.warnings)
    return {"built": built, "log": "".join(warnings)}


def _compile(kernel: Any, arguments: list[dict[str, Any]], dimensions: int) -> dict[str, Any]:
    if not isinstance(kernel, Dispatcher):
        kernel = dpex.kernel(kernel)
    named = zip(listing.parameters(kernel)[1:], arguments, strict=True)
    options.python_floats = {(kernel.py_func, n) for n, each in named if each["dtype"] == "float"}
    types = list(map(_type, arguments))
    if kernel.overloads:  # the decorator was given signatures, and allows no others
        result = _declared_overload(kernel, arguments, types, dimensions)
    else:
        result = _with_either_item(kernel, types, dimensions)
    for function in result.library.final_module.functions:
        if function.is_declaration and not _DEVICE_FUNCTION.match(function.name):
            raise LookupError(function.name)
    module = result.kernel_device_ir_module
    return {
        "symbol": module.kernel_name,
        "code": base64.b64encode(module.kernel_bitcode).decode(),
        "dtypes": [str(getattr(each, "dtype", each)) for each in result.signature.args[1:]],
    }


def _type(argument: dict[str, Any]) -> Any:
    name = {"int": "int64", "float": str(options.float_type)}.get(
        argument["dtype"], argument["dtype"]
    )
    element = numba.from_dtype(numpy.dtype(name))
    if argument["passing"] == "global":
        return dpex.DpnpNdArray(ndim=argument["axes"], layout="C", dtype=element)
    return LocalAccessor(argument["axes"], element) if argument["passing"] == "local" else element


def _declared_overload(
    kernel: Any, arguments: list[dict[str, Any]], types: list[Any], dimensions: int
) -> Any:
    def fits(argument: dict[str, Any], given: Any, declared: Any) -> bool:
        if argument["dtype"] == "int":
            return isinstance(declared, numba.types.Integer | numba.types.Float)
        if argument["dtype"] == "float":
            return isinstance(declared, numba.types.Float)
        facts = ("ndim", "dtype", "addrspace", "layout")
        return all(
            getattr(given, fact, given) == getattr(declared, fact, declared) for fact in facts
        )

    for (item, *declared), result in kernel.overloads.items():
        if item.ndim == dimensions and all(map(fits, arguments, types, declared)):
            return result
    raise Refusal(
        Place.of(kernel.py_func),
        "the launch's types and dimensions fit none of the decorator's signatures",
        "Pass arguments of the types that it lists, or list none.",
    )


def _with_either_item(kernel: Any, types: list[Any], dimensions: int) -> Any:
    """numba-dpex tells the two kinds of kernel apart by the launch. Here the function must."""
    function = kernel.py_func
    annotation = str(function.__annotations__.get(listing.parameters(kernel)[0], ""))
    is_range = "NdItem" not in annotation and (
        "Item" in annotation or not _ITEM_METHODS.isdisjoint(function.__code__.co_names)
    )
    remarks = []
    for item in (Item, NdItem) if is_range else (NdItem, Item):
        try:
            return kernel.get_compile_result(numba.void(item(dimensions), *types))
        except numba.errors.TypingError as error:
            if not _OTHER_ITEM.search(str(error)):
                raise
            remarks.append(diagnosis.of_kernel(function, error))
            diagnosis.failures.clear()
    raise Refusal(*remarks[0])


def _decorate_helpers(function: FunctionType, seen: list[FunctionType]) -> list[FunctionType]:
    """Make a device function of each plain one that is called. Return all that are reached."""

    def decorated(value: Any) -> Any:
        if not isinstance(value, Dispatcher) and listing.is_plain(listing.function_of(value)):
            value = dpex.device_func(listing.function_of(value))  # even one under @numba.njit
        if isinstance(value, Dispatcher) and value.py_func not in seen:
            _decorate_helpers(value.py_func, seen)
        return value

    seen.append(function)
    namespace = function.__globals__
    for name in filter(namespace.__contains__, _names(function.__code__)):
        namespace[name] = decorated(namespace[name])
    for cell in function.__closure__ or ():
        cell.cell_contents = decorated(cell.cell_contents)
    return seen


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
