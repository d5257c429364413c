"""Detached jobs through stops, crashes and bad disks."""

import asyncio
import contextlib
import random
import shutil
import signal
import sqlite3
import time

import numpy as np
import psutil
import pytest
from msgspec import msgpack
from numpy.testing import assert_array_equal

import kernq
from kernqd.daemon.state.archive import Archive, Draft
from kernqd.daemon.state.unfinished import RUN, Position
from tests.support import portable
from tests.support.daemon import ROOT, eventually, failure
from tests.support.long_work import (
    Churning,
    assert_nothing_is_held,
    damage,
    files,
    kill_workers,
    until_done,
)

CHECKPOINTS = "unfinished-1/*/*/checkpoint-*[0-9]"
GRIND = """KERNEL grind(GLOBAL volatile uint *state, uint turns, uint rounds) {
    size_t i = get_global_id(1) * get_global_size(0) + get_global_id(0);
    for (uint turn = 0; turn < turns; turn++) {
        uint x = state[i];
        for (uint round = 0; round < rounds; round++) {
            x ^= x << 13;
            x ^= x >> 17;
            x ^= x << 5;
        }
        state[i] = x;
    }
    state[i] += 1;
}"""


@pytest.fixture
def daemon(own):
    own.reload(checkpoint_seconds=300, result_space="16GiB")
    yield own
    own.close_clients()
    gpu = own.connect()
    for job in gpu.jobs(ended=0):
        gpu.cancel(job.id)
    eventually(lambda: not gpu.jobs(ended=0))
    for job in gpu.jobs(ended=99):
        gpu.delete_result(job.id)
    assert_nothing_is_held(own, gpu)


def noted(report, words):
    return any(words in note for note in report.notes)


def until_in_a_checkpoint(daemon):
    deadline = time.monotonic() + 60
    while not files(daemon, "unfinished-1/*/*/*.draft"):
        assert time.monotonic() < deadline


def test_after_sigterm_a_job_goes_on_where_it_was_and_its_client_waits(daemon, gpu):
    work = Churning(gpu)
    say = portable.compile(gpu, 'KERNEL say(int n) { printf("%d\\n", n); }')["say"]
    state, untouched = work.first.copy(), np.arange(9, dtype=np.int32)
    copied = np.zeros_like(untouched)
    steps = [say.step(1, global_size=1), *work.on(state), say.step(2, global_size=1)]
    steps.append(portable.compile(gpu)["copy"].step(untouched, kernq.Out(copied), global_size=9))
    job = gpu.submit(steps, detach=True)
    reached = until_done(job, 0.3)
    daemon.restart()
    report = job.result()
    assert daemon.events("job resumed", job=job.id)[0]["fraction"] >= reached
    assert_array_equal(state, work.expected())
    assert_array_equal(copied, untouched)
    assert noted(report, "After a restart of the daemon, the job went on from its checkpoint")
    said = "".join(event.text for event in job.events() if event.kind == "output")
    assert said == report.output == daemon.connect().job(job.id).result().output == "1\n2\n"
    assert [info.state for info in gpu.jobs() if info.id == job.id] == ["finished"]


def test_kills_at_any_moment_apply_no_update_twice(daemon, gpu):
    """It works on an array and on a buffer, and is in a checkpoint for much of its time."""
    rng, work = random.Random(16), Churning(gpu, seconds=1)
    state, buffer = work.first.copy(), gpu.to_device(work.first)
    copied, ballast = np.zeros_like(state), np.zeros(8 << 20, np.int32)
    add = portable.compile(gpu)["add"].step(ballast, 1, global_size=len(ballast))
    steps = [add, *work.on(state), add, *work.on(buffer), kernq.Copy(buffer, to=copied)]
    job = gpu.submit(steps, detach=True)
    until_done(job, 0.12)
    daemon.configure(checkpoint_seconds=0.05)
    daemon.restart(signal.SIGKILL)  # It has no checkpoint yet.
    eventually(lambda: files(daemon, CHECKPOINTS))
    until_in_a_checkpoint(daemon)
    daemon.restart(signal.SIGKILL)
    for _ in range(2):
        before = len(daemon.events("checkpoint"))
        eventually(lambda before=before: daemon.events("checkpoint")[before:] or job.done())
        time.sleep(rng.uniform(0, 0.15))
        kill_workers(daemon)
    report = job.result()
    assert_array_equal(state, work.expected())
    assert_array_equal(copied, work.expected())
    assert (ballast == 2).all()
    assert noted(report, "went on from its inputs")
    assert noted(report, "After the end of its worker, the job went on from its checkpoint")


def test_a_single_long_group_goes_on_from_inside(daemon, gpu):
    """It keeps updating its array, so a group that began again would give a wrong result."""
    rng, work, grind = random.Random(1), Churning(gpu, 4, 64, 1), portable.compile(gpu, GRIND)
    state, turns = work.padded(32 << 20), work.rounds // 500
    job = grind["grind"].submit(state, turns, 500, global_size=64, local_size=64, detach=True)

    def spent():
        return gpu.jobs(ended=0)[0].device_seconds

    def restart(number, checkpoint_seconds):
        """Return the device time of the point that the job goes on from."""
        daemon.configure(checkpoint_seconds=checkpoint_seconds)
        daemon.restart(number)
        (resumed,) = eventually(lambda: daemon.events("job resumed", job=job.id))
        assert not daemon.events("checkpoint not used")
        return resumed["device_seconds"]

    moment = rng.uniform(0.2, 0.5)
    reached = eventually(lambda: (seconds := spent()) > moment and seconds)
    assert (point := restart(signal.SIGTERM, 0.1)) >= reached
    until_in_a_checkpoint(daemon)
    assert (later := restart(signal.SIGTERM, 0.1)) >= point + 0.1
    until_in_a_checkpoint(daemon)
    assert restart(signal.SIGKILL, 0.1) >= later
    eventually(lambda: daemon.events("checkpoint", job=job.id))
    time.sleep(rng.uniform(0, 0.2))
    assert restart(signal.SIGKILL, 300) > later
    assert not noted(job.result(), "went on from its inputs")
    assert_array_equal(state[:64], portable.churned(work.first, 500 * turns))


def test_a_launch_in_square_slices_goes_on_with_the_groups_that_are_left(daemon, gpu):
    work = Churning(gpu, 1.5, 1 << 20, 1)
    grind = portable.compile(gpu, GRIND.replace("volatile ", ""))["grind"]  # or it would poll
    state, sizes = work.first.copy(), {"global_size": (8192, 128), "local_size": (16, 1)}
    job = grind.submit(state, 1, work.rounds, **sizes, detach=True)
    until_done(job, 0.4)
    daemon.restart()
    assert noted(job.result(), "went on from its checkpoint")
    assert_array_equal(state, work.expected())


def test_a_checkpoint_that_another_build_wrote_is_passed_over(daemon, gpu):
    work = Churning(gpu)
    job = gpu.submit(work.on(work.first.copy()), detach=True)
    until_done(job, 0.1)
    daemon.end()
    old = Archive.open(*files(daemon, CHECKPOINTS), Position)

    async def unknown_state():
        yield msgpack.encode("a later format")

    async def write_a_later_one():
        draft = Draft(old.path.with_name("checkpoint-9"))
        for name in old.parts:
            await draft.add(name, unknown_state() if name == RUN else old.read(name))
        await draft.seal(old.head)

    asyncio.run(write_a_later_one())
    daemon.start()
    report = job.result()
    assert_array_equal(report.arrays["state"], work.expected())
    assert noted(report, "not used, because another version")
    assert noted(report, "went on from its checkpoint")


def test_the_frozen_sample_goes_on(new_daemon):
    """It has a job that was stopped halfway, and two kept buffers. Never edit it."""
    pytest.importorskip("dpctl", reason="needs a sycl device")
    daemon = new_daemon("sycl")
    shutil.copytree(ROOT / "tests/formats/2", daemon.state)
    with contextlib.closing(sqlite3.connect(daemon.state / "history.db")) as database:
        database.executescript((daemon.state / "history.sql").read_text())
    position = Archive.open(*files(daemon, CHECKPOINTS), Position).head
    assert 0.4 < position.fraction < 1
    gpu = daemon.connect(daemon.start().tcp)
    (id,) = (job.id for job in gpu.jobs())
    expected = np.arange(1, 17, dtype=np.uint32)
    for _ in range(200):
        expected = portable.churned(expected, 200_000)
    assert_array_equal(gpu.job(id).result().arrays["state"], expected)
    assert_array_equal(gpu.buffer("state").read(), expected)
    assert gpu.buffer("record").read()["weight"] == 2.5


def test_a_damaged_checkpoint_gives_way_to_an_earlier_point(daemon, gpu):
    daemon.reload(checkpoint_seconds=0.1)
    work = Churning(gpu)
    jobs = [gpu.submit(work.on(work.first.copy()), detach=True) for _ in range(3)]
    for job in jobs:
        eventually(lambda job=job: daemon.events("checkpoint", job=job.id))
    daemon.end()
    latest, every, inputs = (sorted(daemon.state.glob(f"unfinished-1/*/{j.id}/*")) for j in jobs)
    damage(max((p for p in latest if "checkpoint" in p.name), key=lambda p: p.stat().st_mtime))
    for path in every:
        if "checkpoint" in path.name:
            path.write_bytes(path.read_bytes()[:-5])
    for path in inputs:
        if path.stat().st_size > work.first.size:
            damage(path)
    daemon.configure(checkpoint_seconds=300)
    daemon.start()
    for job, point in zip(jobs, ["its checkpoint", "its inputs"], strict=False):
        report = job.result()
        assert_array_equal(report.arrays["state"], work.expected())
        assert noted(report, "not used, because it is damaged")
        assert noted(report, f"went on from {point}"), report.notes
    assert "damaged" in failure("BUFFER_LOST", jobs[2].result).message


def test_checkpoints_count_against_the_quota_which_costs_only_them(daemon, gpu):
    """It has few work-items, since a checkpoint also holds the state of all that have paused."""
    work, size = Churning(gpu, items=256), 1 << 20
    for room, written in ((1.5, False), (2.5, True)):
        daemon.reload(checkpoint_seconds=0.05, result_space=int(room * size))
        job, used = gpu.submit(work.on(work.padded(size)), detach=True), set()
        while not job.done():
            used.add(gpu.usage()[0].result_bytes // size)
        assert_array_equal(job.result().arrays["state"][: work.items], work.expected())
        assert max(used) == int(room)
        assert noted(job.result(), "result_space") != written
        assert (len(daemon.settled().events("checkpoint", job=job.id)) > 1) == written
        gpu.delete_result(job.id)


def test_a_disk_that_takes_no_more_costs_only_the_checkpoints(daemon, gpu):
    """No file may grow beyond a size that has room for each array, but not for a checkpoint."""
    work, size = Churning(gpu, seconds=0.6, items=256), 8 << 20
    daemon.reload(checkpoint_seconds=0.05)
    process, arrays = psutil.Process(daemon.pid), [work.padded(size) for _ in range(2)]
    steps = [step for array in arrays for step in work.on(array)]
    gpu.submit(steps[:1], detach=True).result()  # Its worker starts without the limit.
    arrays[0][:] = arrays[1]
    before = process.rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (size * 3 // 2, before[1]))
    try:
        report = gpu.submit(steps, detach=True).result()
    finally:
        process.rlimit(psutil.RLIMIT_FSIZE, before)
    assert noted(report, "A checkpoint was not written. The daemon cannot")
    for array in arrays:
        assert_array_equal(array[: work.items], work.expected())


def test_a_crash_in_another_program_leaves_detached_jobs_right(daemon, gpu):
    work = Churning(gpu)
    buffer, copied = gpu.to_device(work.first), np.zeros_like(work.first)
    apart = gpu.submit(work.on(work.first.copy()), detach=True)
    beside = gpu.submit([*work.on(buffer), kernq.Copy(buffer, to=copied)], detach=True)
    crash = portable.compile(daemon.connect())["crash"]
    crash.limits()
    until_done(beside, 0.05)
    for _ in range(3):
        failure("KERNEL_FAULT", crash.run, 8, global_size=1)
    assert noted(beside.result(), "After the end of its worker")
    assert not noted(apart.result(), "went on from")
    for result in (copied, apart.result().arrays["state"]):
        assert_array_equal(result, work.expected())


def test_a_job_that_crashes_is_tried_once_more(daemon, gpu, common):
    before = len(daemon.events("worker died"))
    job = common["crash"].submit(8, global_size=1, detach=True)
    assert failure("KERNEL_FAULT", job.result).details["kernel"] == "crash"
    assert len(daemon.settled().events("worker died")) - before in (0, 2)  # CUDA's are ended.


def test_work_that_was_lost_does_not_count_against_the_limit(daemon, gpu):
    job = portable.long_job(gpu, detach=True, time_limit=3)
    eventually(lambda: gpu.jobs(ended=0)[0].device_seconds > 0.5)
    kill_workers(daemon)
    failure("TIME_LIMIT", job.result)
    assert gpu.jobs(ended=1)[0].device_seconds >= 3.5


def test_a_job_that_keeps_being_cut_off_is_given_up(daemon, gpu):
    job = portable.long_job(gpu, detach=True)
    eventually(lambda: gpu.jobs(ended=0)[0].device_seconds > 0.6)
    daemon.end(signal.SIGKILL)
    (folder,) = files(daemon, "unfinished-1/*/*")
    (folder / "setbacks").write_text("." * 8)
    daemon.start()
    assert "cut off 9 times" in failure("UNAVAILABLE", job.result).message


def test_stored_pointers_are_never_restored(daemon, gpu):
    source = """
    KERNEL point(GLOBAL ulong *links, GLOBAL int *data) { links[0] = (ulong)data; }
    KERNEL follow(GLOBAL ulong *links, GLOBAL int *data) { *(GLOBAL int *)links[0] += 5; }"""
    program, work = portable.compile(gpu, source), Churning(gpu, seconds=0.8)
    daemon.reload(checkpoint_seconds=0.05)
    links, data = np.zeros(1, np.uint64), np.ones(1, np.int32)
    first, last = (program[name].step(links, data, global_size=1) for name in ("point", "follow"))
    job = gpu.submit([first, *work.on(work.first.copy()), last], detach=True)
    eventually(lambda: daemon.events("checkpoint not written", job=job.id))
    kill_workers(daemon)
    assert noted(job.result(), "hold pointers")
    assert data == 6
