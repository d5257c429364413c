"""What each language adds to the path that they all share."""

import numpy as np
import pytest

import kernq
from tests.support import languages, portable
from tests.support.daemon import failure
from tests.support.portable import churned, outlast

SYCL = """#include <sycl/sycl.hpp>
namespace ext = sycl::ext::oneapi;
#define KERNEL(N) SYCL_EXT_ONEAPI_FUNCTION_PROPERTY((ext::experimental::nd_range_kernel<N>)) void
#define ITEM(N) ext::this_work_item::get_nd_item<N>()
"""


def needing(gpu, language):
    languages.require(gpu, language)
    return lambda source, **options: gpu.compile(source, language=language, **options)


@pytest.fixture
def sycl(gpu):
    source = """
        KERNEL(1) churn(unsigned *state, unsigned rounds, unsigned first) {
            unsigned x = state[ITEM(1).get_global_id(0)];
            for (unsigned round = first; round < rounds; round++)
                x ^= x << 13, x ^= x >> 17, x ^= x << 5;
            state[ITEM(1).get_global_id(0)] = x + 1;
        }
        KERNEL(1) count(int *totals, ext::experimental::work_group_memory<int> tally) {
            auto item = ITEM(1);
            int &shared = tally;
            if (item.get_local_id(0) == 0) shared = 0;
            sycl::group_barrier(item.get_group());
            using sycl::memory_order, sycl::memory_scope;
            sycl::atomic_ref<int, memory_order::relaxed, memory_scope::work_group>(shared)++;
            sycl::group_barrier(item.get_group());
            if (item.get_local_id(0) == 0) totals[item.get_group(0)] = shared;
        }
        KERNEL(2) rows(int *out) { out[ITEM(2).get_global_linear_id()] = ITEM(2).get_global_id(0); }
    """
    return needing(gpu, "sycl")(SYCL + source)


def test_sycl_a_million_items_far_longer_than_the_watchdog(daemon, sycl):
    seeds = np.arange(1, (1 << 20) + 1, dtype=np.uint32)

    def run(rounds):
        report = sycl["churn"].run(state := seeds.copy(), rounds, 0, global_size=len(seeds))
        np.testing.assert_array_equal(state, churned(seeds, rounds))
        return report

    run(1)
    daemon.reload(watchdog_seconds=0.6)
    outlast(2.4, run)


def test_sycl_counting_in_local_memory_in_the_largest_group(sycl):
    count, totals = sycl["count"], np.zeros(3, np.int32)
    most, tally = count.limits().max_group_size, kernq.Local(1, np.int32)
    count.run(totals, tally, global_size=3 * most, local_size=most)
    assert totals.tolist() == [most] * 3
    error = failure(
        "INVALID_LAUNCH", count.run, totals, tally, global_size=most + 1, local_size=most + 1
    )
    assert error.details["max_local_size"] == most


def test_sycl_sizes_tiles_and_messages_have_the_slowest_dimension_first(daemon, sycl):
    daemon.reload(device_memory="16KiB")
    out = np.zeros((300, 50), np.int32)
    sycl["rows"].run(kernq.Out(out, tiled=True), global_size=out.shape)
    assert (np.arange(300) == out.T).all()
    small = np.zeros((4, 6), np.int32)
    error = failure(
        "INVALID_LAUNCH", sycl["rows"].run, small, global_size=(4, 6), local_size=(2, 4)
    )
    assert error.details["dimension"] == 1
    assert "(4, 6)" in error.message
    error = failure(
        "OUT_OF_BOUNDS", sycl["rows"].run, small.ravel()[:23], global_size=(4, 6), checked=True
    )
    assert error.details["work_item"] == [3, 5]
    failure("INVALID_LAUNCH", sycl["rows"].run, small, global_size=24)


def test_sycl_one_kernel_that_blows_up_the_build_does_not_sink_its_file(daemon, gpu):
    if gpu.devices()[0].is_gpu:
        pytest.skip("it is the CPU device's compiler that this many barriers choke")
    source = """
        KERNEL(1) bad(float *out) {
            float x = out[ITEM(1).get_global_id(0)];
            #pragma unroll
            for (int n = 0; n < 2000; n++)
                x += reduce_over_group(ITEM(1).get_group(), x * x, sycl::plus<>());
            *out = x;
        }
        KERNEL(1) good(float *out) { *out = 26; }"""
    program, out = needing(gpu, "sycl")(SYCL + source), np.zeros(1, np.float32)
    daemon.reload(compile_seconds=3)
    assert (
        "kernel 'bad'" in failure("COMPILE_LIMIT", program["bad"].run, out, global_size=1).message
    )
    daemon.reload(compile_seconds=120)
    program["good"].run(out, global_size=1)
    assert out[0] == 26


def test_python_functions_from_this_file_with_any_types_and_axes(gpu):
    def make(offset):
        def scale(item, image, factor):
            y, x = item.get_id(0), item.get_id(1)
            image[y, x] = image[y, x] * factor + offset + image.shape[1]

        return scale

    scale = needing(gpu, "python")(make(100))["scale"]
    for dtype, factor in [(np.float32, 0.5), (np.int64, 3)]:
        image = np.arange(35, dtype=dtype).reshape(7, 5).T
        expected = image * factor + 107
        scale.run(image, factor=factor, global_size=image.shape)
        np.testing.assert_array_equal(image, expected)
    failure("INVALID_ARGUMENT", scale.run, image, global_size=(5, 7))
    error = failure("COMPILE_FAILED", scale.run, np.zeros(4), 1.0, global_size=(2, 2))
    assert "image[y, x]" in error.message


@pytest.mark.parametrize(("name", "good", "bad"), [("pick", 2, 3), ("stride", 1, 0)])
def test_python_slips_that_would_raise_fail_the_job(gpu, name, good, bad):
    source = """if True:
        def choose(at):
            return (10, 20, 45)[at]

        def pick(item, data):
            data[item.get_id(0)] = choose(data[item.get_id(0)])

        def stride(item, data):
            step, data[item.get_id(0)] = data[item.get_id(0)], 0
            for n in range(0, 10, step):
                data[item.get_id(0)] += n
    """
    kernel, data = needing(gpu, "python")(source)[name], np.full(100, good)
    kernel.run(data, global_size=100)
    assert (data == 45).all()
    data = np.where(np.arange(100) == 37, bad, good)
    error = failure("OUT_OF_BOUNDS", kernel.run, data, global_size=100, checked=True)
    assert error.details["work_item"] == [37]
    assert "Python raises for" in error.message
    assert "Python raises for" in failure("KERNEL_FAULT", kernel.run, data, global_size=100).message


def test_a_daemon_without_the_python_toolchain_names_the_command(new_daemon, tmp_path):
    gpu = new_daemon(toolchain_dir=tmp_path).start().connect()
    error = failure("UNSUPPORTED", gpu.compile, "", language="python")
    assert "kernqd toolchain install python" in error.message


def test_cuda_templates_and_variables(gpu):
    compile = needing(gpu, "cuda")
    scale = "template <typename T, int N> __global__ void scale(T *x) { x[threadIdx.x] *= N; }"
    data = np.ones(4)
    compile(scale)["scale<double, 3>"].run(data, grid=1, block=4)
    assert (data == 3).all()

    source = f"""__constant__ float weights[4]; __device__ int calls; {scale}
        __global__ void weigh(float *x) {{
            x[threadIdx.x] = weights[threadIdx.x];
            atomicAdd(&calls, 1);
        }}"""
    program, twin, out = compile(source), compile(source), np.zeros(4, np.float32)
    program.variable("weights", np.float32).write([1, 2, 3, 4])
    for _ in range(2):
        program["weigh"].submit(out, grid=1, block=4)
    assert program.variable("calls", np.int32, ()).read() == 8
    assert twin.variable("calls", np.int32).read() == 0
    program["weigh"].run(out, grid=1, block=4)
    assert out.tolist() == [1, 2, 3, 4]
    failure("INVALID_ARGUMENT", program.variable, "weights", np.float32, 3)
    assert (
        "instances=" in failure("INVALID_ARGUMENT", program.__getitem__, "scale<float, 2>").message
    )
    compile(source, instances=["scale<float, 2>"])["scale<float, 2>"].run(out, grid=1, block=4)
    assert out.tolist() == [2, 4, 6, 8]


def test_cuda_writes_through_a_const_pointer_in_a_helper_come_back(gpu):
    source = """__device__ __noinline__ void put(const int* p) { *const_cast<int*>(p) = 7; }
        __global__ void sly(const int* data, const int* const* rows) {
            put(data + threadIdx.x), put(rows[0]);
        }"""
    data, row = np.zeros((2, 4), np.int32)
    needing(gpu, "cuda")(source)["sly"].run(data, [row], grid=1, block=3)
    assert (data.tolist(), row.tolist()) == ([7, 7, 7, 0], [7, 0, 0, 0])


def test_global_variables_last_as_long_as_their_program(gpu):
    cuda = portable.language_of(gpu) == "cuda"
    source = "__device__" if cuda else "global"
    source += " int calls; KERNEL call(GLOBAL int *out) { *out = ++calls; }"
    options, out = {"options": [] if cuda else ["-cl-std=CL2.0"]}, np.zeros(1, np.int32)
    plain = portable.compile(gpu, source, **options)["call"]
    checked = portable.compile(gpu, source, checked=True, **options)["call"]
    for kernel, expected in [(plain, 1), (plain, 2), (checked, 1), (plain, 3), (checked, 2)]:
        kernel.run(out, global_size=1)
        assert out[0] == expected
    assert (
        "checked=True"
        in failure("UNSUPPORTED", plain.run, out, global_size=1, checked=True).message
    )
    failure("KERNEL_FAULT", portable.compile(gpu)["crash"].run, 8, global_size=1)
    assert "global variables" in failure("BUFFER_LOST", plain.run, out, global_size=1).message


def test_raw_ptx_is_checked_by_size(gpu):
    ptx = """.version 8.0
        .target sm_75
        .address_size 64
        .visible .entry put(.param .u64 out, .param .u32 value) {
            .reg .b64 %rd; .reg .b32 %r;
            ld.param.u64 %rd, [out]; ld.param.u32 %r, [value]; st.u32 [%rd], %r; ret;
        }"""
    put, out = needing(gpu, "ptx")(ptx)["put"], np.zeros(1, np.int32)
    put.run(out, 7, global_size=1)
    assert out[0] == 7
    failure("INVALID_ARGUMENT", put.run, out, np.int64(7), global_size=1)
