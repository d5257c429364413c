"""Finds out whether this host can sandbox, by confining a process that then tests its walls."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from kernqd.sandbox.confinement import Confinement, command
from kernqd.sandbox.environment import environment

_SECONDS = 60


def problems(confinement: Confinement | None = None) -> list[str]:
    """Say why children cannot be confined here, or nothing if they can. It waits for a process."""
    try:
        with tempfile.TemporaryDirectory(prefix="kernqd-") as folder:
            scratch, secret = Path(folder, "scratch"), Path(folder, "secret")
            scratch.mkdir()
            secret.touch()
            trial = subprocess.run(
                [*command(__name__, confinement or Confinement()), secret],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                cwd=scratch,
                env=environment(scratch),
                start_new_session=True,
                timeout=_SECONDS,
            )
    except (OSError, subprocess.TimeoutExpired) as error:
        return [f"A trial of the sandbox could not be run: {error}"]
    if trial.returncode:
        said = trial.stderr.strip().splitlines()[-1:]
        return said or [f"A trial of the sandbox ended with status {trial.returncode}."]
    return trial.stdout.splitlines()


def _test_walls(secret: Path) -> None:
    forbidden: dict[str, Callable[[], object]] = {
        "read a file outside it": secret.read_bytes,
        "change a file's mode": lambda: secret.chmod(0o600),
        "make a network socket": socket.socket,
        "signal the daemon": lambda: os.kill(os.getppid(), 0),
    }
    for what, attempt in forbidden.items():
        try:
            attempt()
        except PermissionError:
            continue
        print(f"This kernel accepts the sandbox, but a process in it could still {what}.")


if __name__ == "__main__":
    _test_walls(Path(sys.argv[1]))
