"""Sound kernels that a pass or a driver once got wrong."""

import math

import numpy as np
import pytest

from tests.support import languages, prebuilt
from tests.support.daemon import failure


def kernel(gpu, source, language="opencl", **options):
    languages.require(gpu, language)
    source = languages.SYCL_HEAD + source if language == "sycl" else source
    return gpu.compile(source, language=language, **options)["k"]


def test_checked_mode_takes_sycls_complex_numbers(gpu):
    source = """#include <complex>
        KERNEL void k(std::complex<float> *a, const std::complex<float> *b) {
            a[ITEM.get_global_id(0)] /= b[ITEM.get_global_id(0)];
        }"""
    a, b = np.random.default_rng(1).normal(size=(2, 64, 2)).astype(np.float32).view(np.complex64)
    expected = a / b
    kernel(gpu, source, "sycl").run(a, b, global_size=64, checked=True)
    np.testing.assert_allclose(a, expected, rtol=1e-5)


def test_checked_mode_knows_which_function_writes_through_a_pointer(gpu):
    source = """kernel void k(global float *x, global int *signs) {
        int i = get_global_id(0);
        x[i] = logb(x[i]) + lgamma_r(x[i], signs + i);
    }"""
    k, x, signs = kernel(gpu, source), np.float32([-0.5, 9]), np.zeros(2, np.int32)
    k.run(x, signs, global_size=2, checked=True)
    np.testing.assert_allclose(x, [math.lgamma(-0.5) - 1, math.lgamma(9) + 3], rtol=1e-5)
    assert signs.tolist() == [-1, 1]
    stray = failure("OUT_OF_BOUNDS", k.run, x, signs[:1], global_size=2, checked=True)
    assert "'signs'" in stray.message


NOT_INLINED = "__attribute__((noinline))"
OFF = ["-cl-opt-disable"]


@pytest.mark.parametrize("route", ["plain", "checked", "optimiser off", "unoptimised SPIR-V"])
def test_helpers_that_take_and_return_three_vectors(gpu, route):
    lanes = ("char", "short", "int", "long", "half", "float", "double")
    helpers = """
        static NI T3 turn_T(T3 v, T by) { return v.zxy + by; }
        NI T3 make_T(int i) { return turn_T((T3)((T)(i % 5), (T)(i % 7), (T)3), (T)(i % 2)); }
        static NI int peek_T(const T3 *v) { return v->x + 10 * (int)v->y + 100 * (int)v->z; }
        NI int sum_T(int i, T3 a, T3 b) { T3 v = i % 3 ? a : turn_T(b, 1); return peek_T(&v); }
    """.replace("NI", NOT_INLINED)
    source = "".join(helpers.replace("T", lane) for lane in lanes)
    source += "kernel void k(global int *out) { int i = get_global_id(0);"
    for row, lane in enumerate(lanes):
        source += f"out[64 * {row} + i] = sum_{lane}(i, make_{lane}(i), make_{lane}(i + 1));"
    source += "}"
    if route == "unoptimised SPIR-V":
        k = kernel(gpu, prebuilt.spirv_of("opencl", source, options=tuple(OFF)).code, "spirv")
    else:
        k = kernel(gpu, source, options=OFF * (route == "optimiser off"))
    out, i = np.zeros((len(lanes), 64), np.int32), np.arange(64)
    k.run(out, global_size=64, local_size=32, checked=route == "checked")

    def made(i):
        return np.stack([3 + 0 * i, i % 5, i % 7]) + i % 2

    expected = [1, 10, 100] @ np.where(i % 3, made(i), made(i + 1)[[2, 0, 1]] + 1)
    np.testing.assert_array_equal(out, np.tile(expected, (len(lanes), 1)))


def test_helpers_with_three_vectors_that_are_too_many_to_inline(gpu):
    source = f"{NOT_INLINED} int3 f0(int3 v) {{ return v.zxy + 1; }}"
    for n in range(1, 10):
        source += f"{NOT_INLINED} int3 f{n}(int3 v) {{ return f{n - 1}(f{n - 1}(f{n - 1}(v))); }}"
    source += """kernel void k(global int *out) {
        int i = get_global_id(0);
        vstore3(f9((int3)(i, 2 * i, 7)), i, out);
    }"""
    out, i = np.zeros((64, 3), np.int32), np.arange(64)
    kernel(gpu, source).run(out, global_size=64, local_size=32)
    np.testing.assert_array_equal(out, np.stack([i, 2 * i, 7 + 0 * i], axis=1) + 3**9)


def test_a_sycl_helper_that_takes_and_returns_three_vectors(gpu):
    source = f"""using three = float __attribute__((ext_vector_type(3)));
        {NOT_INLINED} three turn(three v) {{ return v.zxy + 1; }}
        {NOT_INLINED} sycl::float3 twice(sycl::float3 v) {{ return v + v; }}
        KERNEL void k(float *x) {{
            float &own = x[ITEM.get_global_id(0)];
            three v = turn(three{{own, 2 * own, 7}});
            own = sycl::dot(twice({{v.x, v.y, v.z}}), sycl::float3(1, 10, 100));
        }}"""
    x = np.arange(64, dtype=np.float32)
    expected = 2 * (8 + 10 * (x + 1) + 100 * (2 * x + 1))
    kernel(gpu, source, "sycl").run(x, global_size=64, local_size=32)
    np.testing.assert_array_equal(x, expected)


def test_an_option_that_only_the_driver_can_follow(gpu):
    source, tiny = "kernel void k(global float *x) { x[0] *= x[1]; }", np.float32(1e-30)
    results = []
    for options in ([], ["-cl-denorms-are-zero", "-cl-fp32-correctly-rounded-divide-sqrt"], []):
        x = np.float32([tiny, 1e-10])
        kernel(gpu, source, options=options).run(x, global_size=1)
        results.append(x[0])
    assert results == [tiny * np.float32(1e-10), 0, tiny * np.float32(1e-10)]
    assert results[0] > 0


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("int f(int n) { return n < 2 ? 1 : n * f(n - 1); } KERNEL { *out = f(*out); }", 120),
        ("__attribute__((intel_reqd_sub_group_size(32))) KERNEL { *out = WIDTH; }", 32),
        ("KERNEL { *out = WIDTH > 1; }", 1),
    ],
    ids=["recursion that is a loop", "a required sub-group size", "sub-groups"],
)
def test_what_needs_the_drivers_optimiser_keeps_it(gpu, source, expected):
    defines = {"KERNEL": "kernel void k(global int *out)", "WIDTH": "get_max_sub_group_size()"}
    out = np.int32([5])
    kernel(gpu, source, defines=defines, options=OFF).run(out, global_size=1)
    assert out[0] == expected


@pytest.mark.parametrize("options", [[], OFF])
def test_private_arrays_work_up_to_a_limit_that_is_told(gpu, backend, options):
    source = f"""{NOT_INLINED} int recall(int value, int at) {{
            volatile int table[LENGTH];
            for (long i = 0; i < LENGTH; i += LENGTH / 8) table[i] = value;
            return table[at];
        }}
        kernel void k(global int *x) {{
            x[get_global_id(0)] = recall(get_global_id(0) + 1, x[get_global_id(0)]);
        }}"""
    x = np.zeros(8, np.int32)
    huge = kernel(gpu, source, defines={"LENGTH": "(1L << 36)"}, options=options)
    refusal = failure("UNSUPPORTED", huge.run, x, global_size=8)
    assert "Kernel 'k' has 256 GiB of private arrays" in refusal.message
    # On a CPU that is more than a thread's own stack.
    most = min(refusal.details["limit"] // 16, 1 << 22)
    for length in (1 << 10, most) if backend == "sycl" else [1 << 10]:
        fitting = kernel(gpu, source, defines={"LENGTH": length}, options=options)
        fitting.run(x := np.zeros(8, np.int32), global_size=8)
        assert x.tolist() == list(range(1, 9))


def test_the_hosts_printf_is_the_devices_in_sycl(gpu):
    source = r"""#include <cstdio>
        KERNEL void k(int *x) { printf("%d %.1f %s\n", *x, *x / 2.0f, "s"); std::printf("!\n"); }
        int main(int, char **words) { return printf(words[0], 1); }"""
    assert kernel(gpu, source, "sycl").run(np.int32([3]), global_size=1).output == "3 1.5 s\n!\n"


def test_dynamic_shared_memory_behind_a_condition(gpu):
    source = """__global__ void k(int *out, int far) {
        extern __shared__ int room[];
        int value = threadIdx.x;
        if (far) {
            room[far + threadIdx.x] = value;
            __syncthreads();
            value = room[far + (threadIdx.x ^ 1)];
        }
        out[threadIdx.x] = value;
    }"""
    k, out = kernel(gpu, source, "cuda"), np.zeros(64, np.int32)
    k.run(out, 0, grid=1, block=64)
    np.testing.assert_array_equal(out, np.arange(64))
    assert "shared_bytes" in failure("KERNEL_FAULT", k.run, out, 8000, grid=1, block=64).message
    k.run(out, 8000, grid=1, block=64, shared_bytes=4 * 8064)
    np.testing.assert_array_equal(out, np.arange(64) ^ 1)


def test_curand_and_dynamic_shared_memory(gpu):
    source = """#include <curand_kernel.h>
        __global__ void k(float *out) {
            extern __shared__ float drawn[];
            curandState state;
            curand_init(1, blockIdx.x * blockDim.x + threadIdx.x, 0, &state);
            drawn[threadIdx.x] = curand_uniform(&state);
            __syncthreads();
            out[blockIdx.x * blockDim.x + threadIdx.x] = drawn[threadIdx.x ^ 1];
        }"""
    k, out = kernel(gpu, source, "cuda"), np.zeros(1 << 14, np.float32)
    assert "shared_bytes" in failure("INVALID_LAUNCH", k.run, out, grid=64, block=256).message
    k.run(out, grid=64, block=256, shared_bytes=4 * 256)
    np.testing.assert_allclose(np.sort(out), np.linspace(0, 1, out.size), atol=0.02)
