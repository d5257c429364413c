"""A private daemon, for one machine and one user."""

from __future__ import annotations

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from kernq._client import Client
from kernq.errors import Error, Reason
from kernq.session.config import USE_ANOTHER_HOST, Target, can_host_daemon
from kernq.session.link import check_not_forked

_STOP_SECONDS = 20.0
_DEFAULTS = {"sandbox": "optional", "drain_seconds": 0, "buffer_seconds": 1e9}


def local(*, device: str | None = None, shared_memory: bool = True, **settings: Any) -> Client:
    """Start a daemon that lives as long as the client. The keywords are the daemon's settings.

    Its state is temporary, but it shares the user's JIT cache unless `cache_dir` says otherwise.
    """
    if not can_host_daemon():
        raise Error(Reason.UNSUPPORTED, f"A private daemon needs Linux.\n{USE_ANOTHER_HOST}")
    check_not_forked()
    daemon = _Daemon(settings)
    try:
        target = Target(daemon.wait_until_ready())
        return Client(target, device, shared_memory, daemon.stop, daemon.prepare_for)
    except BaseException:
        daemon.stop()
        raise


class _Daemon:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._owner = os.getpid()
        self._folder = folder = Path(tempfile.mkdtemp(prefix="kernq-"))
        own = {"listen": f"unix:{folder}/socket", "state_dir": folder / "state"}
        given = {name: value for name, value in settings.items() if value is not None}
        self._settings = own | _DEFAULTS | given
        self._prepared: set[str] = set()
        self._lifeline, theirs = socket.socketpair()
        with theirs, (folder / "log").open("wb") as log:
            self._process = subprocess.Popen(
                _command("serve", "--lifeline", str(theirs.fileno())),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                env=_environment(),
                start_new_session=True,  # Ctrl-C is for the job, and not for the daemon.
            )

    def wait_until_ready(self) -> str:
        try:
            self._lifeline.sendall(json.dumps(self._settings, default=str).encode() + b"\n")
            with self._lifeline.makefile("rb") as lines:
                news = json.loads(lines.readline())
        except (OSError, ValueError):
            self._process.wait()
            log = (self._folder / "log").read_text(errors="replace").strip()
            raise Error(Reason.UNAVAILABLE, f"The daemon did not start.\n{log[-2000:]}") from None
        if "reason" in news:
            raise Error(news["reason"], news["message"])
        return str(news["listen"][0])

    def prepare_for(self, language: str) -> None:
        """Install the Python toolchain on first use. That is quick if it is there."""
        if language == "python" and language not in self._prepared:
            folder = self._settings.get("toolchain_dir")
            flags = ["--toolchain-dir", str(folder)] if folder else []
            command = _command("toolchain", "install", language, *flags)
            # If it fails, it has said why, and the daemon will refuse the language.
            if subprocess.run(command, env=_environment(), check=False).returncode == 0:
                self._prepared.add(language)

    def stop(self) -> None:
        if os.getpid() != self._owner:
            return
        with self._lifeline:
            self._process.terminate()
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)


def _command(*arguments: str) -> list[str]:
    return [sys.executable, "-P", "-m", "kernqd", *arguments]


def _environment() -> dict[str, str]:
    """In a checkout that is not installed, the daemon's package lies beside this one's."""
    client = Path(__file__).parents[1]
    if not (client.with_name("server") / "kernqd").is_dir():
        return dict(os.environ)
    paths = [str(client), str(client.with_name("server")), os.environ.get("PYTHONPATH", "")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
