"""SPIR-V and PTX: readers, signatures and rewriting passes. Pure: bytes in, bytes out."""

from __future__ import annotations

import importlib
from collections.abc import Collection
from typing import Protocol, cast

from kernqd.protocol.hardware import Form
from kernqd.protocol.pausing import Frame
from kernqd.protocol.signature import Signature


class UntranslatableError(Exception):
    """A pass met something that it cannot rewrite with certainty. The text names that thing."""


class Passes(Protocol):
    """What the package of each form offers. Malformed code raises `COMPILE_FAILED`."""

    def signatures(self, code: bytes) -> list[Signature]:
        """Describe every kernel, as far as the code alone tells."""

    def has_state(self, code: bytes) -> bool:
        """Tell whether the program has global variables that outlive a launch and can change."""

    def undefined_names(self, code: bytes) -> list[str]:
        """Name what the code leaves for the driver to define."""

    def isolate(self, code: bytes, symbols: Collection[str]) -> bytes:
        """Keep only these kernels and what they reach."""

    def make_sliceable(self, code: bytes, stoppable: bool = True) -> bytes:
        """Rewrite every kernel so that any box of its work-groups can be launched alone.

        In such a slice the kernel and its helpers see the ids and sizes of the whole launch.
        If `stoppable`, a group that starts too late does nothing but leave a mark. A kernel that
        uses no group feature ignores work-items beyond the global size. One slice that covers the
        whole launch behaves exactly like the original. Raises `UntranslatableError`.
        """

    def make_pausable(self, code: bytes) -> tuple[bytes, dict[str, Frame | str]]:
        """Rewrite sliceable kernels to pause in their loops: see `kernqd.protocol.pausing`.

        Each symbol gets a `Frame`, or else its kernel is left as it was. Then it gets the reason,
        as a clause, which is empty if no loop needs a check.
        """

    def make_virtual(self, code: bytes) -> bytes:
        """Rewrite every kernel so that it reaches buffers through a table, its new last parameter.

        Each access is checked, and one that strays is recorded and not carried out: see
        `kernqd.protocol.addresses`. This comes before `make_sliceable`.
        Raises `UntranslatableError`.
        """


def passes_for(form: Form) -> Passes:
    return cast(Passes, importlib.import_module(f"{__name__}.{form}"))
