// SYCL programs that know nothing of kernq. The first argument picks one, and it prints "right".
// They share a file because each takes icpx several seconds.

#include <sycl/sycl.hpp>

#include <cassert>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

using namespace sycl;

static void check(bool right, const char *what) {
    if (!right) std::printf("wrong: %s\n", what), std::exit(1);
}

static void hierarchical(queue &q) {
    const size_t most = q.get_device().get_info<info::device::max_work_group_size>();
    for (size_t side = 1; side * side * side <= 8 * most; side *= 2) {
        range<3> groups(2, 3, 4), group(side, side, side), whole = groups * group;
        std::vector<int> data(whole.size());
        try {
            buffer<int, 3> cube(data.data(), whole);
            q.submit([&](handler &h) {
                accessor out(cube, h, write_only);
                h.parallel_for_work_group<class Cube>(groups, group, [=](sycl::group<3> g) {
                    int base = g.get_group_linear_id();
                    g.parallel_for_work_item([&](h_item<3> item) {
                        out[item.get_global_id()] = base + item.get_global_id(2);
                    });
                });
            });
        } catch (const exception &) {
            std::printf("refused %zu\n", side);
            continue;
        }
        for (size_t i = 0; i < data.size(); i++) {
            size_t x = i % whole[2], y = i / whole[2] % whole[1], z = i / whole[2] / whole[1];
            check(size_t(data[i]) == (z / side * 3 + y / side) * 4 + x / side + x, "cube");
        }
    }
}

static void one_group(queue &q) {
    int *out = malloc_shared<int>(64, q);
    for (int round = 0; round < 3; round++)
        q.parallel_for<class Lonely>(nd_range<1>(64, 64), [=](nd_item<1> item) {
             out[item.get_global_id()] = reduce_over_group(item.get_group(), round + 1, plus<>());
         }).wait();
    check(out[63] == 192, "one group");
}

static unsigned churn(unsigned x, long turns) {
    for (long turn = 0; turn < turns; turn++) x ^= x << 13, x ^= x >> 17, x ^= x << 5;
    return x;
}

static void long_loop(queue &q, size_t items, long turns) {
    std::vector<unsigned> data(items);
    {
        buffer values(data);
        q.submit([&](handler &h) {
            accessor out(values, h, write_only);
            h.parallel_for<class Churn>(items, [=](id<1> i) { out[i] = churn(i + 1, turns); });
        });
    }
    for (size_t i = 0; i < items; i += items / 7 + 3) check(data[i] == churn(i + 1, turns), "churn");
}

struct Span {
    int *data;
    size_t size;
};

static void large(queue &q, size_t bytes) {
    const size_t n = bytes / sizeof(int);
    int *data = malloc_device<int>(n, q), *found = malloc_shared<int>(64, q), last = 0;
    check(data, "room");
    q.parallel_for<class Count>(n, [=](id<1> i) { data[i] = i; }).wait();
    Span *stored = malloc_shared<Span>(1, q);
    *stored = {data, n};
    q.parallel_for<class Sample>(64, [=](id<1> i) {
         found[i] = stored->data[(stored->size - 1) / 63 * i];
     }).wait();
    for (size_t i = 0; i < 64; i++) check(size_t(found[i]) == (n - 1) / 63 * i, "samples");
    q.memcpy(&last, data + n - 1, sizeof last).wait();
    check(size_t(last) == n - 1, "last");
}

static void table(queue &q, const std::string &place) {
    int stack[8][16], **rows = malloc_shared<int *>(8, q), **seen = rows;
    std::vector<int> heap(16);
    for (int r = 0; r < 8; r++) {
        rows[r] = place == "stack" ? stack[r] : malloc_shared<int>(16, q);
        if (place == "heap" && r == 5) rows[r] = heap.data();
        std::iota(rows[r], rows[r] + 16, 100 * r);
    }
    if (place == "heap") q.copy(rows, seen = malloc_device<int *>(8, q), 8).wait();
    q.parallel_for<class Rows>(range(8, 16), [=](id<2> i) { seen[i[0]][i[1]] *= 2; });
    q.wait_and_throw();
    for (int r = 0; r < 8; r++) check(rows[r][15] == 200 * r + 30, "table");
}

struct Step {
    int *to, *from, *unused;
    long n;
};

// Many launches at a time, with changing scalars, structs and pointers. One points to the host.
static void loop(queue &q, bool follow_it) {
    int *a = malloc_shared<int>(64, q), *b = malloc_device<int>(64, q), own[64], expected = 0;
    event last = q.fill(a, 0, 64);
    for (int n = 1; n <= 3000; n++, std::swap(a, b)) {
        Step step{follow_it && n == 2000 ? own : b, a, follow_it || n < 1000 ? nullptr : own, n};
        last = q.parallel_for<class Hop>(64, last, [=](id<1> i) {
            step.to[i] = step.from[i] ^ step.n;
            if (step.n < 0) *step.unused = 0;
        });
        last = q.parallel_for<class Add>(32 << n % 2, last, [=](id<1> i) { b[i] += n; });
        expected = (expected ^ n) + n;
        if (n % 700 == 0) last.wait_and_throw(), check(b[0] == expected, "so far");
    }
    q.wait_and_throw();
    check(a[31] == expected && a[32] != expected, "loop");
}

struct Node {
    Node *next;
    long value;
};

// The device stores pointers, the host follows them, and each sees what the other has written.
static void linked(queue &q) {
    Node *nodes = malloc_host<Node>(100, q), *hidden = malloc_device<Node>(1, q);
    q.parallel_for<class Link>(100, [=](id<1> i) { nodes[i] = {i < 99 ? nodes + i + 1 : hidden, 1}; });
    q.fill<char>(hidden, 0, sizeof(Node)).wait();
    q.wait();
    check(nodes[41].next == nodes + 42 && nodes[99].next == hidden, "stored pointers");
    nodes[7].value = 1000;
    q.single_task<class Walk>([=] {
         for (Node *node = nodes; node != hidden; node = node->next) hidden->value += node->value;
     }).wait();
    Node total;
    q.copy(hidden, &total, 1).wait();
    check(total.value == 1099, "walk");
    free(nodes, q), free(hidden, q);
}

constexpr specialization_id<int> factor(1);

static void features(queue &q) {
    const int n = 1 << 14;
    int *data = malloc_shared<int>(n, q), *sum = malloc_shared<int>(1, q);
    for (int value : {3, 5}) {
        q.submit([&](handler &h) {
             h.set_specialization_constant<factor>(value);
             h.parallel_for<class Special>(n, [=](item<1> i, kernel_handler k) {
                 data[i] = k.get_specialization_constant<factor>();
             });
         }).wait();
        *sum = 0;
        q.parallel_for<class Sum>(range(n), reduction(sum, plus<>()), [=](id<1> i, auto &total) {
             total += data[i];
         }).wait();
        check(*sum == value * n, "specialisation constant and reduction");
    }
    event first = q.fill(data, 1, n);
    event second = q.submit([&](handler &h) {
        h.depends_on(first);
        h.host_task([=] { data[5] += 10; });
    });
    q.submit([&](handler &h) {
         h.depends_on(second);
         local_accessor<int> tile(64, h);
         h.parallel_for<class Mirror>(nd_range<1>(n, 64), [=](nd_item<1> i) {
             tile[i.get_local_id(0)] = data[i.get_global_id(0)];
             group_barrier(i.get_group());
             data[i.get_global_id(0)] = tile[63 - i.get_local_id(0)];
         });
     }).wait();
    check(data[58] == 11 && data[5] == 1, "host task and local memory");
    q.submit([&](handler &h) {
         stream out(256, 64, h);
         h.single_task<class Stream>([=] { out << "stream " << 42 << endl; });
     }).wait();
    q.single_task<class Print>([=] { ext::oneapi::experimental::printf("printf %d\n", *sum); }).wait();
}

// Each thread has bytes of its own in one allocation, which it changes while others' kernels run.
static void threads(queue &q) {
    auto *bytes = malloc_shared<unsigned char>(8, q);
    std::fill_n(bytes, 8, 0);
    std::vector<std::thread> all;
    for (int t = 0; t < 4; t++)
        all.emplace_back([=, &q] {
            for (int turn = 0; turn < 40; turn++) {
                q.single_task<class Bump>([=] { bytes[t] += 1; }).wait();
                bytes[t] += 2, bytes[4 + t] += 1;
            }
        });
    for (auto &each : all) each.join();
    for (int t = 0; t < 4; t++) check(bytes[t] == 120 && bytes[4 + t] == 40, "threads");
}

// Each kernel writes one allocation, and reads others that the host has only just changed.
static void neighbours(queue &q) {
    int *all[4];
    for (int *&each : all) each = malloc_shared<int>(64, q);
    for (int round = 0; round < 8; round++) {
        int *a = all[round % 4], *b = all[(round + 1) % 4], *c = all[(round + 2) % 4];
        int *d = all[(round + 3) % 4];
        std::fill_n(b, 64, round), std::fill_n(d, 64, 100);
        event first = q.parallel_for<class First>(64, [=](id<1> i) { a[i] = b[i] + 1; });
        q.parallel_for<class Second>(64, first, [=](id<1> i) { c[i] = a[i] + d[i]; }).wait();
        check(a[63] == round + 1 && c[63] == round + 101, "neighbours");
    }
}

// As code from Fortran does, it points an element or a row before each of several neighbours.
static void from_one(queue &q) {
    for (int n : {1, 31, 100})
        for (usm::alloc kind : {usm::alloc::shared, usm::alloc::shared, usm::alloc::device}) {
            const int rows = n == 100 ? n : 1;
            int *data = malloc<int>(rows * n, q, kind), *before = data - (rows > 1) * n - 1, last;
            q.parallel_for<class FromOne>(range<2>(rows, n), [=](id<2> i) {
                 before[(i[0] + (rows > 1)) * n + i[1] + 1] = i[1] + 1;
             }).wait();
            if (kind == usm::alloc::shared) last = data[rows * n - 1];
            else q.copy(data + rows * n - 1, &last, 1).wait();
            check(last == n, "counting from one");
        }
}

static void overrun(queue &q) {
    int *data = malloc_device<int>(100, q);
    q.parallel_for<class Overrun>(101, [=](id<1> i) { data[i] = 1; }).wait_and_throw();
}

static void freed(queue &q) {
    int *data = malloc_device<int>(100, q);
    free(data, q);
    q.parallel_for<class Late>(100, [=](id<1> i) { data[i] = 1; }).wait();
}

static void peek(queue &q) { check(*malloc_device<int>(1, q), "peek"); }

static void host_pointer(queue &q) {
    std::vector<int> values(100);
    q.parallel_for<class Captured>(100, [data = values.data()](id<1> i) { data[i] = 1; }).wait();
}

int main(int count, char **words) try {
    queue q;
    const std::string name = words[1];
    auto number = [&](int n) { return std::atol(words[n]); };
    const std::map<std::string, void (*)(queue &)> plain = {
        {"hierarchical", hierarchical}, {"one_group", one_group}, {"linked", linked},
        {"features", features},         {"threads", threads},     {"overrun", overrun},
        {"host_pointer", host_pointer}, {"neighbours", neighbours}, {"freed", freed},
        {"from_one", from_one},         {"peek", peek}};
    if (name == "long_loop") long_loop(q, number(2), number(3));
    else if (name == "large") large(q, number(2));
    else if (name == "table") table(q, count > 2 ? words[2] : "");
    else if (name == "loop") loop(q, count > 2);
    else plain.at(name)(q);
    std::puts("right");
} catch (const exception &error) {
    std::printf("failed: %s\n", error.what());
    return 2;
}
