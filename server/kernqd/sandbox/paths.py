"""Which files a child may use: the runtime, its device, and its scratch folder.

`/proc/self` is resolved once, so a process that a child starts cannot read its own entries there,
and cannot use CUDA.
"""

from __future__ import annotations

import glob
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from kernqd import toolchains
from kernqd.sandbox.confinement import Confinement
from kernqd.sandbox.environment import own_packages
from kernqd.sandbox.landlock import Access, Grant

_READ = Access.READ_FILE | Access.READ_DIR
_RUN = _READ | Access.EXECUTE
_WRITE = _READ | Access.WRITE_FILE | Access.TRUNCATE
_DRIVE = _WRITE | Access.IOCTL_DEV
_MAKE = Access.MAKE_DIR | Access.MAKE_REG | Access.MAKE_SYM
_OWN = _WRITE | _MAKE | Access.REFER | Access.REMOVE_DIR | Access.REMOVE_FILE

# Never a whole prefix: checkouts and secrets live in places like /usr/src and /usr/local/etc.
_PREFIX_PARTS = "bin sbin lib lib64 libexec include share targets nvvm etc/OpenCL pyvenv.cfg"

_EVERY_CHILD = {
    _READ: """
        /etc/ld.so.cache /etc/localtime /dev/random /dev/urandom
        /proc/cpuinfo /proc/meminfo /proc/stat /proc/filesystems
        /proc/sys/vm/overcommit_memory /proc/sys/vm/mmap_min_addr /proc/sys/vm/nr_hugepages
        /proc/self/auxv /proc/self/cgroup /proc/self/cmdline /proc/self/cpuset /proc/self/fd
        /proc/self/maps /proc/self/mounts /proc/self/stat /proc/self/statm /proc/self/status
        /sys/devices/system/cpu /sys/devices/system/node /sys/devices/system/memory
        /sys/kernel/mm/hugepages /sys/kernel/mm/transparent_hugepage
        /sys/fs/cgroup/cpu.max /sys/fs/cgroup/cpu/cpu.cfs_*_us
        /sys/fs/cgroup/cpuset.*.effective /sys/fs/cgroup/cpuset/cpuset.*
    """,
    Access.READ_DIR: "/proc/self/task",
    _WRITE: "/dev/null /dev/zero",
}

# A driver numbers the devices that it can open, so a child sees all those of its back end.
# Under WSL2, /dev/dxg stands for every GPU.
_BACKENDS = {
    "cuda": {
        _RUN: "/usr/local/cuda* /usr/local/nvidia",
        _READ: """
            /proc/driver/nvidia /proc/devices
            /sys/module/nvidia* /sys/bus/pci/drivers/nvidia/*:*
        """,
        _WRITE: "/proc/self/task",  # The driver gives up if it cannot name its threads.
        _DRIVE: "/dev/nvidiactl /dev/nvidia-uvm /dev/nvidia[0-9]* /dev/dxg",
    },
    "sycl": {
        _READ: "/sys/class/drm /sys/bus/pci/drivers/i915/*:* /sys/bus/pci/drivers/xe/*:*",
        Access.READ_DIR: "/dev/dri",
        _DRIVE: "/dev/dri/renderD* /dev/dxg",
    },
}

# Each of these names folders of the runtime, with colons between.
_PATH_VARIABLES = ("LD_LIBRARY_PATH", "OCL_ICD_VENDORS", "CUDA_HOME", "CUDA_PATH")


def grants(confinement: Confinement, scratch: Path) -> Iterator[Grant]:
    # The scratch folder's neighbours are other children's.
    hidden = {_real(path) for path in (*confinement.hidden, str(scratch.parent))}
    for path, access in _wanted(confinement):
        yield from ((part, access) for part in _around(_real(path), hidden))
    yield scratch, _OWN


def _wanted(confinement: Confinement) -> Iterator[tuple[str | Path, Access]]:
    for table in (_EVERY_CHILD, *(_BACKENDS[backend] for backend in confinement.backends)):
        for access, patterns in table.items():
            for pattern in patterns.split():
                yield from ((path, access) for path in glob.iglob(pattern))  # noqa: PTH207
    if "cuda" in confinement.backends:
        yield from ((node, Access.READ_FILE) for node in mig_nodes())
    yield from ((path, _RUN) for path in (*_libraries(), *map(Path, confinement.readable)))
    yield from _packages()
    if confinement.may_spawn:
        yield from ((path, _RUN) for path in _toolchains())


def mig_nodes(root: Path = Path("/")) -> Iterator[Path]:
    """The nodes that admit to MIG instances. Others in their folder would reconfigure the GPU."""
    for line in _lines(root / "proc/driver/nvidia/capabilities", "gpu*/mig/gi*/**/access"):
        if minor := re.fullmatch(r"DeviceFileMinor: (\d+)", line):
            yield root / f"dev/nvidia-caps/nvidia-cap{minor[1]}"


def _libraries() -> Iterator[Path]:
    for prefix in {"/", "/usr", "/usr/local", sys.prefix, sys.base_prefix}:
        yield from _parts(prefix)
    yield Path(sys.executable)
    named = [entry for name in _PATH_VARIABLES for entry in os.environ.get(name, "").split(":")]
    drivers = os.environ.get("OCL_ICD_FILENAMES", "").split(":")
    drivers += _lines("/etc/OpenCL/vendors", "*.icd")
    named += [str(Path(driver).parent) for driver in drivers]
    named += _lines("/etc/ld.so.conf.d", "*.conf")
    yield from (Path(entry) for entry in named if entry.startswith("/"))


def _toolchains() -> Iterator[Path]:
    yield (folder := toolchains.default_folder())
    for root in toolchains.installed(folder):
        yield from _parts(toolchains.borrowed_prefix(root))


def _parts(prefix: str | Path) -> Iterator[Path]:
    return (Path(prefix, part) for part in _PREFIX_PARTS.split())


def _packages() -> Iterator[Grant]:
    """A folder on Python's path that holds no installed package may be somebody's checkout."""
    for entry in map(Path, sys.path):
        if any(entry.glob("*.dist-info")):
            yield entry, _RUN
    for folder in own_packages():
        yield folder, _RUN
        yield folder.parent, Access.READ_DIR  # Python lists it to find the package.


def _around(path: Path, hidden: set[Path]) -> Iterator[Path]:
    """Cover all of `path` but the hidden paths in it: Landlock can grant, but not take away."""
    if path in hidden:
        return
    if not any(secret.is_relative_to(path) for secret in hidden):
        yield path
    elif os.access(path, os.R_OK) and path.is_dir():
        for entry in path.iterdir():
            if not entry.is_symlink():  # A link's target is judged by where it lies.
                yield from _around(entry, hidden)


def _lines(folder: str | Path, pattern: str) -> list[str]:
    files = (file for file in Path(folder).glob(pattern) if os.access(file, os.R_OK))
    return [line.strip() for file in files for line in file.read_text().splitlines()]


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))
