"""The steps into the sandbox. None can be undone, and each raises `OSError` if it fails."""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
from pathlib import Path

from kernqd.sandbox import calls, landlock, paths, seccomp
from kernqd.sandbox.confinement import Confinement
from kernqd.sandbox.syscalls import syscall

_PR_SET_NO_NEW_PRIVS = 38
_CLONE_NEWUSER, _CLONE_NEWNET = 0x1000_0000, 0x4000_0000
_CAPABILITY_VERSION_3 = 0x20080522

_RLIMITS = {
    resource.RLIMIT_CORE: 0,
    resource.RLIMIT_NOFILE: 4096,
    resource.RLIMIT_NICE: 0,
    resource.RLIMIT_RTPRIO: 0,
    # Queued signals are counted by uid, so a child could use up the daemon's too.
    resource.RLIMIT_SIGPENDING: 1024,
}


def enter(confinement: Confinement, cgroup: str = "") -> None:
    """Confine this process, with its working folder as its scratch folder."""
    if len(list(Path("/proc/self/task").iterdir())) > 1:
        raise OSError("a thread has started already, and it would stay outside")
    abi = landlock.abi()
    if cgroup:
        Path(cgroup, "cgroup.procs").write_text("0")
    with contextlib.suppress(OSError):  # A wish: when the host runs out, children go first.
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.umask(0o077)
    if "cuda" in confinement.backends:
        _leave_the_network()

    syscall("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    landlock.restrict(paths.grants(confinement, scratch=Path.cwd()), abi)
    for kind, most in _RLIMITS.items():
        hard = resource.getrlimit(kind)[1]
        limit = most if hard == resource.RLIM_INFINITY else min(most, hard)
        resource.setrlimit(kind, (limit, limit))
    _drop_capabilities()
    seccomp.install(calls.rules(confinement, os.getpid(), abi >= landlock.SCOPED_SINCE))


def _leave_the_network() -> None:
    """Where the host allows it, keep this child from taking the socket names that others need."""
    for flags in (_CLONE_NEWNET, _CLONE_NEWUSER | _CLONE_NEWNET):
        with contextlib.suppress(OSError):
            syscall("unshare", flags)
            return


def _drop_capabilities() -> None:
    """With no_new_privs set, not even root gets them back by running a program."""
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    syscall("capset", header, (ctypes.c_uint32 * 6)())
