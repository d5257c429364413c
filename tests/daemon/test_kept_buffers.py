"""Buffers that outlive their clients, their workers and the daemon."""

import json
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernq
from tests.support import cli, portable
from tests.support.daemon import eventually, failure, freeze
from tests.support.long_work import (
    Churning,
    assert_nothing_is_held,
    damage,
    files,
    kill_workers,
    until_done,
)

pytestmark = pytest.mark.filterwarnings("error::kernq.errors.DoubtfulResultWarning")


@pytest.fixture
def daemon(own):
    own.reload(result_space="16GiB", checkpoint_seconds=300)
    yield own
    own.close_clients()
    gpu = own.connect()
    with warnings.catch_warnings(action="ignore"):
        for info in gpu.buffers():
            gpu.buffer(info.name).free()
    for job in gpu.jobs(ended=99):
        gpu.delete_result(job.id)
    assert_nothing_is_held(own, gpu)


def states(gpu):
    return {info.name: info.state for info in gpu.buffers()}


def answers(gpu):
    try:
        return gpu.devices()
    except kernq.Error:
        return None


def test_a_users_clients_share_it_until_it_is_freed(daemon, gpu, common):
    records = np.zeros((2, 3), [("id", "i4"), ("weight", "f4", 2)])
    records["id"] = 7
    with gpu.to_device(records) as buffer:
        assert buffer.keep("röw [b]/..") is buffer.keep("röw [b]/..")
    gpu.to_device(np.arange(6, dtype=np.uint32)).view(np.int32).reshape(2, 3).keep("grid")
    other = daemon.connect()
    grid = other.buffer("grid")
    common["add"].run(gpu.buffer("grid"), 10, global_size=6)
    assert_array_equal(grid.read(), np.arange(10, 16, dtype=np.int32).reshape(2, 3), strict=True)
    gpu.close()
    assert_array_equal(other.buffer("röw [b]/..").read(), records, strict=True)
    listed = [(info.name, info.shape, info.dtype, info.nbytes) for info in other.buffers()]
    assert listed == [("grid", (2, 3), np.int32, 24), ("röw [b]/..", (2, 3), records.dtype, 72)]
    assert other.usage()[0].result_bytes == 96

    assert "röw [b]/.." in cli.kernq("buffers", "--address", daemon.address).out
    left = cli.kernq("buffers", "--free", "grid", "--json", "--address", daemon.address).out
    assert [info["nbytes"] for info in json.loads(left)] == [72]
    failure("NOT_FOUND", grid.read)
    failure("NOT_FOUND", other.buffer, "grid")
    other.zeros(1, "i4").keep("grid")
    assert other.buffer("grid").read() == 0
    failure("NOT_FOUND", grid.read)


def test_one_that_nobody_has_open_leaves_the_device(daemon, gpu, common):
    common["add"].run(gpu.zeros(1 << 20, np.int32).keep("big"), 3, global_size=1 << 20)
    eventually(lambda: gpu.usage()[0].device_memory == 0)
    with gpu.queue() as queue:
        queue.launch(common["add"], gpu.buffer("big"), 1, global_size=1 << 20)
        assert (queue.read(gpu.buffer("big")) == 4).all()


def test_refusals_lose_nothing(daemon, gpu):
    first, second = gpu.to_device(np.arange(4)).keep("a"), gpu.to_device(np.ones(1000))
    assert "already keep" in failure("INVALID_ARGUMENT", second.keep, "a").message
    assert "already kept" in failure("INVALID_ARGUMENT", first.keep, "b").message
    assert "copy()" in failure("INVALID_ARGUMENT", second[:3].keep, "b").message
    for name in ("", "x" * 129, "a\nb", "\ud800", 3, None):
        failure("INVALID_ARGUMENT", second.keep, name)
        failure("INVALID_ARGUMENT", gpu.buffer, name)
    daemon.reload(result_space=8000)
    assert failure("MEMORY_LIMIT", second.keep, "b").details["held"] == 32
    assert (list(states(gpu)), second.read().sum(), first.read().sum()) == (["a"], 1000, 6)
    first.free()
    second.keep("b")


def test_it_is_private(new_daemon):
    daemon = new_daemon()
    tokens = [daemon.user("add", name) for name in ("ada", "bo")]
    ada, bo = (daemon.start().connect(token=tokens[0]), daemon.connect(token=tokens[1]))
    ada.to_device([1]).keep("x")
    assert bo.buffers() == []
    failure("NOT_FOUND", bo.buffer, "x")
    bo.to_device([2]).keep("x")
    assert (ada.buffer("x").item(), bo.buffer("x").item()) == (1, 2)


def test_restarts_keep_it_and_older_contents_never_come_in_silence(daemon, gpu, common):
    names = ("stopped", "idle", "busy", "damaged")
    buffers = {name: gpu.zeros(1000, np.int32).keep(name) for name in names}
    common["add"].run(buffers["stopped"], 1, global_size=1000)
    daemon.restart()
    eventually(lambda: answers(gpu))
    common["add"].run(buffers["stopped"], 1, global_size=1000)
    buffers["idle"].write(np.full(1000, 5, np.int32))
    eventually(lambda: set(states(gpu).values()) == {"saved"})
    endless = portable.compile(gpu)["endure"].submit(
        buffers["busy"].view(np.uint32), global_size=1 << 36, local_size=64
    )
    portable.wait_for(endless, "progress")
    daemon.end(signal.SIGKILL)
    key = buffers["damaged"]._allocation.kept.key
    damage(*files(daemon, f"buffers-1/*/{key}.data"))

    later = daemon.start().connect()
    assert states(later) == dict.fromkeys(names, "saved") | {"busy": "behind"}
    assert (later.buffer("stopped").read() == 2).all()
    assert (later.buffer("idle").read() == 5).all()
    assert "damaged" in failure("BUFFER_LOST", later.buffer("damaged").read).message
    failure("UNAVAILABLE", endless.result)
    for read in (lambda: later.buffer("busy").read(), buffers["busy"].read):
        with pytest.warns(RuntimeWarning, match="'busy' holds older contents"):
            assert not read().any()
    buffers["busy"].fill(9)
    assert (later.buffer("busy").read() == 9).all()


def test_one_whose_name_is_damaged_gets_another(daemon, gpu):
    values = np.arange(12, dtype=np.float32).reshape(3, 4)
    key = gpu.to_device(values).keep("precious")._allocation.kept.key
    daemon.end()
    damage(*files(daemon, f"buffers-1/*/{key}.name"))
    later = daemon.start().connect()
    assert_array_equal(later.buffer(f"recovered-{key}").read(), values, strict=True)
    assert daemon.events("kept buffer's name damaged", name=f"recovered-{key}")


def test_a_crash_loses_only_changes_to_those_that_it_was_using(daemon, gpu, common):
    source = "KERNEL spoil(GLOBAL int *data, ulong to) { data[0] = 8; *(GLOBAL int *)to = 1; }"
    spoil, crash = (
        portable.compile(gpu, source)["spoil"],
        portable.compile(daemon.connect())["crash"],
    )
    spare, used = (gpu.zeros(10, np.int32).keep(name) for name in ("spare", "used"))
    common["add"].run(spare, 1, global_size=10)
    failure("KERNEL_FAULT", crash.run, 8, global_size=1)
    common["add"].run(spare, 1, global_size=10)
    failure("KERNEL_FAULT", spoil.run, used, 8, global_size=1)
    assert (spare.read() == 2).all()
    assert "buffer('used')" in failure("BUFFER_LOST", used.read).message
    with pytest.warns(RuntimeWarning, match="older contents"):
        gpu.buffer("used")
    assert not used.read().any()


def test_one_that_is_never_idle_is_saved_between_two_jobs(daemon, gpu):
    daemon.reload(checkpoint_seconds=0.2)
    work = Churning(gpu, seconds=0.1, items=1024, steps=1)
    state, jobs = gpu.to_device(work.first).keep("state"), []
    kept_at = gpu.buffers()[0].saved

    def is_saved():
        while sum(not job.done() for job in jobs) < 8:
            jobs.append(gpu.submit(work.on(state)))
        return gpu.buffers()[0].saved > kept_at

    eventually(is_saved, 10)
    endless = portable.compile(gpu)["endure"].submit(state, global_size=1 << 36, local_size=64)
    portable.wait_for(endless, "started")
    kill_workers(daemon)
    with pytest.warns(RuntimeWarning, match="older contents"):
        found = gpu.buffer("state").read()
    assert any(np.array_equal(found, work.expected(n)) for n in range(1, len(jobs) + 1))


def test_a_read_that_loses_its_worker_does_not_ask_for_the_data_again(daemon, gpu):
    data = np.arange(1 << 20)
    state = gpu.to_device(data).keep("state")
    freeze(*daemon.children("worker"))
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(state.read)
        assert not wait([reading], 1).done
        kill_workers(daemon)
        assert "buffer('state')" in failure("BUFFER_LOST", reading.result).message
    assert_array_equal(gpu.buffer("state").read(), data)


def test_detached_jobs_on_one_buffer_keep_their_order_through_everything(daemon, gpu):
    work = Churning(gpu, seconds=2)
    state, copied = gpu.to_device(work.first).keep("state"), np.zeros_like(work.first)
    first = gpu.submit(work.on(state), detach=True)
    between = gpu.submit([kernq.Copy(state, to=copied)], detach=True)
    last = gpu.submit(work.on(state), detach=True)
    until_done(first, 0.1)
    daemon.restart()
    assert daemon.connect().buffer("state").read(wait=False).all()
    until_done(first, 0.3)
    kill_workers(daemon)
    until_done(last, 0.2)
    daemon.restart(signal.SIGKILL)
    assert_array_equal(daemon.connect().buffer("state").read(), work.expected(jobs=2))
    for job in (first, between, last):
        job.result()
    assert_array_equal(copied, work.expected())
    assert states(gpu) == {"state": "saved"}


def test_a_detached_job_that_writes_only_to_an_ordinary_buffer_is_warned(daemon, gpu, common):
    buffer = gpu.zeros(4, np.int32)
    with pytest.warns(RuntimeWarning, match=r"buffer\.keep\(name\)") as caught:
        job = common["add"].submit(buffer, 1, global_size=4, detach=True)
    assert str(caught[0].message) in job.result().notes
    kept = common["add"].submit(buffer.keep("b"), 1, global_size=4, detach=True)
    assert not any("keep" in note for note in kept.result().notes)
    assert (buffer.read() == 2).all()


def test_a_write_through_a_stored_pointer_is_saved_too(daemon, gpu):
    source = """
    KERNEL point(GLOBAL ulong *links, GLOBAL int *data) { links[0] = (ulong)data; }
    KERNEL follow(GLOBAL const ulong *links) { *(GLOBAL int *)links[0] += 5; }"""
    program, links = portable.compile(gpu, source), gpu.zeros(1, np.uint64)
    data = gpu.zeros(1, np.int32)
    program["point"].run(links, data, global_size=1)
    data.keep("data")
    program["follow"].run(links, global_size=1)
    assert data.item() == 5
    assert daemon.restart().connect().buffer("data").item() == 5


def test_a_detached_job_that_only_reads_older_contents_leaves_the_warning(daemon, gpu, common):
    state = gpu.zeros(4, np.uint32).keep("state")
    portable.wait_for(common["endure"].submit(state, global_size=1 << 36), "started")
    later = daemon.restart(signal.SIGKILL).connect()
    with pytest.warns(RuntimeWarning, match="older contents"):
        state = later.buffer("state")
    later.submit([kernq.Copy(state, to=np.ones(4, np.uint32))], detach=True).result()
    assert states(later) == {"state": "behind"}
