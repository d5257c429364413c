"""A daemon whose log is not read, and users who print or name more than they should."""

import contextlib
import os
import signal
import subprocess
import sys
import time
import urllib.request

import numpy as np
import psutil
import pytest

import kernq
from tests.support import portable
from tests.support.daemon import environment, eventually, failure, freeze

SAY = r"""KERNEL say(int tag) { printf("%d:%0997d\n", tag, (int)get_global_id(0)); }"""


def test_a_log_that_nobody_reads_holds_up_neither_jobs_nor_a_stop(new_daemon):
    daemon = new_daemon()
    unread, log = os.pipe2(os.O_NONBLOCK)
    os.write(log, bytes(1 << 20))  # as much as fits
    os.set_blocking(log, True)
    command = [sys.executable, *daemon.program, "serve", "--config", daemon.config]
    process = subprocess.Popen(command, env=environment(), stderr=log)
    try:
        eventually(lambda: (daemon.folder / "socket.peer").exists(), 150)
        with kernq.connect(daemon.address) as gpu:
            add, count = portable.compile(gpu)["add"], gpu.zeros(1, "i4")
            for _ in range(20):
                add.run(count, 1, global_size=1)
            assert count.read() == 20
        process.terminate()
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(unread)
        os.close(log)


def test_printed_text_is_kept_within_the_quota_and_outlasts_a_restart(new_daemon):
    daemon = new_daemon(result_space=250_000).start()
    gpu = daemon.connect()
    say, endure = portable.compile(gpu, SAY)["say"], portable.compile(gpu)["endure"]
    endless = endure.step(np.zeros(1, "u4"), global_size=1 << 36, local_size=64)
    failed = gpu.submit([say.step(0, global_size=100), endless], detach=True, time_limit=1)
    said = failure("TIME_LIMIT", failed.result).details["output"]
    whole, cut = (say.submit(tag, global_size=100, detach=True) for tag in (1, 2))
    assert [len(text) for text in (said, whole.result().output, cut.result().output)] == [10**5] * 3
    daemon.close_clients()
    daemon.signal(signal.SIGTERM)
    daemon.wait()
    assert (daemon.state / "history.db").stat().st_size < 100_000

    gpu = daemon.start().connect()
    assert gpu.usage()[0].result_bytes == 250_000
    assert failure("TIME_LIMIT", gpu.job(failed.id).result).details["output"] == said
    assert gpu.job(whole.id).result().output == whole.result().output
    kept, _, note = gpu.job(cut.id).result().output.rpartition("\n[")
    assert (cut.result().output.startswith(kept), "result_space" in note) == (True, True)
    for job in (failed, whole):
        gpu.delete_result(job.id)
    assert gpu.usage()[0].result_bytes == 50_000
    assert "no longer kept" in daemon.connect().job(whole.id).result().output


def test_metric_labels_hold_none_of_a_users_text(new_daemon):
    daemon = new_daemon(metrics_listen="127.0.0.1:0").start()
    gpu = daemon.connect()
    portable.compile(gpu, "KERNEL telltale(int n) {}")["telltale"].run(0, global_size=1)
    failure("NOT_FOUND", daemon.connect, device="telltale\033[2J")
    failure("COMPILE_FAILED", portable.compile, gpu, "#error telltale \033[2J")
    eventually(lambda: daemon.events("job ended", kernel="telltale"))
    with urllib.request.urlopen(f"http://{daemon.ready['metrics']}/metrics") as page:
        text = page.read().decode()
    assert "telltale" not in text
    assert "kernq_log_lines_dropped_total 0.0" in text


def test_a_pause_of_the_daemon_is_not_blamed_on_the_kernel(daemon):
    daemon.reload(watchdog_seconds=1)
    gpu = daemon.connect()
    job = portable.long_job(gpu)
    portable.wait_for(job, "progress")
    workers = daemon.children("worker")
    try:
        freeze(psutil.Process(daemon.pid), *workers)
        time.sleep(2.5)
    finally:
        daemon.signal(signal.SIGCONT)
        time.sleep(0.1)
        for worker in workers:
            worker.resume()
    (listed,) = gpu.jobs(ended=0)
    assert (listed.state, listed.device_seconds < 2) == ("running", True)
    job.cancel()
    assert "lost" not in failure("CANCELLED", job.result).message


@pytest.mark.parametrize("request_", ["read", "allocate"])
def test_a_worker_that_hangs_outside_a_launch_is_ended(new_daemon, request_):
    daemon = new_daemon(watchdog_seconds=0.5, stall_seconds=0.5).start()
    gpu = daemon.connect()
    buffer = gpu.to_device(np.ones(8))
    freeze(*daemon.children("worker"))
    call = buffer.read if request_ == "read" else lambda: gpu.zeros(8, "f4")
    assert "stopped answering" in failure("BUFFER_LOST", call).message


def test_a_worker_that_never_takes_up_a_launch_is_ended(new_daemon):
    daemon = new_daemon(watchdog_seconds=0.5).start()
    kernel = portable.compile(daemon.connect(), "KERNEL k() {}")["k"]
    kernel.run(global_size=1)
    freeze(*(workers := daemon.children("worker")))
    failure("WATCHDOG", kernel.run, global_size=1)
    for spare in workers:
        with contextlib.suppress(psutil.NoSuchProcess):
            spare.resume()
    kernel.run(global_size=1)
