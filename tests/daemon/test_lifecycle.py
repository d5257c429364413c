"""Starting, reloading, stopping and crashing, and what is kept through them."""

import os
import re
import shutil
import signal
import socket
import sqlite3
import subprocess
import threading
import time
import urllib.request

import numpy as np
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import portable
from tests.support.cli import kernq
from tests.support.daemon import ROOT, eventually, failure, kernqd
from tests.support.long_work import Churning
from tests.support.portable import long_job, wait_for


def gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ("slice_second = 1", "slice_seconds"),
        ("watchdog_seconds = 0", "watchdog_seconds"),
        ('device_memory = "lots"', "device_memory"),
        ('listen = "0.0.0.0:0"', "kernqd certificate"),
        ('listen = "nowhere"', "listen"),
        ('tls_certificate = "absent.crt"', "tls_key"),
        ("not toml", "config file"),
    ],
)
def test_a_bad_config_exits_with_the_settings_name(tmp_path, config, name):
    (tmp_path / "bad.toml").write_text(config)
    listen = [] if "listen" in config else ["--listen", "127.0.0.1:0"]
    done = kernqd(
        "serve", "--config", tmp_path / "bad.toml", "--state-dir", tmp_path, *listen, check=False
    )
    assert (done.returncode, name in done.stderr) == (os.EX_CONFIG, True), done.stderr


def test_a_bad_reload_changes_nothing(daemon, gpu):
    assert daemon.reload(weight=2, slice_seconds=1)["needs_restart"] == ["slice_seconds"]
    assert "job_seconds" in daemon.reload(weight=3, job_seconds=-1)["why"]
    assert gpu.usage()[0].quotas["weight"] == 2


def test_notices_metrics_and_draining(new_daemon, backend, tmp_path):
    notices = []
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(name := f"\0kernq-test-{os.getpid()}")
        env = {"NOTIFY_SOCKET": "@" + name[1:], "WATCHDOG_USEC": "300000"}
        daemon = new_daemon(backend, env=env, drain_seconds=4, metrics_listen="127.0.0.1:0")

        def listen():
            while "STOPPING=1" not in notices:
                notices.extend(manager.recv(999).decode().splitlines())

        threading.Thread(target=listen, daemon=True).start()
        gpu = daemon.start().connect()
        eventually(lambda: notices.count("WATCHDOG=1") > 2)
        assert notices[0] == "READY=1"

        common, buffer = portable.compile(gpu), gpu.zeros(1000, np.int32)
        common["add"].run(buffer, 1, global_size=1000)
        failure("INVALID_ARGUMENT", common["add"].run, buffer, global_size=1)
        with urllib.request.urlopen(f"http://{daemon.ready['metrics']}/metrics") as page:
            families = text_string_to_metric_families(page.read().decode())
        samples = [sample for family in families for sample in family.samples]

        def total(name, **labels):
            return sum(
                s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
            )

        assert total("kernq_jobs_total", result="ok") == 1
        assert total("kernq_jobs_total", result="INVALID_ARGUMENT") == 1
        assert total("kernq_device_memory_bytes") == 4000
        assert total("kernq_queue_wait_seconds_count") == total("kernq_device_healthy") == 1
        assert (
            min(
                map(
                    total,
                    [
                        "kernq_slice_seconds_count",
                        "kernq_device_seconds_total",
                        "kernq_cache_lookups_total",
                    ],
                )
            )
            > 0
        )
        rules = (ROOT / "deploy/alerts.yml").read_text()
        for metric in re.findall(r"kernq_\w+", rules):
            assert any(sample.name == metric for sample in samples), metric

        state = np.ones(1 << 14, np.uint32)
        rounds = portable.rounds_for(common["churn"], len(state), 0.3)
        endless, short = (
            long_job(gpu),
            common["churn"].submit(state, rounds, 0, global_size=len(state)),
        )
        children = daemon.children()
        daemon.signal(signal.SIGTERM)
        eventually(lambda: "STOPPING=1" in notices)
    assert "shutting down" in failure("UNAVAILABLE", gpu.run, []).message
    short.result()
    assert (state == portable.churned(np.uint32([1]), rounds)).all()
    assert "drain_seconds" in failure("UNAVAILABLE", endless.result).message
    assert daemon.wait() == 0
    assert all(map(gone, children))


def test_after_sigkill_nothing_remains_and_nothing_is_lost(new_daemon, backend):
    daemon = new_daemon(backend)
    token = daemon.user("add", "ada")
    gpu = daemon.start().connect(token=token)
    data = np.arange(100_000, dtype=np.int32)
    kept = portable.compile(gpu)["add"].submit(data, 1, global_size=len(data), detach=True)
    kept.result()
    running = [long_job(gpu), long_job(gpu, detach=True)]
    for job in running:
        wait_for(job, "progress")
    eventually(lambda: gpu.jobs(ended=0)[0].device_seconds > 0.6)
    children, killed = daemon.children(), time.monotonic()
    daemon.signal(signal.SIGKILL)
    failure("UNAVAILABLE", running[0].result)
    assert time.monotonic() - killed < 10
    assert children
    eventually(lambda: all(map(gone, children)))

    daemon.start()
    running[1].cancel()
    failure("CANCELLED", running[1].result)
    states = {job.id: job.state for job in gpu.jobs()}
    assert states == {kept.id: "finished", running[0].id: "interrupted", running[1].id: "cancelled"}
    np.testing.assert_array_equal(gpu.job(kept.id).result().arrays["data"], np.arange(1, 100_001))
    assert "interrupted" in failure("UNAVAILABLE", gpu.job(running[0].id).result).message
    (usage,) = gpu.usage()
    assert (usage.user, usage.jobs, usage.failed_jobs, usage.result_bytes) == ("ada", 3, 2, 400_000)
    assert usage.device_seconds > 0.1
    portable.compile(gpu)["add"].run(data, 1, global_size=1)
    assert daemon.settled().events("compiled") == []


def test_after_a_restart_a_stopped_job_is_told_as_past(new_daemon):
    daemon = new_daemon().start()
    job = long_job(daemon.connect())
    wait_for(job, "progress")
    daemon.signal(signal.SIGTERM)
    assert daemon.wait() == 0
    said = kernq("wait", job.id, "--address", daemon.start().address, code=5).err
    assert "interrupted" in said
    assert "shutting down" not in said


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", tmp_path], capture_output=True
    ).returncode:
        pytest.skip("needs the right to mount a small disk")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_full_or_read_only_disk_fails_only_what_needs_it(small_disk, new_daemon):
    daemon = new_daemon(state_dir=small_disk / "state", cache_dir=small_disk / "cache").start()
    gpu, data = daemon.connect(), np.zeros(1000, np.int32)
    add = portable.compile(gpu)["add"]
    kept, spare = (add.submit(np.zeros(9, "i4"), 1, global_size=9, detach=True) for _ in range(2))
    for job in (kept, spare):
        job.result()
    with pytest.raises(OSError, match="No space"):
        (small_disk / "filler").write_bytes(bytes(4 << 20))

    def only_detached_jobs_fail(gpu, marker):
        add = portable.compile(gpu, f"{portable.COMMON} // {marker}")["add"]
        assert (
            "state_dir"
            in failure("UNAVAILABLE", add.submit, data, 1, global_size=1, detach=True).message
        )
        job = add.submit(data, 1, global_size=1000)
        job.result()
        return job.id

    during = only_detached_jobs_fail(gpu, "full")
    assert daemon.connect().job(spare.id).result().arrays["data"].all()
    gpu.delete_result(spare.id)
    (small_disk / "filler").unlink()
    assert {kept.id, during} <= {job.id for job in gpu.jobs()}
    assert (gpu.job(kept.id).result().arrays["data"] == 1).all()
    daemon.stop()
    with sqlite3.connect(small_disk / "state/history.db") as database:
        assert database.execute("PRAGMA integrity_check").fetchone() == ("ok",)
    database.close()

    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    only_detached_jobs_fail(daemon.start().connect(), "read-only")
    assert (data == 2).all()
    subprocess.run(["mount", "-o", "remount,rw", small_disk], check=True)
    assert daemon.connect().job(kept.id).result().arrays["data"].all()


def test_a_full_disk_costs_the_checkpoints_and_not_the_job(small_disk, new_daemon):
    daemon = new_daemon(state_dir=small_disk / "state", checkpoint_seconds=0.05).start()
    gpu = daemon.connect()
    work = Churning(gpu, seconds=0.5, items=300 << 10)  # The disk has room for it only once.
    report = gpu.submit(work.on(work.first.copy()), detach=True).result()
    np.testing.assert_array_equal(report.arrays["state"], work.expected())
    assert any("checkpoint was not written" in n and "No space" in n for n in report.notes)
    buffer = gpu.to_device(work.first)
    assert "No space" in failure("UNAVAILABLE", buffer.keep, "state").message
    assert (gpu.buffers(), gpu.usage()[0].result_bytes) == ([], work.first.nbytes)
    np.testing.assert_array_equal(buffer.read(), work.first)


def test_a_device_whose_workers_cannot_start_is_unhealthy_until_they_can(new_daemon, tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    daemon = new_daemon(env={"TMPDIR": str(scratch)}).start()
    gpu = daemon.connect()
    shutil.rmtree(scratch)
    scratch.touch()  # No child can have a folder now.
    for worker in daemon.children("worker"):
        worker.kill()
    eventually(lambda: daemon.events("worker died"))
    failure("UNAVAILABLE", gpu.zeros, 1, np.int32)
    assert gpu.devices()[0].trouble
    scratch.unlink()
    scratch.mkdir()
    eventually(lambda: not gpu.devices()[0].trouble)
    assert gpu.to_device([4]).read() == 4
