"""Landlock: which files a process may open. It also bars tracing or reading other processes."""

from __future__ import annotations

import enum
import os
import stat
import struct
from collections.abc import Iterable
from pathlib import Path

from kernqd.sandbox.syscalls import syscall

SCOPED_SINCE = 6
"""From this version of the ABI, signals and abstract sockets stop at the sandbox's edge."""

_ASK_VERSION = 1
_PATH_BENEATH = 1
_TCP_SINCE = 4
_BOTH = 0b11  # TCP has two rights, bind and connect, and there are two scopes


class Access(enum.IntFlag):
    EXECUTE = 1 << 0
    WRITE_FILE = 1 << 1
    READ_FILE = 1 << 2
    READ_DIR = 1 << 3
    REMOVE_DIR = 1 << 4
    REMOVE_FILE = 1 << 5
    MAKE_DIR = 1 << 7
    MAKE_REG = 1 << 8
    MAKE_SYM = 1 << 12
    REFER = 1 << 13
    TRUNCATE = 1 << 14
    IOCTL_DEV = 1 << 15


Grant = tuple[Path, Access]

_RIGHTS_BY_ABI = {1: 13, 2: 14, 3: 15, 4: 15, 5: 16}
_FILE_RIGHTS = (
    Access.EXECUTE | Access.WRITE_FILE | Access.READ_FILE | Access.TRUNCATE | Access.IOCTL_DEV
)


def abi() -> int:
    try:
        return syscall("landlock_create_ruleset", None, 0, _ASK_VERSION)
    except OSError as error:
        raise OSError(
            f"Landlock is not available ({error}). It needs Linux 5.13 or later with `landlock` "
            "in the `lsm=` boot parameter, and a container must allow its system calls."
        ) from None


def restrict(grants: Iterable[Grant], abi: int) -> None:
    """Deny all that this `abi` can deny, except `grants`. Paths that are absent are left out."""
    handled = (1 << _RIGHTS_BY_ABI[min(abi, max(_RIGHTS_BY_ABI))]) - 1
    attributes = struct.pack(
        "=QQQ", handled, _BOTH * (abi >= _TCP_SINCE), _BOTH * (abi >= SCOPED_SINCE)
    )
    ruleset = syscall("landlock_create_ruleset", attributes, len(attributes), 0)
    try:
        for path, access in grants:
            _allow(ruleset, path, access & handled)
        syscall("landlock_restrict_self", ruleset, 0)
    finally:
        os.close(ruleset)


def _allow(ruleset: int, path: Path, access: int) -> None:
    try:
        descriptor = os.open(path, os.O_PATH)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return
    if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
        access &= _FILE_RIGHTS
    if access:
        rule = struct.pack("=Qi", access, descriptor)
        syscall("landlock_add_rule", ruleset, _PATH_BENEATH, rule, 0)
    # A rule belongs to an inode, and /proc makes a new one for a name that nobody holds open.
    if not path.is_relative_to("/proc"):
        os.close(descriptor)
