"""A loop of like jobs is submitted without a wait for each, and `submit` still raises refusals."""

import numpy as np
import pytest

import kernq
from kernq.session import credit
from tests.support import portable
from tests.support.daemon import failure
from tests.support.relay import Relay


@pytest.fixture(autouse=True)
def lasting_credit(monkeypatch):
    """A busy machine must not let it lapse."""
    monkeypatch.setattr(credit, "_LASTS_SECONDS", 60)


def add_to_each(add, rows):
    return [add.submit(row, n, global_size=len(row)) for n, row in enumerate(rows)]


def on_credit(jobs):
    return sum(job._follower.on_credit for job in jobs)


@pytest.mark.parametrize("width", [16, 50_000])
@pytest.mark.parametrize("remote", [False, True], ids=["same host", "over TCP"])
def test_each_runs_once_with_all_its_events_and_a_listing_has_it(daemon, remote, width):
    gpu, other = (daemon.connect(daemon.tcp if remote else None) for _ in range(2))
    rows = np.ones((100, width), np.int32)
    jobs = add_to_each(portable.compile(gpu)["add"], rows)
    listed = {info.id for info in other.jobs(ended=200)}
    assert {job.id for job in jobs} <= listed
    assert on_credit(jobs) > 50
    for job in jobs:
        kinds = [event.kind for event in job.events()]
        assert (kinds[0], kinds[-1]) == ("queued", "finished")
    assert (np.arange(1, 101) == rows.T).all()


def test_another_client_finds_a_job_as_soon_as_it_has_the_id(daemon):
    with Relay(daemon.tcp, delay=0.05) as relay, kernq.connect(relay.address) as slow:
        quick, add = daemon.connect(daemon.tcp), portable.compile(slow)["add"]
        jobs = add_to_each(add, np.zeros((3, 8), np.int32))
        assert on_credit(jobs) == 2
        assert quick.job(jobs[-1].id).result().slices == 1


def test_an_input_may_be_changed_as_soon_as_submit_returns(common):
    x, rows, jobs = np.zeros(8, np.int32), np.zeros((50, 8), np.int32), []
    for n, row in enumerate(rows):
        x[:] = n
        jobs.append(common["copy"].submit(x, kernq.Out(row), global_size=8))
    assert all(job.result() for job in jobs)
    assert on_credit(jobs)
    assert (np.arange(50) == rows.T).all()


def test_a_job_that_differs_or_uses_a_buffer_waits_to_be_accepted(gpu, common):
    buffer, add = gpu.zeros(8, np.int32), common["add"]
    assert on_credit(add_to_each(add, np.zeros((5, 8), np.int32)))
    failure("INVALID_ARGUMENT", add.submit, np.zeros(8, np.float32), 1, global_size=8)
    assert not on_credit([add.submit(buffer, 1, global_size=8) for _ in range(5)])


@pytest.mark.parametrize("clients", [1, 3])
def test_a_full_queue_is_told_by_submit_and_never_by_result(daemon, clients):
    daemon.reload(max_queued_jobs=100)
    kernels = [portable.compile(daemon.connect())["endure"] for _ in range(clients)]
    jobs = []

    def submit(kernel):
        out = kernq.Out(np.zeros(1, np.uint32))
        jobs.append(kernel.submit(out, global_size=1 << 36, local_size=64))

    def fill(kernel):
        for _ in range(200):
            submit(kernel)

    for kernel in kernels:
        submit(kernel)  # Each has credit by the time that the first has filled the queue.
    for kernel in kernels:
        failure("QUEUE_FULL", fill, kernel)
    assert on_credit(jobs)
    assert 101 <= len(jobs) <= 101 + 16 * (clients - 1)
    for job in jobs:
        job.cancel()
    for job in jobs:
        failure("CANCELLED", job.result)


def test_cuts_lose_none_and_repeat_none(daemon):
    with Relay(daemon.tcp) as relay, kernq.connect(relay.address) as gpu:
        add, rows = portable.compile(gpu)["add"], np.ones((200, 256), np.int32)
        relay.cut_after = relay.cut_every = 150_000
        jobs = add_to_each(add, rows)
        assert all(job.result() for job in jobs)
        assert relay.connections > 1
        relay.cut_after = relay.cut_every = None
    assert on_credit(jobs)
    assert (np.arange(1, 201) == rows.T).all()
    assert len(daemon.settled().events("job ended", job=jobs[100].id)) == 1
