"""Runs the programs in tests/programs under `kernq exec`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import prebuilt
from tests.support.daemon import ROOT, environment

FOLDER = ROOT / "tests/programs"


def python(script, *arguments):
    return [sys.executable, FOLDER / script, *arguments]


def start(daemon, command, *options, **variables):
    # PyOpenCL's own cache would change each source, so that no other could be used.
    own = {"KERNQ_ADDRESS": daemon.address, "PYOPENCL_NO_CACHE": "1"}
    return subprocess.Popen(
        list(map(str, [sys.executable, "-m", "kernq", "exec", *options, "--", *command])),
        env=environment(**own | variables),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finish(process, code=0):
    """Return its output and its messages."""
    try:
        out, err = process.communicate(timeout=170)
    finally:
        process.terminate()
    assert process.returncode == code, out + err
    return out, err


def run(daemon, command, *options, code=0, **variables):
    return finish(start(daemon, command, *options, **variables), code)


def find_icpx():
    found = shutil.which("icpx", path=f"{ROOT}/.venv/icpx/bin{os.pathsep}{os.environ['PATH']}")
    return found and Path(found)


def compile_sycl(source, binary, *flags):
    """The binary finds its libraries beside itself, or else beside the compiler."""
    icpx = find_icpx()
    libraries = f"-Wl,-rpath,$ORIGIN:{icpx.parents[1]}/lib"
    system = ["--gcc-toolchain=/usr", "--sysroot=/", "-static-intel", libraries]
    binary.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run([icpx, "-fsycl", *system, *flags, source, "-o", binary], check=True)
    return binary


def sycl(name, folder, *flags):
    """Compile one of the programs. A machine without icpx takes it from the prebuilt folder."""
    stored = prebuilt.FOLDER / "programs" / "".join([name, *flags])
    if not find_icpx():
        return stored if stored.exists() else pytest.skip("needs icpx: run .ci/icpx")
    binary = stored if prebuilt.prebuilding() else folder / stored.name
    return compile_sycl(FOLDER / f"{name}.cpp", binary, *flags)
