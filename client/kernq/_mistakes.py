"""Refusals of common slips in a launch, where the general check would blame the wrong thing."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence
from numbers import Number

from kernq._arguments import Directed, In, InOut, Out, is_array_like
from kernq._records import Parameter
from kernq.errors import invalid

HOW_TO_LAUNCH = "Launch it with kernel.run(*arguments, global_size=n), or with grid= and block=."

_WRAP = "It goes with one array: kernq.In(a, tiled=True, halo=rows), kernq.Out or kernq.InOut."
_MISSPELT = {
    **{
        word: f"Did you mean {word}?"
        for word in ("global_size", "local_size", "global_offset", "grid", "block", "checked")
    },
    **dict.fromkeys(("range", "nd_range", "size"), "Did you mean global_size?"),
    **dict.fromkeys(("shared_bytes", "shared", "shared_mem"), "Did you mean shared_bytes?"),
}
_MISPLACED = {
    **dict.fromkeys(("tiled", "halo", "depth"), _WRAP),
    **dict.fromkeys(("queue", "stream", "wait_for"), "Leave it out: jobs keep their own order."),
    "args": "Give the arguments one by one: kernel.run(*args, global_size=n).",
    "timeout": "For device time, give time_limit. To stop waiting, use submit().result(timeout).",
    "time_limit": "It is for a whole job: kernel.run, kernel.submit, gpu.run, submit or map.",
    "progress": "It is for a wait: kernel.run, gpu.run or job.result.",
    "detach": "It is for kernel.submit or gpu.submit, which do not wait.",
}
_SUSPECTS = frozenset({tuple, list, dict, str, range, In, Out, InOut})


def check_keywords(kernel: str, names: Sequence[str], given: Iterable[str]) -> None:
    """Refuse a keyword that is no parameter's name, and looks meant for the launch."""
    for word in given:
        if word in names:
            continue
        # Advice that is no question needs a closer match, or "delta" would be taken for "detach".
        known = [*names, *_MISSPELT, *difflib.get_close_matches(word, _MISPLACED, cutoff=0.8)]
        near = difflib.get_close_matches(word, known, 1)
        if near and near[0] not in names:
            advice = (_MISSPELT | _MISPLACED)[near[0]]
            message = f"Kernel '{kernel}' has no parameter '{word}'. {advice}"
            raise invalid(message, kernel=kernel, argument=word)


def check_values(kernel: str, parameters: Sequence[Parameter], values: Sequence[object]) -> None:
    """Refuse containers, strings and wrappers where they cannot be meant as they are."""
    if _SUSPECTS.isdisjoint(map(type, values)):
        return
    if len(values) == 1 < len(parameters) and isinstance(values[0], list | tuple):
        raise invalid(
            f"Kernel '{kernel}' takes {len(parameters)} arguments, and got one "
            f"{type(values[0]).__name__}.\n{_MISPLACED['args']}",
            kernel=kernel,
            expected=len(parameters),
            given=1,
        )
    for position, (parameter, value) in enumerate(zip(parameters, values, strict=False)):
        key = parameter.name or position
        if type(value) in _SUSPECTS and (cure := _cure(parameter, key, value)):
            article = "kernq." if isinstance(value, Directed) else "a "
            raise invalid(
                f"Argument {key!r} of kernel '{kernel}' is {parameter.type}, and got "
                f"{article}{type(value).__name__}.\n{cure}",
                kernel=kernel,
                argument=key,
                position=position,
            )


def _cure(parameter: Parameter, key: str | int, value: object) -> str | None:
    if isinstance(value, Directed):
        return _unwrapping(value)
    is_byte = parameter.size == 1
    if parameter.passing == "value":
        if isinstance(value, str):
            return "Pass its code: ord(character)." if is_byte else None
        if parameter.dtype:
            return None
        return (
            f"Pass a record: np.array(values, kernel.dtype({key!r})), with the values in a tuple."
        )
    if parameter.passing != "global" or parameter.type.endswith("**") or isinstance(value, dict):
        return None
    if isinstance(value, str):
        return (
            'Pass its bytes: np.frombuffer(text.encode() + b"\\0", np.uint8).' if is_byte else None
        )
    if isinstance(value, Sequence) and value and not is_array_like(value[0]) and parameter.size:
        dtype = f"np.{parameter.dtype}" if parameter.dtype else f"kernel.dtype({key!r})"
        return f"Pass np.array(list, dtype), with the dtype {dtype}."
    return None


def _unwrapping(wrapper: Directed) -> str | None:
    inner = wrapper.array
    if not isinstance(inner[0] if isinstance(inner, list | tuple) and inner else inner, Number):
        return None
    if wrapper.sent:
        return "That wraps an array. Pass a number as it is, and data as np.array(list, dtype)."
    return "That wraps an array, and not its shape. Make one to read later: np.empty(shape, dtype)."
