"""Connections that drop, and jobs that outlive their clients."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernq
from tests.support import portable
from tests.support.daemon import eventually, failure
from tests.support.portable import churned
from tests.support.relay import Relay


@pytest.fixture
def relay(daemon):
    with Relay(daemon.tcp) as relay:
        yield relay


@pytest.mark.parametrize("cut_after", [1, 3 << 20, 11 << 20], ids=["submit", "upload", "download"])
def test_a_drop_at_any_stage_is_mended_and_the_job_runs_once(daemon, relay, cut_after):
    gpu = daemon.connect(relay.address)
    add, counter = portable.compile(gpu)["add"], gpu.zeros(1, np.int32)
    data = np.arange(2 << 20, dtype=np.int32)
    relay.cut_after = cut_after
    gpu.run([add.step(counter, 1, global_size=1), add.step(data, 1, global_size=len(data))])
    assert relay.cut_after is None
    assert (data == np.arange(1, len(data) + 1)).all()
    assert counter.read() == 1


def test_a_job_whose_answer_was_lost_is_not_run_again(daemon, relay):
    gpu = daemon.connect(relay.address)
    add, counter = portable.compile(gpu)["add"], gpu.zeros(1, np.int32)
    before, relay.deaf = len(daemon.settled().events("job ended")), True
    with ThreadPoolExecutor(1) as pool:
        report = pool.submit(add.run, counter, 1, global_size=1)
        eventually(lambda: daemon.events("job ended")[before:])
        relay.cut()
        assert report.result().slices == 1
    assert counter.read() == 1


def test_a_long_outage_ends_all_but_detached_jobs(daemon, relay, monkeypatch):
    monkeypatch.setattr("kernq.session.link._OUTAGE_SECONDS", 0.5)
    gpu = daemon.connect(relay.address)
    add, buffer = portable.compile(gpu)["add"], gpu.zeros(1, np.int32)
    attached, detached = portable.long_job(gpu), portable.long_job(gpu, detach=True)
    relay.blocked = True
    relay.cut()
    failure("UNAVAILABLE", attached.result)
    assert detached.id in failure("UNAVAILABLE", detached.result).message
    eventually(lambda: daemon.events("job ended", job=attached.id, result="CANCELLED"))

    relay.blocked = False
    eventually(lambda: _answers(gpu))
    assert [job.id for job in gpu.jobs(ended=0)] == [detached.id]
    found = gpu.job(detached.id)
    portable.wait_for(found, "progress")
    found.cancel()
    failure("CANCELLED", found.result)
    failure("BUFFER_LOST", buffer.read)
    data = np.zeros(4, np.int32)
    add.run(data, 2, global_size=4)
    assert (data == 2).all()


def _answers(gpu):
    try:
        return gpu.devices()
    except kernq.Error:
        return None


def test_a_detached_result_is_fetched_later_by_id(daemon, gpu):
    source = r"""typedef struct { uint state; float weight[2]; } Item;
        KERNEL label(GLOBAL Item *items, GLOBAL const uint *state) {
            items[get_global_id(0)].state = state[get_global_id(0)];
            if (get_global_id(0) == 0) printf("done\n");
        }"""
    state = np.arange(1, 100_001, dtype=np.uint32)
    items = np.ones((250, 400), [("state", "u4"), ("weight", "f4", 2)])
    steps = [
        portable.compile(gpu)["churn"].step(state, 3000, 0, global_size=len(state)),
        portable.compile(gpu, source)["label"].step(items, state, global_size=len(state)),
    ]
    expected, id = churned(state, 3000), gpu.submit(steps, detach=True).id
    gpu.close()

    later = daemon.connect()
    for _ in range(2):
        report = later.job(id).result()
        np.testing.assert_array_equal(report.arrays["state"], expected)
        np.testing.assert_array_equal(report.arrays["items"]["state"], expected.reshape(250, 400))
        assert (report.arrays["items"]["weight"] == 1).all()
        assert report.output == "done\n"
    assert (later.jobs(ended=1)[0].id, later.jobs(ended=1)[0].detached) == (id, True)
    later.delete_result(id)
    assert "no longer kept" in failure("NOT_FOUND", later.job(id).result).message
    failure("NOT_FOUND", later.job, "no-such-job")


def test_results_are_kept_within_a_quota_and_for_a_time(daemon, gpu, common):
    daemon.reload(result_seconds=0.01)
    eventually(lambda: gpu.usage()[0].result_bytes == 0)
    daemon.reload(result_space="1MiB", result_seconds=1000)
    data = np.zeros(200_000, np.int32)
    job = common["add"].submit(data, 1, global_size=len(data), detach=True)
    assert job.result().arrays["data"] is data
    assert data.all()
    error = failure("MEMORY_LIMIT", common["add"].submit, data, 1, global_size=1, detach=True)
    assert (error.details["held"], error.details["limit"]) == (800_000, 1 << 20)
    daemon.reload(result_seconds=0.01)
    eventually(lambda: not list(daemon.state.glob("results-1/*/*")))
    failure("NOT_FOUND", gpu.job(job.id).result)


def test_a_detached_failure_is_kept_too(daemon, gpu, common):
    job = common["add"].submit(np.zeros(4, "i4"), 1, global_size=5, checked=True, detach=True)
    first = failure("OUT_OF_BOUNDS", job.result)
    again = failure("OUT_OF_BOUNDS", daemon.connect().job(job.id).result)
    assert (again.message, again.details) == (first.message, first.details)
