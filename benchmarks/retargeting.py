"""The same kernels as OpenCL C and as CUDA C++, on an NVIDIA GPU.

Run from the checkout: python -m benchmarks.retargeting
"""

import timeit

from tests.support.prebuilt import spirv_of
from tests.support.retargeted import GpuBench
from tests.support.slices import ORIGIN, Bench, grid_of

OPENCL = """
#define GLOBAL_ID(number, axis) get_global_id(number)
#define LOCAL_ID(number, axis) get_local_id(number)
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE)
"""
CUDA = """
#define GLOBAL_ID(number, axis) (blockIdx.axis * blockDim.axis + threadIdx.axis)
#define LOCAL_ID(number, axis) threadIdx.axis
#define BARRIER __syncthreads()
#define kernel __global__
#define local __shared__
#define atomic_add atomicAdd
"""
KERNELS = """
kernel void saxpy(global float* x, global float* y) {
    size_t i = GLOBAL_ID(0, x);
    y[i] += 2.5f * x[i];
}
kernel void tiled_product(global float* a, global float* c) {
    local float s[16][16], t[16][16];
    int x = LOCAL_ID(0, x), y = LOCAL_ID(1, y), column = GLOBAL_ID(0, x), row = GLOBAL_ID(1, y);
    float sum = 0;
    for (int start = 0; start < 4096; start += 16) {
        s[y][x] = a[row * 4096 + start + x], t[y][x] = a[(start + y) * 4096 + column];
        BARRIER;
        for (int k = 0; k < 16; k++) sum += s[y][k] * t[k][x];
        BARRIER;
    }
    c[row * 4096 + column] = sum;
}
kernel void mandelbrot(global float* unused, global int* counts) {
    int column = GLOBAL_ID(0, x), row = GLOBAL_ID(1, y), n = 0;
    float cx = column / 1600.f - 2, cy = row / 1600.f - 1.28f, x = 0, y = 0;
    for (; n < 1000 && x * x + y * y < 4; n++) {
        float next = x * x - y * y + cx;
        y = 2 * x * y + cy, x = next;
    }
    counts[row * 4096 + column] = n;
}
kernel void maths(global float* in, global float* out) {
    size_t i = GLOBAL_ID(0, x);
    float v = in[i] + i % 7;
    for (int k = 0; k < 20; k++) v = sin(v) + exp(-v * v) + sqrt(v * v + 1);
    out[i] = v;
}
kernel void attraction(global float4* bodies, global float* out) {
    int i = GLOBAL_ID(0, x);
    float4 own = bodies[i];
    float pull = 0;
    for (int j = 0; j < 16384; j++) {
        float4 other = bodies[j];
        float x = other.x - own.x, y = other.y - own.y, z = other.z - own.z;
        pull += other.w * rsqrt(x * x + y * y + z * z + 0.1f);
    }
    out[i] = pull;
}
kernel void histogram(global int* values, global int* bins) {
    size_t i = GLOBAL_ID(0, x);
    atomic_add(bins + (values[i] + i * 2654435761u) % 65536, 1);
}
"""
ROW, TILE = (256, 1, 1), (16, 16, 1)
GRIDS = {
    "saxpy": grid_of((1 << 20, 1, 1), ROW),
    "tiled_product": grid_of((256, 256, 1), TILE),
    "mandelbrot": grid_of((256, 256, 1), TILE),
    "maths": grid_of((1 << 18, 1, 1), ROW),
    "attraction": grid_of((1 << 10, 1, 1), ROW),
    "histogram": grid_of((1 << 20, 1, 1), ROW),
}


def milliseconds(kernel, arguments, grid):
    launch = kernel.bind(arguments, grid)
    times = timeit.repeat(lambda: launch.start(ORIGIN, grid.groups, None).wait(), number=1)
    return 1000 * min(times)


def main():
    opencl = spirv_of("opencl", OPENCL + KERNELS)  # first, so that any machine can prebuild it
    bench = GpuBench("cuda", "cuda")
    cuda = bench.translate(CUDA + KERNELS.replace("global ", ""))
    arguments = [bench.zeros(1 << 28), bench.zeros(1 << 28)]
    print(bench.info.name)
    for name, grid in GRIDS.items():
        native = milliseconds(Bench.load(bench, cuda, [name])[1], arguments, grid)
        translated = milliseconds(bench.load(opencl, [name])[1], arguments, grid)
        print(f"{name:14} CUDA C++ {native:7.3f} ms   OpenCL C {translated:7.3f} ms")


if __name__ == "__main__":
    main()
