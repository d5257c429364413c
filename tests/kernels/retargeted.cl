// Memory, control flow and group features. Each kernel reads 1,024 random ints, runs in two groups
// of 40 x 2 work-items, whose last sub-group is short, and writes up to 64 longs for each.

#define WARPS __attribute__((intel_reqd_sub_group_size(32)))
#define BEGIN                                                                  \
    size_t id = get_global_linear_id(), item = get_local_linear_id();          \
    int x = in[id], y = in[id + 200];                                          \
    global long* shared = out + 160 * 64;                                      \
    out += id * 64

typedef struct { char tag; float3 at; short pair[3]; long big; } Record;
typedef struct __attribute__((packed)) { char a; int b; long c; short d; } Packed;
typedef union { float f; int i; uchar4 bytes; ushort halves[2]; } Pun;
typedef struct { constant int* row; int weight; } Link;

constant int primes[] = {2, 3, 5, 7, 11, 13, 17, 19};
constant Record records[2] = {{1, (float3)(2, 3, 4), {5, 6, 7}, -8}, {9, 1.5f, {0}, 1L << 40}};
constant Link links[] = {{primes + 5, 10}, {primes, -1}};
global int tally[160] = {3, 1, 4};

__attribute__((noinline)) Record bumped(Record r, int by) {
    r.pair[by & 1] += 1, r.big += by, r.at.y *= 2;
    return r;
}
__attribute__((noinline)) int first(const int* anywhere) { return *anywhere; }
__attribute__((noinline)) size_t my_group(void) { return get_group_id(0) + 10 * get_num_groups(0); }
__attribute__((noinline)) int overwrite(global int* i, global float* f) { *i = 1, *f = 2; return *i; }

kernel void memory(global int* in, global long* out) {
    BEGIN;
    Record r = records[x & 1], s = bumped(r, y);
    *out++ = r.pair[0] + 100 * s.pair[0] + 10000 * s.pair[1];
    *out++ = s.big + r.big + (long)s.at.y + s.tag;
    global Packed* packed = (global Packed*)in + id;
    *out++ = packed->c ^ packed->b ^ packed->d;
    *(global Packed*)((global char*)out + 1) = *packed, out += 2;
    ((global Packed*)out)->c = (long)x * y, out += 2;
    Pun pun = {.i = x};
    pun.bytes.y = 7, pun.halves[1] &= 0x3fff;
    *out++ = as_int(pun.f);
    *out = overwrite((global int*)out, (global float*)out), ++out;
    *out++ = links[x & 1].row[y & 1] * links[y & 1].weight + primes[x & 7];
    *out++ = tally[id] += x & 15;
    int zeros[100] = {0}, some[5] = {4, 3, 2, 1};
    zeros[x & 63] = y;
    __builtin_memcpy(zeros + 70, some, 4 * (y & 3) + 1);
    __builtin_memset(zeros + 80, x, y & 15);
    *out++ = (long)zeros[y & 63] + zeros[70 + (x & 3)] + zeros[80 + (x & 3)];
    local int near[80];
    near[item] = y;
    barrier(CLK_LOCAL_MEM_FENCE);
    const int* table[] = {in + id, near + 79 - item, &x, some + 1};
    *out++ = first(table[y & 3]);
    *out++ = (in + (x & 255)) - (in + (y & 255)) + my_group();
    *out++ = *(global int*)((ulong)in + 4 * (x & 255)) ^ (in + 300)[-(y & 255)];
    vstore3(vload3(id, in).zxy, 1, (global int*)out), out += 3;
    float4 f = convert_float4((int4)(x, y, x >> 9, y >> 20)) / 65536;
    vstore_half4_rtp(f, 0, (global half*)out++);
    vstorea_half3(f.xyz, 0, (global half*)out);
    *out = as_int(vload_half(1, (global half*)out)), ++out;
    *out++ = as_long(as_short4((int2)(x, y)).wzyx);
    *out++ = as_long(convert_uchar8_sat(((global short8*)in)[id]));
}

kernel void control(global int* in, global long* out) {
    BEGIN;
    uint a = x, b = y;
    for (int i = 0; i < (x & 15); ++i) {
        uint t = a;
        a = b, b = t;
        if (i == (y & 31)) break;
        if (i & 1) continue;
        for (int j = 0; j < i; ++j) *out += a * j;
    }
    *++out = upsample(a, b);
    switch ((long)(x % 4) << 33) {
        case -(1L << 33): *++out = 1;
        case 1L << 34: *++out = y; break;
        case 0: return;
        default: *++out = 3;
    }
    switch ((char)(y | 0xf8)) { case -1: *++out = x; break; case -3: out[3] = 4; break; case -8: return; }
    if (x & 16) goto inside;
    do { a += 3; inside: a >>= 1; } while (a > 100);
    *++out = a;
}

kernel void atomics(global int* in, global long* out) {
    BEGIN;
    global int* ints = (global int*)shared;
    atomic_add(ints, x), atomic_sub(ints + 1, x), atomic_inc(ints + 2), atomic_dec(ints + 3);
    atomic_min(ints + 4, x), atomic_max(ints + 5, x), atomic_max((global uint*)ints + 6, x);
    atomic_or(ints + 7, x & y & 0x1111), atomic_xor(ints + 8, x);
    for (int old = 0, seen; (seen = atomic_cmpxchg(ints + 9, old, old + (y & 255))) != old;) old = seen;
    atom_add(shared + 8, x), atom_min(shared + 9, (long)x * y), atom_max((global ulong*)shared + 10, x);
    global atomic_float* floats = (global atomic_float*)(shared + 12);
    atomic_fetch_add(floats, (float)(x & 255)), atomic_fetch_min(floats + 1, (float)x);
    atomic_fetch_max_explicit(floats + 2, (float)x, memory_order_acq_rel, memory_scope_device);
    atomic_fetch_add((global atomic_double*)shared + 15, (double)x);
    global atomic_int* own = (global atomic_int*)out++;
    atomic_store_explicit(own, x, memory_order_release);
    *out++ = atomic_fetch_and(own, y);
    *out++ = atomic_exchange(own, 5) ^ atomic_load(own);
    int expected = 4 + (x & 1);
    *out++ = atomic_compare_exchange_strong(own, &expected, 9) + 10 * expected;
    global atomic_flag* flag = (global atomic_flag*)out++;
    *out = atomic_flag_test_and_set(flag), *out += 2 * atomic_flag_test_and_set(flag), ++out;
    if (x & 1) atomic_flag_clear(flag);
    *out = atomic_flag_test_and_set(flag), atomic_flag_clear(flag), ++out;
    local uint count;
    if (item == 0) count = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    atomic_add(&count, y);
    mem_fence(CLK_GLOBAL_MEM_FENCE);
    work_group_barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE, memory_scope_device);
    *out++ = *(volatile local uint*)&count;
}

#define COLLECTIVES(group, v)                                                                   \
    *out++ = group##_reduce_add(v), *out++ = group##_reduce_min(v), *out++ = group##_reduce_max(v), \
    *out++ = group##_scan_inclusive_add(v), *out++ = group##_scan_exclusive_add(v),             \
    *out++ = group##_scan_inclusive_max(v)

kernel void work_groups(global int* in, global long* out) {
    BEGIN;
    COLLECTIVES(work_group, x >> 8), COLLECTIVES(work_group, (ulong)y);
    COLLECTIVES(work_group, (float)(x >> 20));
    *out++ = work_group_scan_exclusive_min(x), *out++ = work_group_scan_exclusive_max((uint)x);
    *out++ = work_group_all(x != in[3]) + 2 * work_group_any(x == in[50]);
    *out++ = work_group_broadcast((long)x * y, 37, 1);
    local int2 tile[100];
    event_t events[2];
    events[0] = async_work_group_copy(tile, (global int2*)in, 90, 0);
    events[1] = async_work_group_strided_copy(tile + 90, (global int2*)in, 10, 7, 0);
    wait_group_events(2, events);
    *out++ = as_long(tile[99 - item]);
    events[0] = async_work_group_strided_copy((global int2*)shared + get_group_id(0), tile, 30, 2, 0);
    wait_group_events(1, events);
}

// From here on the groups are 80 x 1, since devices may differ in how they cut a plane into warps.

WARPS kernel void sub_groups(global int* in, global long* out) {
    BEGIN;
    uint lane = get_sub_group_local_id(), size = get_sub_group_size();
    *out++ = lane + 100 * size + 10000 * get_sub_group_id();
    *out++ = get_num_sub_groups() + 100 * get_max_sub_group_size();
    COLLECTIVES(sub_group, x >> 8), COLLECTIVES(sub_group, (double)y);
    *out++ = sub_group_all(x != in[3]) + 2 * sub_group_any(x == in[50]);
    *out++ = sub_group_broadcast(x, 5);
    *out++ = sub_group_shuffle((long)x * y, y & 15), *out++ = sub_group_shuffle_xor((char)x, 3);
    int up = sub_group_shuffle_up(x, 2), down = sub_group_shuffle_down(x, 3);
    *out++ = lane >= 2 ? up : 0, *out++ = lane + 3 < size ? down : 0;
    *out++ = sub_group_clustered_reduce_add(x >> 8, 4);
    uint4 votes = sub_group_ballot(x & 1);
    *out++ = votes.x, *out++ = sub_group_ballot_bit_count(votes);
    *out++ = sub_group_ballot_exclusive_scan(votes), *out++ = sub_group_ballot_inclusive_scan(votes);
    *out++ = sub_group_ballot_find_lsb(votes) + 100 * sub_group_ballot_find_msb(votes);
    *out++ = !!sub_group_inverse_ballot(votes) + 2 * !!sub_group_ballot_bit_extract(votes, 3);
    *out++ = get_sub_group_lt_mask().x, *out++ = get_sub_group_eq_mask().x;
    sub_group_barrier(CLK_LOCAL_MEM_FENCE);
    if (size < 32) return;
    *out++ = intel_sub_group_shuffle_down(x, y, 7), *out++ = intel_sub_group_shuffle_up(x, y, 7);
    *out++ = as_long(intel_sub_group_block_read2((global uint*)in));
}

__attribute__((noinline)) uint who_is_here(int x) { return x & 64 ? 0 : sub_group_ballot(1).x; }

WARPS kernel void divergence(global int* in, global long* out) {
    BEGIN;
    if (x & 1) {
        out[0] = sub_group_non_uniform_reduce_add(y >> 8);
        if (x & 2) out[1] = sub_group_non_uniform_scan_exclusive_max(y);
        out[2] = who_is_here(y);
    } else {
        out[3] = sub_group_broadcast_first(y), out[4] = sub_group_elect();
        out[5] = sub_group_non_uniform_scan_inclusive_xor(y);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int i = 0; i < (y & 7); ++i)
        if (x >> i & 4) out[8 + i] = sub_group_ballot(1).x;
    out[6] = sub_group_ballot(1).x;
    if (x & 256 && in[y & 255] & 1) return;
    out[7] = sub_group_ballot(1).x;
}
