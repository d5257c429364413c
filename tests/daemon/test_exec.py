"""`kernq exec`, with OpenCL programs, and as a parent."""

import importlib.util
import os
import signal
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from kernq._buffer import zeros
from kernq.exec import messages, shim
from kernq.session.config import find_target
from kernq.session.session import Session
from kernqd import toolchains
from tests.support import prebuilt, programs, suites
from tests.support.daemon import environment, eventually
from tests.support.programs import python, run

pytest.importorskip("pyopencl")


def calls(*names):
    return python("opencl_calls.py", *names)


def is_empty(gpu):
    (usage,) = gpu.usage()
    return not (usage.unfinished_jobs or usage.device_memory)


def test_the_shim_has_no_warnings(tmp_path):
    strict = ["-Wall", "-Wextra", "-Werror"]
    subprocess.run(["cc", *shim.FLAGS, *strict, shim.SOURCE, "-o", tmp_path / "so"], check=True)


@pytest.mark.parametrize(
    "cure",
    [
        "Run them with checked=True, which names the launch.",
        "Compile it anew, and ask for that there: gpu.compile(source, checked=True).",
    ],
)
def test_a_cure_names_the_option_and_not_the_python_argument(cure):
    assert "with kernq exec --checked" in messages.reworded(cure)


def test_pyopencl_has_arrays_reductions_scans_and_random_numbers(daemon, new_daemon):
    if prebuilt.prebuilding():
        daemon = new_daemon(env={"PREBUILD": "H100"}).start()
    assert run(daemon, python("arrays.py"))[0] == "right on kernq\n"


def test_many_barriers_do_not_lead_the_cpus_driver_into_freed_memory(new_daemon, tmp_path):
    """glibc's M_PERTURB fills what is freed, which turns an occasional crash into a sure one."""
    (tmp_path / "sitecustomize.py").write_text("import ctypes; ctypes.CDLL(None).mallopt(-6, 165)")
    pytest.importorskip("dpctl")
    variables = {"PYTHONPATH": f"{tmp_path}:{environment()['PYTHONPATH']}"}
    daemon = new_daemon("sycl", env=variables).start()
    assert run(daemon, python("segments.py"))[0] == "right\n"
    assert {event["result"] for event in daemon.events("compiled")} == {"ok"}


def test_numba_dpex_and_dpnp_run_unchanged(daemon):
    root = toolchains.locate("python", toolchains.default_folder())
    if not root and not importlib.util.find_spec("dpctl"):
        pytest.skip("needs the Python toolchain")
    command = ["env", "-u", "PYTHONPATH", f"LD_LIBRARY_PATH={root}/lib", f"{root}/bin/python"]
    assert run(daemon, [*command, programs.FOLDER / "dpex.py"])[0] == "right on kernq\n"


def test_a_walk_through_usm_agrees_with_numpy(daemon):
    pytest.importorskip("dpctl")
    assert run(daemon, python("usm_walk.py", 1, 400))[0] == "right\n"


def test_a_checked_allocation_takes_no_file_descriptor(daemon):
    pytest.importorskip("dpctl")
    script = """import os, dpctl.memory
rows = [dpctl.memory.MemoryUSMShared(8) for _ in range(60)]
print(len(os.listdir(f"/proc/{os.getppid()}/fd")))"""
    assert int(run(daemon, [sys.executable, "-c", script], "--checked")[0]) < 60


def test_dpctls_own_tests_of_memory_and_launches_pass(daemon, tmp_path):
    pytest.importorskip("dpctl")
    execute = [sys.executable, "-m", "kernq", "exec", "--address", daemon.address, "--"]
    names = [f"dpctl.tests.test_sycl_{name}" for name in ("usm", "queue_memcpy", "kernel_submit")]
    counts = Counter(suites.by_pytest(execute, tmp_path, "--pyargs", *names).values())
    assert counts.keys() <= {"pass", "skip"}
    assert counts["pass"] > 50


def test_buffers_events_programs_threads_and_children(daemon, gpu):
    out, _ = run(daemon, calls("buffers", "events", "programs", "family"))
    assert out == "said 42\nright\n"
    eventually(lambda: is_empty(gpu))


@pytest.mark.parametrize("options", [[], ["--checked"]], ids=["plain", "checked"])
def test_the_faces_of_a_grid_are_copied(daemon, options):
    assert run(daemon, calls("rectangles"), *options) == ("right\n", "")


def test_a_released_buffer_lasts_until_its_unmap_has_run(daemon):
    assert run(daemon, calls("released_early"))[0] == "right\n"


def test_a_character_constant_in_an_option_keeps_its_quotes(daemon):
    assert run(daemon, calls("quoted_options"))[0] == "right\n"


def test_linked_sources_keep_their_headers_macros_apart(daemon):
    out, err = run(daemon, calls("linked_headers"))
    assert out == "right\n"
    assert "read size.h only once, but they define N differently" in err


def test_printf_follows_a_redirected_stdout(daemon):
    out, err = run(daemon, calls("redirected"))
    assert out == "right\n"
    assert "said 7" in err


def test_a_loop_keeps_its_order_and_its_events(daemon):
    assert run(daemon, calls("loops", "timed_behind_untimed"))[0] == "right\n"


def test_sub_groups_work_and_a_second_run_compiles_nothing(daemon):
    assert run(daemon, calls("sub_groups"))[0] == "right\n"
    compiled = daemon.settled().events("compiled")
    assert run(daemon, calls("sub_groups"))[0] == "right\n"
    assert daemon.settled().events("compiled") == compiled != []


def test_a_program_gets_its_users_share(new_daemon, backend):
    daemon = new_daemon(backend)
    tokens = [daemon.user("add", name, "--weight", n) for name, n in (("ada", 1), ("bo", 3))]
    daemon.start()
    started = [programs.start(daemon, calls("endless"), KERNQ_TOKEN=token) for token in tokens]
    users = [daemon.connect(token=token) for token in tokens]

    def seconds():
        return np.array([user.usage()[0].device_seconds for user in users])

    try:
        eventually(lambda: seconds().min() > 0.5, 100)
        before = seconds()
        eventually(lambda: (seconds() - before).sum() > 4)
        light, heavy = seconds() - before
    finally:
        for process in started:
            process.terminate()
            process.communicate(timeout=60)
    assert 2 < heavy / light < 4.5


def test_a_buffer_may_be_over_max_allocation(new_daemon, backend):
    daemon = new_daemon(backend, max_allocation="1MiB").start()
    out, err = run(daemon, calls("buffers", "rectangles"))
    assert out == "right\n"
    assert "was split over several allocations" in err


def test_a_bad_call_fails_alone_and_says_why(daemon):
    out, err = run(daemon, calls("refusals"))
    assert out == "right\n"
    for cause in [
        "cannot read its memory at 0x1000",
        "cannot write its memory at",
        "524,288 bytes at offset 0 run past the end of an allocation of 262,144",
        "they have 8 bytes, and start 4 apart",
        "starts at byte 40, which is no multiple of 128",
        "1,125,899,906,842,624 bytes is larger than the device's",
        "the global size 10 is not a multiple of the work-group size 4",
        "fit in a group",
        "Argument 'n' of kernel 'add' is int, which has 4 bytes, and got 8",
        "no images",
        "compiled ahead of time",
    ]:
        assert cause in err


def test_checked_names_the_argument_and_the_work_item(daemon):
    _, err = run(daemon, calls("stray"), "--checked", code=1)
    assert "Work-item 8 of kernel 'add' tried to read 4 bytes at offset 32 of argument 'x'" in err
    assert "OUT_OF_RESOURCES" in err


def test_a_range_that_was_rounded_up_spares_the_next_buffer(daemon):
    run(daemon, calls("rounded_up"))


def test_the_time_limit_ends_its_kernels(daemon):
    _, err = run(daemon, calls("endless"), "--time-limit", 0.2, code=1)
    assert "kernq: TIME_LIMIT" in err


@pytest.mark.parametrize("ending", ["interrupted", "terminated", "crashed", "orphaned"])
def test_nothing_is_left_on_the_device(daemon, gpu, ending):
    process = programs.start(daemon, calls("endless"))
    pid = int(process.stdout.readline() or pytest.fail(process.stderr.read()))
    eventually(lambda: [j for j in gpu.jobs(ended=0) if j.kernel == "opencl_calls.py"])
    target, number = {
        "interrupted": (-process.pid, signal.SIGINT),  # as a terminal sends it, to the group
        "terminated": (process.pid, signal.SIGTERM),
        "crashed": (pid, signal.SIGSEGV),
        "orphaned": (process.pid, signal.SIGKILL),
    }[ending]
    os.kill(target, number)
    _, err = programs.finish(process, -number)
    assert err == "kernq exec has ended, so this process cannot reach the device.\n" * (
        ending == "orphaned"
    )
    eventually(lambda: is_empty(gpu))


def test_a_crash_harms_no_other_program_and_none_of_the_users_buffers(daemon, gpu):
    buffer, other = gpu.to_device([1, 2, 3]), programs.start(daemon, calls("patient"))
    assert other.stdout.readline() == "ready\n"
    assert "kernq: KERNEL_FAULT" in run(daemon, calls("crash"), code=1)[1]
    assert programs.finish(other)[0] == "right\n"
    assert list(buffer.read()) == [1, 2, 3]


def test_named_workers_are_few_and_go_with_their_clients(new_daemon):
    daemon = new_daemon().start()
    target = find_target(daemon.address, None, None, None)
    sessions = [Session(target, "", True, lambda: None, name) for name in "aabcdef"]
    buffers = [zeros(session, 1, "int8") for session in sessions]
    eventually(lambda: len(daemon.children("worker")) == 6)  # a to d, the common one and a spare
    for session in sessions[1:]:
        session.close()
    eventually(lambda: len(daemon.children("worker")) == 3)
    assert buffers[0].read() == [0]


def test_a_lost_daemon_fails_the_call_that_waits(new_daemon, backend):
    daemon = new_daemon(backend).start()
    process = programs.start(daemon, calls("endless"))
    process.stdout.readline()
    daemon.signal(signal.SIGKILL)
    _, err = programs.finish(process, 1)
    assert "kernq: UNAVAILABLE" in err
    assert "OUT_OF_RESOURCES" in err


def test_the_streams_the_arguments_and_the_status_are_the_programs(daemon):
    command = ["sh", "-c", 'echo "$1"; echo oh >&2; exit 7', "sh", "--checked -h"]
    assert run(daemon, command, code=7) == ("--checked -h\n", "oh\n")
    assert "nowhere cannot be run" in run(daemon, ["nowhere"], code=127)[1]
    assert f"Write python {__file__}." in run(daemon, [__file__], code=126)[1]


def test_without_a_compiler_it_says_what_to_install(daemon, tmp_path):
    _, err = run(daemon, ["true"], code=125, CC="no-cc", XDG_CACHE_HOME=str(tmp_path))
    assert "Install a C compiler" in err


def test_memory_that_is_released_can_be_had_again(new_daemon, backend):
    daemon = new_daemon(backend, device_memory="100MiB").start()
    out, err = run(daemon, calls("churn"))
    assert out == "right\n"
    assert "kernq: MEMORY_LIMIT" in err
