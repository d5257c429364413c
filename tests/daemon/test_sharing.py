"""Several users on one device: none can crash, starve or read another."""

import numpy as np
import pytest

from tests.support import portable
from tests.support.daemon import eventually, failure
from tests.support.portable import blow_up, churned, long_job, wait_for


@pytest.fixture(scope="module")
def _lab(launcher, backend):
    with launcher(backend) as daemon:
        daemon.tokens = {name: daemon.user("add", name) for name in ("ada", "bo")}
        yield daemon.start()


@pytest.fixture
def lab(_lab):
    settings = dict(_lab.settings)
    yield _lab
    _lab.close_clients()
    _lab.settings = settings
    _lab.reload()


@pytest.fixture
def ada(lab):
    return lab.connect(token=lab.tokens["ada"])


@pytest.fixture
def bo(lab):
    return lab.connect(token=lab.tokens["bo"])


def test_a_crash_a_hang_and_a_blow_up_leave_a_neighbour_alone(lab, ada, bo):
    assert not lab.events("running without a sandbox")
    mine, theirs = portable.compile(ada), portable.compile(bo)
    seeds = np.arange(1, (1 << 16) + 1, dtype=np.uint32)
    kept, state = ada.to_device(seeds), seeds.copy()
    rounds = portable.rounds_for(mine["churn"], len(seeds), 0.02)
    steps = [mine["churn"].step(state, rounds, 0, global_size=len(seeds))] * 150
    endless, finite = long_job(ada), ada.submit(steps)
    wait_for(finite, "started")
    lab.reload(watchdog_seconds=1.5, compile_memory="300MiB")

    failure("KERNEL_FAULT", theirs["crash"].run, 8, global_size=1)
    failure("WATCHDOG", theirs["hang"].run, np.zeros(2, np.int32), global_size=64, split=False)
    failure("COMPILE_LIMIT", portable.compile, bo, blow_up())

    assert not endless.done()
    endless.cancel()
    failure("CANCELLED", endless.result)
    finite.result()
    expected = seeds[:64]
    for _ in steps:
        expected = churned(expected, rounds)
    np.testing.assert_array_equal(state[:64], expected)
    np.testing.assert_array_equal(kept.read(), seeds)


def test_a_hung_kernel_blocks_nobody(lab, ada, bo):
    add, data = portable.compile(ada)["add"], np.zeros(4, np.int32)
    add.run(data, 1, global_size=4)
    lab.reload(watchdog_seconds=3)
    hung = portable.compile(bo)["hang"].submit(np.zeros(2, np.int32), global_size=1, split=False)
    wait_for(hung, "started")
    for _ in range(5):
        add.run(data, 1, global_size=4)
    assert not hung.done()
    assert (data == 6).all()
    failure("WATCHDOG", hung.result)


def test_many_jobs_win_no_more_device_time_than_one(ada, bo):
    many, one = [long_job(ada) for _ in range(12)], long_job(bo)
    for job in (many[0], one):
        wait_for(job, "started")

    def seconds():
        return np.array([sum(job.device_seconds for job in gpu.jobs(ended=0)) for gpu in (ada, bo)])

    before = seconds()
    eventually(lambda: (seconds() - before).sum() > 3)
    spent = seconds() - before
    assert spent[1] / spent.sum() == pytest.approx(0.5, abs=0.15)


def test_a_job_waits_for_running_jobs_but_not_for_buffers(lab, ada):
    lab.reload(device_memory="10MiB")
    common, six = portable.compile(ada), np.zeros(6 << 18, np.int32)
    hog = common["endure"].submit(six.view(np.uint32), global_size=1 << 36, local_size=64)
    waiter = common["add"].submit(data := six.copy(), 1, global_size=len(six))
    assert "6 MiB of device memory" in wait_for(waiter, "waiting").text
    hog.cancel()
    assert any("waited" in note for note in waiter.result().notes)
    assert data.all()

    buffer = ada.to_device(six)
    error = failure("MEMORY_LIMIT", common["add"].submit, data, 1, global_size=1)
    assert error.details.items() >= {"needed": 6 << 20, "held": 6 << 20, "limit": 10 << 20}.items()
    del buffer
    ada.to_device(six)


def test_contexts_count_against_the_device(ada):
    ada.zeros(1, np.int32)
    (device,) = ada.devices()
    assert device.memory_held >= 256 << 20
    error = failure("MEMORY_LIMIT", ada.zeros, device.memory, np.uint8)
    assert error.details["limit"] <= device.memory - (256 << 20)


def test_a_worker_over_host_memory_is_ended(lab, ada):
    """A worker on the CPU fits the least cap, so there a private array takes it over."""
    source = """KERNEL hoard(GLOBAL int *out) {
        volatile int own[1 << 24];
        for (int i = 0; i < 1 << 27; i++) own[(i * 1024u) % (1 << 24)] = i;
        out[get_global_id(0)] = own[out[0]];
    }"""
    ada.zeros(1, np.int32)
    lab.reload(host_memory="1MiB")
    if ada.devices()[0].is_gpu:
        error = eventually(lambda: _error_of(long_job(ada, time_limit=2)))
    else:
        hoard = portable.compile(ada, source)["hoard"]
        error = _error_of(hoard.submit(np.zeros(2, np.int32), global_size=2, local_size=1))
    assert error.reason in ("MEMORY_LIMIT", "BUFFER_LOST")
    assert "host_memory" in error.message


def _error_of(job):
    return list(job.events())[-1].error


def test_idle_workers_and_abandoned_buffers_are_reclaimed(lab, ada, bo):
    kept = ada.to_device([1, 2, 3])
    portable.compile(bo)["add"].run(np.zeros(4, np.int32), 1, global_size=4)
    eventually(lambda: len(lab.children("worker")) == 3)  # with the spare
    lab.reload(idle_seconds=0.1)
    eventually(lambda: len(lab.children("worker")) == 2)
    assert kept.read().tolist() == [1, 2, 3]
    lab.reload(buffer_seconds=0.1)
    eventually(lambda: len(lab.children("worker")) == 1)
    assert "buffer_seconds" in failure("BUFFER_LOST", kept.read).message


def test_an_include_cannot_reach_the_daemons_files(lab, ada, tmp_path):
    for secret in (lab.state / "secret.h", tmp_path / "secret.h"):
        secret.write_text("#error the secret is out")
        error = failure("COMPILE_FAILED", portable.compile, ada, f'#include "{secret}"')
        assert "the secret is out" not in error.details["log"]
