"""What stderr gets: the daemon's messages, in the terms of an OpenCL or SYCL program."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
import threading

from kernq.errors import Error
from kernq.wire.text import harmless

_MANGLED = re.compile(r"\b_Z\w+")
_SIZES = re.compile(r"\((\d+(?:, \d+){1,2})\)")
_COMMAND_GROUP = re.compile(
    r"\{lambda\([^(){}]*\)#\d+\}::operator\(\)[^(]*\([^()]*\) const::(?=\w)"
)
_TERMS = {
    r"^In (one of )?(command|step)s? \d+( to \d+)? (of the queue|\(of \d+\)): ": "",
    r"(?<=with )checked=True": "kernq exec --checked",
    r"Compile it anew, and ask for that there: gpu\.compile.*": "Run it with kernq exec --checked.",
    r"\btime_limit\b": "--time-limit",
    r", or leave it out and kernq will choose|\sOr leave it out and kernq will choose\.": "",
    r" If you gave a grid, give global_size in its place\.": "",
    r" If its groups wait for each other, pass split=False\.": "",
    r"\blocal_size=": "a work-group size of ",
    r"\blocal_size\b": "the work-group size",
    r"\bglobal_size\b": "the global size",
    r"\nSend the data again\.": "\nRun the program again.",
    r"Your worker was replaced, so your": "The program's",
}
_MOST_SAID = 4096


class Messages:
    """Says each thing once, whichever process of the program it is about."""

    def __init__(self) -> None:
        self._said: set[str] = set()
        self._lock = threading.Lock()

    def error(self, error: Error) -> None:
        self.say(f"{error.reason}: {reworded(error.message)}")

    def note(self, text: str) -> None:
        """A note is the same one whatever its figures, but those in the kernel's name."""
        key = re.sub(r"('[^']*')|[\d,.]+|s\b", lambda match: match[1] or "", text)
        self.say(f"note: {reworded(text)}", key)

    def say(self, text: str, key: str = "") -> None:
        with self._lock:
            if (key or text) in self._said:
                return
            if len(self._said) < _MOST_SAID:
                self._said.add(key or text)
            with contextlib.suppress(OSError):
                os.write(2, f"kernq: {harmless(text)}\n".encode(errors="backslashreplace"))


def reworded(text: str) -> str:
    if "'_ZTS" in text:  # It is a SYCL kernel, and SYCL lists sizes the other way round.
        text = _SIZES.sub(lambda match: f"({', '.join(match[1].split(', ')[::-1])})", text)
    for term, replacement in _TERMS.items():
        text = re.sub(term, replacement, text)
    return _MANGLED.sub(lambda match: demangled(match[0]), text)


@functools.lru_cache(maxsize=256)
def demangled(name: str) -> str:
    """Return a C++ name as it was written, if this machine has the library that can tell."""
    try:
        demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    except OSError:
        return name
    demangle.restype = ctypes.c_void_p
    if not (address := demangle(name.encode(), None, None, None)):
        return name
    text = ctypes.string_at(address).decode(errors="replace")
    ctypes.CDLL(None).free(ctypes.c_void_p(address))
    text = text.removeprefix("typeinfo name for ").replace("sycl::_V1::", "sycl::")
    return _COMMAND_GROUP.sub("", text)
