// A SYCL program that knows nothing of kernq. It prints the seconds that each repeat took.
//   program WORK REPEATS SIZE SECONDS_OF_WARMING_UP

#include <sycl/sycl.hpp>

#include <chrono>
#include <cstdio>
#include <string>

using namespace sycl;

static unsigned churn(unsigned x, long turns) {
    for (long turn = 0; turn < turns; turn++) x ^= x << 13, x ^= x >> 17, x ^= x << 5;
    return x;
}

// Both narrow their ids to `int`, as most programs do. `in` has two squares of ones.
static void window_sums(queue &q, const float *in, float *out, int n) {
    q.parallel_for(size_t(n) * n, [=](id<1> place) {
        int i = place[0];
        float sum = 0;
        for (int y = 0; y < n / 32; y++)
            for (int x = 0; x < 32; x++) sum += in[i + y * n + x];
        out[i] = sum;
    });
}

static void product(queue &q, const float *in, float *out, int n) {
    q.submit([&](handler &h) {
        local_accessor<float, 2> left({16, 16}, h), right({16, 16}, h);
        h.parallel_for(nd_range<2>(range<2>(n, n), {16, 16}), [=](nd_item<2> item) {
            int tx = item.get_local_id(1), ty = item.get_local_id(0);
            int x = item.get_global_id(1), y = item.get_global_id(0);
            float sum = 0;
            for (int start = 0; start < n; start += 16) {
                left[ty][tx] = in[y * n + start + tx];
                right[ty][tx] = in[(n + start + ty) * n + x];
                group_barrier(item.get_group());
                for (int k = 0; k < 16; k++) sum += left[ty][k] * right[k][tx];
                group_barrier(item.get_group());
            }
            out[y * n + x] = sum;
        });
    });
}

int main(int, char **words) {
    queue q{property::queue::in_order()};
    const std::string work = words[1];
    const long repeats = std::stol(words[2]), size = std::stol(words[3]), turns = 20000;
    const size_t items = work == "long" ? size : 1024;
    unsigned *data = malloc_device<unsigned>(items, q), expected = 0, last;
    if (work == "beside") std::fill_n(malloc_shared<char>(size, q), size, 1);
    q.fill(data, 0u, items).wait();
    const auto on_squares = work == "stencil" ? window_sums : work == "product" ? product : nullptr;
    const size_t square = on_squares ? size * size : 1;
    float *ones = malloc_device<float>(2 * square, q), *sums = malloc_device<float>(square, q), sum;
    q.fill(ones, 1.f, 2 * square).wait();
    double warming = std::stod(words[4]);  // The first repeat builds the kernel, and never counts.
    for (long repeat = 0; repeat < repeats;) {
        const auto start = std::chrono::steady_clock::now();
        if (work == "long") q.parallel_for(items, [=](id<1> i) { data[i] = churn(i + 1, turns); });
        else if (on_squares) on_squares(q, ones, sums, size);
        else
            for (unsigned n = 1; n <= (work == "many" ? size : 1); expected += n++)
                q.parallel_for(items, [=](id<1> i) { data[i] += n; });
        q.wait();
        const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
        if (warming < 0) std::printf("%.9f\n", took.count()), repeat++;
        warming -= took.count();
    }
    if (on_squares) return q.copy(sums + square - 1, &sum, 1).wait(), sum != size;
    q.copy(data + items - 1, &last, 1).wait();
    return last != (work == "long" ? churn(items, turns) : expected);
}
