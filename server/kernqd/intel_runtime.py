"""Finds the files of Intel's OpenCL runtime, wherever its wheel was installed."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import re
from importlib import metadata
from pathlib import Path

from kernq.errors import Error, Reason

_DISTRIBUTION = "intel-opencl-rt"
_CPU_DRIVER = "libintelocl.so"
# The wheel's OpenCL loader cannot find these, unless Level Zero's adapter has loaded them.
_LOADERS_NEEDS = ("libintlc.so.5", "libsvml.so", "libirng.so", "libimf.so")

_FAULTY_OPTIMISATIONS = (
    # It makes two loops of one that tests an unchanging condition. Where that differs between
    # work-items, the vectoriser can then lose the values that the loop carries. A loop that can
    # pause has a second way out, which makes that far likelier.
    "-unswitch-threshold",
    # It computes a value again after a barrier, instead of keeping it. In a kernel with many
    # barriers it uses freed memory, so the same build may work, crash, or give wrong code.
    "-sycl-barrier-copy-instruction-threshold",
)

_TBB_WITH_LEAVE_POLICY = 12200
_TBB_CREATE_CONTROL = "_ZN3tbb6detail2r16createERNS0_2d114global_controlE"
# A tbb::global_control(leave_policy, fast), which holds for as long as it exists.
_FAST_LEAVE = (ctypes.c_size_t * 3)(1, 0, 4)


@functools.cache
def lib_folder() -> Path | None:
    """Return the folder of the runtime's libraries, which lies outside `site-packages`."""
    try:
        files = metadata.files(_DISTRIBUTION) or []
    except metadata.PackageNotFoundError:
        return None
    drivers = (Path(str(file.locate())) for file in files if file.name == _CPU_DRIVER)
    return next((driver.parent.resolve() for driver in drivers if driver.is_file()), None)


@functools.cache
def version() -> str:
    """Return the runtime's version, or raise `UNSUPPORTED` if it is not installed."""
    _required_folder()
    return metadata.version(_DISTRIBUTION)


def library(name: str) -> Path:
    return _required_folder() / name


def register_cpu_driver() -> None:
    """Show the CPU device to OpenCL, before its first use in this process.

    The wheel's own `.icd` file holds a wrong path. The loader takes the drivers in this variable
    as well as the system's, so none is hidden.
    """
    if folder := lib_folder():
        for name in _LOADERS_NEEDS:
            ctypes.CDLL(str(folder / name))
        drivers = [*os.environ.get("OCL_ICD_FILENAMES", "").split(":"), str(folder / _CPU_DRIVER)]
        os.environ["OCL_ICD_FILENAMES"] = ":".join(dict.fromkeys(filter(None, drivers)))


def avoid_faulty_optimisations() -> None:
    """Turn off those of the CPU's driver, before its first use. The admin's own values stand."""
    given = os.environ.get(name := "CL_CONFIG_LLVM_OPTIONS", "")
    ours = [f"{option}=0" for option in _FAULTY_OPTIMISATIONS if option not in given]
    os.environ[name] = " ".join([given, *ours]).strip()


def build_settings() -> str:
    """Digest the processor's instructions and the settings of its driver, wherever they are set."""
    flags = re.findall(r"^flags.*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)[:1]
    variables = sorted(item for item in os.environ.items() if item[0].startswith("CL_CONFIG_"))
    files = folder.glob("cl.cfg") if (folder := lib_folder()) else ()
    settings = flags, variables, [file.read_bytes() for file in files]
    return hashlib.sha256(repr(settings).encode()).hexdigest()


def keep_threads_from_spinning() -> None:
    """Have the CPU device's threads sleep when a launch ends. Call it before the device is used.

    Otherwise they spin for a millisecond, on the cores that daemon and client need just then.
    """
    if (folder := lib_folder()) and (path := folder / "libtbb.so.12").exists():
        tbb = ctypes.CDLL(str(path))
        if tbb.TBB_runtime_interface_version() >= _TBB_WITH_LEAVE_POLICY:
            tbb[_TBB_CREATE_CONTROL](_FAST_LEAVE)


def _required_folder() -> Path:
    if folder := lib_folder():
        return folder
    raise Error(
        Reason.UNSUPPORTED,
        f"The daemon's environment lacks {_DISTRIBUTION}. Install kernq[sycl] there.",
    )
