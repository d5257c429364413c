"""Long launches: progress, cancelling, limits and the watchdog."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest

from tests.support import portable
from tests.support.daemon import ROOT, environment, eventually, failure
from tests.support.portable import churned, long_job, outlast, rounds_for, wait_for

WATCHDOG = 0.6
ITEMS = 1 << 20


def seeds(count=ITEMS):
    return np.arange(1, count + 1, dtype=np.uint32)


def test_a_launch_many_times_longer_than_the_watchdog_finishes(daemon, common):
    job = state = None

    def run(rounds):
        nonlocal job, state
        job = common["churn"].submit(state := seeds(), rounds, 0, global_size=ITEMS)
        return job.result()

    run(1)
    daemon.reload(watchdog_seconds=WATCHDOG)
    rounds, report = outlast(5 * WATCHDOG, run)
    np.testing.assert_array_equal(state, churned(seeds(), rounds))
    assert report.longest_slice_seconds < WATCHDOG
    fractions = [event.fraction for event in job.events() if event.kind == "progress"]
    assert len(fractions) > 3
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1
    assert [event.kind for event in job.events()][:2] == ["queued", "started"]


def test_a_cheap_sky_does_not_lead_into_a_watchdog_in_the_scene(daemon, gpu, common):
    # The scene must be many waves of groups, so that it can be split at all.
    scene = 1 << 22 if gpu.devices()[0].is_gpu else 1 << 15
    items, first = 50 * scene, 49 * scene
    rounds = rounds_for(common["churn"], scene, 6 * WATCHDOG)
    daemon.reload(watchdog_seconds=WATCHDOG)
    with gpu.zeros(items, np.uint32) as state:
        state.fill(7)
        report = common["churn"].run(state, rounds, first, global_size=items, local_size=64)
        result = state.read()
    assert (result[:first] == 8).all()
    assert (result[first:] == churned(np.uint32([7]), rounds)).all()
    assert report.device_seconds > 1.5 * WATCHDOG


def test_a_few_long_groups_among_square_slices_each_run_once(gpu, common):
    source = """KERNEL k(GLOBAL uint *state, uint rounds, uint long_rounds) {
        size_t i = get_global_id(1) * get_global_size(0) + get_global_id(0);
        if (get_group_id(1) == 90 && get_group_id(0) % 64 == 5) rounds = long_rounds;
        uint x = state[i];
        for (uint round = 0; round < rounds; round++) x ^= x << 13, x ^= x >> 17, x ^= x << 5;
        state[i] = x + 1;
    }"""
    rounds = portable.rounds_for(common["churn"], ITEMS, 0.5)
    long_rounds = portable.rounds_for(common["churn"], 64, 0.2)
    state, is_long = seeds(), np.zeros((128, 512, 16), bool)
    is_long[90, 5::64] = True
    sizes = {"global_size": (8192, 128), "local_size": (16, 1)}
    portable.compile(gpu, source)["k"].run(state, rounds, long_rounds, **sizes)
    short, long = (portable.churned(seeds(), n) for n in (rounds, long_rounds))
    assert np.array_equal(state, np.where(is_long.ravel(), long, short))


def test_a_range_beyond_2_to_the_32(gpu):
    source = """KERNEL far(GLOBAL ulong *out, ulong wanted) {
        if (get_global_id(0) == wanted) out[0] += get_global_id(0), out[1] += get_global_size(0);
    }"""
    items, out = (1 << 32) + 4096, np.zeros(2, np.uint64)
    portable.compile(gpu, source)["far"].run(out, items - 3, global_size=items, local_size=1024)
    assert out.tolist() == [items - 3, items]


@pytest.mark.parametrize("size", [(10007,), (101, 103), (13, 1, 17), (1,)])
def test_a_prime_range_is_covered_once_and_not_overrun(gpu, size):
    source = """KERNEL mark(GLOBAL int *out, int width, int height) {
        out[get_global_id(0) + width * (get_global_id(1) + height * get_global_id(2))] += 1;
    }"""
    out = np.zeros(np.prod(size) + 5000, np.int32)
    portable.compile(gpu, source)["mark"].run(out, *(*size, 1)[:2], global_size=size)
    np.testing.assert_array_equal(out, np.arange(len(out)) < np.prod(size))


def test_cancel_acts_within_a_few_slices_and_keeps_buffers(gpu):
    source = """KERNEL count(GLOBAL uint *groups, uint rounds) {
        uint x = get_global_id(0) | 1;
        for (uint round = 0; round < rounds; round++) x = (x ^ x >> 7) * 2654435761u;
        if (get_local_id(0) == 0 || x == 0) atomic_add(groups, 1u);
    }"""
    groups, total = gpu.zeros(1, np.uint32), 1 << 30
    job = portable.compile(gpu, source)["count"].submit(
        groups, 20000, global_size=64 * total, local_size=64
    )
    beats = (event.fraction for event in job.events() if event.kind == "progress")
    seen = [next(beats) for _ in range(8)]
    job.cancel()
    failure("CANCELLED", job.result)
    # Progress comes about every five slices, so this is measured in work and not by the clock.
    a_beat = np.diff(seen).max()
    assert seen[-1] <= groups.read()[0] / total < seen[-1] + 4 * a_beat


def test_time_limit_keeps_buffers_and_arrays(gpu, common):
    buffer, state = gpu.to_device(np.arange(5)), seeds()
    error = failure(
        "TIME_LIMIT", common["churn"].run, state, 1 << 30, 0, global_size=ITEMS, time_limit=1e-3
    )
    assert "time_limit" in error.message
    np.testing.assert_array_equal(state, seeds())
    assert buffer.read().tolist() == [0, 1, 2, 3, 4]


def test_a_job_that_will_overrun_its_limit_says_so_early(gpu, capsys):
    job = long_job(gpu, time_limit=1.5)
    failure("TIME_LIMIT", job.result, progress=True)
    events = list(job.events())
    (warning,) = [event for event in events if event.kind == "warning"]
    assert "limit of 1.5 s" in warning.text
    assert "raise time_limit" in warning.text
    assert warning.fraction < events[-1].fraction / 2
    assert "over its limit of 1.5 s" in events[-2].text
    assert "At this rate" in capsys.readouterr().err


def test_job_seconds_caps_any_time_limit(daemon, gpu):
    daemon.reload(job_seconds=0.2)
    assert "job_seconds" in failure("TIME_LIMIT", long_job(gpu, time_limit=1e6).result).message


def test_a_client_that_vanishes_has_its_job_cancelled(daemon, gpu):
    buffer = gpu.to_device(np.arange(5))
    script = """
        import kernq, sys
        from tests.support import portable
        job = portable.long_job(kernq.connect(sys.argv[1]))
        portable.wait_for(job, "progress")
        print(job.id, flush=True)
        job.result()
    """
    command = [sys.executable, "-c", textwrap.dedent(script), daemon.address]
    with subprocess.Popen(command, env=environment(), cwd=ROOT, stdout=subprocess.PIPE) as client:
        id = client.stdout.readline().decode().strip()
        client.kill()
    (ended,) = eventually(lambda: daemon.events("job ended", job=id))
    assert ended["result"] == "CANCELLED"
    assert buffer.read().tolist() == [0, 1, 2, 3, 4]


def test_a_short_job_does_not_wait_for_ones_own_long_one(gpu, common):
    long = long_job(gpu)
    wait_for(long, "progress")
    data = np.zeros(100, np.int32)
    common["add"].run(data, 3, global_size=100)
    assert (data == 3).all()
    assert not long.done()


def test_an_endless_launch_that_runs_whole_is_killed(daemon, gpu, common):
    daemon.reload(watchdog_seconds=WATCHDOG)
    buffer = gpu.zeros(4, np.int32)
    error = failure(
        "WATCHDOG", common["hang"].run, np.zeros(2, np.int32), global_size=256, split=False
    )
    assert "endless loop" in error.message
    assert "divergent barrier" in error.message
    assert "runs whole cannot pause" in error.message
    assert failure("BUFFER_LOST", buffer.read).details["cause"] == "WATCHDOG"
    data = np.zeros(4, np.int32)
    common["add"].run(data, 1, global_size=4)
    assert data.tolist() == [1, 1, 1, 1]


def test_a_wild_pointer_fails_only_its_own_job(gpu, common):
    data = np.zeros(4, np.int32)
    common["add"].run(data, 1, global_size=4)
    crash = common["crash"].submit(0xDEAD0000BEE0, global_size=1)
    error = failure("KERNEL_FAULT", crash.result)
    assert "'crash'" in error.message
    assert "checked=True" in error.message
    common["add"].run(data, 1, global_size=4)
    assert data.tolist() == [2, 2, 2, 2]
