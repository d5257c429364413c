"""Queues: commands in order, without a round trip for each."""

import contextlib
import gc
import linecache
import random
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernq
from tests.support import portable
from tests.support.daemon import eventually, failure
from tests.support.relay import Relay

ENDLESS = {"global_size": 1 << 36, "local_size": 64}
MIX = """
KERNEL mix(GLOBAL uint *to, GLOBAL const uint *from, uint by) {
    size_t i = get_global_id(0);
    to[i] = to[i] * 3 + from[i] + by;
}
KERNEL store(GLOBAL double *out, signed char a, ulong b, float c, double d, short e) {
    out[0] = a; out[1] = b; out[2] = c; out[3] = d; out[4] = e;
}
KERNEL say(int n) { printf("%d\\n", n); }
"""


@pytest.fixture(params=["same host", "TCP"])
def gpu(daemon, request):
    return daemon.connect(daemon.tcp if request.param == "TCP" else None)


def running(gpu):
    return eventually(lambda: [job for job in gpu.jobs(ended=0) if job.state == "running"])[0]


@pytest.mark.parametrize("seed", range(3))
def test_commands_queues_jobs_and_copies_keep_the_programs_order(gpu, seed):
    rng, mix = random.Random(seed), portable.compile(gpu, MIX)["mix"]
    model = np.zeros((4, 256), np.uint32)
    buffers, queues = [gpu.zeros(256, np.uint32) for _ in model], [gpu.queue(), gpu.queue()]
    for _ in range(1500):
        queue, (a, b), value = rng.choice(queues), rng.sample(range(4), 2), rng.getrandbits(32)
        size = rng.choice([256, 256, rng.randint(0, 256)])
        match rng.choices(range(10), [80, 3, 3, 3, 2, 1, 1, 1, 1, 1])[0]:
            case 0 | 5 as way:
                (mix.submit if way else lambda *a, q=queue, **k: q.launch(mix, *a, **k))(
                    buffers[a], buffers[b], value, global_size=size
                )
                model[a, :size] = model[a, :size] * 3 + model[b, :size] + value
            case 1:
                queue.fill(buffers[a][:size], value)
                model[a, :size] = value
            case 2:
                queue.copy(buffers[b], to=buffers[a])
                model[a] = model[b]
            case 3:
                queue.write(buffers[a], data := model[b] + 1)
                model[a], data[:] = data, 0
            case 4:
                np.testing.assert_array_equal(queue.read(buffers[a]), model[a])
            case 6:
                np.testing.assert_array_equal(buffers[a].read(), model[a])
            case 7:
                buffers[a][:] = model[a] = model[b] ^ 5
            case 8:
                queue.wait()
            case 9:
                buffers[a] = buffers[a].copy()  # The old one is dropped with commands in flight.
    np.testing.assert_array_equal([buffer.read() for buffer in buffers], model)
    assert all(queue.wait() for queue in queues)


def test_a_report_covers_the_commands_since_the_last_wait(gpu, common):
    data = gpu.zeros(64, np.int32)
    with gpu.queue() as queue:
        assert queue.wait().slices == 0
        for step in range(3000):
            queue.launch(common["add"], data, step, global_size=64, local_size=16)
        report = queue.wait()
        assert (report.slices, report.local_size) == (3000, (16,))
        assert report.device_seconds > 0
        queue.launch(portable.compile(gpu, MIX)["say"], 7, global_size=1)
        assert queue.wait().output == "7\n"
        queue.launch(common["add"], amount=1, data=data, grid=2, block=16, global_offset=32)
    assert data.read().tolist() == [sum(range(3000)) + (n >= 32) for n in range(64)]
    assert len(gpu.jobs(ended=3)) == 3  # Its checks are no jobs, nor are its batches.
    assert [job.kernel for job in gpu.jobs(ended=3)] == ["add", "say", "add"]


def test_scalars_of_every_kind_arrive_as_they_would_in_a_job(gpu):
    store, out = portable.compile(gpu, MIX)["store"], gpu.zeros(5, np.float64)
    queue = gpu.queue()
    for values in [
        (-128, 2**64 - 1, 0.5, 1e300, -1),
        (127, 0, 3, -7, 2**15 - 1),
        (np.int8(-3), np.uint64(2**63), np.float32(0.1), np.float64(0.1), np.int16(9)),
        (True, 1, float("inf"), -0.0, 0),
    ]:
        queue.launch(store, out, *values, global_size=1)
        assert queue.read(out).tobytes() == np.array(list(map(float, values))).tobytes()


def test_commands_start_without_a_wait_and_a_dropped_queue_ends(daemon, gpu, common):
    data, queue = gpu.zeros(1, np.int32), gpu.queue()
    queue.launch(common["add"], data, 5, global_size=1)
    id = running(gpu).id
    queue.launch(common["add"], data, 1, global_size=1)
    del queue
    gc.collect()
    eventually(lambda: daemon.events("job ended", job=id, result="ok"))
    assert data.item() == 6


@pytest.mark.parametrize(
    ("reason", "words", "wrong"),
    [
        ("INVALID_ARGUMENT", "amount", lambda q, k, b: q.launch(k, b, 0.5, global_size=8)),
        ("INVALID_ARGUMENT", "amount", lambda q, k, b: q.launch(k, b, 1 << 31, global_size=8)),
        ("INVALID_ARGUMENT", "takes 2", lambda q, k, b: q.launch(k, b, global_size=8)),
        ("INVALID_ARGUMENT", "data", lambda q, k, b: q.launch(k, b.view("f4"), 1, global_size=8)),
        (
            "INVALID_ARGUMENT",
            "to_device",
            lambda q, k, b: q.launch(k, np.zeros(8, "i4"), 1, global_size=8),
        ),
        ("INVALID_ARGUMENT", "a kernel", lambda q, k, b: q.launch("add", b, 1, global_size=8)),
        ("INVALID_LAUNCH", "global_size", lambda q, k, b: q.launch(k, b, 1)),
        (
            "INVALID_LAUNCH",
            "multiple",
            lambda q, k, b: q.launch(k, b, 1, global_size=7, local_size=4),
        ),
        ("INVALID_ARGUMENT", "overlap", lambda q, k, b: q.copy(b[:5], to=b[3:])),
        ("INVALID_ARGUMENT", "one size", lambda q, k, b: q.copy(b[:2], to=b[3:])),
        ("INVALID_ARGUMENT", "int32", lambda q, k, b: q.fill(b, 0.5)),
        ("INVALID_ARGUMENT", "float64", lambda q, k, b: q.write(b, np.zeros(8))),
        ("INVALID_ARGUMENT", "Buffer", lambda q, k, b: q.read(np.zeros(8))),
    ],
)
def test_a_wrong_command_raises_at_once_and_spares_the_rest(daemon, reason, words, wrong):
    gpu = daemon.connect()
    add, data = portable.compile(gpu)["add"], gpu.zeros(8, np.int32)
    earlier = {job.id for job in gpu.jobs()}
    with gpu.queue() as queue:
        queue.launch(add, data, 1, global_size=8)
        queue.launch(add, data, 1, global_size=8, local_size=4)
        assert words in failure(reason, wrong, queue, add, data).message
        queue.launch(add, data, 1, global_size=8)
    assert (data.read() == 3).all()
    states = {job.state for job in gpu.jobs(ended=9) if job.id not in earlier}
    assert "failed" not in states  # A check is no job.


def test_a_freed_buffer_is_refused_after_its_commands_have_run(gpu, common):
    source, target = gpu.to_device(np.arange(8, dtype=np.int32)), gpu.zeros(8, np.int32)
    with gpu.queue() as queue:
        queue.launch(common["copy"], source, target, global_size=8)
        source.free()
        failure("NOT_FOUND", queue.launch, common["copy"], source, target, global_size=8)
    assert target.read().tolist() == list(range(8))


@pytest.mark.parametrize(
    ("reason", "shape"),
    [("OUT_OF_BOUNDS", {"global_size": 9}), ("INVALID_LAUNCH", {"global_size": 2**62 + 1})],
)
def test_a_failed_command_drops_those_behind_it_and_no_others(gpu, common, reason, shape):
    add, data, other = common["add"], gpu.zeros(8, np.int32), gpu.zeros(8, np.int32)
    queue, out = gpu.queue(), np.full(8, -1, np.int32)
    for _ in range(100):
        queue.launch(add, data, 1, global_size=8, checked=True)
    queue.launch(add, other, 0, **shape, checked=True)
    for _ in range(3000):
        queue.launch(add, data, 1000, global_size=8)
    queue.write(data, np.zeros(8, np.int32))
    assert failure(reason, queue.read, data, out).details["step"] == 100
    assert (out == -1).all()
    queue.launch(add, data, 1, global_size=8)
    assert (queue.read(data) == 101).all()
    assert queue.wait().slices == 2


def test_a_crash_is_raised_by_the_block_and_not_hidden_by_its_effects(gpu, common):
    data = gpu.zeros(8, np.int32)

    def crash_and_go_on():
        with gpu.queue() as queue:
            queue.launch(common["crash"], 8, global_size=1)
            failure("BUFFER_LOST", eventually, lambda: data.read().any())
            queue.launch(common["add"], data, 1, global_size=8)

    assert failure("KERNEL_FAULT", crash_and_go_on).details["kernel"] == "crash"


def test_the_blocks_own_exception_comes_first(gpu, common):
    data = gpu.zeros(8, np.int32)

    def fail_twice():
        with gpu.queue() as queue:
            queue.launch(common["add"], data, 1, global_size=9, checked=True)
            raise KeyError("mine")

    with pytest.raises(KeyError) as caught:
        fail_twice()
    assert "OUT_OF_BOUNDS" in caught.value.__notes__[0]


def test_a_long_launch_is_sliced_holds_up_no_other_job_and_can_be_cancelled(gpu, common):
    flag, queue = gpu.zeros(1, np.uint32), gpu.queue()
    queue.launch(common["endure"], flag, **ENDLESS)
    queue.fill(flag, 7)
    job, data = running(gpu), np.zeros(4, np.int32)
    common["add"].run(data, 1, global_size=4)
    assert data.all()
    gpu.cancel(job.id)
    failure("CANCELLED", queue.wait)
    assert flag.item() == 0


def test_an_idle_queue_can_be_cancelled_and_loses_nothing_by_it(gpu, common):
    data, queue = gpu.zeros(1, np.int32), gpu.queue()
    for more_follows in (False, True):
        queue.launch(common["add"], data, 1, global_size=1)
        queue.read(data)
        gpu.cancel(running(gpu).id)
        if more_follows:
            queue.launch(common["add"], data, 100, global_size=1)
            failure("CANCELLED", queue.wait)
        else:
            assert queue.wait().slices == 2
    assert data.item() == 2


@pytest.mark.parametrize("limit", ["time_limit", "job_seconds"])
def test_short_launches_add_up_to_the_limit(daemon, limit):
    daemon.reload(**{"job_seconds": 0.2} if limit == "job_seconds" else {})
    gpu = daemon.connect()
    add, data = portable.compile(gpu)["add"], gpu.zeros(1, np.int32)
    queue = gpu.queue(time_limit=0.2 if limit == "time_limit" else None)

    def loop():
        for _ in range(10_000):
            for _ in range(100):
                queue.launch(add, data, 1, global_size=1)
            queue.wait() if limit == "time_limit" else queue.read(data)

    error = failure("TIME_LIMIT", loop)
    assert (error.details["limit"], limit in error.message) == (0.2, True)


def test_the_watchdog_ends_a_hung_command(daemon):
    daemon.reload(watchdog_seconds=1)
    gpu = daemon.connect()
    queue = gpu.queue()
    queue.launch(portable.compile(gpu)["hang"], gpu.zeros(2, np.int32), global_size=1)
    assert failure("WATCHDOG", queue.wait).details["kernel"] == "hang"


@pytest.mark.parametrize(("size", "most"), [(0, 40_000), (1 << 20, 80)], ids=["launches", "data"])
def test_a_client_that_runs_far_ahead_is_held_back(gpu, common, size, most):
    data, host, given = gpu.zeros(size or 4, np.uint8), np.zeros(size, np.uint8), []
    queue, stop = gpu.queue(), threading.Event()
    queue.launch(common["add"], data.view(np.int32), 1, global_size=1)
    queue.launch(common["endure"], gpu.zeros(1, np.uint32), **ENDLESS)

    def flood():
        while not stop.is_set():
            if size:
                queue.write(data, host)
            else:
                queue.launch(common["add"], data.view(np.int32), 1, global_size=1)
            given.append(None)

    def stuck():
        before = len(given)
        time.sleep(0.5)
        return before == len(given) > 0 or len(given) > most

    with ThreadPoolExecutor(1) as pool:
        flooding = pool.submit(flood)
        try:
            eventually(stuck)
            assert len(given) <= most
        finally:
            stop.set()
            gpu.cancel(running(gpu).id)
        flooding.result()
    failure("CANCELLED", queue.wait)


def test_large_reads_and_writes_keep_their_place(gpu, common):
    host = np.arange(3 << 20, dtype=np.int32)
    data = gpu.zeros(host.shape, np.int32)
    with gpu.queue() as queue:
        queue.fill(data, 9)
        queue.write(data, host)
        queue.launch(common["add"], data, 1, global_size=len(data))
        queue.write(data[: 1 << 19], host[: 1 << 19])
        result = queue.read(data)
    np.testing.assert_array_equal(result, host + (host >= 1 << 19))


def test_large_writes_wait_for_nothing(gpu, common):
    host = np.arange(7 << 20, dtype=np.uint32)
    data, seen = gpu.zeros(len(host) + 2, np.uint32), gpu.zeros((3, 1), np.uint32)
    blocker = common["endure"].submit(data, **ENDLESS)
    with gpu.queue() as queue:
        for number in range(3):
            host += 1
            queue.write(data[1:-1], host)
            queue.copy(data[1:2], to=seen[number])
        right, host[:] = host.copy(), 0
        blocker.cancel()
    assert seen.read().tolist() == [[1], [2], [3]]
    np.testing.assert_array_equal(data.read(), np.pad(right, 1))

    queue.launch(common["endure"], data, **ENDLESS)
    queue.write(data[1:-1], host)
    gpu.cancel(running(gpu).id)
    failure("CANCELLED", queue.wait)
    np.testing.assert_array_equal(data[1:-1].read(), right)


@pytest.mark.parametrize("before", [0, 3])
def test_a_lost_buffer_fails_its_own_command_and_those_before_it_run(gpu, common, before):
    lost, queue = gpu.zeros(4, np.int32), gpu.queue()
    queue.launch(common["add"], lost, 1, global_size=4)
    queue.wait()
    failure("KERNEL_FAULT", common["crash"].run, 8, global_size=1)
    data = gpu.zeros(4, np.int32)
    with gpu._session.sender.lock:  # They go as one batch.
        for buffer in [data] * before + [lost, data]:
            queue.launch(common["add"], buffer, 1, global_size=4)
    assert failure("BUFFER_LOST", queue.read, data).details["step"] == before
    assert data.read().tolist() == [before] * 4


@pytest.mark.parametrize("ending", ["wait", "read"])
@pytest.mark.parametrize("wrong", ["size", "alignment", "freed"])
def test_the_commands_before_a_refused_one_run_in_a_short_queue_too(daemon, gpu, wrong, ending):
    source = "KERNEL bump(GLOBAL int4 *data, int by) { data[0].x += by; }"
    bump, queue = portable.compile(gpu, source)["bump"], gpu.queue()
    element = np.dtype([(name, "i4") for name in "xyzw"])
    data, spare = gpu.zeros(1, element), gpu.zeros(8, np.int32).keep("spare")
    queue.launch(bump, data, 0, global_size=1)
    queue.wait()
    bad = spare[wrong == "alignment" :][:4].view(element)
    if wrong == "freed":
        daemon.connect(gpu.address).buffer("spare").free()
    with gpu._session.sender.lock:  # They go as one batch.
        queue.write(data, np.ones(1, element))
        queue.launch(bump, data, 2, global_size=1)
        queue.launch(bump, bad, 4, global_size=2**62 + 1 if wrong == "size" else 1)
        queue.launch(bump, data, 8, global_size=1)
        with pytest.raises(kernq.Error, match="In command 2 of the queue"):
            queue.wait() if ending == "wait" else queue.read(data)
    assert data.item() == (3, 1, 1, 1)
    spare.free()


def test_threads_may_share_a_queue(gpu, common):
    data, queue = gpu.zeros((4, 1), np.int32), gpu.queue()

    def count(row):
        for n in range(1, 1001):
            queue.launch(common["add"], data[row], 1, global_size=1)
            if n % 100 == 0:
                assert queue.read(data[row]) == n
                queue.wait()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, range(4)))


@pytest.mark.parametrize("seed", range(2))
def test_no_command_is_lost_or_repeated_when_the_connection_drops(daemon, seed):
    rng = random.Random(seed)
    with Relay(daemon.tcp) as relay:
        gpu = daemon.connect(relay.address)
        mix, right = portable.compile(gpu, MIX)["mix"], 0
        data, zero = gpu.zeros(1, np.uint32), gpu.zeros(1, np.uint32)
        queues = [gpu.queue(), gpu.queue()]
        for _ in range(6):
            relay.cut_after = rng.randint(1, 4000)
            for n in range(1500):
                queues[n // 200 % 2].launch(mix, data, zero, n, global_size=1)
                right = (right * 3 + n) % 2**32
            assert queues[0].read(data) == right
            assert relay.cut_after is None
        assert sum(queue.wait().slices for queue in queues) == 6 * 1501
        gpu.close()


def test_a_failure_that_nobody_has_heard_of_is_warned_of(gpu, common):
    data, queue = gpu.zeros(8, np.int32), gpu.queue()
    queue.launch(common["add"], data, 1, global_size=9, checked=True)
    with pytest.warns(RuntimeWarning, match="queue has failed.*OUT_OF_BOUNDS"):
        data.read()
    assert "written" not in failure("OUT_OF_BOUNDS", queue.wait).message
    data.read()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        gpu.queue().launch(common["add"], data, 1, global_size=9, checked=True)
        assert "queue has failed" in str(eventually(lambda: caught)[0].message)


def test_a_write_takes_even_a_read_only_array_as_it_is(gpu):
    data, host = gpu.zeros(8, np.int32), np.ones(8, np.int32)
    with gpu.queue() as queue:
        host.flags.writeable = False
        queue.write(data, host)
        host.flags.writeable = True
        host[:] = 9
    assert (data.read() == 1).all()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("seed", range(3))
def test_ctrl_c_at_any_line_never_repeats_or_silently_drops_a_command(daemon, seed):
    gpu, rng = daemon.connect(), random.Random(seed)
    add, outcomes = portable.compile(gpu)["add"], set()

    def interrupt(frame, event, _):
        nonlocal lines
        if "/kernq/" not in frame.f_code.co_filename:
            return None
        # A signal cannot come between the end of a `with` block and its exit, as a trace can.
        text = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
        if event == "line" and not text.startswith("with ") and (lines := lines - 1) == 0:
            raise KeyboardInterrupt
        return interrupt

    for _ in range(40):
        data, queue, given = gpu.zeros(1, np.int32), gpu.queue(), 64
        for _ in range(given):
            queue.launch(add, data, 1, global_size=1)
        lines = rng.randint(1, 260)
        with contextlib.suppress(KeyboardInterrupt):
            sys.settrace(interrupt)
            while lines > 0:  # A finaliser may swallow the interrupt.
                queue.launch(add, data, 1, global_size=1)
                given += 1
        sys.settrace(None)
        queue.launch(add, data, 1, global_size=1)
        try:
            queue.wait()
            assert data.item() in (given + 1, given + 2)
            outcomes.add("ok")
        except kernq.Error as error:
            assert data.item() <= given + 1
            outcomes.add(error.reason)
    assert outcomes == {"ok", "CANCELLED"}


def test_a_closed_client_has_no_queue(gpu, common):
    data, queue = gpu.zeros(1, np.uint32), gpu.queue()
    queue.launch(common["endure"], data, **ENDLESS)
    assert isinstance(queue, kernq.Queue)
    failure("INVALID_ARGUMENT", gpu.queue, time_limit=0)
    gpu.close()
    failure("CANCELLED", queue.wait)
    failure("UNAVAILABLE", gpu.queue)


def test_brief_and_slower_launches_keep_their_order(gpu):
    """The CPU device runs the first kind on the worker's own thread, and the second on others."""
    source = """KERNEL mix(GLOBAL uint *x, uint n) {
        size_t i = get_global_id(0);
        x[i] = x[i] * 31 + n + (sin(n * 1.f + x[i]) > 2);
    }"""
    mix, chance = portable.compile(gpu, source)["mix"], np.random.default_rng(0)
    buffer, expected = gpu.zeros(1 << 16, np.uint32), np.zeros(1 << 16, np.uint32)
    with gpu.queue() as queue:
        for n, size in enumerate(
            chance.choice([64, 1 << 16], 300).repeat(chance.integers(1, 5, 300))
        ):
            queue.launch(mix, buffer, n, global_size=int(size), local_size=64)
            expected[:size] = expected[:size] * 31 + n
    np.testing.assert_array_equal(buffer.read(), expected)


def test_a_value_that_is_taken_from_a_buffer_repeats_no_command(gpu, common):
    ones, total = gpu.to_device(np.ones(4, np.float32)), gpu.zeros(4, np.float32)
    spread, both = gpu.zeros(3, np.float32), gpu.zeros(2, np.float32)
    pair = portable.compile(gpu, "KERNEL k(GLOBAL float2 *a, float2 b) { *a = b; }")["k"]
    with gpu.queue() as queue:
        for _ in range(5):
            queue.launch(common["saxpy"], 1, ones, total, global_size=4)
            queue.fill(spread, total[0])
            queue.launch(pair, both, [total[0], spread[0]], global_size=1)
    assert both.read().tolist() == [5, 5]
    assert (total.read().tolist(), spread.read().tolist()) == ([5] * 4, [5] * 3)


def test_an_argument_that_reads_the_queues_own_buffer_repeats_no_command(gpu, common):
    class Wrapper:
        def __array__(self, dtype=None, copy=None):
            return total.read()

    total = gpu.to_device(np.ones(2, np.float32))
    pair = portable.compile(gpu, "KERNEL k(GLOBAL float2 *a, float2 b) { *a = b; }")["k"]
    with gpu.queue() as queue, queue._lock:  # The lock keeps the batch from being sent meanwhile.
        queue.launch(pair, gpu.zeros(2, np.float32), Wrapper(), global_size=1)
        queue.launch(common["saxpy"], 1, total, total, global_size=2)
        error = failure("INVALID_ARGUMENT", queue.launch, pair, total, Wrapper(), global_size=1)
    assert "of its own queue" in error.message
    assert total.read().tolist() == [2, 2]
