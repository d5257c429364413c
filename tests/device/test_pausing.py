"""Generated kernels give the same bits when they pause as they do without the pausing pass.

SEEDS=100-400 tries other kernels.
"""

import itertools
import os
import random
from functools import reduce

import numpy as np
import pytest

from kernqd.compiler import child, retarget
from kernqd.compiler.ir.spirv import pausing
from kernqd.compiler.ir.spirv.pausing import rewriting, short
from kernqd.compiler.ir.spirv.pausing.bounds import Bounds
from kernqd.compiler.ir.spirv.pausing.runs import runs
from kernqd.compiler.ir.spirv.pausing.strides import with_common_turns
from kernqd.protocol.pausing import MAX_FUEL
from kernqd.worker.devices.sycl import device
from kernqd.worker.devices.sycl.calls import Call
from tests.support import pausable_kernels as kernels
from tests.support.pausing import Pausable
from tests.support.prebuilt import prebuilding, spirv_of
from tests.support.retargeted import GpuBench
from tests.support.slices import ORIGIN, Bench, fetch, grid_of

_FIRST, _, _STOP = os.environ.get("SEEDS", "0-24").partition("-")
SEEDS = range(int(_FIRST), int(_STOP))
# The CPU's driver is slow to build, so CI gives it the first few, and some that it is apt to spoil.
CPU_SEEDS = SEEDS if "SEEDS" in os.environ else [*SEEDS[:10], 28, 33, 111, 204, 299, 416]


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


def compare(bench, original, pausable, seed, groups, turns=kernels.N):
    grid = grid_of((groups, 1, 1), (kernels.GROUP, 1, 1))
    arrays, n = kernels.inputs(seed, groups), np.int32(turns).tobytes()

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
        if when == "at every chance" and not pauses and turns == kernels.N:
            # The compiler has unrolled its loops so far that none goes round.
            compare(bench, original, pausable, seed, groups, 5 * turns)
            return
        assert bool(pauses) == (when != "never"), f"{pauses} slices paused, pausing {when}"


@pytest.mark.parametrize("seed", CPU_SEEDS)
def test_opencl_c_on_the_cpu(cpu, seed, monkeypatch):
    """It stands in for Intel's GPUs too, so sub-groups pause here, and a rare seed fails."""
    monkeypatch.setattr(child, "why_unsafe_to_pause", lambda *_: "")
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


@pytest.mark.parametrize("loop", kernels.UNIFORM_COUNTERS)
def test_a_counter_that_a_warp_shares_comes_back(gpu, loop):
    """The blocks end in part of a warp, and outnumber the slots."""
    made = gpu.translate(f"""__global__ void k(unsigned *p, unsigned *q, int n) {{
        unsigned t = blockIdx.x * blockDim.x + threadIdx.x, x = t;
        {loop}
        p[t] = x;
    }}""")
    groups, group = 9000, 70
    grid, pausable = grid_of((groups, 1, 1), (group, 1, 1)), Pausable(gpu, made)
    _, original = gpu.load(made, ["k"], sliceable=False)
    whole, paused = (
        [gpu.zeros(groups * group), gpu.zeros(groups * group), np.int32(90).tobytes()]
        for _ in range(2)
    )
    original.bind(whole, grid).start(ORIGIN, grid.groups, None).wait()
    assert pausable.run(paused, grid, itertools.cycle([1, 900, 40]))
    for ours, expected in zip(paused[:2], whole, strict=False):
        np.testing.assert_array_equal(fetch(ours, groups * group), fetch(expected, groups * group))


def test_sub_groups_do_not_pause_on_the_cpu(cpu):
    made = cpu.translate("""kernel void k(global uint *out, int n) {
        for (int i = 0; i < n; i++) out[get_global_id(0)] += sub_group_reduce_add(i);
    }""")
    assert "it uses sub-groups" in Pausable(cpu, made).why_no_pause


COUNTED = [
    "for (int i = 0; i < n; i++)",
    "for (int i = -n; i <= 0; i += 3)",
    "for (int i = n; i > 0; i--)",
    "for (uint i = n; i; i -= 1)",
    "for (uint i = n; i > 0; i--)",
    "for (int i = 5; n + 5 != i; i++)",
    "for (size_t i = get_global_id(0); i < 4L * n; i += get_global_size(0))",
    "for (int i = get_global_id(0); i < 4 * n; i += get_global_size(0))",
    "for (int i = get_local_id(0); i < 4 * n; i += 4)",
    "for (int i = get_local_id(0) - 4 * n; i < 0; i += 4)",
    "for (int i = 0; i < (size_t)n && x; i++)",
    "for (int j = 0; j < n / 8; j++) for (int i = n / 8; !(i < 0); i += -1)",
]


@pytest.mark.parametrize("loop", COUNTED)
def test_a_counted_loop_runs_unchecked_only_while_it_is_short(cpu, loop, monkeypatch):
    made = cpu.translate(f"""kernel void k(global uint *out, int n) {{
        uint x = get_global_id(0) + 1;
        {loop} x = (x ^ x >> 7) * 2654435761u + i;
        out[get_global_id(0)] = x;
    }}""")
    built = []
    monkeypatch.setattr(pausing, "Bounds", lambda *a: built.append(Bounds(*a)) or built[-1])
    pausable, grid = Pausable(cpu, made), grid_of((1, 1, 1), (4, 1, 1))
    assert built[0].cover_kernel
    for n, is_long in ((20, False), (1500, True)):
        paused, whole = ([cpu.zeros(4), np.int32(n).tobytes()] for _ in range(2))
        assert bool(pausable.run(paused, grid, itertools.repeat(2000))) == is_long
        pausable.run_whole(whole, grid)
        np.testing.assert_array_equal(fetch(paused[0], 4), fetch(whole[0], 4))


@pytest.mark.parametrize(
    ("turns", "has_short_form"),
    [
        ("n", True),
        ("n + get_local_size(0) + get_num_groups(0)", True),
        ("n + 64 * get_group_id(0)", False),
        ("n + 16 * get_global_id(0)", False),
    ],
)
def test_a_launch_turns_to_the_short_form_only_if_no_group_can_pause(
    cpu, turns, has_short_form, monkeypatch
):
    made = cpu.translate(f"""__attribute__((reqd_work_group_size(4, 1, 1)))
    kernel void k(global uint *out, int n) {{
        local uint seeds[4];
        seeds[get_local_id(0)] = get_global_id(0) + 1;
        barrier(CLK_LOCAL_MEM_FENCE);
        uint x = seeds[3 - get_local_id(0)];
        for (int i = 0; i < {turns}; i++) x = (x ^ x >> 7) * 2654435761u + i;
        out[get_global_id(0)] = x;
    }}""")
    pausable, grid, used = Pausable(cpu, made), grid_of((16, 1, 1), (4, 1, 1)), []
    assert pausable.frame.has_short_form == has_short_form
    monkeypatch.setattr(device, "Call", lambda *a: used.append(a[1]) or Call(*a))
    for n, is_short in ((20, has_short_form), (1500, False)):
        used.clear()
        paused, whole = ([cpu.zeros(64), np.int32(n).tobytes()] for _ in range(2))
        assert bool(pausable.run(paused, grid, itertools.repeat(2000))) != is_short
        assert [each is pausable.kernel.short_form for each in (used[0], used[-1])] == [0, is_short]
        pausable.run_whole(whole, grid)
        np.testing.assert_array_equal(fetch(paused[0], 64), fetch(whole[0], 64))


@pytest.mark.parametrize(
    "loop",
    [
        "for (uint i = n; i > 0; i -= 4) x = x * 3 + i;",
        "for (uint i = n; i >= n - 10u; i--) x = x * 3 + i;",
        "for (uint i = -n; i <= 9u - n; i++) x = x * 3 + i;",
        "uint i = n - 10; do x = x * 3 + i; while (--i);",
        "int m = 99 * n + out[x]; for (int s = 0; s < 60; s++) for (int i = 0; i < m; i++) x *= x;",
        "x = 2 * x + 1; do x *= 1664525u; while (x > n);",
        "for (int s = -n; s < 0; s >>= 1) out[x]++;",
        "for (uint s = out[x]; s < n; s *= 2) out[x]++;",
        "for (uint s = n; s >= out[3]; s /= 2) out[x % 3]++;",
        "for (uint i = x; i < n; i += n - 10) out[x]++;",
        "for (int i = x; i < n; i += 9 - n) out[x]++;",
        "uint i = out[x] - 1; do x = x * 3 + i; while (++i < -n);",
        "for (uint i = x; i < n; i += get_global_size(0) << 32) out[x]++;",
        "for (uint i = 4 * x - 8 * n; i < 9u - n; i += 4) out[x]++;",
        "for (uint i = 0; i < get_local_id(0) << 20; i++) x = x * 3 + i;",
        "for (uint i = 0; i < (get_local_id(0) == 2 ? 1 << 30 : 4); i++) x = x * 3 + i;",
    ],
)
def test_a_loop_that_only_looks_short_still_pauses(cpu, loop):
    body = f"uint x = get_global_id(0); {loop} out[get_global_id(0)] = x;"
    pausable = Pausable(cpu, cpu.translate(f"kernel void k(global uint *out, int n) {{ {body} }}"))
    arguments, grid = [cpu.zeros(4), np.int32(10).tobytes()], grid_of((1, 1, 1), (4, 1, 1))
    with pytest.raises(AssertionError, match="it never ends"):
        pausable.run(arguments, grid, itertools.repeat(5000), most_slices=20)


def test_the_distance_between_two_private_pointers_is_kept(cpu):
    made = cpu.translate("""kernel void k(global uint *out, int n) {
        uint own[8], *top = own, x = get_global_id(0);
        for (int i = 0; i < n; i++) {
            *top++ = x = x * 3 + i;
            if (top - own == 8) top = own;
            own[i % 8] += top - own;
        }
        out[get_global_id(0)] = x + own[n % 8];
    }""")
    pausable, grid = Pausable(cpu, made), grid_of((1, 1, 1), (4, 1, 1))
    paused, whole = ([cpu.zeros(4), np.int32(50).tobytes()] for _ in range(2))
    assert pausable.run(paused, grid, itertools.repeat(1))
    pausable.run_whole(whole, grid)
    np.testing.assert_array_equal(fetch(paused[0], 4), fetch(whole[0], 4))


_BODY = "x = (x ^ x >> 7) * 2654435761u + (uint)i;"
PAID_AHEAD = {  # each with the values of its counter, for a given n
    f"for (int i = 0; i < n; i++) {_BODY}": range,
    f"for (int i = -n; n > i; i++) {_BODY}": lambda n: range(-n, n),
    f"for (long i = 5; i != n + 5L; i++) {_BODY}": lambda n: range(5, n + 5),
    f"for (uint i = -n; i != n; i++) {_BODY}": lambda n: range(-n, n),
    f"for (uint i = ~n; i < ~0u; i++) {_BODY}": lambda n: range(~n, -1),
    f"for (int i = INT_MAX - n; i < INT_MAX; i++) {_BODY}": lambda n: range(2**31 + ~n, 2**31 - 1),
    f"int i = 3; do {{ {_BODY} }} while (++i < n);": lambda n: range(3, max(n, 4)),
    f"uint i = ~n; do {{ {_BODY} }} while (++i != 0);": lambda n: range(~n, 0),
    f"for (int j = 0; j < n; j += 9) for (int i = j; i < n; i++) {_BODY}": lambda n: [
        i for j in range(0, n, 9) for i in range(j, n)
    ],
}


def _with_runs(cpu, made, monkeypatch):
    """Build a kernel, and see that some loop of it pays for its turns ahead."""
    found = []
    monkeypatch.setattr(rewriting, "runs", lambda *a: found.append(runs(*a)) or found[-1])
    pausable = Pausable(cpu, made)
    assert found[0]
    return pausable


@pytest.mark.parametrize("loop", PAID_AHEAD)
def test_a_loop_that_pays_for_its_turns_ahead_makes_each_once(cpu, loop, monkeypatch):
    made = cpu.translate(f"""kernel void k(global uint *out, int n) {{
        uint x = get_global_id(0) + 1;
        {loop}
        out[get_global_id(0)] = x;
    }}""")
    pausable, grid = _with_runs(cpu, made, monkeypatch), grid_of((2, 1, 1), (20, 1, 1))
    for n, fuel in itertools.product((0, 1, 2, 47), (1, 30, 200)):
        expected = np.arange(1, 41, dtype=np.uint32)
        for i in PAID_AHEAD[loop](n):
            expected = (expected ^ expected >> 7) * np.uint32(2654435761) + np.uint32(i % 2**32)
        out = cpu.zeros(40)
        pauses = pausable.run([out, np.int32(n).tobytes()], grid, itertools.repeat(fuel))
        np.testing.assert_array_equal(fetch(out, 40), expected)
        assert pauses or n < 47


_STRIDING = {
    "tested first": "for (T i = start; i < limit; i += step) BODY",
    "tested last": "T i = start; do BODY while (limit > (i += step));",
    "by a wider step": "for (T i = start; i < limit; i += wide) BODY",
    "from anywhere by one": "for (T i = start; i < limit; i++) BODY",
}


@pytest.mark.parametrize(
    ("shape", "name", "dtype", "is_common"),
    [
        ("tested first", "uint", np.uint32, False),
        ("tested first", "long", np.int64, False),
        ("tested first", "uint", np.uint32, True),
        ("tested last", "ulong", np.uint64, False),
        ("tested last", "int", np.int32, True),
        ("by a wider step", "int", np.int32, False),
        ("from anywhere by one", "int", np.int32, False),
    ],
)
def test_a_striding_loop_makes_the_turns_that_it_would_unpaused(
    cpu, shape, name, dtype, is_common, monkeypatch
):
    """Work-items differ in their numbers of turns, and unsigned counters wrap round."""
    loop = _STRIDING[shape].replace("BODY", _BODY).replace("T ", f"{name} ")
    made = cpu.translate(f"""kernel void k(global uint *out, global const {name} *counts) {{
        uint x = get_global_id(0) + 1;
        global const {name} *own = counts + 3 * {0 if is_common else "get_global_id(0)"};
        {name} start = own[0], limit = own[1], step = own[2];
        size_t wide = step + (5UL << 32);
        {loop}
        out[get_global_id(0)] = x;
    }}""")
    pausable, grid = _with_runs(cpu, made, monkeypatch), grid_of((2, 1, 1), (20, 1, 1))
    chance, pauses = random.Random(shape + name), 0
    for fuel in (1, 30, 200, MAX_FUEL) * (8 if is_common else 2):
        loops = [_striding_loop(chance, shape, np.iinfo(dtype)) for _ in range(40)]
        expected = []
        for x, (_, values) in enumerate(loops[:1] * 40 if is_common else loops, 1):
            expected.append(reduce(lambda x, i: ((x ^ x >> 7) * 2654435761 + i) % 2**32, values, x))
        out, counts = cpu.zeros(40), cpu.upload(np.array([count for count, _ in loops], dtype))
        pauses += pausable.run([out, counts], grid, itertools.repeat(fuel))
        np.testing.assert_array_equal(fetch(out, 40), expected)
    assert pauses


def _striding_loop(chance, shape, limits):
    """Return the start, limit and step of a loop that ends soon, and its counter's values."""
    while True:
        step = chance.choice([1, 3, 256, limits.max // 7, limits.max // 2 + 1, limits.max])
        step = 1 if shape.endswith("by one") else step
        edges = (limits.min, 0, limits.max, chance.randint(limits.min, limits.max))
        limit = chance.choice(edges) + chance.randint(-9, 9)
        start = limit - chance.randint(-1, 40) * step + chance.choice([0, chance.randrange(step)])
        values, i = [], start
        while (i < limit or (not values and shape == "tested last")) and len(values) < 99:
            values.append(i)
            i = i + step if limits.min else (i + step) % (limits.max + 1)
        if len(values) < 99 and all(limits.min <= n <= limits.max for n in (start, limit, i)):
            return (start, limit, step), values


@pytest.mark.parametrize(
    ("shape", "name", "dtype"),
    [
        ("tested first", "int", np.int32),
        ("tested first", "ulong", np.uint64),
        ("tested last", "uint", np.uint32),
        ("tested last", "long", np.int64),
        ("by a wider step", "int", np.int32),
    ],
)
def test_a_short_loop_from_an_id_makes_its_common_turns_once(cpu, shape, name, dtype, monkeypatch):
    body = "for (int k = 0; k < 2; k++) if (i % 3 != k) x = x * 31 + (uint)i;"
    loop = _STRIDING[shape].replace("BODY", body).replace("T ", f"{name} ")
    made = cpu.translate(f"""kernel void k(global uint *out, {name} limit, {name} step) {{
        uint x = 1;
        {name} start = 2 * get_global_id(0);
        size_t wide = step;
        for (int round = 0; round < 2; round++) {{ {loop} }}
        out[get_global_id(0)] = x;
    }}""")
    peeled = []
    monkeypatch.setattr(
        short, "with_common_turns", lambda *a: peeled.append(with_common_turns(*a)) or peeled[0]
    )
    pausable, grid = Pausable(cpu, made), grid_of((2, 1, 1), (20, 1, 1))
    assert peeled[0]
    limits = (0, 1, 39, 40, 79, 80, 81, 159, 160, 403, *[-5] * (name in ("int", "long")))
    for limit, step in itertools.product(limits, (1, 7, 40, 80, 500)):
        expected = []
        for start in range(0, 80, 2):
            values = [*range(start, limit, step)] or [start] * (shape == "tested last")
            terms = [i for i in values * 2 for k in range(2) if i % 3 != k]
            expected.append(reduce(lambda x, i: (x * 31 + i) % 2**32, terms, 1))
        arguments = [cpu.zeros(40), dtype(limit).tobytes(), dtype(step).tobytes()]
        assert not pausable.run(arguments, grid, itertools.repeat(MAX_FUEL))
        np.testing.assert_array_equal(fetch(arguments[0], 40), expected, f"{limit=}, {step=}")
