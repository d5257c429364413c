"""Words for the names in a driver's refusal, which are the linker's and not the user's."""

from __future__ import annotations

import re
from collections.abc import Sequence

from kernq.errors import Error
from kernqd.compiler.nvrtc.mangling import demangle
from kernqd.protocol.diagnostics import compile_failed
from kernqd.protocol.signature import Signature

_SYMBOL = re.compile(r"[\w$.]*[\w$]")
_MISSED = re.compile(r"^.*(?:not found|undefined|unresolved|unimplemented).*", re.I | re.M)
_HOST_ONLY = {
    # A container checks its size before it allocates, and a driver may name only that.
    r"operator (new|delete).*|(m|c|re|aligned_)alloc|free|std::__throw_(.*length|bad_alloc).*": (
        "A kernel cannot allocate, so it has no new, malloc, std::vector or std::string. Use an "
        "array of fixed size, or pass a buffer in which each work-item has a part."
    ),
    r"std::(cout|cerr|clog|endl|(basic_)?ostream).*|f?put(s|c|char)|fwrite|fflush|std(out|err)": (
        "A kernel has no streams or files. Print with printf."
    ),
    r"__cxa_\w+|std::__throw_.*|typeinfo .*|std::terminate.*|_?exit|abort": (
        "A kernel cannot throw or exit. Use assert, or write an error code to an array and return."
    ),
}
_OTHERWISE = (
    "Send its body, in the source or in a header. If it is from the host's library, do without: "
    "kernels have only the language's own functions."
)


def undefined(symbols: Sequence[str], log: str) -> Error:
    """Make the `COMPILE_FAILED` for a program that uses what it does not define."""
    names = [demangle(symbol) or symbol for symbol in symbols]
    errors = "".join(f"error: '{name}' is declared but never defined\n" for name in names)
    error = compile_failed(
        errors, f"The program is incomplete. {_host_cure(symbols) or _OTHERWISE}"
    )
    error.details["log"] += log
    return error


def in_users_words(error: Error, imports: Sequence[str], kernels: Sequence[Signature]) -> Error:
    """Restate a failed build. `imports` are the symbols that were left for the driver to define."""
    log = error.details.get("log", "")
    missed = set(_SYMBOL.findall("\n".join(_MISSED.findall(log))))
    mentioned = set(_SYMBOL.findall(error.message))
    if error.details.get("unlinked"):  # Level Zero names nothing, and waits for a library.
        missed = {s for s in imports if not (demangle(s) or s).startswith(("__", "llvm."))}
        mentioned = set(imports)
    if blamed := [s for s in imports if s in missed or (s in mentioned and _host_cure([s]))]:
        return undefined(blamed, log)
    names = {kernel.symbol: kernel.name for kernel in kernels}

    def name_of(symbol: re.Match[str]) -> str:
        return names.get(symbol[0]) or demangle(symbol[0]) or symbol[0]

    return Error(error.reason, _SYMBOL.sub(name_of, error.message), **error.details)


def _host_cure(symbols: Sequence[str]) -> str:
    names = [demangle(symbol) or symbol for symbol in symbols]
    cures = (cure for sign, cure in _HOST_ONLY.items() if any(re.fullmatch(sign, n) for n in names))
    return next(cures, "")
