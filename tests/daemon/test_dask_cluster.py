"""Launches and sweeps on several real daemons, with Dask's workers in processes of their own."""

import contextlib
import logging
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import kernq
from kernq import In, InOut, Out
from kernq.session import config
from kernq.session.unpickling import Origin
from tests.support import portable
from tests.support.daemon import environment, eventually, failure
from tests.support.spread import SOURCE, blurred, group_sums

pytest.importorskip("distributed", reason="kernq[dask] is not installed")

import cloudpickle
import dask.array as da
import distributed
import psutil

import kernq.dask
from kernq.dask._workers import WorkerResolver

LOOPBACK = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}


@pytest.fixture(autouse=True)
def _own_environment():
    """Dask's nannies change this process's environment, for the workers that they start."""
    before = dict(os.environ)
    os.environ["PYTHONPATH"] = environment()["PYTHONPATH"]
    yield
    os.environ.clear()
    os.environ.update(before)


def jobs_done(daemon, **fields):
    return len(daemon.events("job ended", **{"result": "ok"} | fields))


def stencil(program, parts):
    image = np.random.default_rng(0).integers(0, 1000, (parts * 32, 256)).astype(np.float32)
    source, (height, width) = da.from_array(image, (32, -1)), image.shape
    arrays = In(source, halo=3), Out(source)
    (out,) = kernq.dask.launch(
        program["blur"], *arrays, width, height, 3, global_size=(width, height)
    )
    return out, blurred(image, 3)


def sums_by_group(program, parts):
    groups, weights = parts * 50, np.arange(64, dtype=np.int32)
    values = da.arange(groups * 64, dtype=np.int32, chunks=50 * 64)
    outputs = Out(da.empty((groups, 2), dtype=np.int64, chunks=(50, 2))), Out(values)
    sums, _ = kernq.dask.launch(
        program["group_sums"], values, weights, *outputs, grid=groups, block=64
    )
    return sums, group_sums(np.arange(groups * 64), weights)


def sweep(program, jobs):
    """Each task runs 25 jobs, with a kernel that it has got as a pickle."""
    saxpy, x = program["saxpy"], np.arange(16, dtype=np.float32)

    def run(factors):
        rows = np.ones((len(factors), 16), np.float32)
        for a, row in zip(factors, rows, strict=True):
            saxpy.run(a, x, row, global_size=16)
        return rows

    factors = da.arange(jobs, dtype=np.float32, chunks=25)
    rows = factors.map_blocks(run, new_axis=1, chunks=(25, 16), meta=np.empty((0, 0), np.float32))
    return rows, 1 + np.outer(np.arange(jobs), x)


def check(client, work, meanwhile=None):
    futures = [client.compute(lazy) for lazy, _ in work]
    if meanwhile:
        meanwhile()
        assert not futures[-1].done()
    for future, (_, expected) in zip(futures, work, strict=True):
        np.testing.assert_array_equal(future.result(120), expected)


def killer(daemon, kernel):
    """Return a function that kills the daemon once it has ended two more such jobs than now."""
    before = jobs_done(daemon.settled(), kernel=kernel)

    def kill():
        eventually(lambda: jobs_done(daemon, kernel=kernel) > before + 1, 120)
        daemon.signal(signal.SIGKILL)

    return kill


def test_three_daemons_share_the_work_and_the_last_can_finish_it(
    new_daemon, backend, caplog, capfd
):
    caplog.set_level(logging.DEBUG, "distributed")
    daemons = [new_daemon(backend) for _ in range(3)]
    token = daemons[0].user("add", "ada")
    for daemon in daemons[1:]:  # One set of tokens serves all the hosts.
        daemon.state.mkdir(mode=0o700)
        shutil.copy(daemons[0].state / "users.json", daemon.state)
    first, second, third = (daemon.start() for daemon in daemons)
    program = portable.compile(first.connect(first.tcp, token=token), portable.COMMON + SOURCE)
    others = set(psutil.Process().children(recursive=True))

    with kernq.dask.cluster([daemon.tcp for daemon in daemons], token=token) as client:
        workers = client.scheduler_info()["workers"].values()
        assert {worker["name"] for worker in workers} == {f"{d.tcp}/{backend}:0" for d in daemons}
        processes = [psutil.Process(pid) for pid in client.run(os.getpid).values()]
        assert len({*processes} - others) == 3
        sockets = [s for p in [psutil.Process(), *processes] for s in p.net_connections()]
        assert {s.laddr.ip for s in sockets if s.status == "LISTEN"} == {"127.0.0.1"}

        work = [stencil(program, 30), sums_by_group(program, 30), sweep(program, 300)]
        check(client, work)
        assert all(jobs_done(daemon, user="ada") for daemon in daemons)
        for lazy, _ in work:
            assert token.encode() not in cloudpickle.dumps(dict(lazy.dask))

        ids = da.zeros(256, dtype=np.int32)
        (stray,) = kernq.dask.launch(program["copy"], np.zeros(8, "i4"), Out(ids), global_size=256)
        assert failure("OUT_OF_BOUNDS", stray.compute).details["argument"] == "from"
        assert sum(jobs_done(d.settled(), result="OUT_OF_BOUNDS") for d in daemons) == 1

        work = [stencil(program, 60), sums_by_group(program, 60), sweep(program, 5000)]
        check(client, work, killer(second, "blur"))
        eventually(lambda: len(client.nthreads()) == 2)

        last, _ = stencil(program, 4)
        for daemon in (first, third):
            daemon.signal(signal.SIGKILL)
        failure("UNAVAILABLE", client.compute(last).result, 120)
        error = failure("UNAVAILABLE", client.compute(sweep(program, 25)[0]).result, 120)
        assert "No daemon answers" in error.message
        told = [client.get_worker_logs(), client.get_scheduler_logs(), client.get_events()]
        told += [client.scheduler_info(), caplog.text, *capfd.readouterr()]
        assert token not in repr([*told, *(daemon.log() for daemon in daemons)])
    eventually(lambda: not any(process.is_running() for process in processes))


def test_on_the_users_cluster_each_worker_uses_its_hosts_daemon(new_daemon, backend, common):
    """A host is a daemon and a Dask worker. One is slow, because its device has another user."""
    hosts = [new_daemon(backend).start() for _ in range(3)]
    slow, fast, lost = hosts
    workers = {
        str(number): {
            "cls": distributed.Nanny,
            "options": LOOPBACK | {"nthreads": 1, "env": {"KERNQ_ADDRESS": host.address}},
        }
        for number, host in enumerate(hosts)
    }
    workers["1"]["options"]["preload"] = ["kernq.dask"]
    scheduler = {"cls": distributed.Scheduler, "options": LOOPBACK | {"port": 0}}
    rounds = portable.rounds_for(common["churn"], 4096, 0.02)

    def churn(parts):
        state = da.ones(parts * 4096, dtype=np.uint32, chunks=4096)
        (out,) = kernq.dask.launch(
            common["churn"], InOut(state), rounds, 0, grid=parts * 64, block=64
        )
        return out, portable.churned(np.ones(1, np.uint32), rounds)[0]

    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(distributed.SpecCluster(workers, scheduler))
        client = stack.enter_context(distributed.Client(cluster))

        for name in workers:  # A host that is slow to start would be left no parts.
            client.compute(churn(1)[0], workers=name).result(120)
        kill_its_daemon = killer(lost, "churn")

        def lose_a_host():
            kill_its_daemon()
            cluster.sync(cluster.workers["2"].process.process.kill)

        check(client, [churn(80)], lose_a_host)

        data, add = np.zeros(4, np.int32), common["add"]
        for name in "01":  # Without the preload, a pickled kernel goes back to its own daemon.
            client.submit(add.run, data, 1, global_size=4, workers=name, pure=False).result(120)
        assert [jobs_done(host.settled(), kernel="add") for host in (slow, fast)] == [0, 1]

        rival = slow.user("add", "rival", "--weight", "100")
        portable.wait_for(portable.long_job(slow.connect(token=rival)), "started")
        before = [jobs_done(host.settled()) for host in (slow, fast)]
        check(client, [churn(40)])
        slow_parts, fast_parts = [jobs_done(h.settled()) for h in (slow, fast)] - np.array(before)
        assert slow_parts + fast_parts >= 40
        assert fast_parts > 1.5 * slow_parts


def test_a_worker_prefers_its_hosts_socket_to_the_saved_login(daemon, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    config.save_login(config.Target(daemon.tcp))
    monkeypatch.setattr(config, "own_socket", lambda: daemon.folder / "socket")
    session = WorkerResolver().session(Origin(daemon.tcp, "", b""))
    assert session.address == daemon.address
    session.close()


def test_a_cluster_needs_daemons_that_answer(tmp_path):
    failure("INVALID_ARGUMENT", kernq.dask.cluster, [])
    nowhere = f"unix:{Path(tmp_path, 'none')}"
    assert nowhere in failure("UNAVAILABLE", kernq.dask.cluster, [nowhere]).message
