// Kernels for the tests of checked, split and tiled memory, in OpenCL C, SYCL C++ and CUDA C++.
// X is the fastest dimension and Y the slowest.

#if defined(__OPENCL_C_VERSION__)
#define KERNEL(dimensions) kernel void
#define GLOBAL global
#define ID get_global_id(0)
#define X get_global_id(0)
#define Y get_global_id(1)
#elif defined(__CUDACC__)
#define KERNEL(dimensions) __global__ void
#define GLOBAL
#define ID (blockIdx.x * size_t(blockDim.x) + threadIdx.x)
#define X ID
#define Y (blockIdx.y * size_t(blockDim.y) + threadIdx.y)
#define atomic_add atomicAdd
#else
#include <sycl/sycl.hpp>
namespace ext = sycl::ext::oneapi;
#define KERNEL(dimensions) \
    SYCL_EXT_ONEAPI_FUNCTION_PROPERTY((ext::experimental::nd_range_kernel<dimensions>)) void
#define GLOBAL
#define ID ext::this_work_item::get_nd_item<1>().get_global_id(0)
#define X ext::this_work_item::get_nd_item<2>().get_global_id(1)
#define Y ext::this_work_item::get_nd_item<2>().get_global_id(0)
inline void atomic_add(int *total, int amount) {
    sycl::atomic_ref<int, sycl::memory_order::relaxed, sycl::memory_scope::device>(*total) += amount;
}
#endif

KERNEL(2) poke(GLOBAL const int *source, GLOBAL int *target, int read_at, int write_at) {
    if (X == 2 && Y == 5) target[write_at] = source[read_at];
}

KERNEL(1) number(GLOBAL double *data) { data[ID] += ID; }

KERNEL(1) gather(GLOBAL const int *source, GLOBAL const int *at, GLOBAL int *target) {
    atomic_add(&target[at[ID] / 2], source[at[ID]]);
}

KERNEL(2) blur(GLOBAL const float *image, GLOBAL float *out, int width, int height, int reach) {
    size_t x = X, y = Y;
    if (x >= width || y >= height) return;
    float up = y >= reach ? image[(y - reach) * width + x] : 0;
    float down = y + reach < height ? image[(y + reach) * width + x] : 0;
    out[y * width + x] += image[y * width + x] + up + down;
}

KERNEL(1) stray(GLOBAL int *data, unsigned bad) { data[ID == bad ? 0 : ID] = 1; }

// Python has no pointers, so these three have no twin in memory.dpex.py.txt.

KERNEL(1) rows(GLOBAL int *GLOBAL *a, GLOBAL int *GLOBAL *b, GLOBAL const int *lengths) {
    for (int i = 0; i < lengths[ID]; i++) b[ID][i] += a[ID][i] * (ID + 1);
}

KERNEL(1) sum(GLOBAL int *GLOBAL *a, GLOBAL int *GLOBAL *b, GLOBAL int *GLOBAL *c, int width) {
    for (int i = 0; i < width; i++) c[ID][i] = a[ID][i] + b[ID][i];
}

KERNEL(1) follow(GLOBAL const unsigned long *addresses, GLOBAL int *out) {
    *out = *(GLOBAL int *)addresses[0];
}
