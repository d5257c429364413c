"""Jobs, reads and writes that overlap in time, or fail."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernq
from tests.support import portable
from tests.support.daemon import failure


@pytest.fixture
def slow(common):
    """As many rounds of `churn` as keep one group busy for a third of a second."""
    return portable.rounds_for(common["churn"], 64, 0.3)


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize("change", ["fill", "write"])
def test_a_read_or_a_write_of_any_size_is_one_moment(daemon, shared_memory, change):
    gpu, stop = daemon.connect(shared_memory=shared_memory), threading.Event()
    buffer = gpu.zeros(8 << 20, np.int32)

    def keep_changing():
        value = 0
        while not stop.is_set():
            value += 1
            if change == "fill":
                buffer.fill(value)
            else:
                buffer.write(np.full(buffer.shape, value, np.int32))

    with ThreadPoolExecutor(1) as pool:
        changing, seen = pool.submit(keep_changing), set()
        try:
            while len(seen) < 4 and not changing.done():
                (value,) = np.unique(buffer.read()[:: 1 << 18])
                seen.add(value)
        finally:
            stop.set()
        changing.result()


@pytest.mark.parametrize("stop", ["time_limit", "cancel"])
def test_a_job_that_did_all_its_work_has_finished(gpu, common, slow, stop):
    state = gpu.to_device(np.ones(64, np.uint32))
    limit = 0.01 if stop == "time_limit" else None
    one_piece = {"global_size": 64, "local_size": 64, "split": False}
    job = common["churn"].submit(state, slow, 0, **one_piece, time_limit=limit)
    if stop == "cancel":
        portable.wait_for(job, "started")
        job.cancel()
    assert job.result().slices == 1
    assert (state.read() == portable.churned(np.uint32(1), slow)).all()


def test_a_job_behind_a_failed_one_hears_of_it(gpu, common):
    written, spared = gpu.zeros(1, np.uint32), gpu.zeros(1, np.int32)
    first = common["endure"].submit(written, global_size=1 << 36, local_size=64)
    portable.wait_for(first, "started")
    behind = common["add"].submit(written.view(np.int32), 1, global_size=1)
    with gpu.queue() as queue:
        queue.copy(written.view(np.int32), to=spared)
        spared_note = common["add"].run(np.zeros(1, np.int32), 1, global_size=1).notes
        gpu.submit([kernq.Fill(spared, 0)])
        first.cancel()
        reports = [behind.result(), queue.wait()]
    failure("CANCELLED", first.result)
    assert all(any(first.id in note for note in report.notes) for report in reports)
    assert not any(first.id in note for note in spared_note)


def test_a_job_behind_a_queue_that_failed_between_two_batches_hears_of_it(gpu, common):
    data, flag, queue = gpu.zeros(1, np.int32), gpu.zeros(1, np.uint32), gpu.queue()
    queue.fill(data, 1)
    queue.read(data)
    gate = common["endure"].submit(flag, global_size=1 << 36, local_size=64)
    queue.copy(flag.view(np.int32), to=data)
    behind = common["add"].submit(data, 1, global_size=1)
    (failed,) = {job.id for job in gpu.jobs(ended=0)} - {gate.id, behind.id}
    gpu.cancel(failed)
    assert any(failed in note for note in behind.result().notes)
    failure("CANCELLED", queue.wait)
    assert data.item() == 2


@pytest.mark.parametrize("rows", [1, 20], ids=["alone", "packed"])
def test_a_lost_update_is_warned_of(gpu, common, rows):
    """Both jobs wait for a buffer, so that both are in flight before either writes back."""
    counts, gate = np.zeros((rows, 4), np.int32), gpu.zeros(1, np.uint32)

    def two_jobs(first, second, amount):
        blocker = common["endure"].submit(gate, global_size=1 << 36, local_size=64)
        jobs = [
            gpu.submit(
                [kernq.Fill(gate, 0), *(common["add"].step(r, amount, global_size=2) for r in part)]
            )
            for part in (first, second)
        ]
        blocker.cancel()
        return [job.result() for job in jobs]

    with pytest.warns(RuntimeWarning, match="An update was lost.*use a buffer") as caught:
        reports = two_jobs(counts, counts[:, :3], 1)
    assert (len(caught), caught[0].filename) == (1, __file__)
    assert any("update was lost" in note for note in reports[1].notes)
    assert (counts == [1, 1, 0, 0]).all()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        two_jobs(counts, counts, 0)  # Nothing changed, so nothing was lost.
        two_jobs(counts[:, :2], counts[:, 2:], 1)
    assert (counts == [2, 2, 1, 1]).all()
