"""What split arrays and checked accesses cost. Run as a module, this is the sanitizer's subject."""

import shutil
import subprocess
import sys

from benchmarks.harness import problems
from benchmarks.harness.kernels import Served, direct
from benchmarks.harness.problems import Trial
from benchmarks.harness.timing import interleave

_SANITIZER_SECONDS = 12


def _cases(backend):
    """Each problem, and how many launches of it make one job."""
    on_gpu = backend == "cuda"
    return {
        "Memory-bound": (problems.triad(1 << (28 if on_gpu else 24)), 40 if on_gpu else 10),
        "Compute-bound": (problems.product(4096 if on_gpu else 1024), 3 if on_gpu else 1),
    }


def measure(bench):
    backend, private, direct_seconds = bench.backend, direct(bench.backend), {}
    with (
        bench.daemon() as whole,
        bench.daemon(max_allocation=bench.pick(sycl="2MiB", cuda="32MiB")) as limited,
        Served(backend, whole.address) as plain,
        Served(backend, whole.address, checked=True) as checked,
        Served(backend, limited.address) as split,
    ):
        devices = {"direct": private, "plain": plain, "split": split, "checked": checked}
        for title, (problem, launches) in _cases(backend).items():
            with bench.attempt(title):
                times = _compare(bench, title, devices, problem, launches)
                direct_seconds[title] = [seconds / launches for seconds in times]
    if backend == "cuda":
        _sanitize(bench, direct_seconds)


def _compare(bench, title, devices, problem, launches):
    trials = {name: Trial(device, problem, launches) for name, device in devices.items()}
    times = interleave(trials, bench.pick(sycl=5, cuda=3, quick=1), warm=1)
    if not any("split" in note for note in trials["split"].report.notes):
        raise AssertionError("the arrays were not split")
    for way, peer, theirs, target in [
        ("plain", bench.runtime, "direct", 1.03),
        ("split", "plain", "plain", bench.pick(sycl=2, cuda=1.05)),
        ("checked", "plain", "plain", 2),
    ]:
        bench.record(f"{title}, {way}", "ms", times[way], peer, times[theirs], at_most=target)
    return times["direct"]


def _sanitize(bench, direct_seconds):
    lines, note = [], "compute-sanitizer is not installed"
    if tool := shutil.which("compute-sanitizer"):
        command = [tool, "--tool", "memcheck", sys.executable, "-m", __name__, "cuda"]
        try:
            output = subprocess.run(command, stdout=subprocess.PIPE, timeout=_SANITIZER_SECONDS)
            note = "compute-sanitizer gave no result"
        except subprocess.TimeoutExpired as late:
            output, note = late, f"compute-sanitizer took over {_SANITIZER_SECONDS} s"
        lines = (output.stdout or b"").decode(errors="replace").splitlines()
        print(*lines[:10], sep="\n", file=sys.stderr)
    for title, theirs in direct_seconds.items():
        ours = [float(line.split()[1]) for line in lines if line.startswith(title)]
        work = f"{title}, one launch on CuPy under compute-sanitizer"
        bench.record(work, "ms", ours, "CuPy alone", theirs, note="" if ours else note)


def main(backend):
    device = direct(backend)
    for title, (problem, _) in _cases(backend).items():
        Trial(device, getattr(problems, problem.kernel)(256))()  # to have it instrumented
        print(title, Trial(device, problem)(), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
