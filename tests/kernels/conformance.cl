// What every language must get right on every device. See tests/support/conformance.py.

long pack(size_t x, size_t y, size_t z) { return x + 1000 * y + 1000000 * z; }

// A helper, which must see the whole launch's ids just as the kernel does.
void record_ids(global long *out) {
    size_t row = get_global_id(1) + get_global_size(1) * get_global_id(2);
    global long *mine = out + 5 * (get_global_id(0) + get_global_size(0) * row);
    mine[0] += pack(get_global_id(0), get_global_id(1), get_global_id(2));
    mine[1] += pack(get_group_id(0), get_group_id(1), get_group_id(2));
    mine[2] += pack(get_num_groups(0), get_num_groups(1), get_num_groups(2));
    mine[3] += pack(get_local_id(0), get_local_id(1), get_local_id(2));
    mine[4] += pack(get_global_size(0), get_global_size(1), get_global_size(2));
}

kernel void ids1(global long *out) { record_ids(out); }
kernel void ids2(global long *out) { record_ids(out); }
kernel void ids3(global long *out) { record_ids(out); }

kernel void reduce(global const int *values, global int *sums, local int *scratch) {
    size_t me = get_local_id(0);
    scratch[me] = values[get_global_id(0)];
    for (size_t step = get_local_size(0) / 2; step > 0; step /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (me < step) scratch[me] += scratch[me + step];
    }
    if (me == 0) sums[get_group_id(0)] += scratch[0];
}

// c = a b, in groups of 8 by 8, where a has `depth` columns.
kernel void matmul(global const float *a, global const float *b, global float *c, int depth,
                   local float *a_tile, local float *b_tile) {
    size_t column = get_global_id(0), row = get_global_id(1), width = get_global_size(0);
    size_t x = get_local_id(0), y = get_local_id(1);
    float sum = 0;
    for (int start = 0; start < depth; start += 8) {
        a_tile[8 * y + x] = a[row * depth + start + x];
        b_tile[8 * y + x] = b[(start + y) * width + column];
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int k = 0; k < 8; k++) sum += a_tile[8 * y + k] * b_tile[8 * k + x];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    c[row * width + column] = sum;
}

kernel void histogram(global const int *values, global int *bins) {
    atomic_add(&bins[values[get_global_id(0)]], 1);
}

typedef struct { float re, im; } Complex;

Complex polar(float radius, float angle) {
    return (Complex){radius * cos(angle), radius * sin(angle)};
}

Complex times(Complex a, Complex b) {
    return (Complex){a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

kernel void spiral(global const float *angles, global float *points, float radius) {
    size_t i = get_global_id(0);
    Complex z = times(polar(radius, angles[i]), polar(sqrt(angles[i]), 2 * angles[i]));
    points[2 * i] = z.re;
    points[2 * i + 1] = z.im;
}
