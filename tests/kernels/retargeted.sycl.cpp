// A tour of SYCL's library. It runs in two groups of 64, and each work-item writes a row of 32.

#include <cmath>
#include <sycl/sycl.hpp>

SYCL_EXT_ONEAPI_FUNCTION_PROPERTY((sycl::ext::oneapi::experimental::nd_range_kernel<1>))
SYCL_EXT_ONEAPI_FUNCTION_PROPERTY((sycl::ext::oneapi::experimental::sub_group_size<32>))
void library(const float *in, double *out) {
    auto item = sycl::ext::oneapi::this_work_item::get_nd_item<1>();
    auto group = item.get_group();
    auto warp = item.get_sub_group();
    float x = in[item.get_global_id(0)];
    int n = x * 1000;
    double *totals = out + 128 * 32;
    out += 32 * item.get_global_id(0);

    *out++ = sycl::reduce_over_group(group, x, sycl::plus<>());
    *out++ = sycl::exclusive_scan_over_group(group, n, sycl::maximum<>());
    *out++ = sycl::inclusive_scan_over_group(warp, n, sycl::bit_xor<>());
    *out++ = sycl::reduce_over_group(warp, x / 2, sycl::multiplies<>());
    *out++ = sycl::joint_reduce(group, in, in + 100, sycl::minimum<>());
    *out++ = sycl::group_broadcast(group, x, 41) + sycl::any_of_group(group, n % 50 == 0);
    *out++ = sycl::permute_group_by_xor(warp, sycl::float2(x, n), 5).y();
    *out++ = sycl::select_from_group(warp, double(x), n % 32);
    float sum = x;
    for (int step = 16; step; step /= 2) sum += sycl::shift_group_left(warp, sum, step);
    *out++ = warp.leader() ? sum : 0;

    sycl::float4 v(x, 2, -x, 0.5f);
    *out++ = sycl::dot(v, v + 1) + sycl::length(v) + v.convert<int, sycl::rounding_mode::rtn>().z();
    *out++ = sycl::exp(sycl::marray<float, 3>(x, 1, -x))[n % 3];
    *out++ = sycl::half(x) + sycl::half(0.25f);
    *out++ = sycl::ext::oneapi::bfloat16(x);
    *out++ = sycl::clamp(n, 500, 3000) + sycl::popcount(n) + sycl::clz(n);
    *out++ = std::sin(x) + std::pow(double(x), 1.5) + std::atan2(x, 2.f) + std::floor(x);

    using sycl::memory_order, sycl::memory_scope;
    sycl::atomic_ref<double, memory_order::relaxed, memory_scope::device>(totals[0]) += n;
    sycl::atomic_ref<double, memory_order::acq_rel, memory_scope::device>(totals[1]).fetch_max(x);
}
