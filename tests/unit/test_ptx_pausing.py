"""What the pausing pass makes of CUDA C++, as far as that can be told without a GPU."""

import pytest

from kernqd.compiler import child
from kernqd.compiler.ir import ptx
from kernqd.protocol.compiling import Build
from kernqd.protocol.hardware import Form
from kernqd.protocol.pausing import Frame
from tests.support import nvrtc, pausable_kernels

_HEAD = """
__noinline__ __device__ int deep(int *p, int n) {
    for (int i = 0; i < n; i++) p[i] += deep(p, p[i]);
    return n;
}
__noinline__ __device__ int meet(int n) {
    __syncthreads();
    return n < 2 ? 1 : meet(n - 1) * meet(n - 2);
}
extern "C" __global__ void k(int *p, int *q, int **rows, int n) {
    int t = threadIdx.x;
"""


def rewritten(body):
    code = nvrtc.translate(f"{_HEAD} {body} }}").code
    before = ptx.make_sliceable(ptx.isolate(code, ["k"]))
    after, verdicts = ptx.make_pausable(before)
    assert (after == before) != isinstance(verdicts["k"], Frame)
    return after.decode(), verdicts["k"]


def verdict(body):
    return rewritten(body)[1]


@pytest.mark.parametrize(
    "body",
    [
        "p[t] = 1000 * sinf(p[t]) * cos(double(n));",
        '_Pragma("unroll 1") for (int i = 0; i < 300; i++) p[t] = p[t] * 3 + i;',
        "for (int s = blockDim.x / 2; s; s /= 2) { __syncthreads(); if (t < s) p[t] += p[t + s]; }",
        "for (int s = n; s; s /= 2) p[t] += s;",
        "for (int s = 1; s < n; s *= 2) p[t] += p[t + s];",
    ],
)
def test_short_loops_get_no_check(body):
    assert verdict(body) == ""


@pytest.mark.parametrize(
    "loop",
    [
        "x = 2 * x + 1; do x *= 1664525u; while (x > n);",
        "for (unsigned s = 1; s < n; s += (s >> 20) + 1) x = x * 3 + s;",
        "for (unsigned i = 0, s = t; i + s < n; i++, s >>= 1) x = x * 3 + s;",
        "for (unsigned i = 0; i < t << 20; i++) x = x * 3 + i;",
        "for (unsigned i = 0; i < (t == 2 ? 1 << 30 : 4); i++) x = x * 3 + i;",
    ],
)
def test_a_loop_that_only_looks_short_gets_one(loop):
    assert isinstance(verdict(f"unsigned x = t; {loop} p[t] = x;"), Frame)


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ("for (int i = 0; i < n; i++) p[i] = __activemask();", "which threads of a warp"),
        ('for (int i = 0; i < n; i++) asm volatile("bar.sync 1, 64;");', "only some of a block's"),
        ("p[t] = deep(p, n);", "functions that recur"),
        ("for (int i = 0; i < n; i++) p[i] = meet(i);", "meet in a function that recurs"),
        (
            '_Pragma("unroll 1") for (int i = 0; i < n; i++)'
            ' asm volatile("addc.cc.u32 %0, %0, %1;" : "+r"(p[i]) : "r"(q[i]));',
            "carry flag",
        ),
    ],
)
def test_what_cannot_be_saved_is_left_alone(body, why):
    assert why in verdict(body)


@pytest.mark.parametrize(
    ("body", "fits"),
    [
        ("for (int *at = p + t; at < p + n; at += 32) *at += 1;", True),
        (
            "for (int i = 0; i < n; i++) { p[t] += q[t + 1]; int *was = p; p = q; q = was + i; }",
            False,
        ),
        ("int *at = rows[t]; for (int i = 0; i < n; i++) at[i] += 1;", False),
        (
            "int *own[9]; for (int i = 0; i < n; i++) own[i % 9] = p + i, *own[i / 2 % 9] += 1;",
            False,
        ),
    ],
)
def test_a_saved_state_fits_another_process_only_without_addresses(body, fits):
    frame = verdict(body)
    assert (frame.portable and not {0, 1, 2} & {*frame.tied}) == fits


def test_barriers_vote_only_where_a_thread_may_have_paused_alone():
    def votes(body):
        return rewritten(body)[0].count(".red.popc")

    loop = '_Pragma("unroll 1") for (int i = 0; i < n; i++)'
    assert votes(f"{loop} {{ p[t] += i; __syncthreads(); q[t] += p[0]; __syncthreads(); }}") == 0
    assert (
        votes(f"{loop} p[t] += q[i]; __syncthreads(); q[t] = p[0]; __syncthreads(); p[t]++;") == 1
    )
    one, other = f"{loop} {{ p[t]++; __syncthreads(); }}", f"{loop} {{ __syncthreads(); q[t]--; }}"
    assert votes(f"if (t < 32) {one} else {other}") == 2


@pytest.mark.parametrize("seed", [1, 3, 5, 7, 9, 11])
def test_generated_kernels_assemble(seed):
    source = pausable_kernels.source(seed, "cuda").replace(
        "HELPER __dev", "HELPER __noinline__ __dev"
    )
    made = nvrtc.translate(source, options=("-lineinfo",) * (seed == 1))
    built = child.build_kernels(Build(made.code, Form.PTX, made.kernels, nvrtc.H100, seed > 7, ()))
    assert (list(built.frames), built.why_no_pause) == (["k"], {})


@pytest.mark.parametrize("loop", pausable_kernels.UNIFORM_COUNTERS)
def test_a_warp_that_shares_a_counter_pauses_as_one(loop):
    assert "vote.sync.any" in rewritten(f"unsigned x = t; {loop} p[t] = x;")[0]


@pytest.mark.parametrize(
    "loop",
    [
        "for (int i = t; i < n; i++) x = x * 3 + i % 7;",
        "for (int i = 0; i <= t * n; i++) x = x * 3 + i % 7;",
        "for (int i = 0; i < n; i += t + 1) x = x * 3 + i % 7;",
        "for (int i = t < 5 ? n / 2 : 0; i < n; i++) x = x * 3 + i % 7;",
        "for (int i = *q; i < n; i++) x = x * 3 + i % 7;",
        "for (int i = 0; i < n; i++) x = x * 3 + i % 7; __syncthreads(); x += *p;",
        "for (int i = 0; i < n; i++) x = x * 3 + i % 7; while (x > n) x = x * 5 + 1;",
        "for (int i = 0; i < n; i++) x = x * 3 + i % 7; x += deep(q, n);",
        "for (int i = 0; i < n; i++) x ^= x * x >> 3;",
    ],
)
def test_any_other_counter_is_each_lanes_own(loop):
    text, frame = rewritten(f'unsigned x = t; _Pragma("unroll 1") {loop} p[t] = x;')
    assert isinstance(frame, Frame)
    assert "vote.sync.any" not in text


@pytest.mark.parametrize(("version", "target"), [("4.3", 50), ("7.0", 60), ("7.0", 70)])
def test_an_old_target_pauses_without_votes(version, target):
    text = f""".version {version} .target sm_{target} .address_size 64
    .visible .entry k(.param .u64 p, .param .u32 n) {{
        .reg .b32 i, x, m; .reg .b64 a; .reg .pred q;
        ld.param.u32 m, [n]; ld.param.u64 a, [p]; mov.u32 x, %tid.x; mov.u32 i, 0;
    L:  mad.lo.u32 x, x, 3, i; add.s32 i, i, 1; setp.lt.s32 q, i, m; @q bra L;
        st.u32 [a], x; ret;
    }}"""
    paused, _ = ptx.make_pausable(ptx.make_sliceable(text.encode()))
    assert (b"vote.sync" in paused) == (target >= 70)
    assert list(nvrtc.build(text, "ptx").frames) == ["k"]
