// Ways of reaching memory, in the C that OpenCL and CUDA share. See addresses.cl and addresses.cu.

KERNEL gather(GLOBAL const double *values, GLOBAL const int *from, GLOBAL double *out) {
    out[ID(0)] += values[from[ID(0)]];
}

KERNEL scatter(GLOBAL short *out, GLOBAL const long *to) { out[to[ID(0)]] = 7; }

KERNEL count(GLOBAL const int *values, GLOBAL int *bins) { ATOMIC_ADD(bins + values[ID(0)], 1); }

typedef struct { float mass[9]; short kind; char name[5]; } Body;  // 44 bytes

KERNEL reverse_bodies(GLOBAL const Body *in, GLOBAL Body *out, int last) {
    Body body = in[last - ID(0)];
    body.mass[body.kind] += 1;
    out[ID(0)] = body;
}

KERNEL move_bytes(GLOBAL char *to, GLOBAL const char *from, int size) {
    COPY(to + ID(0) * size, from + 3 + ID(0) * size, size);
}

KERNEL clear_rows(GLOBAL int *rows, int width, char byte) {
    GLOBAL char *row = (GLOBAL char *)(rows + ID(0) * width);
    for (long i = 0; i < 4 * (width - 1); i++) row[i] = byte;
}

KERNEL vectors(GLOBAL const float4 *in, GLOBAL float4 *out) {
    float4 v = in[ID(0)];
    v.x += v.w;
    out[ID(0)] = v;
}

HELPER int sum_of(const int *first, const int *end) {
    int sum = 0;
    while (first != end) sum += *first++;
    return sum;
}

VARIABLE int primes[4] = {2, 3, 5, 7};
CONSTANT int squares[4] = {0, 1, 4, 9};

KERNEL every_space(GLOBAL int *values, GLOBAL int *out) {
    LOCAL int shared[32];
    int i = ID(0), own[3] = {i, values[i], 1};
    shared[i % 32] = 2 * values[i];
    BARRIER;
    out[i] = sum_of(own, own + 1 + i % 3) + sum_of(shared, shared + 32) + squares[i % 4] +
             sum_of(primes, primes + i % 5) + sum_of(values, values + i);
}

KERNEL peek(GLOBAL int *values, GLOBAL int *out) {
    int own[2] = {5, (int)ID(0)};
    out[ID(0)] = sum_of(own, own + 2) + sum_of(values + ID(0), values + ID(0) + 1);
}

KERNEL integers(GLOBAL char *bytes, GLOBAL long *out) {
    GLOBAL char *mine = bytes + ID(0);
    unsigned long address = (unsigned long)mine;
    GLOBAL char *rounded = (GLOBAL char *)(address & ~15UL);
    out[ID(0)] = *rounded + 1000 * (address % 128) + 1000000 * (mine - bytes) + (mine - 9 < bytes);
}

KERNEL add_rows(GLOBAL int *GLOBAL *a, GLOBAL int *GLOBAL *b, GLOBAL int *GLOBAL *sums) {
    sums[ID(1)][ID(0)] = a[ID(1)][ID(0)] + b[ID(1)][ID(0)];
}

typedef struct { GLOBAL float *data; long step; } View;

KERNEL scale_view(View view) { view.data[ID(0) * view.step] *= 2; }

KERNEL stencil(GLOBAL const float *in, GLOBAL float *out, int width, int height) {
    long x = ID(0), y = ID(1), at = y * width + x;
    out[at] = in[at] + (y > 0 ? in[at - width] : 0) + (y < height - 1 ? in[at + width] : 0);
}

KERNEL mark(GLOBAL int *out, long x, long y, long z) {
    if (ID(0) == x && ID(1) == y && ID(2) == z) out[-3] = out[0];
}

KERNEL search(GLOBAL const int *values, GLOBAL long *out) {
    long i = ID(0);
    while (values[i] != 42) i++;
    out[ID(0)] = i;
}

KERNEL stride(GLOBAL const int *steps, GLOBAL float *out) {
    float x = 1;
    for (int i = 0, step = steps[ID(0)]; i < 100; i += step) x = x * 0.5f + i;
    out[ID(0)] = x;
}

KERNEL search_together(GLOBAL const int *values, GLOBAL long *out) {
    LOCAL int found;
    long i = 0;
    for (bool done = false; !done; i++) {
        if (ID(0) % 32 == 0) found = values[i] == 42;
        BARRIER;
        done = found;
        BARRIER;
    }
    out[ID(0)] = i;
}

KERNEL wait_for_flag(GLOBAL int *flag, GLOBAL const int *values) {
    if (ID(0) == 0) ATOMIC_ADD(flag, values[-1]);
    else while (ATOMIC_ADD(flag, 0) == 0) {}
}

KERNEL greet(GLOBAL const char *text, int at) {
    printf("%d %s, %5.2f %.3s %s|\n", at, text + at, 1.5f, text, "literal");
}
