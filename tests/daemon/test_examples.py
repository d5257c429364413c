"""The examples, as they are shipped. Each checks its own result against NumPy."""

import runpy
import subprocess
import sys

import pytest

import kernq
from tests.support.daemon import ROOT, environment

EXAMPLES = ROOT / "examples"
SCRIPTS = sorted(path.name for path in EXAMPLES.glob("*.py") if path.stem != "common")
SPAWNING = (
    "zarr_blur.py"  # Dask's workers import the main module, so it needs a process of its own.
)


@pytest.fixture
def examples(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("common", None)


@pytest.mark.parametrize("script", [script for script in SCRIPTS if script != SPAWNING])
def test_example(script, examples, daemon, gpu, monkeypatch, capsys, tmp_path):
    if why := gpu.devices()[0].missing_languages.get(script.partition("_")[0]):
        pytest.skip(why)
    monkeypatch.setenv("KERNQ_ADDRESS", daemon.address)
    monkeypatch.setattr(sys, "argv", [script, "8"])  # Few rays, for the path tracer.
    runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    said = capsys.readouterr().out
    assert said.endswith("matches NumPy's.\n")
    assert "private" not in said
    assert (tmp_path / "spheres.png").exists() == (script == "path_tracer.py")


def test_from_zarr_to_zarr_with_a_progress_bar(daemon, tmp_path):
    for package in ("dask", "zarr"):
        pytest.importorskip(package, reason=f"needs {package}")
    command = [sys.executable, EXAMPLES / SPAWNING, daemon.address, daemon.tcp]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert done.stdout.endswith("matches NumPy's.\n"), done.stderr
    assert "100% Completed" in done.stdout
    assert (tmp_path / "blurred.zarr").is_dir()


def test_without_a_daemon_they_start_their_own(examples, monkeypatch, tmp_path):
    monkeypatch.setenv("KERNQ_ADDRESS", f"unix:{tmp_path}/none")
    monkeypatch.setattr(kernq, "local", lambda: "private")
    assert runpy.run_path(str(EXAMPLES / "common.py"))["connect"]() == "private"


@pytest.mark.parametrize(
    "name", ["lu", "bfs", "heat", "blur", "nbody", "path_tracer", "conjugate_gradients"]
)
def test_the_portable_kernels_are_cuda_too(name):
    pytest.importorskip("cuda.bindings", reason="kernq[cuda] is not installed")
    from tests.support import nvrtc

    text = (EXAMPLES / "kernels" / f"{name}.cl").read_text()
    header = (EXAMPLES / "kernels" / "portable.h").read_text()
    found = nvrtc.kernels(
        text, headers={"portable.h": header}, defines={"BOUNCES": "2", "GROUP": "256"}
    )
    assert len(found) == text.count("__kernel")
    assert all(parameter.name for kernel in found.values() for parameter in kernel.parameters)


def test_the_readme_lists_them_all():
    readme = (EXAMPLES / "README.md").read_text()
    assert [script for script in SCRIPTS if f"]({script})" not in readme] == []
