"""A real `kernqd serve`, with its log at hand."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import kernq

ROOT = Path(__file__).parents[2]


def environment(**more):
    """For a child process that runs from the checkout, and sees no daemon of the developer's."""
    paths = [str(ROOT / "client"), str(ROOT / "server"), os.environ.get("PYTHONPATH", "")]
    inherited = {k: v for k, v in os.environ.items() if k != "GRPC_ENABLE_FORK_SUPPORT"}
    return inherited | {"PYTHONPATH": os.pathsep.join(filter(None, paths))} | more


def kernqd(*arguments, check=True):
    command = [sys.executable, "-m", "kernqd", *map(str, arguments)]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=170)
    assert not check or done.returncode == 0, (done.returncode, done.stderr)
    return done


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)
    return value


def freeze(*processes):
    """Stop them, and wait for every thread. On a busy host some run on for milliseconds."""

    def are_still():
        threads = (psutil.Process(thread.id) for each in processes for thread in each.threads())
        with contextlib.suppress(psutil.NoSuchProcess):  # A thread has just ended.
            return all(thread.status() == psutil.STATUS_STOPPED for thread in threads)

    for process in processes:
        process.suspend()
    eventually(are_still)


def failure(reason, call, *args, **keywords):
    """Return the error, which must have this reason."""
    with pytest.raises(kernq.Error) as caught:
        call(*args, **keywords)
    assert caught.value.reason == reason, caught.value
    return caught.value


class Daemon:
    """It listens on a Unix socket, `address`, and on a loopback port, `tcp`."""

    def __init__(self, folder, env=None, program=("-m", "kernqd"), **settings):
        self.program = program
        self.folder, self.state = Path(folder), Path(folder, "state")
        self.address = f"unix:{folder}/socket"
        self.config = self.folder / "kernqd.toml"
        self.settings = {}
        self.env, self._process, self._clients = env or {}, None, []
        listen = [self.address, "127.0.0.1:0"]
        self.configure(**{"listen": listen, "state_dir": self.state, "drain_seconds": 0} | settings)

    def configure(self, **settings):
        self.settings |= settings
        lines = [f"{k} = {json.dumps(v, default=str)}\n" for k, v in self.settings.items()]
        self.config.write_text("".join(lines))

    def start(self):
        command = [sys.executable, *self.program, "serve", "--config", self.config]
        with (self.folder / "log").open("wb") as log:
            env = environment(**self.env)
            self._process = subprocess.Popen(command, cwd=ROOT, env=env, stderr=log)
        eventually(lambda: self.events("ready") or self._process.poll() is not None, 150)
        assert self._process.poll() is None, self.log()
        self.ready = self.events("ready")[0]
        self.tcp = self.ready["listen"][-1]
        return self

    def restart(self, number=signal.SIGTERM):
        """End it with this signal and start it again. Its clients stay open."""
        self.end(number)
        return self.start()

    def end(self, number=signal.SIGTERM):
        self.signal(number)
        assert self.wait() == (0 if number == signal.SIGTERM else -number), self.log()[-3000:]
        assert "Traceback" not in self.log(), self.log().replace("\\n", "\n")[-3000:]

    def reload(self, **settings):
        """Change some settings, as an admin would."""
        before = len(self.events("reloaded", "not reloaded"))
        self.configure(**settings)
        self.signal(signal.SIGHUP)
        return eventually(lambda: self.events("reloaded", "not reloaded")[before:])[0]

    def settled(self):
        """Wait until all that it has logged so far is written."""
        self.reload()
        return self

    def connect(self, address=None, **options):
        self._clients.append(kernq.connect(address or self.address, **options))
        return self._clients[-1]

    def user(self, verb, *arguments):
        return kernqd("user", verb, *arguments, "--state-dir", self.state).stdout.strip()

    def log(self):
        return (self.folder / "log").read_text()

    def events(self, *names, **fields):
        lines = [json.loads(line) for line in self.log().split("\n")[:-1] if line.startswith("{")]
        return [e for e in lines if e["event"] in names and fields.items() <= e.items()]

    @property
    def pid(self):
        return self._process.pid

    @property
    def alive(self):
        return self._process.poll() is None

    def children(self, module=""):
        """Its compilers ("compiler"), its workers ("worker"), or all."""
        found = []
        for child in psutil.Process(self.pid).children(recursive=True):
            try:
                if any(f"kernqd.{module}" in word for word in child.cmdline()):
                    found.append(child)
            except psutil.Error:
                continue
        return found

    def signal(self, number):
        self._process.send_signal(number)

    def wait(self):
        return self._process.wait(60)

    def close_clients(self):
        while self._clients:
            self._clients.pop().close()

    def stop(self):
        """Stop it, and see that it has met no bug of its own."""
        self.close_clients()
        if self._process and self.alive:
            self.signal(signal.SIGTERM)
            try:
                assert self.wait() == 0, self.log()[-3000:]
            finally:
                self._process.kill()
        if self._process:
            broken = [
                line.replace("\\n", "\n") for line in self.log().splitlines() if "Traceback" in line
            ]
            assert not broken, broken[0]
