"""Threads, asyncio, fork, Ctrl-C, and a private daemon."""

import asyncio
import os
import pickle
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import kernq
from kernq.session.config import Target
from kernq.session.link import Link
from tests.support import portable
from tests.support.daemon import ROOT, environment, eventually, failure


def python(script, *arguments, **env):
    command = [sys.executable, "-c", textwrap.dedent(script), *arguments]
    done = subprocess.run(
        command, env=environment(**env), cwd=ROOT, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done


def test_many_threads_share_one_client(gpu, common):
    def work(number):
        for count in (10, 300_000, 10):
            data = np.arange(count, dtype=np.int32)
            buffer = gpu.to_device(data)
            common["add"].run(buffer, number, global_size=count)
            common["copy"].run(buffer, data, global_size=count)
            assert (data == np.arange(count) + number).all()

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(work, range(36)))


def test_jobs_can_be_awaited_and_a_timeout_cancels(gpu, common):
    async def main():
        arrays = np.zeros((5, 8), np.int32)
        jobs = [common["add"].submit(row, n, global_size=8) for n, row in enumerate(arrays)]
        assert all(report.slices for report in await asyncio.gather(*jobs))
        assert (np.arange(5) == arrays.T).all()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(long := portable.long_job(gpu), 0.05)
        return long

    failure("CANCELLED", asyncio.run(main()).result)
    eventually(lambda: not gpu.jobs(ended=0))


def test_a_timeout_lets_the_job_go_on(gpu):
    job = portable.long_job(gpu)
    assert isinstance(failure("STILL_RUNNING", job.result, 0.01), TimeoutError)
    portable.wait_for(job, "progress")
    assert not job.done()
    assert repr(job) == f"<Job {job.id} endure: 0% done>"


def test_ctrl_c_cancels_the_job(daemon, gpu):
    job = portable.long_job(gpu)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        job.result()
    assert eventually(lambda: daemon.events("job ended", job=job.id))[0]["result"] == "CANCELLED"


def test_closing_cancels_and_then_refuses(gpu, common):
    job, buffer = portable.long_job(gpu), gpu.zeros(4, np.int32)
    gpu.close()
    failure("CANCELLED", job.result)
    assert "closed" in failure("UNAVAILABLE", buffer.read).message
    buffer.free()


def test_a_forked_child_gets_a_clear_error_and_the_parent_goes_on(daemon):
    script = """
        import os, kernq
        gpu = kernq.connect()
        buffer = gpu.to_device([1, 2])
        if not (child := os.fork()):
            for call in (buffer.read, kernq.connect):
                try:
                    call()
                except kernq.Error as error:
                    print(error.reason, "spawn" in error.message, flush=True)
            os._exit(0)
        os.waitpid(child, 0)
        print(buffer.read())
    """
    output = python(script, KERNQ_ADDRESS=daemon.address).stdout
    assert output.splitlines() == ["UNAVAILABLE True", "UNAVAILABLE True", "[1 2]"]


def test_a_link_can_be_closed_while_its_reader_is_being_started(daemon, monkeypatch):
    start, links = threading.Thread.start, []

    def close_first(thread):
        if thread.name == "kernq":
            links.append(thread._target.__self__)
            links[-1].close()
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", close_first)
    link = Link(Target(daemon.address), "", side_socket=True, worker="")
    assert links == [link]
    assert "closed" in failure("UNAVAILABLE", link.ensure_open).message


def test_the_progress_bar(common, capsys):
    data = np.zeros(8, np.int32)
    common["add"].run(data, 1, global_size=8, progress=True)
    assert "100%" in capsys.readouterr().err
    assert data.all()


def test_reprs_and_errors_are_readable(gpu, common):
    assert repr(common["saxpy"]) == "<Kernel saxpy(float a, const float* x, float* y)>"
    assert "saxpy" in repr(common)
    assert gpu.devices()[0].name in repr(gpu)
    assert repr(kernq.In(np.zeros((2, 3)), tiled=True)) == "In(float64[2, 3], tiled=True)"
    error = pickle.loads(pickle.dumps(failure("INVALID_ARGUMENT", common.__getitem__, "x")))
    assert str(error).startswith("INVALID_ARGUMENT: ")
    assert "saxpy" in error.details["kernels"]


def test_no_daemon_and_no_device(daemon, tmp_path):
    assert "kernqd serve" in failure("UNAVAILABLE", kernq.connect, f"unix:{tmp_path}/none").message
    failure("INVALID_ARGUMENT", kernq.connect, "nonsense")
    assert failure("NOT_FOUND", daemon.connect, device="tpu").details["devices"]


@pytest.mark.parametrize("wrong", [{"token": 7}, {"certificate": 7}, {"certificate": "a\0b"}])
def test_a_login_of_the_wrong_type_is_refused(wrong):
    with pytest.raises(kernq.Error, match="text"):
        kernq.connect("127.0.0.1:1", **wrong)


def test_a_path_that_no_file_can_have_is_refused(gpu):
    with pytest.raises(kernq.Error, match="cannot be a file's name"):
        gpu.compile("a\0b.cl")


def test_the_client_imports_no_device_runtime_or_cli():
    script = (
        "import sys, kernq; kernq.connect; print(*{name.split('.')[0] for name in sys.modules})"
    )
    assert not {"dpctl", "cuda", "kernqd", "rich", "typer"} & set(python(script).stdout.split())


def test_a_private_daemon_lives_as_long_as_its_block(backend, tmp_path):
    before = set(psutil.Process().children(recursive=True))
    with kernq.local(devices=backend, cache_dir=tmp_path, device_memory="1MiB") as gpu:
        assert gpu.to_device([1, 2]).read().tolist() == [1, 2]
        failure("MEMORY_LIMIT", gpu.zeros, 2 << 20, np.uint8)
        (started,) = set(psutil.Process().children()) - before
        family = [started, *started.children(recursive=True)]
    assert not any(process.is_running() for process in family)
    assert "slice_seconds" in failure("INVALID_ARGUMENT", kernq.local, slice_second=1).message
