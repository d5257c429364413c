"""The CUDA back end on a real GPU: launches in pieces against NumPy."""

import ctypes
import math
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

from kernq.errors import Error
from kernqd.worker.devices.interface import LocalMemory
from tests.support.slices import ORIGIN, Bench, fetch, grid_of, run_in_boxes


@pytest.fixture(scope="module")
def gpu():
    return Bench.or_skip("cuda", "cuda")


def expected_ids(groups):
    """For each block, x fastest: its id and the grid's size."""
    ids = np.indices(groups[::-1]).reshape(3, -1)[::-1].T
    return np.hstack([ids, np.broadcast_to(groups, ids.shape)])


IDS = """
    HOW unsigned id(int i) {
        unsigned all[] = {blockIdx.x, blockIdx.y, blockIdx.z, gridDim.x, gridDim.y, gridDim.z};
        return all[i];
    }
    __device__ unsigned zero(int) { return 0; }
    __device__ unsigned (*table[])(int) = {id, zero};
    __global__ void k(unsigned* out) {
        unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
        atomicAdd(&out[block * 6 + threadIdx.x], CALL(threadIdx.x));
    }
"""


@pytest.mark.parametrize(
    ("how", "call"),
    [("__forceinline__", "id"), ("__noinline__", "id"), ("__noinline__", "table[blockDim.y - 1]")],
)
def test_every_box_sees_the_whole_launch(gpu, how, call):
    kernel = gpu.kernel(f"#define HOW __device__ {how}\n#define CALL {call}\n{IDS}")
    for groups, box, budget in [
        ((7, 5, 3), (3, 2, 2), 60.0),
        ((7, 5, 3), (1, 1, 1), None),
        ((4, 9, 1), (4, 2, 1), 60.0),
        ((4, 9, 2), (4, 9, 2), None),
    ]:
        out = gpu.zeros(6 * math.prod(groups))
        run_in_boxes(kernel.bind([out], grid_of(groups, (6, 1, 1))), groups, box, budget)
        np.testing.assert_array_equal(fetch(out, math.prod(groups), 6), expected_ids(groups))


def test_hand_written_ptx_reads_ids_in_every_way(gpu):
    kernel = gpu.kernel(
        """.version 7.0 .target sm_75 .address_size 64
        .entry k(.param .u64 out) {
            .reg .v4 .u32 c; .reg .u32 n<4>, i; .reg .u16 h; .reg .u64 p, q;
            mov.v4.u32 c, %ctaid; mov.v4.u32 {n0, n1, n2, n3}, %nctaid; // both whole
            mov.u16 h, %ctaid .y; cvt.u64.u32 q, %ctaid.r;
            mad.lo.u32 i, c.z, n1, c.y; mad.lo.u32 i, i, n0, c.x;
            ld.param.u64 p, [out]; mad.wide.u32 p, i, 24, p;
            cvt.u32.u16 i, h;
            st.global.u32 [p], q; st.global.u32 [p+4], i; st.global.u32 [p+8], c.z;
            st.global.u32 [p+12], n0; st.global.u32 [p+16], n1; st.global.u32 [p+20], n2;
        }""",
        language="ptx",
    )
    groups = (5, 4, 3)
    out = gpu.zeros(6 * 60)
    run_in_boxes(kernel.bind([out], grid_of(groups, (1, 1, 1))), groups, (2, 3, 1))
    np.testing.assert_array_equal(fetch(out, 60, 6), expected_ids(groups))


def test_shared_memory_beyond_48_kib_beside_a_helper(gpu):
    kernel = gpu.kernel("""
        __device__ __noinline__ unsigned block() { return blockIdx.x; }
        __global__ void k(unsigned* out, unsigned n) {
            extern __shared__ unsigned cells[];
            __shared__ unsigned total;
            if (threadIdx.x == 0) total = 0;
            for (unsigned i = threadIdx.x; i < n; i += blockDim.x) cells[i] = i + block();
            __syncthreads();
            for (unsigned i = threadIdx.x; i < n; i += blockDim.x) atomicAdd(&total, cells[n-1-i]);
            __syncthreads();
            out[block()] = total;
        }""")
    n, groups, out = 15000, (11, 1, 1), gpu.zeros(11)
    arguments = [out, np.uint32(n).tobytes()]
    launch = kernel.bind(arguments, grid_of(groups, (96, 1, 1), shared_bytes=4 * n))
    run_in_boxes(launch, groups, (3, 1, 1))
    np.testing.assert_array_equal(fetch(out, 11), np.arange(n).sum() + n * np.arange(11))
    with pytest.raises(Error, match=r"INVALID_LAUNCH.*shared_bytes"):
        kernel.bind(arguments, grid_of(groups, (96, 1, 1), shared_bytes=1 << 20))


def test_local_memory_arguments_follow_shared_bytes(gpu):
    kernel = gpu.kernel("""__global__ void k(size_t a, unsigned* out, size_t b) {
        extern __shared__ __align__(128) unsigned char room[];
        unsigned size;
        asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(size));
        room[size - 1] = 77;
        out[0] = a, out[1] = b, out[2] = size, out[3] = room[b + 59999];
    }""")
    out, grid = gpu.zeros(4), grid_of((1, 1, 1), (1, 1, 1), shared_bytes=10)
    kernel.bind([LocalMemory(129), out, LocalMemory(60000)], grid).start(
        ORIGIN, grid.groups, 1
    ).wait()
    assert list(fetch(out, 4)) == [128, 384, 60384, 77]
    with pytest.raises(Error, match=r"INVALID_LAUNCH.*local memory"):
        kernel.bind([LocalMemory(1), out, LocalMemory(gpu.info.local_memory)], grid)


def test_template_instances_and_overloads(gpu):
    names = ["maths::scale<float,4>", "maths::scale<int>", "put(int*)", "put(float*)"]
    made = gpu.translate(
        """namespace maths {
            template <class T, int N = 2> __global__ void scale(T* x) { x[blockIdx.x] *= N; }
        }
        __global__ void put(int* x) { x[blockIdx.x] = blockIdx.x; }
        __global__ void put(float* x) { x[blockIdx.x] = blockIdx.x + 0.5f; }""",
        instances=names[:2],
    )
    _, times_four, twice, put_int, put_float = gpu.load(made, names)
    ints, floats, grid = gpu.zeros(9), gpu.zeros(9), grid_of((9, 1, 1), (1, 1, 1))
    for kernel, x in [(put_int, ints), (put_float, floats), (twice, ints), (times_four, floats)]:
        run_in_boxes(kernel.bind([x], grid), grid.groups, (2, 1, 1))
    np.testing.assert_array_equal(fetch(ints, 9), np.arange(9) * 2)
    np.testing.assert_array_equal(fetch(floats, 9, dtype=np.float32), np.arange(9) * 4 + 2)


def test_variables_are_read_and_written(gpu):
    made = gpu.translate("""
        __constant__ unsigned weights[3] = {1, 1, 1};
        namespace { __device__ unsigned total = 5; }
        static __device__ unsigned idle = 9;
        __global__ void k() { atomicAdd(&total, weights[blockIdx.x]); }""")
    module, kernel = gpu.load(made, ["k"])
    variables = {each.name: module.variable(each.symbol) for each in made.variables}
    launch = kernel.bind([], grid_of((3, 1, 1), (1, 1, 1)))
    run_in_boxes(launch, (3, 1, 1), (1, 1, 1))
    variables["weights"].write(4, memoryview(np.uint32([100, 1000]).tobytes()))
    variables["total"].free()
    run_in_boxes(launch, (3, 1, 1), (1, 1, 1))
    assert (fetch(variables["total"], 1), fetch(variables["idle"], 1)) == (1109, 9)
    with pytest.raises(Error, match="UNSUPPORTED"):
        module.variable("absent")


def test_toolkit_headers(gpu):
    kernel = gpu.kernel("""
        #include <cooperative_groups.h>
        #include <cooperative_groups/reduce.h>
        #include <cub/cub.cuh>
        #include <cuda/std/complex>
        #include <cuda_fp16.h>
        namespace cg = cooperative_groups;
        __global__ void k(const __half* x, float* out) {
            using Reduce = cub::BlockReduce<float, 64>;
            __shared__ Reduce::TempStorage room;
            float v = x[cg::this_grid().thread_rank()];
            float sum = Reduce(room).Sum(v);
            auto warp = cg::tiled_partition<32>(cg::this_thread_block());
            float top = cg::reduce(warp, v, cg::greater<float>());
            if (threadIdx.x == 0) out[blockIdx.x] = abs(cuda::std::complex<float>(sum, top));
        }""")
    x = np.random.default_rng(1).normal(size=(7, 64)).astype(np.float16)
    out, grid = gpu.zeros(7), grid_of((7, 1, 1), (64, 1, 1))
    run_in_boxes(kernel.bind([gpu.upload(x), out], grid), grid.groups, (2, 1, 1))
    expected = np.hypot(x.sum(1, np.float64), x[:, :32].max(1))
    np.testing.assert_allclose(fetch(out, 7, dtype=np.float32), expected, rtol=1e-5)


def test_padding_threads_do_nothing(gpu):
    kernel = gpu.kernel("""__global__ void k(unsigned* out) {
        int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
        int z = blockIdx.z * blockDim.z + threadIdx.z;
        atomicAdd(&out[(z * 16 + y) * 48 + x], 1);
    }""")
    groups, out = (3, 4, 2), gpu.zeros(4 * 16 * 48)
    launch = kernel.bind([out], grid_of(groups, (16, 4, 2), global_size=(37, 13, 3)))
    run_in_boxes(launch, groups, (2, 3, 1))
    expected = np.zeros((4, 16, 48))
    expected[:3, :13, :37] = 1
    np.testing.assert_array_equal(fetch(out, 4, 16, 48), expected)


def test_a_range_beyond_32_bits(gpu):
    kernel = gpu.kernel("""__global__ void k(unsigned* out) {
        size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
        if (i >> 32) atomicAdd(out, 1);
    }""")
    size, out = 2**32 + 1001, gpu.zeros(1)
    groups = (-(-size // 1024), 1, 1)
    launch = kernel.bind([out], grid_of(groups, (1024, 1, 1), global_size=(size, 1, 1)))
    run_in_boxes(launch, groups, (1 << 20, 1, 1))
    assert fetch(out, 1) == 1001


@pytest.mark.parametrize("budget", [0.0, 0.002])
def test_late_blocks_are_reported_and_each_block_runs_exactly_once(gpu, budget):
    kernel = gpu.kernel("""__global__ void k(unsigned* runs, long long cycles) {
        for (long long start = clock64(); clock64() - start < cycles;) {}
        __syncthreads();
        atomicAdd(&runs[(blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x], 1);
    }""")
    groups, origin, box = (101, 53, 4), (1, 3, 1), (100, 50, 3)
    runs = gpu.zeros(math.prod(groups))
    grid = grid_of(groups, (32, 16, 2))
    slow = kernel.bind([runs, np.int64(1_000_000).tobytes()], grid)
    skipped = slow.start(origin, box, budget).wait()
    assert 0 < skipped.size < math.prod(box)

    expected = np.zeros(groups[::-1], np.uint32)
    ran = np.full(math.prod(box), 1024)
    ran[skipped] = 0
    expected[1:, 3:, 1:] = ran.reshape(box[::-1])
    np.testing.assert_array_equal(fetch(runs, *groups[::-1]), expected)

    quick = kernel.bind([runs, bytes(8)], grid)
    for z, y, x in zip(*np.unravel_index(skipped, box[::-1]), strict=True):
        block = (int(x) + 1, int(y) + 3, int(z) + 1)
        assert quick.start(block, (1, 1, 1), budget).wait().size == 0
    expected[1:, 3:, 1:] = 1024
    np.testing.assert_array_equal(fetch(runs, *groups[::-1]), expected)


def test_cooperative_launch(gpu):
    kernel = gpu.kernel("""
        #include <cooperative_groups.h>
        __global__ void k(unsigned* out) {
            atomicAdd(out, 1);
            cooperative_groups::this_grid().sync();
            out[1 + blockIdx.x] = *(volatile unsigned*)out;
        }""")
    wave = kernel.bind([None], grid_of((1, 1, 1), (128, 1, 1))).wave
    groups, out = (wave, 1, 1), gpu.zeros(wave + 1)
    kernel.bind([out], grid_of(groups, (128, 1, 1))).start(ORIGIN, groups, None).wait()
    np.testing.assert_array_equal(fetch(out, wave + 1), wave * 128)
    with pytest.raises(Error, match=rf"(?s)INVALID_LAUNCH.*Use {wave} blocks or fewer"):
        kernel.bind([out], grid_of((wave + 1, 1, 1), (128, 1, 1)))


@pytest.mark.parametrize("sliceable", [True, False])
def test_values_of_every_size_arrive_and_limits_are_reported(gpu, sliceable):
    kernel = gpu.kernel(
        """struct S { char c; double d; };
        __global__ void __launch_bounds__(192) k(char a, S s, float4 v, unsigned* out, int* null) {
            *out = a + s.c + s.d + v.w + (null ? 0 : 10000);
        }""",
        sliceable=sliceable,
    )
    assert (kernel.limits.max_group, kernel.limits.declared_max_group) == (192, 192)
    record = np.array((20, 300.0), np.dtype("i1, f8", align=True))
    out, grid = gpu.zeros(1), grid_of((1, 1, 1), (1, 1, 1))
    values = [b"\1", record.tobytes(), np.float32([0, 0, 0, 4000]).tobytes(), out, None]
    kernel.bind(values, grid).start(ORIGIN, (1, 1, 1), None).wait()
    assert fetch(out, 1) == 14321
    with pytest.raises(Error, match="INVALID_ARGUMENT"):
        kernel.bind([b"\1\0", *values[1:]], grid)


def test_a_register_hungry_kernel_keeps_its_block_size(gpu):
    text = """__global__ void k(float* x) {
        float a[90];
        x += blockIdx.x * blockDim.x + threadIdx.x;
        for (int i = 0; i < 90; i++) a[i] = x[i * 7];
        for (int j = 0; j < x[0]; j++)
            for (int i = 0; i < 90; i++) a[i] = a[i] * a[(i + 1) % 90] + 1;
        for (int i = 0; i < 90; i++) x[i] = a[i];
    }"""
    original, rewritten = gpu.kernel(text, sliceable=False).limits, gpu.kernel(text).limits
    assert original.max_group <= rewritten.max_group < 1024
    assert rewritten.declared_max_group == 0


@pytest.mark.parametrize("size", [1, 2, 3, 4097, 32767, 32768, 2 << 20, (9 << 20) + 3])
def test_copies(gpu, size):
    data = np.random.default_rng(size).integers(256, size=size, dtype=np.uint8)
    first, second = gpu.device.allocate(size + 5), gpu.device.allocate(size + 7)
    first.write(5, memoryview(data.tobytes()))
    second.fill(0, size + 7, 0xAB)
    second.copy_from(3, first, 5, size)
    back = bytearray(size + 7)
    second.read(0, memoryview(back))
    assert back == b"\xab" * 3 + data.tobytes() + b"\xab" * 4
    first.free()
    second.free()


def test_a_full_device_is_a_memory_limit_and_does_no_harm(gpu):
    with pytest.raises(Error, match="MEMORY_LIMIT"):
        gpu.device.allocate(2 * gpu.info.memory)
    assert fetch(gpu.zeros(1), 1) == 0


def test_another_thread_uses_memory_while_a_piece_is_awaited(gpu):
    """The kernel ends only when that thread has done its work, or else after some seconds."""
    kernel = gpu.kernel("""__global__ void k(volatile unsigned* flag) {
        for (long long start = clock64(); !flag[0] && clock64() - start < 20e9;) {}
        flag[1] = flag[0];
    }""")
    flag = gpu.zeros(2)

    def work():
        scratch = gpu.zeros(50 << 20)
        fetch(scratch, 1 << 20)
        scratch.free()
        flag.write(0, memoryview(np.uint32(7).tobytes()))

    piece = kernel.bind([flag], grid_of((1, 1, 1), (1, 1, 1))).start(ORIGIN, (1, 1, 1), None)
    thread = threading.Timer(0.05, work)
    thread.start()
    piece.wait()
    thread.join()
    assert list(fetch(flag, 2)) == [7, 7]


def test_printf_is_out_when_the_piece_is(gpu, capfd):
    kernel = gpu.kernel('__global__ void k() { printf("block %d\\n", blockIdx.x); }')
    kernel.bind([], grid_of((9, 1, 1), (1, 1, 1))).start((7, 0, 0), (1, 1, 1), 60.0).wait()
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out == "block 7\n"


FAULTS = {
    "*(int*)8 = 1;": "illegal address",
    "*(volatile int*)((char*)p + 1) = 1;": "misaligned",
    "__trap();": "trap",
    "assert(!p);": "assert",
    "*p = deep(*p + 1000000);": "stack",
}
DEEP = """__device__ __noinline__ int deep(int n) {
    volatile int pad[64]; pad[n % 64] = n; return n ? deep(n - 1) + pad[n % 64] : 0;
}"""


@pytest.mark.parametrize(("statement", "words"), FAULTS.items())
def test_faults_are_put_into_words(gpu, statement, words):
    # A fault ruins the context for the rest of its process.
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, __file__, f"{DEEP} __global__ void k(int* p) {{ {statement} }}"]
    child = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    last_line = child.stderr.splitlines()[-1]
    assert "KERNEL_FAULT" in last_line
    assert words in last_line


if __name__ == "__main__":
    own = Bench("cuda", "cuda")
    bound = own.kernel(sys.argv[1]).bind([own.zeros(4)], grid_of((1, 1, 1), (1, 1, 1)))
    bound.start(ORIGIN, (1, 1, 1), None).wait()
