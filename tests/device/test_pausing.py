"""Generated kernels give the same bits when they pause as they do without the pausing pass.

SEEDS=100-400 tries other kernels.
"""

import itertools
import os
import random

import numpy as np
import pytest

from kernqd.compiler import retarget
from kernqd.protocol.pausing import MAX_FUEL
from tests.support import pausable_kernels as kernels
from tests.support.pausing import Pausable
from tests.support.pieces import ORIGIN, Bench, fetch, grid_of
from tests.support.prebuilt import prebuilding, spirv_of
from tests.support.retargeted import GpuBench

_FIRST, _, _STOP = os.environ.get("SEEDS", "0-24").partition("-")
SEEDS = range(int(_FIRST), int(_STOP))
# The CPU's driver is slow to build, so CI gives it the first few.
CPU_SEEDS = SEEDS if "SEEDS" in os.environ else SEEDS[:6]


@pytest.fixture(scope="module")
def cpu():
    return Bench.or_skip("sycl", "opencl")


@pytest.fixture(scope="module")
def gpu():
    return Bench.or_skip("cuda", "cuda")


@pytest.fixture(scope="module")
def retargeted():
    if prebuilding():
        for seed in SEEDS:
            spirv_of("opencl", kernels.source(seed))
    return GpuBench.or_skip("cuda", "opencl")


def compare(bench, original, pausable, seed, groups):
    grid = grid_of((groups, 1, 1), (kernels.GROUP, 1, 1))
    arrays, n = kernels.inputs(seed, groups), np.int32(kernels.N).tobytes()

    def outcome(run):
        memories = [bench.upload(array) for array in arrays]
        returned = run([*memories, n])
        pairs = zip(memories, arrays, strict=True)
        return np.concatenate([fetch(memory, array.size) for memory, array in pairs]), returned

    expected, _ = outcome(lambda a: original.bind(a, grid).start(ORIGIN, grid.groups, None).wait())
    assert expected[: arrays[0].size].any()
    chance = random.Random(seed)
    schedules = {
        "at every chance": itertools.repeat(1),
        "at random": itertools.chain([1], iter(lambda: round(500 ** chance.random()), None)),
        "never": itertools.repeat(MAX_FUEL),
    }
    for when, fuels in schedules.items():
        result, pauses = outcome(lambda a, fuels=fuels: pausable.run(a, grid, fuels))
        np.testing.assert_array_equal(result, expected, f"pausing {when}")
        assert bool(pauses) == (when != "never"), f"{pauses} slices paused, pausing {when}"


@pytest.mark.parametrize("seed", CPU_SEEDS)
def test_opencl_c_on_the_cpu(cpu, seed):
    made = cpu.translate(kernels.source(seed))
    _, original = cpu.load(made, ["k"], sliceable=False)
    compare(cpu, original, Pausable(cpu, made), seed, groups=9)


@pytest.mark.parametrize("seed", SEEDS)
def test_cuda_cpp_on_a_gpu(gpu, seed):
    made = gpu.translate(kernels.source(seed, "cuda"))
    _, original = gpu.load(made, ["k"], sliceable=False)
    compare(gpu, original, Pausable(gpu, made), seed, groups=300)


@pytest.mark.parametrize("seed", SEEDS)
def test_opencl_c_on_a_gpu(retargeted, seed):
    made = spirv_of("opencl", kernels.source(seed))
    _, original = retargeted.load(made, ["k"], sliceable=False)
    compare(retargeted, original, Pausable(retargeted, retarget.adapt(made)), seed, groups=300)
