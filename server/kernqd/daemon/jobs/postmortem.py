"""Words for a launch that hung, crashed or strayed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kernq.errors import Error, Reason
from kernq.wire.units import counted
from kernqd.core.planning import request
from kernqd.core.planning.arguments import name_argument
from kernqd.core.planning.geometry import in_own_order
from kernqd.protocol import plan
from kernqd.protocol.addresses import MAX_STRING_BYTES, NULL_BYTES
from kernqd.protocol.signature import Signature

_LOSS = "Your worker was replaced, so your buffers on this device are lost."
_RAISED = (
    "what Python raises for, such as a tuple index out of range, a range with a step of 0, an "
    "integer to a negative power, a math.floor that no int64 holds, or a None where a number "
    "belongs"
)
_FIGURES = ("parameter", "row", "offset", "size", "x", "y", "z")


def explain(
    error: Error,
    kernel: Signature,
    step: plan.Launch,
    asked: request.LaunchRequest,
    why_no_pause: str = "",
) -> Error:
    """Name the kernel and the next step."""
    details: dict[str, Any] = error.details | {"kernel": kernel.name}
    if error.reason is Reason.OUT_OF_BOUNDS and all(type(details.get(f)) is int for f in _FIGURES):
        return _stray(kernel, step, asked, details)
    if error.reason is Reason.WATCHDOG and details.get("endless"):
        return Error(error.reason, _endless(kernel, details.get("seconds", 0)), **details)
    if error.reason is Reason.WATCHDOG:
        lines = _watchdog(kernel, step.geometry, details.get("seconds", 0), why_no_pause)
    elif error.reason is not Reason.KERNEL_FAULT:
        return error
    elif "assertion" in details:
        culprit = f"Kernel '{kernel.name}'"
        if all(type(details.get(axis)) is int for axis in "xyz"):
            xyz = details.pop("x"), details.pop("y"), details.pop("z")
            details["work_item"] = in_own_order(kernel, xyz, step.geometry.dimensions)
            culprit = _work_item(kernel, details["work_item"])
        lines = [f"{culprit} stopped. {error.message}"]
    else:
        lines = _crash(kernel, error, step)
    if not (asked.local_size or kernel.required_group):
        chosen = in_own_order(kernel, step.geometry.local_size, step.geometry.dimensions)
        details["local_size"] = chosen
        lines.append(f"kernq chose local_size={_plain(chosen)}.{_group_advice(kernel, error)}")
    return Error(error.reason, "\n".join([*lines, _LOSS]), **details)


def explain_several(error: Error, launches: Sequence[tuple[Signature, plan.Launch]]) -> Error:
    """Put into words a crash among launches of several kernels that were queued together."""
    kernels = list({kernel.name: None for kernel, _ in launches})
    listed = ", ".join(f"'{name}'" for name in kernels)
    lines = [
        f"One of the kernels {listed} failed. {error.message}",
        *{line: None for launch in launches for line in _no_room(*launch)},
        "Run them with checked=True, which names the launch, the argument and the work-item.",
    ]
    return Error(error.reason, "\n".join([*lines, _LOSS]), **error.details | {"kernels": kernels})


def blame_earlier(error: Error, overran: str, after_steps: bool) -> Error:
    """Say so if a crash may be the doing of an earlier kernel than the one that it names."""
    if error.reason is not Reason.KERNEL_FAULT or "assertion" in error.details:
        return error
    lines = []
    if overran:
        lines.append(
            f"The cause may be an earlier kernel: '{overran}' wrote outside an array on this "
            "worker. Mend that first."
        )
    elif after_steps or "SIGABRT" in error.message:
        lines.append("The cause may be an earlier kernel that wrote outside an array unchecked.")
    return Error(error.reason, "\n".join([error.message, *lines]), **error.details)


def overrun(writers: Sequence[tuple[Signature, int]], offset: int, size: int) -> str:
    """`writers` may each have done it: a kernel, and the position of its argument."""
    named = [name_argument(kernel, position) for kernel, position in writers[:3]]
    subject = ", or ".join([named[0], *(f"a{name[1:]}" for name in named[1:])])
    where = "before its start" if offset < 0 else "beyond its end"
    return (
        f"{subject} was written {where}: at byte {offset:,} of an array of "
        f"{counted(size, 'byte')}. Other arrays may be damaged. Check the index and global_size, "
        "or run it with checked=True, which names the work-item."
    )


def _crash(kernel: Signature, error: Error, step: plan.Launch) -> list[str]:
    lines = [f"Kernel '{kernel.name}' failed. {error.message}", *_no_room(kernel, step)]
    if "SIGFPE" in error.message:
        lines.append("Test the divisor of each / and % on integers.")
    elif step.virtual:
        lines.append("Global memory was checked, so look at local and private arrays.")
    else:
        lines.append("Run it with checked=True, which names the argument and the work-item.")
        if kernel.is_python:  # It writes near null in place of raising.
            lines.append(f"A Python kernel also fails this way on {_RAISED}.")
    return lines


def _no_room(kernel: Signature, step: plan.Launch) -> list[str]:
    if step.geometry.shared_bytes or not kernel.may_need_shared_bytes:
        return []
    return [
        f"The likely cause: '{kernel.name}' has an extern __shared__ array, and the launch gave it "
        "no room. Give shared_bytes, the array's size for one block."
    ]


def _group_advice(kernel: Signature, error: Error) -> str:
    if kernel.uses_groups:
        return " If the kernel counts on another size, as for its local arrays, give that."
    return " A smaller group may end in time." if error.reason is Reason.WATCHDOG else ""


def _plain(sizes: tuple[int, ...]) -> int | tuple[int, ...]:
    return sizes[0] if len(sizes) == 1 else sizes


def _work_item(kernel: Signature, item: tuple[int, ...]) -> str:
    return f"Work-item {_plain(item)} of kernel '{kernel.name}'"


def _endless(kernel: Signature, seconds: object) -> str:
    return (
        f"Kernel '{kernel.name}' is in an endless loop, and was stopped after {seconds} s: its "
        "iterations change neither its variables nor memory.\nLook for a wait on a flag that "
        "nothing sets. If its groups wait for each other, launch no more than the device runs at "
        "once.\nYour buffers are kept, and hold what it had written."
    )


def _watchdog(
    kernel: Signature, geometry: plan.Geometry, seconds: object, why_no_pause: str
) -> list[str]:
    piece = "The launch" if geometry.whole else "One work-group"
    lines = [
        f"{piece} of kernel '{kernel.name}' ran for more than {seconds} s, and was killed.",
        "Look for an endless loop, or a divergent barrier: one that only some of a group's "
        "work-items reach.",
    ]
    if kernel.local_bytes:
        lines[-1] += " An index beyond the end of a local array can end so too."
    if geometry.whole:
        lines.append(
            "A launch that runs whole cannot pause. If it is just long, let it be sliced, or cut "
            "it into several launches."
        )
    else:
        why = why_no_pause or "it was in no loop that can be left"
        lines.append(
            f"It could not pause, because {why}. If it is just long, change that, or spread the "
            "work over more groups. If its groups wait for each other, pass split=False."
        )
    return lines


def _stray(
    kernel: Signature, step: plan.Launch, asked: request.LaunchRequest, raw: dict[str, Any]
) -> Error:
    parameter, row, offset, size = (raw[name] for name in _FIGURES[:4])
    access = raw.get("access") if raw.get("access") in ("write", "print") else "read"
    item = in_own_order(kernel, (raw["x"], raw["y"], raw["z"]), step.geometry.dimensions)
    culprit = _work_item(kernel, item)
    attempt = f"{culprit} tried to {access} {counted(size, 'byte')}"
    details = {"kernel": kernel.name, "access": access, "size": size, "work_item": item}
    if access == "print":
        message = f"{culprit} tried to print a string of more than {MAX_STRING_BYTES - 1} bytes."
        return Error(Reason.OUT_OF_BOUNDS, f"{message}\nEnd it with a zero.", **details)
    bound = step.arguments[parameter] if 0 <= parameter < len(step.arguments) else None
    if not isinstance(bound, plan.View | plan.Pointers):
        if kernel.is_python and 0 <= offset < NULL_BYTES:
            message = f"{culprit} did {_RAISED}.\nTest for that in the kernel."
            return Error(Reason.OUT_OF_BOUNDS, message, **details, argument=None, address=offset)
        advice = (
            "It is a null pointer."
            if offset < NULL_BYTES
            else "If it is a host address, stored in a table or a struct, it means nothing on the "
            "device. Pass a list of arrays for a T** parameter, or store indices."
        )
        message = f"{attempt} through the pointer {offset:#x}, which is no buffer.\n{advice}"
        return Error(Reason.OUT_OF_BOUNDS, message, **details, argument=None, address=offset)

    position = sum(p.derived is None for p in kernel.parameters[:parameter])
    name, argument = kernel.parameters[parameter].name or position, asked.arguments[position]
    details |= {"argument": name, "offset": offset}
    where = f"argument {name!r}"
    if isinstance(argument, request.Table) and 0 <= row < len(argument.rows):
        argument, where, details["row"] = argument.rows[row], f"row {row} of {where}", row
    if isinstance(argument, request.Region):
        layout = argument.layout
    else:
        layout = request.Layout(
            "u", 8, (len(bound.rows) if isinstance(bound, plan.Pointers) else 0,)
        )
    details |= {"index": offset // layout.item_size, "buffer_size": layout.size}
    message = (
        f"{attempt} at offset {offset:,} (element {details['index']:,}) of {where}, which has "
        f"{counted(layout.size, 'byte')} ({counted(layout.count, 'element')})."
    )
    advice = "Check the index, and that global_size is no larger than the kernel expects."
    inside = 0 <= offset <= layout.size - size
    for resident in step.tile.residents if step.tile and inside else ():
        if isinstance(argument, request.Region) and resident.slot == argument.slot:
            advice = _beyond_tile(resident, layout, offset, access) + _spread(layout, step.geometry)
    return Error(Reason.OUT_OF_BOUNDS, f"{message}\n{advice}", **details)


def _beyond_tile(
    resident: plan.Resident, layout: request.Layout, offset: int, access: object
) -> str:
    width = layout.size // layout.shape[0]
    row, (low, high) = offset // width, (end // width for end in resident.writable)
    where = f"That is in row {row:,}, and the work-item's tile has rows {low:,} to {high - 1:,}."
    if access == "write":
        return f"{where} A work-item may write only its own rows of a tiled array."
    needed = max(low - row, row - high + 1, 1)
    return f"{where} Give it halo={needed} or more, or do not tile it."


def _spread(layout: request.Layout, geometry: plan.Geometry) -> str:
    """Where a work-item has other than one row, the range may be what is wrong."""
    rows, axis = layout.shape[0], geometry.dimensions - 1
    items = geometry.global_size[axis]
    if 0 <= items - rows < geometry.local_size[axis]:
        return ""
    return (
        f"\nCheck the range too: all {counted(rows, 'row')} were spread evenly over the "
        f"{counted(items, 'work-item')} of its slowest dimension."
    )
