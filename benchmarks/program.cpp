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

int main(int, char **words) {
    queue q{property::queue::in_order()};
    const std::string work = words[1];
    const long repeats = std::stol(words[2]), size = std::stol(words[3]), turns = 20000;
    const size_t items = work == "long" ? size : 1024;
    unsigned *data = malloc_device<unsigned>(items, q), expected = 0, last;
    if (work == "beside") std::fill_n(malloc_shared<char>(size, q), size, 1);
    q.fill(data, 0u, items).wait();
    double warming = std::stod(words[4]);  // The first repeat builds the kernel, and never counts.
    for (long repeat = 0; repeat < repeats;) {
        const auto start = std::chrono::steady_clock::now();
        if (work == "long") q.parallel_for(items, [=](id<1> i) { data[i] = churn(i + 1, turns); });
        else
            for (unsigned n = 1; n <= (work == "many" ? size : 1); expected += n++)
                q.parallel_for(items, [=](id<1> i) { data[i] += n; });
        q.wait();
        const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
        if (warming < 0) std::printf("%.9f\n", took.count()), repeat++;
        warming -= took.count();
    }
    q.copy(data + items - 1, &last, 1).wait();
    return last != (work == "long" ? churn(items, turns) : expected);
}
