// The kernels of conformance.cl, in SYCL. Their launches have the sizes reversed.

#include <sycl/sycl.hpp>

namespace syclex = sycl::ext::oneapi::experimental;
using sycl::ext::oneapi::this_work_item::get_nd_item;

#define KERNEL(dimensions) SYCL_EXT_ONEAPI_FUNCTION_PROPERTY((syclex::nd_range_kernel<dimensions>))

template <int N, class Query> long pack(Query query, long beyond) {
    long packed = 0;
    for (int axis = 2; axis >= 0; axis--)
        packed = 1000 * packed + (axis < N ? query(N - 1 - axis) : beyond);
    return packed;
}

// A helper, which must see the whole launch's ids just as the kernel does.
template <int N> [[gnu::noinline]] void record_ids(long *out) {
    auto item = get_nd_item<N>();
    long *mine = out + 5 * item.get_global_linear_id();
    mine[0] += pack<N>([&](int d) { return item.get_global_id(d); }, 0);
    mine[1] += pack<N>([&](int d) { return item.get_group(d); }, 0);
    mine[2] += pack<N>([&](int d) { return item.get_group_range(d); }, 1);
    mine[3] += pack<N>([&](int d) { return item.get_local_id(d); }, 0);
    mine[4] += pack<N>([&](int d) { return item.get_global_range(d); }, 1);
}

KERNEL(1) void ids1(long *out) { record_ids<1>(out); }
KERNEL(2) void ids2(long *out) { record_ids<2>(out); }
extern "C" KERNEL(3) void ids3(long *out) { record_ids<3>(out); }

KERNEL(1) void reduce(const int *values, int *sums, syclex::work_group_memory<int[]> scratch) {
    auto item = get_nd_item<1>();
    size_t me = item.get_local_id(0);
    scratch[me] = values[item.get_global_id(0)];
    for (size_t step = item.get_local_range(0) / 2; step > 0; step /= 2) {
        sycl::group_barrier(item.get_group());
        if (me < step) scratch[me] += scratch[me + step];
    }
    if (me == 0) sums[item.get_group(0)] += scratch[0];
}

using Tile = syclex::work_group_memory<float[8][8]>;

// c = a b, in groups of 8 by 8, where a has `depth` columns.
KERNEL(2) void matmul(const float *a, const float *b, float *c, int depth, Tile a_tile,
                      Tile b_tile) {
    auto item = get_nd_item<2>();
    size_t row = item.get_global_id(0), column = item.get_global_id(1);
    size_t y = item.get_local_id(0), x = item.get_local_id(1), width = item.get_global_range(1);
    float sum = 0;
    for (int start = 0; start < depth; start += 8) {
        a_tile[y][x] = a[row * depth + start + x];
        b_tile[y][x] = b[(start + y) * width + column];
        sycl::group_barrier(item.get_group());
        for (int k = 0; k < 8; k++) sum += a_tile[y][k] * b_tile[k][x];
        sycl::group_barrier(item.get_group());
    }
    c[row * width + column] = sum;
}

KERNEL(1) void histogram(const int *values, int *bins) {
    using Counter = sycl::atomic_ref<int, sycl::memory_order::relaxed, sycl::memory_scope::device>;
    Counter(bins[values[get_nd_item<1>().get_global_id(0)]]) += 1;
}

template <class T> struct Complex {
    T re, im;

    static Complex polar(T radius, T angle) {
        return {radius * sycl::cos(angle), radius * sycl::sin(angle)};
    }

    Complex operator*(Complex other) const {
        return {re * other.re - im * other.im, re * other.im + im * other.re};
    }
};

KERNEL(1) void spiral(const float *angles, float *points, float radius) {
    using Z = Complex<float>;
    size_t i = get_nd_item<1>().get_global_id(0);
    Z z = Z::polar(radius, angles[i]) * Z::polar(sycl::sqrt(angles[i]), 2 * angles[i]);
    points[2 * i] = z.re;
    points[2 * i + 1] = z.im;
}
