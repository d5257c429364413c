"""The SYCL back end on Intel's real GPU drivers. Kernels do not run, so no result is proved."""

import re
import resource

import numpy as np
import pytest

import kernq
from kernqd.protocol.languages import BUILD_OPTIONS
from tests.support import conformance, intel
from tests.support.daemon import failure, kernqd

# No copy is carried out in capture mode, so an array's guards never read as they were written.
OVERRUN = "was written beyond its end"

pytestmark = [intel.needs_tools, pytest.mark.filterwarnings(f"ignore:.*{OVERRUN}")]

SOURCE = """
kernel void add(global int *data, int amount) { data[get_global_id(0)] += amount; }
kernel void rows(global int *global *rows) { rows[get_global_id(0)][0] = 1; }
kernel void stage(global int *out, local int *room) {
    room[get_local_id(0)] = get_global_id(0);
    barrier(CLK_LOCAL_MEM_FENCE);
    out[get_global_id(0)] = room[0];
}
"""


def notes_of(report):
    return [note for note in report.notes if OVERRUN not in note]


@pytest.fixture
def host(monkeypatch, tmp_path):
    """Makes this a host with an Intel GPU, for the processes that a test starts."""

    def become(**options):
        for name, value in intel.capturing(tmp_path, **options).items():
            monkeypatch.setenv(name, value)

    monkeypatch.chdir(tmp_path)
    return become


def local(tmp_path, **settings):
    """A private daemon does not begin with a test kernel, whose result would be wrong."""
    return kernq.local(sandbox="required", cache_dir=tmp_path / "cache", **settings)


@pytest.mark.parametrize(("model", "cores"), [("tgllp", 6), ("acm-g10", 32), ("pvc", 64)])
def test_jobs_go_through_level_zero_in_the_sandbox(host, tmp_path, model, cores):
    host(model=model)
    with local(tmp_path, devices="sycl:0") as gpu:
        (device,) = gpu.devices()
        assert (device.driver.split()[0], device.compute_units) == ("level_zero", cores)
        program, data = gpu.compile(SOURCE, language="opencl"), np.zeros(1 << 19, np.int32)
        assert program["add"].limits().group_multiple == 32
        for checked in (False, True):
            report = program["add"].run(data, 1, global_size=len(data), checked=checked)
            assert (report.slices > 1, notes_of(report)) == (True, [])
        program["rows"].run([data[:9], data[9:]], global_size=2)

        all_of_it = device.local_memory // 4
        size = {"global_size": 1 << 16, "local_size": 64}
        assert notes_of(program["stage"].run(data, kernq.Local(all_of_it, "i4"), **size)) == []
        too_much = kernq.Local(all_of_it + 1, "i4")
        failure("INVALID_LAUNCH", program["stage"].run, data, too_much, **size)


@pytest.fixture(params=["usual stack", "largest stack"])
def stack(request):
    """Sets the limit on the stack, for the processes that a test starts."""
    _, most = before = resource.getrlimit(resource.RLIMIT_STACK)
    resource.setrlimit(resource.RLIMIT_STACK, (8 << 20 if "usual" in request.param else most, most))
    yield
    resource.setrlimit(resource.RLIMIT_STACK, before)


def test_a_kernel_whose_pausing_breaks_the_drivers_build_runs_without_it(host, tmp_path, stack):
    """The compiler recurses in a cycle of phis and choices, until its stack or its memory ends."""
    source = """kernel void search(global const int *values, global long *out) {
        local int found;
        long i = 0;
        for (bool done = false; !done; i++) {
            if (get_global_id(0) % 32 == 0) found = values[i] == 42;
            barrier(CLK_LOCAL_MEM_FENCE);
            done = found;
            barrier(CLK_LOCAL_MEM_FENCE);
        }
        out[get_global_id(0)] = i;
    }"""
    host()
    with local(tmp_path, devices="sycl:0", compile_memory="384MiB") as gpu:
        search = gpu.compile(source, language="opencl")["search"]
        assert "does not build with the instructions that pausing" in search.limits().why_no_pause
        report = search.run(np.full(9, 42, np.int32), np.zeros(32, np.int64), global_size=32)
        assert report.slices == 1


def test_a_python_kernel_builds_plain_and_checked(host, tmp_path):
    host()
    with local(tmp_path, devices="sycl:0") as gpu:
        histogram = gpu.compile(conformance.source("python"), language="python")["histogram"]
        for checked in (False, True):
            arrays = np.zeros((2, 1 << 16), np.int32)
            assert notes_of(histogram.run(*arrays, global_size=1 << 16, checked=checked)) == []


def test_an_integrated_gpus_arrays_do_not_count_against_host_memory(host, tmp_path):
    """The driver's record of a fill is as large as the array, and counts as the worker's memory."""
    host()
    with local(tmp_path, devices="sycl:0", host_memory="384MiB") as gpu:
        large = gpu.zeros(1 << 27, np.int32)
        gpu.compile(SOURCE, language="opencl")["add"].run(large[:1], 1, global_size=1)
        assert gpu.devices()[0].memory_held >= 512 << 20


def test_an_old_loader_costs_neither_the_gpu_nor_the_cpu(host, tmp_path):
    host(loader="old")
    with local(tmp_path) as gpu:
        found = [(device.is_gpu, device.driver.split()[0]) for device in gpu.devices()]
        assert found == [(True, "opencl"), (False, "opencl")]
        gpu.compile(SOURCE, language="opencl")["add"].run(np.zeros(9, "i4"), 1, global_size=9)
    folders = ["--state-dir", tmp_path, "--cache-dir", tmp_path / "cache"]
    said = kernqd("doctor", "--devices", "sycl:1", *folders, check=False).stdout
    assert "FAIL sycl            Level Zero crashes" in said
    assert "ok   sycl:1" in said
    assert "compiler died" not in said


@pytest.mark.parametrize(
    ("model", "selector", "integrated", "wave"),
    [
        ("tgllp", "level_zero:*", True, 6 * (16 * 7 // 8)),
        ("tgllp", "opencl:*", True, 6 * (16 * 7 // 8)),
        ("acm-g10", "level_zero:*", False, 32 * (16 * 8 // 8)),
        ("acm-g10", "opencl:*", False, 32 * (16 * 8 // 8)),
    ],
)
def test_what_the_back_end_learns_of_a_gpu(tmp_path, model, selector, integrated, wave):
    """A group of 256 is 8 threads of 32 lanes, and an execution unit holds 7 or 8 threads."""
    script = """
        from tests.support.slices import Bench, grid_of
        bench = Bench("sycl", "opencl")
        kernel = bench.kernel("kernel void k(global int *x) { x[get_global_id(0)] = 1; }")
        launch = kernel.bind([bench.zeros(1)], grid_of((1, 1, 1), (256, 1, 1)))
        result = [bench.info.integrated, bench.info.stoppable, launch.wave]
    """
    found, _ = intel.evaluate(tmp_path, script, model=model, ONEAPI_DEVICE_SELECTOR=selector)
    assert found == [integrated, False, wave]


def test_kernels_may_follow_pointers_and_all_that_is_made_is_destroyed(tmp_path):
    script = """
        import ctypes
        from kernqd.worker.devices.sycl import native
        from tests.support.slices import ORIGIN, Bench, grid_of
        bench, result = Bench("sycl", "opencl"), []
        made = bench.translate("kernel void k(global int *global *x) { **x = 1; }")
        for _ in range(3):
            module, kernel = bench.load(made, ["k"])
            launch = kernel.bind([bench.zeros(2)], grid_of((1, 1, 1), (1, 1, 1)))
            module.unload()
            launch.start(ORIGIN, (1, 1, 1), None).wait()
            handle = native._call(native._KERNEL_HANDLE, kernel.handle.addressof_ref())
            flags = ctypes.c_uint32()
            native._level_zero().zeKernelGetIndirectAccess(handle, ctypes.byref(flags))
            result.append(flags.value)
        del launch, kernel
    """
    counting = {"ZE_ENABLE_VALIDATION_LAYER": "1", "ZEL_ENABLE_BASIC_LEAK_CHECKER": "1"}
    flags, said = intel.evaluate(tmp_path, script, UR_L0_USM_RESIDENT="0", **counting)
    assert flags == [0b111] * 3
    counts = dict(re.findall(r"ze((?:Module|Kernel)(?:Create|Destroy)) = (\d+)", said))
    assert list(counts.values()) == ["6"] * 4  # each is built once on trial, and once to run


def test_a_copy_that_fails_is_no_success(tmp_path):
    """The driver cannot be made to fail here, so the event reports as a lost device's does."""
    script = """
        from kernq import Error
        from kernqd.worker.devices.sycl.calls import api
        from tests.support.slices import Bench, fetch
        bench = Bench("sycl", "opencl")
        fetch(memory := bench.zeros(4), 4)
        api().DPCTLEvent_GetCommandExecutionStatus = lambda event: 1
        try:
            result = fetch(memory, 4).tolist()
        except Error as error:
            result = error.reason
    """
    assert intel.evaluate(tmp_path, script)[0] == "KERNEL_FAULT"


def test_options_are_taken_and_what_the_driver_cannot_run_is_named(host, tmp_path):
    host()
    source = """
        __attribute__((overloadable)) int lost(int);
        kernel void plain(global float *x) { *x /= 3; }
        kernel void unlinked(global int *x) { *x = lost(*x); }
        __attribute__((intel_reqd_sub_group_size(64))) kernel void wide(global int *x) {}
        #define BODY(N) { volatile char a[N]; a[x[0]] = 1; x[1] = a[x[2]]; }
        kernel void large(global int *x) BODY(1 << 22)
        kernel void wrapping(global int *x) BODY(1 << 30)
    """
    with local(tmp_path, devices="sycl:0") as gpu:
        assert gpu.compile(source, language="opencl", options=BUILD_OPTIONS)["plain"].limits()
        program = gpu.compile(source, language="opencl")
        for name, reason, words in [
            ("unlinked", "COMPILE_FAILED", "'lost(int)' is declared but never defined"),
            ("wide", "UNSUPPORTED", "has them of 8, 16, 32"),
            ("large", "UNSUPPORTED", "4 MiB of private arrays"),
            ("wrapping", "UNSUPPORTED", "1 GiB of private arrays"),
        ]:
            assert words in failure(reason, program[name].limits).message
