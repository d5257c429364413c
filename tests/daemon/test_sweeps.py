"""Many jobs at once: `Client.map`, and jobs as futures."""

import concurrent.futures
import itertools
import pickle
import queue

import numpy as np
import pytest

import kernq
from tests.support import portable
from tests.support.daemon import eventually, failure

X = np.arange(64, dtype=np.float32)


def unfinished(gpu):
    return gpu.usage()[0].unfinished_jobs


def endless(gpu):
    out = np.zeros(1, np.uint32)
    return portable.compile(gpu)["endure"].step(out, global_size=1 << 36, local_size=64)


def test_a_sweep_far_beyond_the_quota_is_lazy_and_draws_one_bar(daemon, gpu, common, capsys):
    daemon.reload(max_queued_jobs=3)
    rows, taken = np.zeros((1000, 64), np.float32), []

    def jobs():
        x = X.copy()
        for a, row in enumerate(rows):
            taken.append(a)
            x[0] = a  # An input is free again once the next job is asked for.
            step = common["saxpy"].step(a, x, row, global_size=64)
            yield [step, step] if a % 2 else step

    refused_before = daemon.settled().events("job ended", result="QUEUE_FULL")
    reports = gpu.map(jobs(), progress=True)
    assert not taken
    assert next(reports).local_size
    assert len(taken) < len(rows)
    assert len(list(reports)) == 999
    a = np.arange(1000, dtype=np.float32)
    expected = np.outer(a * (1 + a % 2), X)
    expected[:, 0] = a * a * (1 + a % 2)
    np.testing.assert_array_equal(rows, expected)
    assert daemon.settled().events("job ended", result="QUEUE_FULL") == refused_before
    (bar,) = capsys.readouterr().err.splitlines()
    assert "1,000 jobs" in bar


def test_a_time_limit_is_for_each_job(gpu, common):
    quick = common["add"].step(data := np.zeros(4, np.int32), 1, global_size=4)
    error = failure("TIME_LIMIT", list, gpu.map([quick, endless(gpu)], time_limit=0.5))
    assert (error.details["item"], error.details["limit"], data.tolist()) == (1, 0.5, [1] * 4)
    failure("INVALID_ARGUMENT", gpu.map, [quick], time_limit="soon")


def test_reports_and_shared_buffers_keep_their_order_while_others_fill_the_quota(
    daemon, gpu, common
):
    daemon.reload(max_queued_jobs=2)
    others = [portable.long_job(daemon.connect()) for _ in range(2)]
    data, seen = gpu.zeros(64, np.int32), np.zeros((12, 64), np.int32)
    sizes = [1 << n % 6 for n in range(12)]
    jobs = (
        [common["add"].step(data, 1, global_size=64, local_size=size), kernq.Copy(data, to=row)]
        for size, row in zip(sizes, seen, strict=True)
    )
    assert [report.local_size for report in gpu.map(jobs)] == [(size,) for size in sizes]
    assert seen[:, 0].tolist() == list(range(1, 13))
    assert not any(job.done() for job in others)


@pytest.mark.parametrize("fault", ["OUT_OF_BOUNDS", "INVALID_LAUNCH", "INVALID_ARGUMENT"])
def test_an_error_comes_in_its_turn_and_cancels_the_rest(gpu, common, fault):
    rows, add = np.zeros((6, 8), np.int32), common["add"]
    jobs = [add.step(row, 1, global_size=8) for row in rows[:5]]
    jobs += {
        "OUT_OF_BOUNDS": [add.step(rows[5], 1, global_size=16, checked=True)],
        "INVALID_LAUNCH": [add.step(rows[5], 1, global_size=8, local_size=3)],
        "INVALID_ARGUMENT": [7],
    }[fault]
    reports = gpu.map([*jobs, endless(gpu)])
    assert len(list(itertools.islice(reports, 5))) == 5
    error = failure(fault, next, reports)
    assert error.details["item"] == 5
    assert error.message.startswith("In job 5 of the sweep: ")
    assert rows.sum(axis=1).tolist() == [8] * 5 + [0]
    eventually(lambda: not unfinished(gpu))


def test_the_callers_own_error_comes_after_the_reports(gpu, common):
    data = np.zeros((3, 8), np.int32)
    reports = gpu.map(common["add"].step(data[n], 1, global_size=8) for n in range(4))
    assert len(list(itertools.islice(reports, 3))) == 3
    with pytest.raises(IndexError):
        next(reports)
    assert data.all()
    assert list(gpu.map([])) == []
    assert "iterable" in failure("INVALID_ARGUMENT", gpu.map, endless(gpu)).message


def test_later_jobs_go_on_behind_a_long_one_and_closing_cancels(gpu, common):
    rows, long = np.zeros((40, 8), np.int32), endless(gpu)

    def jobs():
        yield long
        yield from (common["add"].step(row, 1, global_size=8) for row in rows)
        eventually(rows.all)
        gpu.cancel(next(job.id for job in gpu.jobs(ended=0) if job.kernel == "endure"))

    assert failure("CANCELLED", list, gpu.map(jobs())).details["item"] == 0

    flag = gpu.zeros(1, np.uint32)
    blocker = common["endure"].submit(flag, global_size=1 << 36, local_size=64)

    def one_short_job_first():
        yield from (kernq.Fill(flag, 0), long)
        blocker.cancel()
        yield from itertools.repeat(long)

    reports = gpu.map(one_short_job_first())
    next(reports)
    assert unfinished(gpu)
    reports.close()
    eventually(lambda: not unfinished(gpu))


def test_jobs_are_futures(gpu, common):
    rows, long = np.zeros((5, 64), np.float32), portable.long_job(gpu)
    jobs = [common["saxpy"].submit(a, X, row, global_size=64) for a, row in enumerate(rows)]
    futures = {job.future: job for job in [long, *jobs]}
    for future in itertools.islice(concurrent.futures.as_completed(futures, 60), 5):
        assert future.result() is futures[future].result()
    np.testing.assert_array_equal(rows, np.outer(range(5), X))
    assert concurrent.futures.wait(futures, 0).not_done == {long.future}

    results = queue.SimpleQueue()
    long.future.add_done_callback(
        lambda _: results.put(common["saxpy"].run(1, X, rows[0], global_size=64))
    )
    long.cancel()
    assert long.future.exception(60).reason == "CANCELLED"
    assert results.get(timeout=60).slices
    np.testing.assert_array_equal(rows[0], X)


def test_jobs_that_share_an_output_array_are_warned_of(gpu, common, recwarn):
    def sweep(output):
        steps = (common["saxpy"].step(a, X, kernq.Out(output()), global_size=64) for a in range(30))
        assert len(list(gpu.map(steps))) == 30
        return [str(warning.message) for warning in recwarn]

    assert not sweep(X.copy)
    out = X.copy()
    (warning,) = sweep(lambda: out)
    assert "same output array" in warning


def test_pickling_a_job_says_what_to_send_instead(common):
    job = common["add"].submit(np.zeros(4, np.int32), 1, global_size=4)
    assert "job.result()" in failure("INVALID_ARGUMENT", pickle.dumps, job).message
