// The parameters, kinds of local memory and library calls that SYCL kernels are promised.

#include <complex>
#include <sycl/sycl.hpp>

#include "lib/kernel.hpp"

enum class Mode : short { keep, flip };
struct Opaque;

namespace physics {
struct Particle {
    sycl::float3 place;
    double mass;
};

KERNEL(1) void typed(Particle *__restrict bodies, Particle origin, Mode mode, const size_t n,
                     bool flag, sycl::half h, sycl::float3 v, const std::uint8_t *bytes,
                     std::complex<float> *z, float *const *rows, int (*grid)[4], Opaque *) {
    size_t i = get_nd_item<1>().get_global_id(0);
    bodies[i].mass = origin.mass + n + flag + h + v.z() + bytes[i] + (mode == Mode::flip);
    z[i] *= z[i];
    grid[i][3] = STEP;
    if (rows) rows[i][0] = 0;
}
} // namespace physics

KERNEL(1) void cheat(const int *x) { const_cast<int *>(x)[0] = 1; }
KERNEL(1) void twice(int *x) { x[0] *= 2; }
KERNEL(1) void twice(float *x) { x[0] *= 2; }

template <class T, int N> KERNEL(1) void scale(T *x) { x[get_nd_item<1>().get_global_id(0)] *= N; }

syclex::work_group_static<int[2][8]> tile;

KERNEL(2) SYCL_EXT_ONEAPI_FUNCTION_PROPERTY((syclex::work_group_size<2, 8>)) void mirror(int *x) {
    auto item = get_nd_item<2>();
    auto other = sycl::ext::oneapi::group_local_memory_for_overwrite<int[16]>(item.get_group());
    size_t row = item.get_local_id(0), column = item.get_local_id(1);
    tile[row][column] = (*other)[item.get_local_linear_id()] = x[item.get_global_linear_id()];
    sycl::group_barrier(item.get_group());
    x[item.get_global_linear_id()] = tile[1 - row][7 - column] + 1000 * (*other)[0];
}

KERNEL(1) void collective(const float *x, float *scans, float *total) {
    auto item = get_nd_item<1>();
    size_t i = item.get_global_id(0);
    scans[i] = sycl::inclusive_scan_over_group(item.get_group(), x[i], sycl::plus<>());
    float sum = sycl::reduce_over_group(item.get_sub_group(), x[i], sycl::plus<>());
    if (item.get_sub_group().leader())
        sycl::atomic_ref<float, sycl::memory_order::relaxed, sycl::memory_scope::device>(*total) += sum;
}

KERNEL(1) void maths(float *x) {
    float &mine = x[get_nd_item<1>().get_global_id(0)];
    mine = sycl::isnan(mine) ? -1 : std::exp(mine) + std::abs(std::complex(mine, 1.0f));
}

KERNEL(1) void round_trip(sycl::float2 *x) {
    using sycl::ext::oneapi::bfloat16;
    x[0] = x[0].convert<bfloat16>().convert<float>();
    x[1] = {bfloat16(x[1].x()), bfloat16(x[1].y())};
}

KERNEL(1) void far(unsigned long *out) {
    auto item = get_nd_item<1>();
    out[item.get_local_id(0)] = item.get_global_id(0) / 3 + item.get_global_range(0) / 5;
}

KERNEL(1) void count(const int *values, int *counts, syclex::work_group_memory<int> seen) {
    auto item = get_nd_item<1>();
    if (item.get_group().leader()) seen = 0;
    sycl::group_barrier(item.get_group());
    sycl::atomic_ref<int, sycl::memory_order::relaxed, sycl::memory_scope::work_group>(seen) +=
        values[item.get_global_id(0)] > 0;
    sycl::group_barrier(item.get_group());
    if (item.get_group().leader()) counts[item.get_group(0)] = seen;
}

KERNEL(1) void accessors(sycl::local_accessor<int, 1> scratch) { scratch[0] = 1; }
KERNEL(1) void picture(syclex::unsampled_image_handle image) {}

syclex::device_global<int> by_queue;
syclex::device_global<int, decltype(syclex::properties(syclex::device_image_scope))> in_image;
KERNEL(1) void unset(int *x) { *x = by_queue.get()++; }
KERNEL(1) void counter(int *x) { *x = ++in_image.get(); }

void host(sycl::queue &queue, int *x) {
    queue.single_task([=] { *x = 1; });
}
