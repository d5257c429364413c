"""What `kernqd doctor --full` tries on a device: a short form of the tests, as a user would run it.

To add a trial, write a function and name it in `TRIALS`. It returns what it saw, or raises
`WrongError`. Its kernels go in `trials.h`.
"""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

import kernq
from kernq.errors import Error, Reason
from kernq.wire.units import counted, show_size
from kernqd.protocol.hardware import DeviceInfo, Form
from kernqd.settings import Settings

SOURCE = Path(__file__).with_suffix(".h")

_MAX_ALLOCATION = 64 << 20
_LONG_SECONDS = 0.8
_FACTOR = 2654435761


class WrongError(Exception):
    """The device did not do what it should."""


class LackingError(Exception):
    """The device cannot have the feature, and kernq does without."""


class Outcome(NamedTuple):
    trial: str
    mark: Literal["ok", "note", "FAIL"]
    text: str


class Bench(NamedTuple):
    gpu: kernq.Client
    kernels: kernq.Program
    info: DeviceInfo


def run_trials(info: DeviceInfo, settings: Settings) -> Iterator[Outcome]:
    """Start a private daemon on the device, and run each trial whatever became of the last."""
    try:
        with kernq.local(
            devices=info.id,
            sandbox=settings.sandbox,
            cache_dir=settings.cache_dir,
            toolchain_dir=settings.toolchain_dir,
            max_allocation=_MAX_ALLOCATION,
        ) as gpu:
            language = "cuda" if info.form is Form.PTX else "opencl"
            kernels = gpu.compile(SOURCE.read_text(), language=language)
            for name, trial in TRIALS.items():
                try:
                    yield Outcome(name, "ok", trial(Bench(gpu, kernels, info)))
                except LackingError as error:
                    yield Outcome(name, "note", str(error))
                except (Error, WrongError) as error:
                    yield Outcome(name, "FAIL", str(error))
    except Error as error:
        yield Outcome("start", "FAIL", str(error))


def _copies(bench: Bench) -> str:
    data = np.arange(5_000_001, dtype=np.int32)
    with bench.gpu.to_device(data) as buffer:
        buffer[7:99].fill(-1)
        data[7:99] = -1
        _compare(buffer.read(), data)
    return f"{show_size(data.nbytes)} went up, was partly filled, and came back"


def _groups(bench: Bench) -> str:
    x, total = np.arange(64 * 500, dtype=np.int32), np.zeros(1, np.int32)
    expected = x.reshape(-1, 64)[:, ::-1].flatten()
    bench.kernels["reverse_and_sum"].run(x, total, global_size=len(x), local_size=64)
    _compare(x, expected)
    _compare(total, expected.sum())
    return "local memory, a barrier and atomics gave the right result"


def _slices(bench: Bench) -> str:
    return _in_slices(_long_launch(bench, idle_share=0))


def _stop_signal(bench: Bench) -> str:
    """Slices grow large over work-items that do nothing, and must be cut short among the rest."""
    if not bench.info.stoppable:
        raise LackingError("not tried: a kernel on this device cannot see it")
    return _in_slices(_long_launch(bench, idle_share=63))


def _pausing(bench: Bench) -> str:
    if why := bench.kernels["power"].limits().why_no_pause:
        raise WrongError(f"A plain loop cannot pause, because {why}.")
    return f"one group: {_in_slices(_long_launch(bench, idle_share=0, items=64))}"


def _checked_mode(bench: Bench) -> str:
    out, number = np.zeros(1000, np.int32), bench.kernels["number"]
    number.run(out, 0, global_size=len(out), checked=True)
    _compare(out, np.arange(len(out)))
    try:
        number.run(out, 1, global_size=len(out), checked=True)
    except Error as error:
        if error.reason != Reason.OUT_OF_BOUNDS or error.details["index"] != len(out):
            raise
        return "a good launch was right, and an index past the end was caught"
    raise WrongError("An index past the end was not caught.")


def _pointer_tables(bench: Bench) -> str:
    rows = [np.ones(300, np.int32) for _ in range(20)]
    bench.kernels["add_rows"].run(rows, 300, global_size=20 * 300)
    _compare(np.concatenate(rows), 1 + np.arange(20 * 300))
    return f"a kernel reached {len(rows)} arrays through their pointers"


def _usm(bench: Bench) -> str:
    if not importlib.util.find_spec("dpctl"):
        raise LackingError("not tried: its program needs kernq[sycl]")
    if not (os.environ.get("CC") or shutil.which("cc")):
        raise LackingError("not tried: kernq exec needs a C compiler")
    python, program = [sys.executable, "-P"], str(SOURCE.with_name("usm_program.py"))
    execute = [*python, "-m", "kernq", "exec", "--address", bench.gpu.address, "--"]
    with tempfile.TemporaryDirectory() as cache:  # The daemon's user may have no home.
        variables = os.environ | {"XDG_CACHE_HOME": cache, "KERNQ_TOKEN": ""}
        done = subprocess.run(
            [*execute, *python, program], env=variables, capture_output=True, text=True
        )
    if done.returncode:
        raise WrongError(f"A program failed under kernq exec.\n{done.stderr.strip()[-1000:]}")
    _compare(list(map(int, done.stdout.split())), (1 + np.arange(3 * 1024)).reshape(3, -1).sum(1))
    return "under kernq exec, a kernel followed stored pointers to memory of all three kinds"


def _split_arrays(bench: Bench) -> str:
    out = np.ones(_MAX_ALLOCATION // 4 + 1_000_000, np.int32)
    bench.kernels["number"].run(out, 0, global_size=len(out))
    _compare(out, 1 + np.arange(len(out), dtype=np.int32))
    return f"{show_size(out.nbytes)} was right, in allocations of {show_size(_MAX_ALLOCATION)}"


def _printing(bench: Bench) -> str:
    if (said := bench.kernels["say"].run(42, global_size=1).output) != "kernq 42\n":
        raise WrongError(f"The kernel printed 'kernq 42', and {said!r} came back.")
    return "a kernel's text came back with its job"


TRIALS: dict[str, Callable[[Bench], str]] = {
    "copies": _copies,
    "work-groups": _groups,
    "slices": _slices,
    "stop signal": _stop_signal,
    "pausing": _pausing,
    "checked mode": _checked_mode,
    "pointer tables": _pointer_tables,
    "USM": _usm,
    "split arrays": _split_arrays,
    "printf": _printing,
}


def _long_launch(bench: Bench, idle_share: int, items: int = 0) -> kernq.Report:
    """Run many waves of groups, or `items`, for about `_LONG_SECONDS`, behind some idle ones."""
    items = items or min(bench.info.compute_units * (32768 if bench.info.is_gpu else 4096), 1 << 23)
    seeds = np.arange(1, 2 * items, 2, dtype=np.uint32)

    def run(rounds: int, idle: int) -> kernq.Report:
        x = seeds.copy()
        report = bench.kernels["power"].run(
            x, _FACTOR, 2 * rounds, idle, global_size=idle + items, local_size=64
        )
        _compare(x, seeds * np.uint32(pow(_FACTOR, 2 * rounds, 1 << 32)))
        return report

    run(rounds := 16, 0)  # A first launch may be slow for other reasons.
    while (seconds := run(rounds, 0).device_seconds) < _LONG_SECONDS / 8:
        rounds *= 4
    while True:  # A busy moment may have made the device look slow.
        rounds = int(rounds * _LONG_SECONDS / seconds) + 1
        report = run(rounds, idle_share * items)
        if (seconds := report.device_seconds) > _LONG_SECONDS / 2:
            return report


def _in_slices(report: kernq.Report) -> str:
    seen = (
        f"{report.device_seconds:.2f} s ran as {counted(report.slices, 'slice')}, "
        f"the longest of {report.longest_slice_seconds * 1000:.0f} ms"
    )
    if report.longest_slice_seconds > report.device_seconds / 2:
        raise WrongError(f"{seen}. Other users would wait that long.")
    return f"{seen}, and was right"


def _compare(found: ArrayLike, expected: ArrayLike) -> None:
    found, expected = np.broadcast_arrays(found, expected)
    if (wrong := np.flatnonzero(found != expected)).size:
        first = wrong[0]
        raise WrongError(
            f"{wrong.size:,} of {found.size:,} values are wrong. "
            f"The first, at {first}, is {found[first]} and should be {expected[first]}."
        )
