// Kernels with long work-groups, in OpenCL C, SYCL C++ and CUDA C++. See `churned` for their results.

#if defined(__OPENCL_C_VERSION__)
#define KERNEL kernel void
#define GLOBAL global
#define HELPER __attribute__((noinline))
#define ID get_global_id(0)
#define LOCAL_ID get_local_id(0)
#define TILE(name) local unsigned name[64]
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE)
#elif defined(__CUDACC__)
#define KERNEL extern "C" __global__ void
#define GLOBAL
#define HELPER __noinline__ __device__
#define ID (blockIdx.x * blockDim.x + threadIdx.x)
#define LOCAL_ID threadIdx.x
#define TILE(name) __shared__ unsigned name[64]
#define BARRIER __syncthreads()
#else
#include <sycl/sycl.hpp>
namespace syclex = sycl::ext::oneapi::experimental;
#define KERNEL extern "C" SYCL_EXT_ONEAPI_FUNCTION_PROPERTY((syclex::nd_range_kernel<1>)) void
#define GLOBAL
#define HELPER __attribute__((noinline))
#define ITEM sycl::ext::oneapi::this_work_item::get_nd_item<1>()
#define ID ITEM.get_global_id(0)
#define LOCAL_ID ITEM.get_local_id(0)
#define TILE(name) \
    auto &name = *sycl::ext::oneapi::group_local_memory_for_overwrite<unsigned[64]>(ITEM.get_group())
#define BARRIER sycl::group_barrier(ITEM.get_group())
#endif

HELPER unsigned churn(unsigned x, long turns) {
    for (long turn = 0; turn < turns; turn++) x ^= x << 13, x ^= x >> 17, x ^= x << 5;
    return x;
}

KERNEL chain(GLOBAL unsigned *state, long turns) { state[ID] = churn(state[ID], turns) + 1; }

// Each turn also passes the values one place round a group of 64.
KERNEL ring(GLOBAL unsigned *state, long turns) {
    TILE(tile);
    tile[LOCAL_ID] = state[ID];
    for (long turn = 0; turn < turns; turn++) {
        BARRIER;
        unsigned x = tile[(LOCAL_ID + 1) % 64];
        x ^= x << 13, x ^= x >> 17, x ^= x << 5;
        BARRIER;
        tile[LOCAL_ID] = x;
    }
    state[ID] = tile[LOCAL_ID] + 1;
}
