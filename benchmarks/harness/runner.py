"""Runs each subject in a process group of its own, and saves the results after each."""

import contextlib
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

from benchmarks.harness.bench import Bench
from benchmarks.harness.chart import chart
from benchmarks.harness.rows import Results, Row
from tests.support.daemon import ROOT, environment

# Ray listens on every address, so its subject gets a network with nothing but loopback.
_LOOPBACK_UP = 'ip link set lo up && exec "$@"'
_ISOLATE = ["unshare", "--map-root-user", "--net", "sh", "-c", _LOOPBACK_UP, "-"]
# An installed package has its bytecode, and start-up times mean little without it.
_VARIABLES = {"PYTHONDONTWRITEBYTECODE": "", "GRPC_VERBOSITY": "ERROR", "no_proxy": "127.0.0.1"}
_WITH_RAY = "small_jobs"
_LARGEST_SHARE = 0.35  # of the whole run's time, so that a subject that hangs leaves some over


def run(names: list[str], backend: str, quick: bool, out: Path, seconds: float) -> Results:
    deadline, device, rows = time.monotonic() + seconds, backend, []
    with tempfile.TemporaryDirectory(prefix="kernq-", ignore_cleanup_errors=True) as scratch:
        for name in names:
            start, journal = time.monotonic(), Path(scratch, name)
            journal.write_text("")
            isolated = name == _WITH_RAY and backend == "sycl" and _can_isolate()
            bench = Bench(backend, quick, scratch, str(journal), isolated)
            if (allowed := min(deadline - start, seconds * _LARGEST_SHARE)) < 1:
                rows.append(Row(name, note="the run's time was up"))
            else:
                failure = _measure(name, bench, allowed)
                for news in map(json.loads, journal.read_text().splitlines()):
                    device = news.get("device", device)
                    rows += [Row.from_json(news["row"])] if "row" in news else []
                rows += [Row(name, failure=failure)] if failure else []
            print(f"{name}: {time.monotonic() - start:.0f} s {rows[-1].failure}", flush=True)
            results = Results(device, _host(), quick, rows)
            _save(results, out / backend)
    return results


def _measure(name: str, bench: Bench, seconds: float) -> str:
    """Return what went wrong, if the subject could not say so itself."""
    module = [sys.executable, "-m", "benchmarks.harness.bench"]
    process = subprocess.Popen(
        [*_ISOLATE * bench.isolated, *module, name, json.dumps(asdict(bench)), str(seconds)],
        cwd=ROOT,
        env=environment(XDG_CONFIG_HOME=bench.scratch, **_VARIABLES),
        stdin=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        return f"it ended with status {status}" if (status := process.wait(seconds)) else ""
    except subprocess.TimeoutExpired:
        return f"it was stopped after {seconds:.0f} s"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _can_isolate() -> bool:
    try:
        return subprocess.run([*_ISOLATE, "true"], capture_output=True).returncode == 0
    except OSError:
        return False


def _host() -> str:
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    cores, python = len(os.sched_getaffinity(0)), platform.python_version()
    return f"{cores} cores of {model[1].strip() if model else platform.machine()}, Python {python}"


def _save(results: Results, stem: Path) -> None:
    stem.parent.mkdir(parents=True, exist_ok=True)
    stem.with_suffix(".json").write_text(json.dumps(asdict(results), indent=1) + "\n")
    stem.with_suffix(".md").write_text(results.markdown() + "\n", encoding="utf-8")
    stem.with_suffix(".svg").write_text(chart([results]), encoding="utf-8")
