"""Random calls that pass 3-vectors in every way, on the CPU driver, against NumPy."""

import random

import numpy as np
import pytest

from tests.support.slices import Bench, fetch, grid_of, run_in_boxes

# A helper's parameter, how it reads that, and what its caller prepares and passes.
WAYS_IN = [
    ("T3 p", "p", "", "v"),
    ("const T3 *p", "*p", "", "&v"),
    ("const T3 *p", "(T3)(p->x, p->y, p->z)", "", "&v"),
    ("Box p", "p.a", "Box s = {1, v};", "s"),
    ("Box *p", "p->b[1]", "Box s; s.b[1] = v;", "&s"),
    ("T *p", "vload3(0, p)", "T s[3]; vstore3(v, 0, s);", "s"),
    ("T *p", "*(T3 *)p", "", "(T *)&v"),
    ("T4 *p", "p->xyz", "T4 s; s.xyz = v;", "&s"),
]
# Its type, how it ends, and its call.
WAYS_OUT = [
    ("T3", "return v;", "v = CALL;"),
    ("void", "*result = v;", "CALL; v = r;"),
    ("Box", "Box box = {1, v}; return box;", "v = CALL.a;"),
    ("T4", "return v.xyzz;", "v = CALL.xyz;"),
]
IDS = np.arange(64)


@pytest.fixture(scope="module")
def bench():
    return Bench.or_skip("sycl", "opencl")


def program(rng):
    """Return a source, and what it computes."""
    source, calls = "typedef struct { int n; T3 a, b[2]; } Box;\n", [("", lambda v: v)]
    for number in range(5):
        (parameter, read, prepare, argument), (returns, end, call) = map(
            rng.choice, (WAYS_IN, WAYS_OUT)
        )
        (inner, follow), every = rng.choice(calls), rng.choice([1, 2])
        source += (
            f"{rng.choice(['', 'static'])} __attribute__((noinline)) {returns} "
            f"f{number}({parameter}, int i, T3 *result) "
            f"{{ T3 v = {read}; {inner} v = v.zxy + (T)(i % 3); {end} }}\n"
        )
        call = call.replace("CALL", f"f{number}({argument}, i, &r)")

        def effect(v, follow=follow, every=every):
            return np.where(IDS % every, v, follow(v)[[2, 0, 1]] + IDS % 3)

        calls.append((f"if (i % {every} == 0) {{ T3 r; {prepare} {call} }}", effect))
    source += f"""kernel void k(global int *out) {{
        int i = get_global_id(0);
        T3 v = (T3)((T)i, (T)(i % 7), (T)3);
        {"".join(call for call, _ in calls)}
        vstore3(convert_int3(v), i, out);
    }}"""
    v = np.stack([IDS, IDS % 7, 3 + 0 * IDS])
    for _, effect in calls:
        v = effect(v)
    return source.replace("T", rng.choice(["short", "int", "float", "double"])), v.T


@pytest.mark.parametrize("seed", range(12))
def test_no_lane_is_lost(bench, seed):
    source, expected = program(random.Random(seed))
    out = bench.zeros(expected.size)
    run_in_boxes(bench.kernel(source).bind([out], grid_of((2, 1, 1), (32, 1, 1))), *[(2, 1, 1)] * 2)
    np.testing.assert_array_equal(fetch(out, 64, 3, dtype=np.int32), expected)
