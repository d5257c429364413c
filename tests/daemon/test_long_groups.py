"""Work-groups that outlast a slice, or the watchdog, or never end."""

import numpy as np
import pytest

import kernq
from tests.support import conformance, languages, portable
from tests.support.daemon import failure
from tests.support.portable import churned, outlast, wait_for

WATCHDOG = 0.5  # Any less, and a busy host's stalls would set it off.
FOREVER = 1 << 60

_WAITS = """
KERNEL count(GLOBAL volatile int *flag) { while (flag[0] == 0) flag[1] += 1; }

KERNEL wait_together(GLOBAL volatile int *flag) {
    LOCAL int seen;
    do {
        BARRIER;
        if (get_local_id(0) == 0) seen = atomic_add((GLOBAL int *)flag, 0);
        flag[1] = 7;
        BARRIER;
    } while (!seen);
}

// Each group works, and then waits for the other's result.
KERNEL meet(GLOBAL volatile uint *results, long turns) {
    uint me = get_group_id(0), x = me + 1;
    for (long turn = 0; turn < me * turns; turn++) x ^= x << 13, x ^= x >> 17, x ^= x << 5;
    results[me] = x + 1;
    while (results[1 - me] == 0) {}
    results[2 + me] = results[1 - me];
}

KERNEL tangle(GLOBAL volatile int *flag) {
    if (flag[1]) goto second;
first:
    flag[2] += flag[3];
second:
    flag[3] ^= flag[2] + 1;
    if (flag[0] == 0) goto first;
}
"""


@pytest.fixture
def long(gpu, language):
    languages.require(gpu, language)
    if language == "python":
        return gpu.compile(conformance.source(language, "pausing"), language=language)
    return gpu.compile((conformance.KERNELS / "pausing.h").read_text(), language=language)


@pytest.fixture
def chain(gpu):
    source = (conformance.KERNELS / "pausing.h").read_text()
    return gpu.compile(source, language=portable.language_of(gpu))["chain"]


@pytest.fixture
def waits(gpu):
    return portable.compile(gpu, _WAITS)


def seeds(count):
    return np.arange(1, count + 1, dtype=np.uint32)


def turns_for(run, seconds):
    turns, report = outlast(0.1, run)
    return int(turns * seconds / report.device_seconds) + 1


def test_one_work_item_runs_for_ten_times_the_watchdog(daemon, long):
    job = state = None

    def run(turns):
        nonlocal job, state
        job = long["chain"].submit(state := seeds(1), turns, global_size=1)
        return job.result()

    run(1)
    daemon.reload(watchdog_seconds=WATCHDOG)
    turns, report = outlast(10 * WATCHDOG, run)
    np.testing.assert_array_equal(state, churned(seeds(1), turns))
    assert report.longest_slice_seconds < WATCHDOG
    (warning,) = [event.text for event in job.events() if event.kind == "warning"]
    assert "One work-group has run for more than" in warning


def test_so_does_one_group_with_barriers_in_its_loop(daemon, long, language):
    state, tile = seeds(64), [kernq.Local(64, np.uint32)] * (language == "python")

    def run(turns):
        state[:] = seeds(64)
        return long["ring"].run(state, turns, *tile, global_size=64, local_size=64)

    run(1)
    daemon.reload(watchdog_seconds=WATCHDOG)
    turns, report = outlast(10 * WATCHDOG, run)
    np.testing.assert_array_equal(state, churned(np.roll(seeds(64), -turns), turns))
    assert report.longest_slice_seconds < WATCHDOG


@pytest.mark.parametrize("way", ["plain", "checked", "tiled", "queued", "padded"])
def test_many_long_groups_each_run_once(gpu, chain, way):
    items = (1 << 20 if gpu.devices()[0].is_gpu else 1024) + (way == "padded")
    sizes = {"global_size": items, "local_size": None if way == "padded" else 128}
    turns = turns_for(lambda n: chain.run(seeds(items), n, **sizes), 0.6)
    state = seeds(items)
    if way == "queued":
        with gpu.queue() as queue:
            queue.launch(chain, buffer := gpu.to_device(state), 3, global_size=128)
            queue.launch(chain, buffer, turns, global_size=128, local_size=128)
            queue.launch(chain, buffer, 5, global_size=128)
            state = queue.read(buffer)[:128]
        expected = churned(churned(churned(seeds(128), 3), turns), 5)
    else:
        argument = kernq.InOut(state, tiled=True) if way == "tiled" else state
        chain.run(argument, turns, **sizes, checked=way == "checked")
        expected = churned(seeds(items), turns)
    np.testing.assert_array_equal(state, expected)


def test_progress_says_how_long_groups_have_run_and_a_cancel_keeps_buffers(gpu, chain):
    kept, state = gpu.to_device(np.arange(5)), gpu.to_device(seeds(64))
    job = chain.submit(state, FOREVER, global_size=64)
    assert wait_for(job, "progress").text.startswith("groups have run for 1")
    assert gpu.usage()[0].device_memory > kept.nbytes + state.nbytes
    job.cancel()
    failure("CANCELLED", job.result)
    assert kept.read().tolist() == [0, 1, 2, 3, 4]
    np.testing.assert_array_equal(state.read(), seeds(64))


def test_a_short_job_overtakes_one_long_group(gpu, common, chain):
    long = chain.submit(seeds(1), FOREVER, global_size=1)
    wait_for(long, "started")
    for total in range(1, 6):
        common["add"].run(data := np.full(4, total, np.int32), 1, global_size=4)
        assert data.tolist() == [total + 1] * 4
    assert not long.done()


@pytest.mark.parametrize(("name", "items"), [("hang", 1), ("hang", 1 << 20), ("wait_together", 64)])
def test_a_wait_that_nothing_can_end_is_stopped_and_keeps_buffers(
    daemon, gpu, common, waits, name, items
):
    daemon.reload(watchdog_seconds=WATCHDOG)
    kept, kernel = gpu.to_device(np.arange(5)), (common if name == "hang" else waits)[name]
    flag, sizes = np.zeros(2, np.int32), {"global_size": items, "local_size": min(items, 64)}
    error = failure("WATCHDOG", kernel.run, flag, **sizes, time_limit=20)
    assert f"'{name}' is in an endless loop" in error.message
    assert kept.read().tolist() == [0, 1, 2, 3, 4]


def test_a_loop_that_changes_only_memory_runs_until_its_limit(daemon, gpu, waits, caplog):
    daemon.reload(watchdog_seconds=WATCHDOG)
    flag = gpu.zeros(2, np.int32)
    error = failure("TIME_LIMIT", waits["count"].run, flag, global_size=1, time_limit=4 * WATCHDOG)
    assert "before any work-group" in error.message
    assert flag.read()[1] != 0
    assert "One work-group has run for more than" in caplog.text


def test_groups_that_wait_for_each_other_meet(daemon, waits):
    def run(turns, results):
        return waits["meet"].run(results, turns, global_size=2, local_size=1)

    turns = turns_for(lambda n: run(n, np.zeros(4, np.uint32)), 4 * WATCHDOG)
    daemon.reload(watchdog_seconds=WATCHDOG)
    run(turns, results := np.zeros(4, np.uint32))
    slow = churned(np.uint32([2]), turns)[0]
    assert results.tolist() == [2, slow, slow, 2]


def test_what_cannot_pause_is_killed_and_says_why(daemon, gpu, waits):
    daemon.reload(watchdog_seconds=WATCHDOG)
    assert waits["count"].limits().why_no_pause == ""
    assert (why := waits["tangle"].limits().why_no_pause) == "it jumps into the middle of a loop"
    buffer = gpu.zeros(4, np.int32)
    assert (
        f"because {why}" in failure("WATCHDOG", waits["tangle"].run, buffer, global_size=1).message
    )
    failure("BUFFER_LOST", buffer.read)


def test_with_no_memory_to_pause_in_a_launch_still_runs(daemon, gpu, chain):
    daemon.reload(device_memory=4096, watchdog_seconds=WATCHDOG)
    chain.run(state := seeds(1024), 100, global_size=1024)
    np.testing.assert_array_equal(state, churned(seeds(1024), 100))
    error = failure("WATCHDOG", chain.run, state, FOREVER, global_size=1024)
    assert "of device memory, and you had 0" in error.message
