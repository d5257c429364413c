#include <sycl/sycl.hpp>

namespace oneapi = sycl::ext::oneapi;

struct Complex {
    float re = 0, im = 0;

    static Complex polar(float length, float turns) {
        return {length * sycl::cospi(2 * turns), length * sycl::sinpi(2 * turns)};
    }
    void operator+=(Complex other) { re += other.re, im += other.im; }
};

// The discrete Fourier transform, with one work-item for each frequency.
SYCL_EXT_ONEAPI_FUNCTION_PROPERTY((oneapi::experimental::nd_range_kernel<1>))
void transform(const float *signal, int length, Complex *spectrum) {
    size_t frequency = oneapi::this_work_item::get_nd_item<1>().get_global_id(0);
    Complex sum;
    for (int t = 0; t < length; t++)
        sum += Complex::polar(signal[t], -float(frequency * t % length) / length);
    spectrum[frequency] = sum;
}
