"""Detached jobs that are still waiting for earlier ones when their worker or the daemon ends."""

import signal

import numpy as np
import pytest

import kernq
from tests.support import portable
from tests.support.daemon import eventually, failure
from tests.support.long_work import assert_nothing_is_held, files

# Most tests cancel the job that holds the others up.
pytestmark = pytest.mark.filterwarnings("ignore:It waited for job")

ENDLESS = {"global_size": 1 << 36, "local_size": 64}


@pytest.fixture
def daemon(own):
    yield own
    own.close_clients()
    gpu = own.connect()
    for job in gpu.jobs(ended=0):
        gpu.cancel(job.id)
    eventually(lambda: not gpu.jobs(ended=0))
    for job in gpu.jobs(ended=99):
        gpu.delete_result(job.id)
    for info in gpu.buffers():
        gpu.buffer(info.name).free()
    assert_nothing_is_held(own, gpu)


def hold_up(common, buffer, **options):
    job = common["endure"].submit(buffer.view(np.uint32), **ENDLESS, **options)
    portable.wait_for(job, "started")
    return job


@pytest.mark.parametrize("mishap", ["crash", "SIGKILL"])
def test_a_waiting_job_keeps_the_buffers_that_are_its_alone(daemon, gpu, common, mishap):
    state, given = gpu.zeros(8, np.int32).keep("state"), gpu.to_device(np.arange(8, dtype=np.int32))
    first = hold_up(common, state, detach=True)
    second = common["copy"].submit(given, state, global_size=8, detach=True)
    if mishap == "crash":
        failure("KERNEL_FAULT", portable.compile(daemon.connect())["crash"].run, 8, global_size=1)
    else:
        daemon.restart(signal.SIGKILL)
    later = daemon.connect()
    later.cancel(first.id)
    second.result()
    assert later.buffer("state").read().tolist() == list(range(8))


def test_a_waiting_job_is_safe_once_its_clients_own_writes_are_done(daemon, gpu, common):
    state, given = gpu.zeros(8, np.int32).keep("state"), gpu.zeros(8, np.int32)
    first, gate = hold_up(common, state, detach=True), hold_up(common, given)
    writer = common["add"].submit(given, 7, global_size=8)
    second = common["copy"].submit(given, state, global_size=8, detach=True)
    gate.cancel()
    writer.result()
    eventually(lambda: daemon.events("job saved", job=second.id), 5)
    later = daemon.restart(signal.SIGKILL).connect()
    later.cancel(first.id)
    second.result()
    assert (later.buffer("state").read() == 7).all()


def test_no_job_goes_on_without_the_work_that_the_restart_cost(daemon, gpu, common):
    """Two jobs wait for one that is not detached, and the last waits only for the second."""
    state, copy = (gpu.zeros(8, np.int32).keep(name) for name in ("state", "copy"))
    hold_up(common, state)
    jobs = [
        common["add"].submit(state, 1, global_size=8, detach=True),
        common["copy"].submit(state, copy, global_size=8, detach=True),
        gpu.submit([kernq.Copy(copy, to=np.zeros(8, np.int32))], detach=True),
    ]
    daemon.restart()
    errors = [failure("UNAVAILABLE", job.result) for job in jobs]
    assert f"waited for job {jobs[1].id}" in errors[2].message


def test_a_restart_does_not_hide_that_an_earlier_job_failed(daemon, gpu, common):
    state, other = (gpu.zeros(8, np.int32).keep(name) for name in ("state", "other"))
    failed, slow = (hold_up(common, buffer, detach=True) for buffer in (state, other))
    last = common["copy"].submit(state, other, global_size=8, detach=True)
    failed.cancel()
    failure("CANCELLED", failed.result)
    daemon.restart().connect().cancel(slow.id)
    with pytest.warns(RuntimeWarning, match=f"It waited for job {failed.id}, which failed"):
        last.result()


def test_a_job_is_told_of_a_write_that_went_with_its_client_before_it_began(daemon, gpu, common):
    state = gpu.zeros(8, np.int32).keep("state")
    slow = hold_up(common, state, detach=True)
    dropped = common["add"].submit(state, 1, global_size=8)
    last = common["add"].submit(state, 2, global_size=8, detach=True)
    gpu.close()
    eventually(lambda: daemon.events("job saved", job=last.id))
    later = daemon.restart().connect()
    later.cancel(slow.id)
    with pytest.warns(RuntimeWarning, match=f"job {dropped.id}, which failed"):
        later.job(last.id).result()
    assert (later.buffer("state").read() == 2).all()


def test_a_waiting_job_never_follows_pointers_from_before_a_restart(daemon, gpu, common):
    source = """
    KERNEL point(GLOBAL ulong *links, GLOBAL int *data) { links[0] = (ulong)data; }
    KERNEL follow(GLOBAL const ulong *links, GLOBAL int *data, GLOBAL int *out) {
        out[0] = *(GLOBAL int *)links[0];
    }"""
    program, out = portable.compile(gpu, source), gpu.zeros(1, np.int32).keep("out")
    links, data = gpu.zeros(1, np.uint64), gpu.zeros(1, np.int32)
    program["point"].run(links, data, global_size=1)
    first = hold_up(common, out, detach=True)
    job = program["follow"].submit(links, data, out, global_size=1, detach=True)
    daemon.restart().connect().cancel(first.id)
    failure("UNAVAILABLE", job.result)
    assert not daemon.events("worker died")
    eventually(lambda: not files(daemon, "unfinished-1/*/*"))
