"""What the PTX rewriting costs on an NVIDIA GPU, with no daemon in the way.

Run from the checkout: python -m benchmarks.cuda_slicing
"""

import math
import time

import numpy as np

from kernqd.worker.devices.interface import MAX_STOPPABLE_GROUPS
from tests.support.slices import Bench, boxes_of, grid_of, run_boxes

SLICE_SECONDS = 0.02

SOURCE = """
__global__ void matmul(const float* a, const float* b, float* c, int n) {
    __shared__ float left[16][16], right[16][16];
    int tx = threadIdx.x, ty = threadIdx.y, x = blockIdx.x * 16 + tx, y = blockIdx.y * 16 + ty;
    float sum = 0;
    for (int t = 0; t < n; t += 16) {
        left[ty][tx] = a[y * n + t + tx], right[ty][tx] = b[(t + ty) * n + x];
        __syncthreads();
        for (int i = 0; i < 16; i++) sum += left[ty][i] * right[i][tx];
        __syncthreads();
    }
    c[y * n + x] = sum;
}
__global__ void nbody(const float* a, const float*, float* c, int n) {
    const float4* bodies = (const float4*)a;
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    float4 own = bodies[i], pull = {};
    for (int j = 0; j < n; j++) {
        float4 p = bodies[j];
        float x = p.x - own.x, y = p.y - own.y, z = p.z - own.z;
        float r = rsqrtf(x * x + y * y + z * z + 1e-3f), f = p.w * r * r * r;
        pull.x += x * f, pull.y += y * f, pull.z += z * f;
    }
    ((float4*)c)[i] = pull;
}
__global__ void stencil(const float* a, const float*, float* c, int n) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    int i = y * n + x;
    if (x > 0 && y > 0 && x < n - 1 && y < n - 1)
        c[i] = 0.2f * (a[i] + a[i - 1] + a[i + 1] + a[i - n] + a[i + n]);
}
__global__ void reduction(const float* a, const float*, float* c, int) {
    __shared__ float part[256];
    part[threadIdx.x] = a[blockIdx.x * 256 + threadIdx.x];
    for (int step = blockDim.x / 2; step; step /= 2) {
        __syncthreads();
        if (threadIdx.x < step) part[threadIdx.x] += part[threadIdx.x + step];
    }
    if (threadIdx.x == 0) c[blockIdx.x] = part[0];
}
__global__ void saxpy(const float* a, const float*, float* c, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) c[i] += 2 * a[i];
}
"""

ELEMENTS = 1 << 28
CASES = [  # kernel, n, grid, block
    ("matmul", 10240, (640, 640, 1), (16, 16, 1)),
    ("nbody", 1 << 16, (1 << 15, 1, 1), (256, 1, 1)),
    ("stencil", 1 << 14, (512, 2048, 1), (32, 8, 1)),
    ("reduction", ELEMENTS, (1 << 20, 1, 1), (256, 1, 1)),
    ("saxpy", ELEMENTS, (1 << 20, 1, 1), (256, 1, 1)),
]


def best_seconds(launch, boxes, budget):
    times = []
    while len(times) < 2 or (sum(times) < 0.05):
        start = time.perf_counter()
        run_boxes(launch, boxes, budget)
        times.append(time.perf_counter() - start)
    return min(times)


def slice_box(groups, wave, seconds):
    """Cut along the slowest axis, to whole waves where the grid has one dimension."""
    x, y, _ = groups
    count = min(math.prod(groups) * SLICE_SECONDS / seconds, MAX_STOPPABLE_GROUPS)
    return (x, max(round(count / x), 1), 1) if y > 1 else (max(round(count / wave), 1) * wave, 1, 1)


def main(cases=CASES):
    gpu = Bench("cuda", "cuda")
    program = gpu.translate(SOURCE)
    arrays = [gpu.zeros(ELEMENTS) for _ in range(3)]
    print(gpu.info.name)
    print(f"{'kernel':10} {'original':>11} {'no budget':>10} {'one piece':>10} {'slices':>10}")
    for name, n, groups, block in cases:
        original, rewritten = (
            gpu.load(program, [name], sliceable)[1].bind(
                [*arrays, np.int32(n).tobytes()], grid_of(groups, block)
            )
            for sliceable in (False, True)
        )
        whole = boxes_of(groups, groups)
        base = best_seconds(original, whole, None)
        slices = boxes_of(groups, slice_box(groups, rewritten.wave, base))
        ways = [(whole, None), (whole, 60.0), (slices, 60.0)]
        ratios = "".join(f"{best_seconds(rewritten, *way) / base:10.3f}x" for way in ways)
        print(f"{name:10} {base * 1e3:8.2f} ms{ratios} ({len(slices)})")


if __name__ == "__main__":
    main()
