"""Words for a job whose worker died under it."""

from __future__ import annotations

from kernq.errors import Error, Reason
from kernqd.ir.signature import Signature
from kernqd.planning.plan import Geometry

_LOSS = "Your worker was replaced, so your buffers on this device are lost."


def explain(error: Error, kernel: Signature, geometry: Geometry) -> Error:
    """Name the kernel and the next step in a `WATCHDOG` or a `KERNEL_FAULT`."""
    if error.reason is Reason.WATCHDOG:
        lines = _watchdog(kernel, geometry, error.details.get("seconds", 0))
    elif error.reason is Reason.KERNEL_FAULT:
        lines = [
            f"Kernel '{kernel.name}' failed. {error.message}",
            "Check its indices against the sizes of the arrays and of the launch, and that it "
            "follows no pointer that was made on the host.",
        ]
    else:
        return error
    details = error.details | {"kernel": kernel.name}
    return Error(error.reason, "\n".join([*lines, _LOSS]), **details)


def _watchdog(kernel: Signature, geometry: Geometry, seconds: object) -> list[str]:
    piece = "The launch" if geometry.whole else "One work-group"
    lines = [
        f"{piece} of kernel '{kernel.name}' ran for more than {seconds} s, and was killed.",
        "Look for an endless loop, or a divergent barrier: one that only some of a group's "
        "work-items reach.",
    ]
    if geometry.whole:
        lines.append("If it is just long, let it be split, or cut it into several launches.")
    else:
        lines.append(
            "If it is just long, spread the work over more groups: kernq can split a launch "
            "only between groups. If its groups wait for each other, pass split=False."
        )
    return lines
