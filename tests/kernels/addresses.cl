#define KERNEL kernel void
#define HELPER __attribute__((noinline))
#define GLOBAL global
#define LOCAL local
#define CONSTANT constant
#define VARIABLE global
#define ID(axis) get_global_id(axis)
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE)
#define ATOMIC_ADD atomic_add
#define COPY __builtin_memcpy
#include "addresses.h"

kernel void loose_vectors(global const float *in, global float *out) {
    size_t i = get_global_id(0);
    vstore3(vload3(i, in + 1) + vload8(0, in + 3 * i).s567, i, out + 2);
}

typedef struct __attribute__((packed)) { char c; short s; int i; float f; double d; } Packed;

// The loop makes it worth vectorising, which takes a CPU's driver down other paths.
kernel void busy(global Packed *items, global float *triples, int rounds) {
    size_t i = get_global_id(0);
    float x = 0;
    for (int k = 0; k < rounds; k++) x = ceil(fabs(cos(sin(exp(sqrt(x))))));
    global Packed *item = items + i;
    item->c += x, item->s += x, item->i += x, item->f += x, item->d += x;
    vstore3(vload3(i, triples) + x, i, triples);
}

kernel void halves(global const half *in, global half *out, global half *padded) {
    size_t i = get_global_id(0);
    vstore_half4_rte(vload_half4(i, in + 1) + vload_half(i, in), i, out + 3);
    vstorea_half3(vloada_half3(i, in), i, padded);
}

kernel void second_results(constant float *in, global float *cosines, global int *exponents) {
    size_t i = get_global_id(0);
    prefetch(cosines + 100000, 4);
    float sine = sincos(in[i], cosines + i);
    cosines[i] += sine + frexp(in[i], exponents + i);
}

kernel void staged(global const int2 *in, global int2 *out) {
    local int2 stage[50];
    size_t first = 100 * get_group_id(0);
    event_t event = async_work_group_strided_copy(stage, in + first, 50, 2, 0);
    wait_group_events(1, &event);
    event = async_work_group_copy(out + first / 2, stage, 50, 0);
    wait_group_events(1, &event);
}

kernel void sub_group_sizes(global uint *out) { out[get_global_id(0)] = get_sub_group_size(); }
