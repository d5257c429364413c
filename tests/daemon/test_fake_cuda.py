"""The host's side of the CUDA back end, on an imitated driver: see `tests.support.fake_cuda`."""

import re

import numpy as np
import pytest

import kernq
from tests.support import fake_cuda
from tests.support.daemon import eventually, failure
from tests.support.fake_cuda import FREE_BYTES, PAGE_BYTES, UNITS, WAVE, kernels

pytest.importorskip("cuda.bindings", reason="kernq[cuda] is not installed")

MAX_ALLOCATION = 12 << 20


@pytest.fixture(scope="module")
def daemon(launcher):
    with launcher("cuda", env=fake_cuda.environment(), max_allocation=MAX_ALLOCATION) as daemon:
        yield daemon.start()


@pytest.fixture
def gpu(daemon):
    with daemon.connect() as gpu:
        yield gpu


@pytest.fixture
def program(gpu):
    return gpu.compile(kernels.source(), language="cuda")


def census(program, **launch):
    facts = np.zeros(4, np.int64)
    program["census"].run(facts, **{"global_size": 1} | launch)
    return dict(zip(["held", "largest", "shared_bytes", "grid"], facts.tolist(), strict=True))


def toil(program, seconds):
    """Run a block for each of these times, exactly once. Return the blocks of each launch."""
    runs, launches = np.zeros((2, len(seconds)), np.int32)
    program["toil"].run(runs, launches, np.float32(seconds), grid=len(seconds), block=2)
    assert runs.tolist() == [2] * len(seconds)
    return [np.flatnonzero(launches == number) for number in np.unique(launches)]


@pytest.mark.parametrize("size", [1, 2, 3, 4097, 32767, 32768, 2 << 20, (9 << 20) + 3])
def test_copies_and_fills_pass_through_pinned_memory(gpu, size):
    data = np.random.default_rng(size).integers(256, size=size, dtype=np.uint8)
    source, target = gpu.to_device(data), gpu.zeros(size + 7, np.uint8)
    assert not target.read().any()
    target.fill(0xAB)
    target[3 : 3 + size].copy_from(source)
    assert target.read().tobytes() == b"\xab" * 3 + data.tobytes() + b"\xab" * 4


def test_a_buffer_over_the_largest_allocation_is_joined_and_given_back(gpu, program):
    before = census(program)["held"]
    data = np.arange((2 * MAX_ALLOCATION + PAGE_BYTES // 2) // 4, dtype=np.int32)
    buffer, seam = gpu.to_device(data), MAX_ALLOCATION // 4
    program["add"].run(buffer[seam - 50 : seam + 50], 7, global_size=100)
    data[seam - 50 : seam + 50] += 7
    np.testing.assert_array_equal(buffer.read(), data)
    assert census(program)["largest"] == MAX_ALLOCATION
    buffer.free()
    eventually(lambda: census(program)["held"] < before + PAGE_BYTES)


def test_a_full_device_is_a_memory_limit_and_does_no_harm(gpu, program):
    kept, before = gpu.to_device(np.arange(5)), census(program)["held"]
    failure("MEMORY_LIMIT", lambda: gpu.zeros(FREE_BYTES + 1, np.uint8).read())
    assert census(program)["held"] < before + PAGE_BYTES
    assert kept.read().tolist() == [0, 1, 2, 3, 4]


def test_slices_of_a_padded_range_with_an_offset_run_each_thread_once(launcher):
    with launcher("cuda", env=fake_cuda.environment(), slice_seconds=1e-9) as daemon:
        count = daemon.start().connect().compile(kernels.source(), language="cuda")["count"]
        runs = np.zeros((5, 16, 400), np.int32)
        report = count.run(runs, 400, 16, global_size=(307, 11, 3), global_offset=(64, 4, 1))
    expected = np.zeros_like(runs)
    expected[1:4, 4:15, 64:371] = 1
    np.testing.assert_array_equal(runs, expected)
    assert 307 % report.local_size[0]
    assert report.slices > WAVE


def test_an_offset_leaves_the_grid_alone(program):
    assert census(program, global_size=96, local_size=32, global_offset=640)["grid"] == 3


def test_blocks_that_would_start_after_the_budget_are_launched_again(program):
    """Two slices in flight each meet slow blocks, of which one wave takes more than the budget."""
    seconds = np.zeros(9000)
    seconds[300:400] = seconds[5000:5100] = 0.011
    launches = toil(program, seconds)
    assert max(map(len, launches)) > WAVE
    assert max(np.count_nonzero(seconds[blocks]) for blocks in launches) < 2 * WAVE


def test_waves_are_thinned_where_a_whole_one_would_meet_the_watchdog(launcher):
    with launcher("cuda", env=fake_cuda.environment(), watchdog_seconds=2) as daemon:
        program = daemon.start().connect().compile(kernels.source(), language="cuda")
        launches = toil(program, [0.55] * WAVE)
    assert list(map(len, launches)) == [UNITS] * (WAVE // UNITS)


def test_a_cancel_leaves_no_slice_behind_in_a_lane(gpu, program):
    runs, launches = gpu.zeros(100_000, np.int32), gpu.zeros(100_000, np.int32)
    seconds = np.full(100_000, 0.001, np.float32)
    job = program["toil"].submit(runs, launches, seconds, grid=len(seconds), block=1)
    next(event for event in job.events() if event.kind == "progress" and event.fraction > 0.001)
    job.cancel()
    failure("CANCELLED", job.result)
    done = runs.read()
    toil(program, [0.001] * 10 * WAVE)
    np.testing.assert_array_equal(runs.read(), done)
    assert done.max() == 1


def test_shared_memory_beyond_48_kib_is_asked_for(program):
    assert census(program, shared_bytes=100_000)["shared_bytes"] == 100_000
    failure("INVALID_LAUNCH", census, program, shared_bytes=1 << 20)


def test_a_cooperative_kernel_is_launched_so_and_must_fit_one_wave(program):
    data = np.zeros(WAVE + 1, np.int32)
    assert program["meet"].run(data, grid=WAVE, block=1).slices == 1
    assert data.tolist() == [1] * WAVE + [0]
    error = failure("INVALID_LAUNCH", program["meet"].run, data, grid=WAVE + 1, block=1)
    assert error.details["max_groups"] == WAVE
    failure("UNSUPPORTED", program["meet"].run, data, grid=1, block=1, global_offset=1)


def test_a_fault_is_put_into_words_and_the_worker_replaced(gpu, program):
    buffer = gpu.zeros(4, np.int32)
    error = failure("KERNEL_FAULT", program["poke"].run, buffer, 1 << 40, global_size=1)
    assert "illegal address" in error.message
    failure("BUFFER_LOST", buffer.read)
    data = np.zeros(4, np.int32)
    program["poke"].run(data, 2, global_size=1)
    assert data.tolist() == [0, 0, 1, 0]


def test_shared_memory_behind_a_condition_needs_room_only_when_it_is_used(gpu, program):
    stash, data = program["stash"], np.zeros(1, np.int32)
    stash.run(data, 0, grid=1, block=1)
    assert data == 1
    steps = [program["add"].step(data, 1, global_size=1), stash.step(data, 3, grid=1, block=1)]
    for job in (steps[1:], steps):
        assert "Give shared_bytes" in failure("KERNEL_FAULT", gpu.run, job).message
    too_little = failure("KERNEL_FAULT", stash.run, data, 3, grid=1, block=1, shared_bytes=4)
    assert "no room" not in too_little.message
    stash.run(data, 3, grid=1, block=1, shared_bytes=16)
    assert data == 0


def test_a_failed_assert_is_read_from_what_the_driver_printed(program):
    error = failure("KERNEL_FAULT", program["insist"].run, np.int32([0]), grid=1, block=1)
    assert error.message.startswith(
        "Work-item 33 of kernel 'insist' stopped. An assert failed on line 7 of kernel.cu: *data"
    )


def test_a_kernel_that_prints_gets_a_large_buffer_and_starts_thin(program):
    program["say"].run(launches := np.zeros(2 * WAVE, np.int32), grid=len(launches), block=1)
    assert (launches == launches.min()).sum() == UNITS


def test_the_cures_for_slips_in_cuda_work(program):
    add, names = program["add"], {"np": np, "v": np.ones((3, 4), "f4")}
    error = failure("INVALID_ARGUMENT", program["twice"].run, names["v"], global_size=3)
    exec(re.search(r"v = .*\)", error.message)[0], names)
    program["twice"].run(names["v"], global_size=3)
    assert names["v"].tolist() == [[2, 2, 2]] * 3

    data = np.zeros(64, np.int32)
    error = failure("INVALID_LAUNCH", add.run, data, 1, grid=(1, 1), block=(64, 64))
    assert "Use local_size=(32, 32) or less" in error.message
    assert add.run(data, 1, global_size=(64, 64), local_size=(32, 32)).local_size == (32, 32)
    for arguments, words in [
        ((data, 1, kernq.Local(8, "f4")), "give shared_bytes"),
        ((data.ctypes.data | 1 << 40, 1), "Pass the array itself"),
    ]:
        assert words in failure("INVALID_ARGUMENT", add.run, *arguments, global_size=1).message


def test_small_launches_keep_their_order_and_their_values(gpu, program):
    state, expected = gpu.to_device(np.arange(40)), np.arange(40)
    steps = []
    for step in range(300):
        count = 40 if step % 7 else 33
        steps.append(program["mix"].step(state, 2 * step + 1, step % 100, global_size=count))
        expected[:count] = expected[:count] * (2 * step + 1) + step % 100
        if step % 90 == 89:
            steps.append(kernq.Fill(state[:2], step))
            expected[:2] = step
    gpu.run(steps)
    np.testing.assert_array_equal(state.read(), expected)


@pytest.mark.parametrize("seed", range(3))
def test_a_queue_keeps_its_order_among_launches_ahead_slices_and_copies(gpu, program, seed):
    random, expected = np.random.default_rng(seed), np.arange(70_000)
    state, kept = gpu.to_device(expected), gpu.zeros(50, np.int64)
    spans = [(0, 40), (0, 33), (32, 17), (0, len(expected))]  # The last is sliced at first.
    with gpu.queue() as queue:
        for step in range(1000):
            first, count = spans[random.choice(4, p=[0.5, 0.25, 0.24, 0.01])]
            factor, term = 2 * int(random.integers(1 << 40)) + 1, step % 200 - 100
            queue.launch(
                program["mix"], state, factor, term, global_size=count, global_offset=first
            )
            expected[first:][:count] = expected[first:][:count] * factor + term
            match random.integers(100):
                case 0:
                    queue.write(state[5:8], [step, 1, 2])
                    expected[5:8] = step, 1, 2
                case 1:
                    queue.fill(state[30:35], step)
                    expected[30:35] = step
                case 2:
                    queue.copy(state[:50], to=kept)
                    np.testing.assert_array_equal(queue.read(kept), expected[:50])
    np.testing.assert_array_equal(state.read(), expected)


def test_small_launches_are_queued_ahead_but_not_without_bound(gpu, program):
    ahead = gpu.zeros(1000, np.int32)
    gpu.run([program["look_back"].step(ahead, step, global_size=1) for step in range(1000)])
    assert 10 < ahead.read().max() < 500


@pytest.mark.parametrize("queued", [False, True])
def test_a_crash_among_launches_ahead_names_their_range(gpu, program, queued):
    data = gpu.zeros(4, np.int32)
    launches = [(program["add"], data, step) for step in range(1000)]
    launches[700] = (program["poke"], data, 1 << 40)

    def run():
        if not queued:
            gpu.run([kernel.step(*values, global_size=1) for kernel, *values in launches])
            return
        with gpu.queue() as queue:
            for launch in launches:
                queue.launch(*launch, global_size=1)

    error = failure("KERNEL_FAULT", run)
    first, last = error.details["step"], error.details.get("last_step", 700)
    assert 200 < first <= 700 <= last < 1000
    # Where a queue's batches end depends on timing, so the culprit may have been alone.
    assert (queued and first == last) or f"s {first} to {last}" in error.message
    assert "'poke'" in error.message


def test_a_refusal_among_launches_ahead_names_its_step_and_those_before_it_have_run(gpu, program):
    data = gpu.zeros(WAVE + 1, np.int32)
    add = program["add"].step(data, 1, global_size=1)
    too_many = program["meet"].step(data, grid=WAVE + 1, block=1)
    error = failure("INVALID_LAUNCH", gpu.run, [add] * 5 + [too_many, add])
    assert (error.details["step"], error.details.get("last_step")) == (5, None)
    assert data.read().tolist() == [5] + [0] * WAVE


def test_a_refusal_amid_like_launches_is_not_laid_at_the_first(gpu, program):
    data, amounts = gpu.zeros(1, np.int32), [1, 1, 1, fake_cuda.REFUSED, 1]
    steps = [program["add"].step(data, amount, global_size=1) for amount in amounts]
    error = failure("MEMORY_LIMIT", gpu.run, [program["poke"].step(data, 0, global_size=1), *steps])
    assert (error.details["step"], error.details["last_step"], data.item()) == (1, 5, 4)


def test_windows_are_pinned_and_let_go_as_clients_come_and_leave(daemon, gpu):
    gpu.zeros(1, np.uint8)  # It keeps the worker.
    for number in range(9):
        with daemon.connect() as other:
            data = np.arange(number, number + (1 << 20), dtype=np.int32)
            add = other.compile(kernels.source(), language="cuda")["add"]
            add.run(data, 7, global_size=100)
            assert np.array_equal(
                data - number, np.arange(1 << 20) + 7 * (np.arange(1 << 20) < 100)
            )
