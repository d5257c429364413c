"""A newcomer's slips in CUDA C++: each is told its cure, and the cure builds for an H100."""

import pytest

from kernq.errors import Error
from kernqd.compiler import child, retarget
from kernqd.core.planning.geometry import Planner
from kernqd.core.planning.request import LaunchRequest
from kernqd.protocol.compiling import Build
from kernqd.protocol.hardware import Form, KernelLimits
from tests.support.languages import SYCL_HEAD
from tests.support.nvrtc import H100, build, kernels
from tests.support.prebuilt import spirv_of
from tests.support.slips import cured, slipped

pytest.importorskip("cuda.bindings", reason="kernq[cuda] is not installed")

K = "__global__ void k(int *out)"
USE = "a[out[0]] = 1; __syncthreads(); out[1] = a[out[2]];"
PTX_WITH_AN_ARRAY = """.version 8.0
    .target sm_75
    .address_size 64
    .entry k(.param .u64 out) {
        .local .u32 table[2][%d];
        .reg .u64 a, b;
        .reg .u32 v;
        ld.param.u64 a, [out];
        mov.u64 b, table;
        add.u64 b, b, a;
        ld.local.u32 v, [b];
        st.global.u32 [a], v;
    }"""
NEEDS = {
    "cstdint": "uint32_t n = 1; *out = n;",
    "cfloat": "*out = FLT_MAX > *out;",
    "climits": "*out = INT_MAX;",
    "limits": "*out = std::numeric_limits<int>::max();",
    "cmath": "*out = std::sqrt(1.0f * *out);",
    "cuda_fp16.h": "half h = __float2half(1); *out = h;",
    "cuda_bf16.h": "__nv_bfloat16 h = 1.0f; *out = h;",
    "curand_kernel.h": "curandState *state;",
    "math_constants.h": "*out = CUDART_PI_F;",
    "cuComplex.h": "cuFloatComplex z;",
}
SLIPS = [
    *((f"needs #include <{h}>", f"«|#include <{h}>»\n{K} {{ {use} }}") for h, use in NEEDS.items()),
    ("<cuda_fp16.h> has half", "«|#include <cuda_fp16.h>»\n__global__ void k(half *x) {}"),
    ("min and max need none", f"«#include <algorithm>|»\n{K} {{ *out = «std::|»max(*out, 1); }}"),
    ("<complex> for thrust", f"«#include <thrust/complex.h>|»\n{K} {{}}"),
    ("header that is for host code", f"«#include <cublas_v2.h>|»\n{K} {{}}"),
    ("util.cuh was not sent.*include=", f'«#include "util.cuh"|»\n{K} {{}}'),
    ("no rand.*curand_uniform", f"{K} {{ *out = «rand()|4»; }}"),
    ("__shfl_down_sync", f"{K} {{ *out = __shfl_down«(|_sync(0xffffffff, »*out, 1); }}"),
    ("__ballot_sync", f"{K} {{ *out = __ballot«(|_sync(0xffffffff, »*out); }}"),
    ("blockIdx.x", f"{K} {{ out[«get_global_id(0)|threadIdx.x»] = 1; }}"),
    ("extern __shared__", f"{K} {{ «|extern» __shared__ int a[«blockDim.x|»]; {USE} }}"),
    ("(?s)48 KiB.*function 'k'", f"{K} {{ «|extern» __shared__ int a[«1 << 14|»]; {USE} }}"),
    ("64 KiB", f"«__constant__|__device__» int a[1 << 15]; {K} {{ *out = a[*out]; }}"),
    ("'k' has 4 MiB of private arrays", f"{K} {{ volatile int a[1 << «20|10»]; {USE} }}"),
    ("float3 has no operators", f"{K} {{ float3 v{{}}; «v = v + v|v.x += v.x»; }}"),
    ("no form for long long", f"{K} {{ atomicAdd((«|unsigned» long long *)out, 1ll); }}"),
    ("by pointer", "struct Big { int a[9000]; }; __global__ void k(Big «|*»big) {}"),
    (r"'f\(int\)' is declared", f"__device__ int f(int x)«;|{{ return x; }}» {K} {{ f(*out); }}"),
    ('language="opencl"', f"«__kernel void k(__global int *out)|{K}» {{}}"),
]


@pytest.mark.parametrize(("advice", "source"), SLIPS, ids=[advice for advice, _ in SLIPS])
def test_the_cure_is_told_and_builds(advice, source):
    with pytest.raises(Error, match=advice):
        build(slipped(source))
    assert build(cured(source)).image


def test_cuda_that_is_sent_as_ptx():
    with pytest.raises(Error, match='language="cuda"'):
        build(f"{K} {{}}", "ptx")


def test_only_a_kernel_that_counts_on_dynamic_shared_memory_needs_shared_bytes():
    found = kernels(f"""
        extern __shared__ int a[];
        __device__ __noinline__ void use(int *out) {{ {USE} }}
        __global__ void direct(int *out) {{ {USE} }}
        __global__ void helped(int *out) {{ use(out); }}
        __global__ void fixed(int *out) {{ __shared__ int a[8]; {USE} }}
        __global__ void adapts(int *out) {{
            unsigned size;
            asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(size));
            if (size) use(out);
        }}""")
    assert {name for name, k in found.items() if k.needs_shared_bytes} == {"direct", "helped"}
    planner = Planner(found["helped"], KernelLimits(1024, 32, 0), H100)
    with pytest.raises(Error, match=r"(?s)INVALID_LAUNCH.*extern __shared__.*Give shared_bytes"):
        planner.plan(LaunchRequest("0", "helped", (), (64,), (32,)))
    assert (
        planner.plan(LaunchRequest("0", "helped", (), (64,), (32,), shared_bytes=8))[0].shared_bytes
        == 8
    )


SURE = [
    "a[threadIdx.x] = threadIdx.x < n ? out[threadIdx.x] : 0;",
    "if (threadIdx.x == 0) a[n] = 1;",
    "if (threadIdx.x % 32 == 0) atomicAdd(a + threadIdx.x / 32, n);",
    "if (threadIdx.x >= 64) return; a[threadIdx.x] = n;",
    "for (int i = threadIdx.x; i < 256; i += blockDim.x) a[i] = n;",
    "for (int i = 0; i < n; i++) out[i] *= out[n]; a[n] = 1;",
    'if (n) { a[n] = 1; printf("a"); } else { out[1] = a[*out]; }',
]
UNSURE = [
    f"if (n) {{ {USE} }}",
    f"if (*out > 3) {{ {USE} }}",
    f"if (blockDim.x > 32) {{ {USE} }}",
    f"if (n < 0) return; {USE}",
    "if (threadIdx.x >= 32) a[threadIdx.x] = n;",
    "if (blockIdx.x) a[threadIdx.x] = n;",
    "if (threadIdx.x < n) a[threadIdx.x] = n;",
    "for (int i = 0; i < n; i++) a[i] = out[i];",
    "int *room = n ? a : out; room[threadIdx.x] = 1;",
    "int *room = a; for (int i = 0; i < n; i++) room = ((int **)out)[i]; *room = 1;",
    "*(int **)out = a;",
    "if (n) use(out);",
    "maybe(a, n);",
]


def test_a_launch_is_refused_only_if_it_is_sure_to_touch_dynamic_shared_memory():
    source = f"""
        extern __shared__ int a[];
        __device__ __noinline__ void use(int *out) {{ {USE} }}
        __device__ __noinline__ void maybe(int *room, int n) {{ if (n) room[n] = 1; }}"""
    bodies = {f"k{number}": body for number, body in enumerate(SURE + UNSURE)}
    source += "".join(f"__global__ void {k}(int *out, int n) {{ {b} }}" for k, b in bodies.items())
    found = kernels(source)
    assert [body for name, body in bodies.items() if found[name].needs_shared_bytes] == SURE
    for name in list(bodies)[len(SURE) :]:
        planner = Planner(found[name], KernelLimits(1024, 32, 0), H100)
        for room in (0, 8):
            _, notes = planner.plan(LaunchRequest("0", name, (), (64,), (32,), shared_bytes=room))
            assert ("give shared_bytes" in " ".join(notes)) == (not room)


@pytest.mark.parametrize(
    ("options", "instruction"),
    [
        ((), b"div.rn.f32"),
        (("-cl-denorms-are-zero",), b"div.rn.ftz.f32"),
        (("-cl-fast-relaxed-math",), b"div.full.f32"),
    ],
)
def test_opencls_options_reach_nvrtc(options, instruction):
    made = spirv_of("opencl", "kernel void k(global float *x) { x[0] /= x[1]; }", options=options)
    assert instruction in retarget.to_ptx(made.code, made.kernels, H100, made.build_options)


def build_spirv(language, source):
    made = retarget.adapt(spirv_of(language, source))
    return child.build_kernels(Build(made.code, Form.SPIRV, made.kernels, H100, False, ()))


@pytest.mark.parametrize("size", [1 << 20, 1 << 31, (1 << 32) + 32, 1 << 38])
@pytest.mark.parametrize("form", ["cuda", "ptx", "opencl"])
def test_a_private_array_is_refused_even_where_the_assemblers_size_wraps(form, size):
    helper = f"""__attribute__((noinline)) int recall(int value, int at) {{
        volatile int table[{size // 4}];
        for (long i = 0; i < 8; i++) table[i * {size // 32}] = value;
        return table[at];
    }}"""
    body = "{ *out = recall(out[1], out[2]); }"
    builder, *source = {
        "opencl": (build_spirv, "opencl", f"{helper} kernel void k(global int *out) {body}"),
        "cuda": (build, f"__device__ {helper} {K} {body}"),
        "ptx": (build, PTX_WITH_AN_ARRAY % (size // 8), "ptx"),
    }[form]
    with pytest.raises(Error, match=r"UNSUPPORTED: Kernel 'k' has .* of private arrays") as caught:
        builder(*source)
    assert size <= caught.value.details["needed"] < size + 256


def test_a_vector_in_sycl_is_told_that_a_kernel_cannot_allocate():
    body = "{ std::vector<int> a(*out); a[*out % 2] = 6; *out = a[1]; }"
    with pytest.raises(Error, match="cannot allocate"):
        build_spirv("sycl", f"{SYCL_HEAD} KERNEL void k(int *out) {body}")
