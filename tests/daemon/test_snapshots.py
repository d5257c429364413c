"""`Buffer.read(wait=False)`."""

import numpy as np
import pytest

from tests.support import portable
from tests.support.daemon import eventually, failure
from tests.support.relay import Relay

# Each group counts itself at both ends of the buffer, which agree only between two slices.
SOURCE = """KERNEL tally(GLOBAL int *counts, int last) {
    if (get_local_id(0) == 0) atomic_add(counts, 1);
    uint x = get_global_id(0) | 1;
    for (int round = 0; round < 200; round++) x = (x ^ x >> 7) * 2654435761u;
    if (get_local_id(0) == 0) atomic_add(counts + last, 1 + (x == 0));
}"""
SIZE = 2 << 20


def start(gpu):
    counts, tally = gpu.zeros(SIZE, np.int32), portable.compile(gpu, SOURCE)["tally"]
    job = tally.submit(counts, SIZE - 1, global_size=1 << 36, local_size=64)
    portable.wait_for(job, "progress")
    return counts, job


def test_a_snapshot_is_of_one_moment_and_the_job_goes_on(gpu):
    counts, job = start(gpu)
    seen = [counts.read(wait=False)[[0, -1]] for _ in range(4)]
    assert all(first == last > 0 for first, last in seen)
    out = np.zeros(1, np.int32)
    eventually(lambda: counts[-1:].read(out, wait=False) is out and out[0] > seen[-1][0])
    assert not job.done()
    job.cancel()
    failure("CANCELLED", job.result)
    assert np.array_equal(counts.read(wait=False), counts.read())


def test_a_snapshot_outlasts_cuts(daemon):
    """No connection carries more than a quarter of it, so a read that began again would not end."""
    with Relay(daemon.tcp) as relay:
        counts, _ = start(daemon.connect(relay.address))
        relay.connections, relay.cut_every, relay.cut_after = 0, 2 << 20, 2 << 20
        snapshot = counts.read(wait=False)
        assert snapshot[0] == snapshot[-1] > 0
        assert relay.connections >= 3
        relay.cut_after = None
        daemon.close_clients()


def test_another_client_watches_a_detached_job_through_a_restart(new_daemon, backend, tmp_path):
    daemon = new_daemon(backend).start()
    gpu = daemon.connect()
    counts, tally = gpu.zeros(SIZE, np.int32).keep("counts"), portable.compile(gpu, SOURCE)["tally"]
    job = tally.submit(counts, SIZE - 1, global_size=1 << 36, local_size=64, detach=True)
    portable.wait_for(job, "progress")
    before = daemon.connect().buffer("counts").read(wait=False)
    daemon.end()
    daemon.settings["cache_dir"] = tmp_path  # The job must be built again before it can go on.
    after = daemon.start().connect().buffer("counts").read(wait=False)
    assert 0 < before[0] == before[-1] <= after[0] == after[-1]
    daemon.connect().job(job.id).cancel()


def test_a_snapshot_sees_into_a_queue(gpu):
    counts, tally = gpu.zeros(2, np.int32), portable.compile(gpu, SOURCE)["tally"]
    with pytest.raises(KeyboardInterrupt), gpu.queue() as queue:  # noqa: PT012
        queue.launch(tally, counts, 1, global_size=1 << 36, local_size=64)
        eventually(lambda: counts.read(wait=False).all())
        raise KeyboardInterrupt


def test_snapshots_are_bounded_by_host_memory_and_given_back(daemon, gpu):
    daemon.reload(host_memory="1GiB")
    large, (counts, job) = gpu.zeros(1025 << 20, np.uint8), start(gpu)
    steps = [portable.compile(gpu)["copy"].step(counts, large.view(np.int32), global_size=1)]
    waiting = gpu.submit(steps)
    counts.read(wait=False)

    def refused():
        return failure("MEMORY_LIMIT", large.read, wait=False)

    eventually(lambda: refused().details["limit"] == 1 << 30)
    assert "range of rows" in refused().message
    assert not large[:4].read(wait=False).any()
    job.cancel()
    waiting.result()
