"""`kernqd doctor`, and a start on hosts where something is broken."""

import subprocess
from importlib.util import find_spec

import numpy as np
import pytest

from kernqd.cli.trials import SOURCE, TRIALS
from kernqd.compiler.ir import ptx
from tests.support import fake_cuda, nvrtc, portable
from tests.support.daemon import environment, kernqd


def doctor(daemon, *flags):
    """Return its exit status, each subject's mark, and all that it said."""
    done = kernqd("doctor", "--config", daemon.config, *flags, check=False)
    rows = [line for line in done.stdout.splitlines() if line.startswith(("ok ", "note", "FAIL"))]
    return done.returncode, {row[5:21].strip(): row[:5].strip() for row in rows}, done.stdout


@pytest.fixture
def children_run(monkeypatch, tmp_path):
    """Have each process of the kind that is named run some code, before its own."""

    def arrange(kind, *lines):
        body = "\n    ".join([f"import sys\nif 'kernqd.{kind}.child' in sys.orig_argv:", *lines])
        (tmp_path / "sitecustomize.py").write_text(body)
        monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{environment()['PYTHONPATH']}")

    return arrange


def test_the_doctor(daemon, tmp_path):
    healthy = kernqd("doctor", "--config", daemon.config)
    assert "ran a test kernel" in healthy.stdout
    (tmp_path / "file").touch()
    flags = ["--state-dir", tmp_path / "file/state", "--listen", "192.0.2.1:1"]
    sick = kernqd("doctor", "--config", daemon.config, *flags, check=False)
    failed = [line.split()[1] for line in sick.stdout.splitlines() if line.startswith("FAIL")]
    assert (sick.returncode, failed) == (1, ["state_dir", "TLS"])


def test_the_full_doctor_passes_every_trial(new_daemon, backend):
    status, marks, said = doctor(new_daemon(backend), "--full")
    expected = dict.fromkeys(TRIALS, "ok") | {"USM": "ok" if find_spec("dpctl") else "note"}
    assert (status, {trial: marks[trial] for trial in TRIALS}) == (0, expected), said


def test_the_full_doctors_kernels_build_for_nvidia_with_every_pass():
    assembler = pytest.importorskip("kernqd.compiler.assemblers.cuda", reason="needs kernq[cuda]")
    made = nvrtc.translate(SOURCE.read_text())
    registers = assembler.build(nvrtc.H100, ptx.make_sliceable(ptx.make_virtual(made.code)))[1]
    assert len(made.kernels) == SOURCE.read_text().count("\nKERNEL ")
    assert all(registers[kernel.symbol] and not kernel.unsplittable for kernel in made.kernels)


def test_the_full_doctor_tells_what_is_broken_from_what_works(new_daemon, children_run):
    pytest.importorskip("dpctl", reason="needs a sycl device")
    children_run(
        "worker",
        "from kernqd.worker.devices import marks",
        "from kernqd.worker.devices.sycl import memory",
        "marks.Marks.set_stop = lambda self, stop: None",
        "fill = memory.HostMover.fill",
        "memory.HostMover.fill = lambda self, at, byte, size: fill(self, at, byte & 7, size)",
    )
    status, marks, said = doctor(new_daemon("sycl"), "--full")
    del marks["slices"]  # They may be too long without the signal, or not.
    failed = [subject for subject, mark in marks.items() if mark == "FAIL"]
    assert (status, failed) == (1, ["copies", "stop signal", "pausing"]), said
    assert "92 of 5,000,001 values are wrong" in said


def test_a_device_with_no_stop_signal_still_slices_and_is_right(new_daemon, children_run):
    """The CPU device stands in for an Intel GPU."""
    pytest.importorskip("dpctl", reason="needs a sycl device")
    children_run(
        "compiler",
        "from msgspec.structs import replace",
        "from kernqd.worker.devices.sycl import discovery",
        "describe = discovery._describe",
        "discovery._describe = lambda *a: replace(describe(*a), stoppable=False)",
    )
    status, marks, said = doctor(new_daemon("sycl"), "--full")
    assert (status, marks.pop("stop signal")) == (0, "note"), said
    assert {marks[trial] for trial in TRIALS.keys() & marks.keys()} == {"ok"}
    assert "cannot end a slice early" in said


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"COMPUTE_CAPABILITY_MAJOR": 7}, "is sm_70, for which nvJitLink"),
        ({"COMPUTE_MODE": 2}, "is in the compute mode that prohibits"),
    ],
)
def test_an_unusable_card_is_left_out_and_explained(new_daemon, attributes, cause):
    pytest.importorskip("dpctl", reason="needs a sycl device")
    daemon = new_daemon("sycl", env=fake_cuda.environment(**attributes))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in fake_cuda.environment(**attributes).items():
            patch.setenv(name, value)
        refused = kernqd("serve", "--config", daemon.config, "--devices", "cuda", check=False)
    assert f"cuda:0: Imitated GPU {cause}" in refused.stderr.split("kernqd: ")[1]
    del daemon.settings["devices"]
    daemon.configure()
    assert list(daemon.start().ready["devices"]) == ["sycl:0"]
    assert cause in daemon.events("about devices", subject="cuda:0", level="warning")[0]["why"]


def test_a_card_in_exclusive_mode_serves_and_is_explained(new_daemon):
    daemon = new_daemon("cuda", env=fake_cuda.environment(COMPUTE_MODE=3)).start()
    (warning,) = daemon.events("about devices", level="warning")
    assert "nvidia-smi -c DEFAULT" in warning["why"]


def test_a_card_with_no_memory_pools_allocates_and_frees(new_daemon):
    daemon = new_daemon("cuda", env=fake_cuda.environment(MEMORY_POOLS_SUPPORTED=0)).start()
    gpu, data = daemon.connect(), np.arange(fake_cuda.FREE_BYTES // 20)
    for _ in range(4):  # Only two would fit at once.
        with gpu.to_device(data) as buffer:
            np.testing.assert_array_equal(buffer.read(), data)


def test_an_opencl_driver_that_crashes_does_not_hide_the_cpu(new_daemon, tmp_path):
    pytest.importorskip("dpctl", reason="needs a sycl device")
    (tmp_path / "broken.icd").write_text(f"{tmp_path}/broken.so\n")
    source = b"__attribute__((constructor)) static void start() { __builtin_trap(); }"
    command = ["g++", "-shared", "-x", "c++", "-", "-o", tmp_path / "broken.so"]
    subprocess.run(command, input=source, check=True)
    daemon = new_daemon("sycl", env={"OCL_ICD_VENDORS": str(tmp_path)}).start()
    (warning,) = daemon.events("about devices", level="warning")
    assert "OpenCL drivers crashes" in warning["why"]
    data = np.ones(9, np.int32)
    portable.compile(daemon.connect())["add"].run(data, 1, global_size=9)
    assert (data == 2).all()


def test_an_empty_list_is_tried_again_unless_the_admin_has_chosen_it(new_daemon, tmp_path):
    """The children are made to list nothing while they have Level Zero, as a broken one may."""
    pytest.importorskip("dpctl", reason="needs a sycl device")
    (folder := tmp_path / "site").mkdir()
    (folder / "sitecustomize.py").write_text(
        "import os, sys\n"
        "if 'kernqd.compiler.child' in sys.orig_argv:\n"
        "    os.environ.setdefault('ONEAPI_DEVICE_SELECTOR', 'cuda:*')\n"
    )
    daemon = new_daemon("sycl", env={"PYTHONPATH": f"{folder}:{environment()['PYTHONPATH']}"})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONEAPI_DEVICE_SELECTOR", "cuda:*")
        refused = kernqd("serve", "--config", daemon.config, check=False)
    assert "check that ONEAPI_DEVICE_SELECTOR does not hide them" in refused.stderr
    assert "sycl:0" in daemon.start().ready["devices"]
    assert any("Level Zero" in each["why"] for each in daemon.events("about devices"))
