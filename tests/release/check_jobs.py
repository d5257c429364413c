"""Programs, arguments and steps; a job's events, and each way in which it can end."""

import asyncio

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernq
from tests.support import portable
from tests.support.daemon import failure

SOURCE = r"""
typedef struct { float scale; int shift; } Rule;

KERNEL values(
    GLOBAL float *out, int small, ulong large, float real, short typed, Rule rule, GLOBAL int *none
) {
    out[0] = small, out[1] = large >> 60, out[2] = real, out[3] = typed;
    out[4] = rule.scale, out[5] = rule.shift, out[6] = none == 0;
}

KERNEL apply(GLOBAL Rule *rules) { rules[get_global_id(0)].scale *= rules[get_global_id(0)].shift; }

KERNEL places(GLOBAL int *out) {
    size_t x = get_global_id(0), y = get_global_id(1), z = get_global_id(2);
    out[(z * get_global_size(1) + y) * get_global_size(0) + x] = get_group_id(1) * 100 + z;
}

KERNEL say(GLOBAL int *data, int index) { printf("at %d\n", index); data[index] = 1; }

#ifdef __CUDACC__
KERNEL reverse(int *data) {
    extern __shared__ int scratch[];
#else
KERNEL reverse(GLOBAL int *data, LOCAL int *scratch) {
#endif
    scratch[get_local_id(0)] = data[get_global_id(0)];
    BARRIER;
    data[get_global_id(0)] = scratch[get_local_size(0) - 1 - get_local_id(0)];
}
"""
RULE = np.dtype([("scale", "f4"), ("shift", "i4")])


@pytest.fixture
def program(gpu):
    return portable.compile(gpu, SOURCE)


def test_a_program_tells_of_its_kernels(gpu, common):
    assert {"saxpy", "add", "churn"} <= set(common)
    told = [(p.name, p.passing, p.dtype, p.writable) for p in common["saxpy"].parameters]
    assert told == [
        ("a", "value", "float32", False),
        ("x", "global", "float32", False),
        ("y", "global", "float32", True),
    ]
    limits = common["saxpy"].limits()
    assert (limits.device, limits.why_whole) == (gpu.devices()[0].id, "")
    assert limits.max_group_size >= 64
    assert portable.compile(gpu).cached


def test_defines_headers_options_and_a_checked_program(gpu):
    source = '#include "op.h"\nKERNEL set(GLOBAL int *out) { out[get_global_id(0)] = TWICE(N); }'
    extras = {"defines": {"N": 21}, "headers": {"op.h": "#define TWICE(x) 2 * x"}}
    kernel = portable.compile(gpu, source, options=["-w"], checked=True, **extras)["set"]
    out = np.zeros(2, np.int32)
    kernel.run(out, global_size=2)
    assert out.tolist() == [42, 42]
    failure("OUT_OF_BOUNDS", kernel.run, out, global_size=3)


def test_a_global_variable_is_a_buffer(gpu):
    if portable.language_of(gpu) != "cuda":  # Only CUDA's can be reached.
        stateful = portable.compile(gpu, "GLOBAL int n; KERNEL count(GLOBAL int *o) { *o = ++n; }")
        assert stateful.variables == {}
    else:
        stateful = portable.compile(gpu, "__device__ int n; KERNEL count(int *o) { *o = ++n; }")
        stateful.variable("n", np.int32).write([5])
        assert stateful.variable("n", np.int32).read() == 5
        stateful.variable("n", np.int32).fill(0)
    out = np.zeros(1, np.int32)
    for _ in range(2):
        stateful["count"].run(out, global_size=1)
    assert out == 2


def test_a_python_kernel_is_built_for_each_launch_that_needs_it(gpu):
    if portable.language_of(gpu) == "cuda":  # A GPU's host may lack Python's toolchain.
        source = "template <class T> __global__ void scale(T *x, T a) { x[threadIdx.x] *= a; }"
        scale = gpu.compile(source, language="cuda")["scale<float>"]
    else:
        source = "def scale(item, x, a):\n    x[item.get_id(0)] *= a\n"
        scale = gpu.compile(source, language="python")["scale"]
    x = np.arange(8, dtype=np.float32)
    scale.run(x, np.float32(3), global_size=8, local_size=8)
    assert_array_equal(x, 3 * np.arange(8))


def test_every_kind_of_value(program):
    out, rule = np.zeros(7, np.float32), np.void((0.5, 6), RULE)
    program["values"].run(out, -3, 15 << 60, 1.5, np.int16(4), rule, none=None, global_size=1)
    assert out.tolist() == [-3, 15, 1.5, 4, 0.5, 6, 1]


def test_records_in_arrays_buffers_and_fills(gpu, program):
    rules, buffer = np.array([(1.5, 2), (2, 4)], RULE), gpu.zeros(3, RULE)
    apply = program["apply"].step
    gpu.run(
        [kernq.Fill(buffer, (0.5, 3)), apply(buffer, global_size=2), apply(rules, global_size=2)]
    )
    assert rules.tolist() == [(3, 2), (8, 4)]
    assert buffer.read().tolist() == [(1.5, 3), (1.5, 3), (0.5, 3)]


def test_local_memory(gpu, program):
    data, on_cuda = np.arange(64, dtype=np.int32), portable.language_of(gpu) == "cuda"
    scratch = {"shared_bytes": 64} if on_cuda else {"scratch": kernq.Local(16, np.int32)}
    program["reverse"].run(data, grid=4, block=16, **scratch)
    assert_array_equal(data, np.arange(64).reshape(4, 16)[:, ::-1].ravel())


@pytest.mark.parametrize("split", [True, False])
def test_three_dimensions(gpu, program, split):
    out = np.zeros((3, 6, 8), np.int32)
    report = program["places"].run(out, global_size=(8, 6, 3), local_size=(4, 2, 1), split=split)
    z, y, _ = np.indices(out.shape)
    assert_array_equal(out, y // 2 * 100 + z)
    assert (report.local_size, report.device) == ((4, 2, 1), gpu.devices()[0].id)
    assert report.slices >= 1 if split else report.slices == 1
    assert min(report.device_seconds, report.queue_seconds, report.longest_slice_seconds) > 0


def test_steps_run_in_order(gpu, common):
    x, out, total = np.arange(50, dtype=np.float32), np.zeros(50, np.float32), gpu.zeros(50, "f4")
    launches = [common["saxpy"].step(float(a), x, total, global_size=50) for a in range(300)]
    gpu.run([kernq.Fill(total, 7), *launches, kernq.Copy(total, to=out), kernq.Fill(x, -1)])
    assert_array_equal(out, 7 + sum(range(300)) * np.arange(50))
    assert (x == -1).all()
    assert gpu.run([]).slices == 0


def test_steps_are_all_checked_before_the_first_runs(gpu, common):
    buffer = gpu.zeros(4, np.int32)
    steps = [common["add"].step(each, 1, global_size=4) for each in (buffer, np.zeros(4))]
    error = failure("INVALID_ARGUMENT", gpu.submit, steps)
    assert (error.details["step"], error.details["argument"]) == (1, "data")
    assert not buffer.read().any()


def test_jobs_on_one_buffer_run_in_the_order_sent(gpu, common):
    state = np.arange(1, 65, dtype=np.uint32)
    buffer = gpu.to_device(state)

    async def all_of_them():
        jobs = [common["churn"].submit(buffer, rounds, 0, global_size=64) for rounds in range(20)]
        await asyncio.gather(*jobs)

    asyncio.run(all_of_them())
    for rounds in range(20):
        state = portable.churned(state, rounds)
    assert_array_equal(buffer.read(), state)


def test_events_and_printed_text(gpu, program):
    job = program["say"].submit(np.zeros(4, np.int32), 2, global_size=1)
    events = [event for event in job.events() if event.kind not in ("waiting", "progress")]
    assert [event.kind for event in events] == ["queued", "started", "output", "finished"]
    assert (events[0].text, events[2].text) == (gpu.devices()[0].id, "at 2\n")
    assert job.result().output == "at 2\n"
    assert program["say"].run(np.zeros(4, np.int32), 3, global_size=1).output == "at 3\n"


def test_a_stray_access_is_named_and_leaves_arrays_alone(gpu, program):
    data = np.zeros(4, np.int32)
    steps = [program["say"].step(data, index, global_size=1, checked=True) for index in (1, 9)]
    details = failure("OUT_OF_BOUNDS", gpu.run, steps).details
    assert (details["step"], details["argument"], details["index"]) == (1, "data", 9)
    assert details["output"].startswith("at 1\n")
    assert not data.any()


@pytest.mark.parametrize("how", ["job", "id", "close"])
def test_progress_and_cancel(login, how):
    gpu, other = login(), login()
    job = portable.long_job(gpu)
    assert 0 < portable.wait_for(job, "progress").fraction < 1
    failure("STILL_RUNNING", job.result, 0.01)
    watched = other.job(job.id)
    assert [(info.id, info.state) for info in other.jobs(ended=0)] == [(job.id, "running")]
    {"job": job.cancel, "id": lambda: other.cancel(job.id), "close": gpu.close}[how]()
    failure("CANCELLED", job.result)
    failure("CANCELLED", watched.result)


def test_a_time_limit(gpu):
    error = failure("TIME_LIMIT", portable.long_job(gpu, time_limit=0.05).result)
    assert error.details["limit"] == 0.05


def test_the_watchdog_takes_buffers_and_leaves_programs(daemon, gpu, common):
    daemon.reload(watchdog_seconds=0.5)
    buffer, data = gpu.zeros(2, np.int32), np.zeros(4, np.int32)
    failure("WATCHDOG", common["hang"].run, buffer, global_size=1, split=False)
    daemon.reload(watchdog_seconds=5)
    failure("BUFFER_LOST", buffer.read)
    failure("BUFFER_LOST", buffer.write, [1, 2])
    failure("BUFFER_LOST", common["add"].run, buffer, 1, global_size=1)
    common["add"].run(data, 1, global_size=4)
    assert data.all()


def test_refusals_keep_their_reasons_and_figures(daemon, gpu, common):
    add, data = common["add"], np.zeros(10, np.int32)
    wrong = "KERNEL k() { no_such_name = 1; }"
    assert "no_such_name" in failure("COMPILE_FAILED", portable.compile, gpu, wrong).details["log"]
    failure("INVALID_ARGUMENT", portable.compile, gpu, options=["--no-such-option"])
    failure("INVALID_ARGUMENT", add.run, data, global_size=10)
    assert failure("INVALID_ARGUMENT", add.run, data, 1 << 40, global_size=1).details["value"]
    error = failure("INVALID_LAUNCH", add.run, data, 1, global_size=10, local_size=3)
    assert error.details["kernel"] == "add"
    failure(
        "UNSUPPORTED", add.submit, kernq.InOut(data, tiled=True), 1, global_size=10, detach=True
    )
    assert failure("NOT_FOUND", gpu.job, "no-such-job").details["missing"] == "job"
    daemon.reload(max_queued_jobs=1)
    portable.wait_for(portable.long_job(gpu), "started")
    failure("QUEUE_FULL", lambda: [portable.long_job(gpu) for _ in range(2)])
    assert not data.any()
