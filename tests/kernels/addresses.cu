#define KERNEL __global__ void
#define HELPER __device__ __noinline__
#define GLOBAL
#define LOCAL __shared__
#define CONSTANT __constant__
#define VARIABLE __device__
#define ALONG(axis) ((size_t)blockIdx.axis * blockDim.axis + threadIdx.axis)
#define ID(axis) (axis == 0 ? ALONG(x) : axis == 1 ? ALONG(y) : ALONG(z))
#define BARRIER __syncthreads()
#define ATOMIC_ADD atomicAdd
#define COPY memcpy
#include "addresses.h"

__device__ int first(const int *p) { return p[0]; }
__device__ int second(const int *p) { return p[1]; }
__device__ int (*const pick[])(const int *) = {first, second};

__global__ void indirect(const int *__restrict__ in, int *out) {
    int *heap = (int *)malloc(8);
    heap[0] = heap[1] = 100;
    out[ID(0)] = pick[ID(0) % 2](in + ID(0)) + pick[ID(0) % 2](heap) + __ldg(in);
    free(heap);
}

__global__ void assembly(const int *in, int *out, int bytes) {
    __shared__ int4 stage[32];
    unsigned to = __cvta_generic_to_shared(stage + threadIdx.x);
    // The last thread reads only `bytes`, and the rest is filled with zeros.
    int size = ID(0) == gridDim.x * blockDim.x - 1 ? bytes : 16;
    asm volatile("prefetch.global.L2 [%0 + 1000000];" ::"l"(in));
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2; cp.async.wait_all;" ::"r"(to),
                 "l"(in + 4 * ID(0)), "r"(size) : "memory");
    int4 v = stage[threadIdx.x];
    asm volatile("{ .reg .pred p; setp.eq.s32 p, %2, 0; @p red.add.s32 [%0 + -4], %1;"
                 "@!p st.s32 [%0 + -4], %1; @p st.global.s32 [%0 + 400000], 1; }" ::"l"(out + ID(0) + 1),
                 "r"(v.x + v.y + v.z + v.w), "r"(bytes + 1) : "memory");
}
