"""Installed outside the checkout, from a wheel and from a git URL."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import programs
from tests.support.daemon import ROOT, kernqd

UV = Path(sys.executable).with_name("uv")

pytestmark = [
    pytest.mark.skipif(not (UV.exists() and shutil.which("git")), reason="needs uv and git"),
    pytest.mark.timeout(600),
]


def run(*command, cwd, check=True):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def test_the_base_install_is_light_and_the_extra_runs_the_demo(tmp_path, backend, new_daemon):
    source, bin = tmp_path / "source", tmp_path / "env/bin"
    for name in ("client", "server"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        run(*git, *words, cwd=source)
    run(UV, "build", "--wheel", "--python", sys.executable, "--out-dir", tmp_path, cwd=source)
    (wheel,) = tmp_path.glob("*.whl")
    run(UV, "venv", "--python", sys.executable, "env", cwd=tmp_path)

    def install(requirement):
        options = ["--python", bin / "python", "--constraint", ROOT / "requirements/dev.txt"]
        run(
            UV,
            "pip",
            "install",
            *options,
            "--reinstall-package",
            "kernq",
            requirement,
            cwd=tmp_path,
        )

    install(wheel)
    listed = run(UV, "pip", "list", "--python", bin / "python", "--format", "json", cwd=tmp_path)
    names = {package["name"] for package in json.loads(listed.stdout)}
    assert "grpcio" in names
    assert not [name for name in names if name.startswith(("dpctl", "intel", "cuda", "nvidia"))]
    assert "kernq[sycl]" in run(bin / "kernq", "demo", cwd=tmp_path, check=False).stderr

    kernqd("certificate", "localhost", "--out", tmp_path)
    trust = tmp_path / "kernqd.crt"
    daemon = new_daemon(backend, tls_certificate=trust, tls_key=tmp_path / "kernqd.key").start()
    token = daemon.user("add", "ada")
    login = ["env", f"KERNQ_TOKEN={token}", f"KERNQ_CERTIFICATE={trust}", "PYOPENCL_NO_CACHE=1"]
    execute, program = (
        [*login, bin / "kernq", "exec"],
        programs.python("opencl_calls.py", "buffers"),
    )
    assert run(*execute, "--address", daemon.tcp, *program, cwd=tmp_path).stdout == "right\n"

    for origin in (wheel.as_uri(), f"git+{source.as_uri()}"):
        install(f"kernq[{backend}] @ {origin}")
        run(
            bin / "kernq",
            "demo",
            "--seconds",
            "0.3",
            "--cache-dir",
            tmp_path / "cache",
            cwd=tmp_path,
        )
        picture = tmp_path / "kernq-demo.png"
        assert picture.read_bytes().startswith(b"\x89PNG")
        picture.unlink()
        assert run(*execute, "--address", daemon.tcp, *program, cwd=tmp_path).stdout == "right\n"
        if backend == "sycl":
            private = ["env", f"XDG_CACHE_HOME={tmp_path}", bin / "kernq", "exec", "--local"]
            assert run(*private, *program, cwd=tmp_path).stdout == "right\n"
    run(
        bin / "python",
        "-c",
        "from kernqd import toolchains; toolchains.identity('python')",
        cwd=tmp_path,
    )
