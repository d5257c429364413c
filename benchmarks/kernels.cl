// Compiled as OpenCL C or as CUDA C++, after the prelude in tests/support/portable.py.

// Whole numbers from 1 to 8, so that sums of them are exact. See `values`.
KERNEL generate(GLOBAL float *data) {
    uint hash = (uint)get_global_id(0) * 2654435761u;
    hash = (hash ^ hash >> 15) * 2246822519u;
    data[get_global_id(0)] = 1 + (hash >> 29);
}

KERNEL gather(GLOBAL const float *data, GLOBAL const uint *places, GLOBAL float *picked) {
    picked[get_global_id(0)] = data[places[get_global_id(0)]];
}

// No right result is zero, so a zero is an element that was never written.
KERNEL wipe(GLOBAL float *data, GLOBAL int *found_zero) {
    if (data[get_global_id(0)] == 0) *found_zero = 1;
    data[get_global_id(0)] = 0;
}

KERNEL product(GLOBAL const float *data, GLOBAL float *c, int n) {
    LOCAL float left[16][16], right[16][16];
    GLOBAL const float *a = data, *b = data + (size_t)n * n;
    int tx = get_local_id(0), ty = get_local_id(1), x = get_global_id(0), y = get_global_id(1);
    float sum = 0;
    for (int start = 0; start < n; start += 16) {
        left[ty][tx] = a[y * n + start + tx];
        right[ty][tx] = b[(start + ty) * n + x];
        BARRIER;
        for (int k = 0; k < 16; k++) sum += left[ty][k] * right[k][tx];
        BARRIER;
    }
    c[y * n + x] = sum;
}

KERNEL stencil(GLOBAL const float *image, GLOBAL float *sums, int n, int side) {
    size_t x = get_global_id(0), y = get_global_id(1);
    float sum = 0;
    for (int down = 0; down < side; down++) {
        GLOBAL const float *row = image + (y + down) * (n + side) + x;
        for (int along = 0; along < side; along++) sum += row[along];
    }
    sums[y * n + x] = sum;
}

KERNEL reduction(GLOBAL const float *series, GLOBAL float *sums, int window) {
    LOCAL float parts[256];
    int me = get_local_id(0);
    float sum = 0;
    for (int i = me; i < window; i += 256) sum += series[get_group_id(0) + i];
    parts[me] = sum;
    for (int step = 128; step; step /= 2) {
        BARRIER;
        if (me < step) parts[me] += parts[me + step];
    }
    if (me == 0) sums[get_group_id(0)] = parts[0];
}

KERNEL nbody(GLOBAL const float4 *bodies, GLOBAL float *pulls, int n) {
    float4 own = bodies[get_global_id(0)];
    float ax = 0, ay = 0, az = 0;
    for (int j = 0; j < n; j++) {
        float4 other = bodies[j];
        float x = other.x - own.x, y = other.y - own.y, z = other.z - own.z;
        float r = rsqrt(x * x + y * y + z * z + 1.f), f = other.w * r * r * r;
        ax += x * f, ay += y * f, az += z * f;
    }
    pulls[get_global_id(0)] = sqrt(ax * ax + ay * ay + az * az);
}

KERNEL triad(GLOBAL const float *data, GLOBAL float *out, int n) {
    size_t i = get_global_id(0);
    out[i] = data[i] + 2 * data[n + i];
}

KERNEL blur(GLOBAL const int *image, GLOBAL int *out, int width, int height) {
    size_t y = get_global_id(1), i = y * width + get_global_id(0);
    out[i] = image[i] + (y > 0 ? image[i - width] : 0) + (y + 1 < height ? image[i + width] : 0);
}

// A stencil that is bound by arithmetic. See `churned` in tests/support/portable.py.
KERNEL blur_and_churn(GLOBAL const uint *image, GLOBAL uint *out, int width, int height, int rounds) {
    size_t y = get_global_id(1), i = y * width + get_global_id(0);
    uint x = image[i] + (y > 0 ? image[i - width] : 0) + (y + 1 < height ? image[i + width] : 0);
    for (int n = 0; n < rounds; n++) x ^= x << 13, x ^= x >> 17, x ^= x << 5;
    out[i] = x + 1;
}

KERNEL add(GLOBAL int *data, int amount) { data[get_global_id(0)] += amount; }

// Every group costs the same. `tally` counts the groups that ran, and then the wrong answers.
KERNEL churn(GLOBAL const uint *answers, GLOBAL int *tally, int rounds) {
    uint me = get_local_id(0), x = me + 1;
    for (int i = 0; i < rounds; i++) x ^= x << 13, x ^= x >> 17, x ^= x << 5;
    if (me == 0) atomic_add(tally, 1);
    if (x != answers[me]) atomic_add(tally + 1, 1);
}

// The same work for each group, over and over until the job is cancelled.
KERNEL churn_on(GLOBAL const uint *answers, GLOBAL int *tally, int rounds) {
    for (uint me = get_local_id(0), x = 1;;) {
        x = me + 1 + (x == 0);
        for (int i = 0; i < rounds; i++) x ^= x << 13, x ^= x >> 17, x ^= x << 5;
        if (me == 0) atomic_add(tally, 1);
        if (x != answers[me]) atomic_add(tally + 1, 1);
    }
}

// Kernels whose groups are as long as `turns` makes them.

KERNEL trigonometry(GLOBAL const float *data, GLOBAL float *out, int turns) {
    float x = data[get_global_id(0)], sum = 0;
    for (int i = 0; i < turns; i++) sum += x = 0.5f * sin(x + i % 7) + 0.25f * cos(x);
    out[get_global_id(0)] = sum + x;
}

KERNEL grid_stride(GLOBAL const float *data, GLOBAL float *out, int turns) {
    float sum = 0;
    for (size_t i = get_global_id(0); i < turns * get_global_size(0); i += get_global_size(0)) {
        float x = data[i % (1 << 20)];
        for (int k = 0; k < 64; k++) x = x * 0.99f + 1;
        sum = sum * 0.5f + x;
    }
    out[get_global_id(0)] = sum;
}

KERNEL chains(GLOBAL const float *data, GLOBAL float *out, int turns) {
    uint x = get_global_id(0) + (uint)data[get_global_id(0)];
    for (int i = 0; i < turns; i++) x ^= x << 13, x ^= x >> 17, x ^= x << 5;
    out[get_global_id(0)] = x >> 8;
}

// The inner dimension has 16 * turns elements, which repeat after 1,024.
KERNEL long_product(GLOBAL const float *data, GLOBAL float *c, int turns) {
    LOCAL float left[16][16], right[16][16];
    int tx = get_local_id(0), ty = get_local_id(1), x = get_global_id(0), y = get_global_id(1);
    int n = get_global_size(0);
    GLOBAL const float *a = data, *b = data + n * 1024;
    float sum = 0;
    for (int turn = 0; turn < turns; turn++) {
        int start = turn % 64 * 16;
        left[ty][tx] = a[y * 1024 + start + tx] - 4.5f;
        right[ty][tx] = b[(start + ty) * n + x];
        BARRIER;
        for (int k = 0; k < 16; k++) sum += left[ty][k] * right[k][tx];
        BARRIER;
    }
    c[y * n + x] = sum;
}

KERNEL mandelbrot(GLOBAL const float *data, GLOBAL float *out, int turns) {
    uint seed = get_global_id(0) * 2654435761u + 1, steps = 0;
    int most = 492 + (int)data[0];
    for (int sample = 0; sample < turns; sample++) {
        seed = seed * 1664525 + 1013904223;
        float a = (seed >> 16) / 21845.f - 2, b = (seed & 65535) / 32768.f - 1, x = 0, y = 0;
        for (int i = 0; i < most && x * x + y * y < 4; i++, steps++) {
            float next = x * x - y * y + a;
            y = 2 * x * y + b, x = next;
        }
    }
    out[get_global_id(0)] = steps;
}
