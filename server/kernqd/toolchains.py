"""Compilers that cannot share the daemon's environment, each installed in one of its own."""

from __future__ import annotations

import fcntl
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from kernq.errors import Error, Reason

NAMES = ("python",)
VARIABLE = "KERNQ_TOOLCHAINS"

Progress = Callable[[str], None]
"""Takes a line for people: a step that begins, or what the installer has just said."""

_PYTHON = "3.11"  # numba-dpex has wheels for nothing later
_IMPORTS = {"python": "numba_dpex"}
_FETCHED = "interpreters"
_KEPT_LINES = 15


def default_folder() -> Path:
    return Path(os.environ.get(VARIABLE) or Path.home() / ".cache/kernq/toolchains")


def identity(name: str) -> str:
    """Name the exact set of packages. Other pins go to another folder, and to other cache keys."""
    return f"{name}-{hashlib.sha256(_pins(name).read_bytes()).hexdigest()[:12]}"


def locate(name: str, folder: Path) -> Path | None:
    """Return the root of the toolchain's environment, or None unless it is there and whole."""
    root = folder.absolute() / identity(name)
    return root if interpreter(root).exists() else None


def interpreter(root: Path) -> Path:
    return root / "bin/python"


def installed(folder: Path) -> list[Path]:
    """Return the root of each toolchain that is there."""
    return [root for name in NAMES if (root := locate(name, folder))]


def borrowed_prefix(root: Path) -> Path:
    """An environment has no Python of its own: return where the one that it uses is installed."""
    return interpreter(root).resolve().parents[1]


def environment(root: Path) -> dict[str, str]:
    """Return the variables for the toolchain's interpreter. With them it finds no SYCL device."""
    return {
        **{name: os.environ[name] for name in ("PATH", "HOME", "TMPDIR") if name in os.environ},
        "LD_LIBRARY_PATH": str(root / "lib"),
        "OCL_ICD_VENDORS": str(root / "no-drivers"),
        "ONEAPI_DEVICE_SELECTOR": "opencl:cpu",
        "PYTHONUTF8": "1",
    }


def install(name: str, folder: Path, on_progress: Progress = lambda line: None) -> Path:
    """Install the toolchain unless it is there, and return its root. Raises `UNAVAILABLE`."""
    if root := locate(name, folder):
        return root
    root = folder.absolute() / identity(name)
    draft = root.with_suffix(".partial")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with root.with_suffix(".lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                on_progress("Waiting for another installation to end")
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not locate(name, folder):
                # Either can be left over: from a killed installer, or from a Python now gone.
                for stale in (draft, root):
                    shutil.rmtree(stale, ignore_errors=True)
                try:
                    _build(name, draft, on_progress)
                    draft.rename(root)
                finally:
                    shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        raise Error(
            Reason.UNAVAILABLE, f"The {name} toolchain cannot be installed in {folder}: {error}."
        ) from error
    return root


def _pins(name: str) -> Path:
    if name not in NAMES:
        raise Error(
            Reason.INVALID_ARGUMENT, f"There is no toolchain {name!r}. Use: {', '.join(NAMES)}."
        )
    return Path(__file__).with_name(f"{name}-toolchain.txt")


def _build(name: str, root: Path, on_progress: Progress) -> None:
    python, base = interpreter(root), _base_interpreter()
    packages = ["install", "--no-deps", "--only-binary", ":all:", "-r", str(_pins(name))]
    variables = {**os.environ, "UV_PYTHON_INSTALL_DIR": str(root.with_name(_FETCHED))}
    create: list[str | Path]
    fill: list[str | Path]
    if uv := _uv():
        create = [*uv, "venv", "--no-project", "--python", base or _PYTHON, root]
        fill = [*uv, "pip", *packages, "--python", python]
    elif base:
        create = [base, "-m", "venv", root]
        fill = [python, "-I", "-m", "pip", *packages, "--no-compile", "--progress-bar", "off"]
    else:
        raise Error(
            Reason.UNAVAILABLE,
            f"The {name} toolchain needs Python {_PYTHON}, and there is no python{_PYTHON} on "
            "PATH. Install it, or `pip install uv`, which fetches one.",
        )
    # The sandbox cannot write bytecode, and without it every import takes several times as long.
    precompile = ["-I", "-m", "compileall", "-qq", "-j0", "-x", "/tests/|/pip/", f"{root}/lib"]
    check = ["-I", "-c", f"import logging; logging.disable(); import {_IMPORTS[name]}"]
    _step(f"Making a Python {_PYTHON} environment", create, variables, on_progress)
    _step("Installing packages (2.7 GB on disk)", fill, variables, on_progress)
    _step("Compiling bytecode", [python, *precompile], variables, on_progress)
    _step("Checking the installation", [python, *check], environment(root), on_progress)


def _uv() -> list[str]:
    if importlib.util.find_spec("uv"):
        return [sys.executable, "-m", "uv"]
    return [found] if (found := shutil.which("uv")) else []


def _base_interpreter() -> str | None:
    if sys.version.startswith(f"{_PYTHON}."):
        return sys.executable
    found = shutil.which(f"python{_PYTHON}")
    # A version manager's shim is on PATH whether or not it works here.
    works = found and subprocess.run([found, "-c", ""], capture_output=True).returncode == 0
    return found if works else None


def _step(
    title: str, command: Sequence[str | Path], variables: Mapping[str, str], on_progress: Progress
) -> None:
    on_progress(title)
    said: deque[str] = deque(maxlen=_KEPT_LINES)
    with subprocess.Popen(
        command,
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as process:
        for line in filter(None, map(str.strip, process.stdout or ())):
            said.append(line)
            on_progress(f"{title}: {line}")
    if process.returncode:
        summary = f"The toolchain was not installed. This step failed: {title.lower()}."
        raise Error(Reason.UNAVAILABLE, "\n".join([summary, *said]))
