"""Kernels of a second or more, and one of a millisecond, beside the same launched directly."""

from functools import partial

from benchmarks.harness import problems
from benchmarks.harness.kernels import GROUP, Served, direct
from benchmarks.harness.problems import Trial
from benchmarks.harness.timing import calibrate, interleave


def measure(bench):
    side = bench.pick(sycl=33, cuda=97)
    cases = [  # the title, the problem, the unit of its size, and the power of that in its time
        ("Matrix product", problems.product, 64, 3),
        (f"Stencil, {side} by {side}", partial(problems.stencil, side=side), 64, 2),
        ("Reduction", problems.reduction, GROUP, 1),
        ("N-body", problems.nbody, GROUP, 2),
    ]
    private = direct(bench.backend)
    with bench.daemon() as daemon, Served(bench.backend, daemon.address) as served:
        for title, *case in cases:
            with bench.attempt(title):
                _long(bench, served, private, title, *case)
        _short(bench, served, private)


def _long(bench, served, private, title, problem, unit, power):
    seconds = bench.pick(sycl=1.05, cuda=1.0, quick=0.05)
    size = calibrate(lambda n: Trial(private, problem(n))(), unit, seconds, power)
    Trial(served, problem(unit))()
    ours, theirs = Trial(served, problem(size)), Trial(private, problem(size))
    times = interleave(
        {"ours": ours, "theirs": theirs}, bench.pick(sycl=9, cuda=3, quick=1), warm=0
    )
    note = f"size {size:,}, {ours.report.slices} slices"
    bench.record(title, "s", times["ours"], bench.runtime, times["theirs"], at_most=1.03, note=note)


def _short(bench, served, private):
    def best(n):
        trial = Trial(private, problems.triad(n))
        return min(trial() for _ in range(3))

    problem = problems.triad(calibrate(best, 1 << 16, 0.00095))
    ours = Trial(served, problem)
    contenders = {"device": ours.device_seconds, "wall": ours, "direct": Trial(private, problem)}
    times = interleave(contenders, bench.pick(sycl=10, cuda=4, quick=1), burst=10, warm=3)
    beside = bench.runtime, times["direct"]
    bench.record("A 1 ms kernel, device time", "ms", times["device"], *beside, at_most=1.1)
    bench.record("A 1 ms kernel, as the client sees it", "ms", times["wall"], *beside)
