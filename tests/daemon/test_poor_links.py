"""Links that are slow or keep breaking, and a client that is stopped."""

import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernq
from kernq.session.host import HostArray
from tests.support import portable
from tests.support.daemon import ROOT, environment, eventually, failure
from tests.support.relay import Relay

DATA = np.random.default_rng(0).integers(1 << 30, size=2 << 20, dtype=np.int32)

STOPPED = """
import os, signal, sys, numpy as np, kernq
from tests.support import portable

with kernq.local(shared_memory=False, stall_seconds=1, cache_dir=sys.argv[1]) as gpu:
    churn, state = portable.compile(gpu)["churn"], np.arange(1, 1 << 21, dtype=np.uint32)
    kept, expected = gpu.to_device(state), portable.churned(state, 200)
    job = churn.submit(state, 200, 0, global_size=len(state))
    print("stopping", flush=True)
    os.kill(os.getpid(), signal.SIGSTOP)
    job.result()
    assert np.array_equal(state, expected) and kept.read()[-1] == len(state)
"""


@pytest.fixture
def relay(daemon):
    with Relay(daemon.tcp) as relay:
        yield relay


def test_a_dead_link_is_told_from_a_slow_one_and_from_a_stopped_client(new_daemon):
    """Each part needs over 20 s, so they share them."""
    daemon, data = new_daemon().start(), DATA[:200_000]
    out = np.zeros_like(data)

    def over_240_kbit(transfer):
        with Relay(daemon.tcp) as relay:
            gpu = daemon.connect(relay.address)
            buffer, copy = gpu.to_device(data), portable.compile(gpu)["copy"]
            target = gpu.zeros(len(data), np.int32)
            relay.rate, relay.connections = 30_000, 0
            result = transfer(buffer, target, copy)
            relay.rate = None
            assert np.array_equal(result, data)
            assert not relay.connections

    def over_a_dead_link():
        with Relay(daemon.tcp) as relay:
            gpu, admin = daemon.connect(relay.address), daemon.connect()
            buffer, relay.blocked = gpu.zeros(1, np.int8), True
            relay.freeze()
            failure("UNAVAILABLE", buffer.read)
            eventually(lambda: not any(u.device_memory % 2 for u in admin.usage(all_users=True)))

    transfers = [
        lambda buffer, target, copy: copy.run(buffer, kernq.Out(out), global_size=len(out)) and out,
        lambda buffer, target, copy: buffer.read(),
        lambda buffer, target, copy: target.write(data) or target,
        lambda buffer, target, copy: copy.run(data, target, global_size=len(data)) and target,
    ]
    command = [sys.executable, "-c", STOPPED, daemon.settings["cache_dir"]]
    with subprocess.Popen(command, cwd=ROOT, env=environment(), stdout=subprocess.PIPE) as stopped:
        try:
            assert stopped.stdout.readline() == b"stopping\n"
            with ThreadPoolExecutor(5) as pool:
                dead = pool.submit(over_a_dead_link)
                list(pool.map(over_240_kbit, transfers))
                dead.result()
        finally:
            stopped.send_signal(signal.SIGCONT)
        assert stopped.wait(60) == 0


def test_a_slow_download_is_no_stall(daemon, relay):
    daemon.reload(stall_seconds=3)
    gpu, out = daemon.connect(relay.address), np.zeros(2 << 20, np.int32)
    copy, source = portable.compile(gpu)["copy"], gpu.to_device(DATA)
    relay.rate = 100_000
    threading.Timer(5, setattr, (relay, "rate", None)).start()
    copy.run(source, kernq.Out(out), global_size=len(out))
    assert np.array_equal(out, DATA)


@pytest.mark.parametrize("kind", ["write", "read", "job", "detached"])
def test_a_transfer_goes_on_where_it_was_cut(daemon, relay, kind):
    """No connection lasts for a whole mebibyte, so one that began again would never end."""
    gpu, data = daemon.connect(relay.address), DATA.copy()
    add, buffer = portable.compile(gpu)["add"], gpu.to_device(DATA * (kind == "read"))
    relay.passed, relay.cut_every, relay.rate = 0, 900_000, 20e6
    relay.cut_after = relay.cut_every
    if kind == "write":
        buffer.write(DATA)
    elif kind == "read":
        data = buffer.read()
    else:
        add.submit(data, 1, global_size=len(data), detach=kind == "detached").result()
        data -= 1
    passed, relay.cut_after, relay.rate = relay.passed, None, None
    assert np.array_equal(buffer.read() if kind == "write" else data, DATA)
    assert passed < 1.5 * DATA.nbytes * (1 if kind in ("write", "read") else 2)


def test_a_cut_write_is_still_one_moment(daemon, relay):
    gpu = daemon.connect(relay.address)
    buffer, relay.rate = gpu.zeros(len(DATA), np.int32), 4 << 20
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(buffer.write, DATA)
        eventually(lambda: relay.passed > 2 << 20)
        copying = pool.submit(buffer.copy)
        eventually(lambda: relay.passed > 4 << 20)
        relay.cut()
        relay.rate = None
        writing.result()
        assert np.array_equal(copying.result().read(), DATA)


def test_a_read_begins_again_if_the_buffer_changed_during_the_cut(daemon, relay):
    gpu, admin = daemon.connect(relay.address), daemon.connect()
    buffer = gpu.zeros(8 << 20, np.int32)
    relay.passed, relay.rate = 0, 4 << 20
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(buffer.read)
        eventually(lambda: relay.passed > 2 << 20)
        filling = pool.submit(buffer.fill, 1)
        eventually(lambda: admin.jobs(ended=0, all_users=True))
        relay.cut()
        relay.rate = None
        filling.result()
        assert reading.result().all()


def test_a_write_that_is_given_up_lets_go_of_its_buffer(daemon, relay, monkeypatch):
    def view(self, start, size, whole=HostArray.view):
        if start:
            raise OSError("the disk is gone")
        return whole(self, start, size)

    daemon.reload(stall_seconds=1000)
    buffer = daemon.connect(relay.address).zeros(len(DATA), np.int32)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="gone"):  # noqa: PT012
        patch.setattr(HostArray, "view", view)
        buffer.write(DATA)
    assert buffer[-1].item() == 0
