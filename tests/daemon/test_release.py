"""The last release, taken from the repository's history, beside the code of today."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.support.daemon import ROOT, environment, failure
from tests.support.long_work import Churning, until_done

COMMIT = "b2ec7ddd71a98ff4b718da4a4979b451511d5629"
CHECKS = ROOT / "tests/release"


def git(*words, cwd=ROOT):
    return subprocess.run(["git", *words], cwd=cwd, capture_output=True, timeout=120)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A folder with the release's tree. A shallow clone fetches it, and stays as it is."""
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("needs git and a clone, whose history has the release")
    folder, repository = tmp_path_factory.mktemp("release"), ROOT
    if git("cat-file", "-e", COMMIT).returncode:
        origin, repository = git("remote", "get-url", "origin").stdout.strip(), folder
        git("init", cwd=folder)
        if (fetch := git("fetch", "--depth=1", origin, COMMIT, cwd=folder)).returncode:
            pytest.skip(f"needs the release, from git fetch --unshallow: {fetch.stderr.decode()}")
    archive = git("archive", COMMIT, cwd=repository).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


@pytest.mark.timeout(600)
def test_the_released_client_works_with_this_daemon(release, backend):
    """The `check_*.py` modules run in a process of their own, where `kernq` is the release's."""
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        CHECKS,
        f"--confcutdir={CHECKS}",
        "--timeout=120",
    ]
    command += ["-o", f"pythonpath='{release}/client' .", "-o", "python_files=check_*.py"]
    command += ["-p", "no:cacheprovider", "-k", os.environ.get("CHECKS", "")]
    env = os.environ | {"CHECK_BACKEND": backend}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_released_interface_still_stands(release):
    def facts(tree):
        env = os.environ | {"PYTHONPATH": f"{tree}/client:{tree}/server"}
        command = [sys.executable, CHECKS / "interface.py", release / "docs/api.md"]
        return set(subprocess.check_output(command, env=env, text=True).splitlines())

    then, now = facts(release), facts(ROOT)
    assert then - now == {f"kernq is at {release}"}, "\n".join(sorted(then - now))
    assert {fact.split()[0] for fact in then} == {"kernq", "api", "cli", "setting", "rpc", "proto"}


def upgrade(daemon):
    """Follow the manual's steps. Installing the package comes down to running this tree."""
    page = (ROOT / "docs/install.md").read_text()
    for line in re.search(r"## Upgrade.*?```sh\n(.*?)```", page, re.DOTALL)[1].splitlines():
        match line.split():
            case ["systemctl", "stop", "kernqd"]:
                daemon.end()
            case [pip, "install", "--upgrade", *_] if pip.endswith("pip"):
                assert not daemon.alive
                daemon.env.pop("PYTHONPATH", None)
            case ["systemctl", "start", "kernqd"]:
                daemon.start()
            case words:  # These touch neither the state folder nor the config.
                assert words[1] in ("toolchain", "-m", "daemon-reload"), line


def test_the_upgrade_from_the_release_keeps_all_that_it_stored(release, new_daemon, backend):
    old = {"PYTHONPATH": f"{release}/client:{release}/server:{ROOT}"}
    daemon = new_daemon(backend, env=dict(old), program=["-m", "kernqd"])
    command = [sys.executable, "-m", "kernqd", "user", "add", "ada", "--weight", "3"]
    run = {"env": environment(**old), "text": True, "timeout": 170}
    token = subprocess.check_output([*command, "--state-dir", daemon.state], **run).strip()
    command = [sys.executable, CHECKS / "before_upgrade.py", daemon.start().tcp, token]
    ids = json.loads(subprocess.check_output(command, **run))
    assert not (daemon.state / "unfinished-1").exists(), "that was not the released daemon"

    upgrade(daemon)
    gpu = daemon.connect(token=token)
    assert {job.state: job.id for job in gpu.jobs()} == ids
    report = gpu.job(ids["finished"]).result()
    np.testing.assert_array_equal(report.arrays["data"], np.arange(5, 1005))
    assert report.output == "5\n"
    assert failure("OUT_OF_BOUNDS", gpu.job(ids["failed"]).result).details["index"] == 1000
    (usage,) = gpu.usage()
    assert (usage.user, usage.jobs, usage.quotas["weight"]) == ("ada", 3, 3)
    assert usage.result_bytes >= 4000

    work = Churning(gpu, seconds=0.6)
    job = gpu.submit(work.on(gpu.to_device(work.first).keep("state")), detach=True)
    until_done(job, 0.2)
    upgrade(daemon)
    job.result()
    np.testing.assert_array_equal(gpu.buffer("state").read(), work.expected())
