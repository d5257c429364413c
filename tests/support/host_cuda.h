// Enough of CUDA to run translated kernels on the host. Each thread of a block is a fibre that runs
// until it has to wait, so lanes are as far out of step as a GPU may ever let them be.

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

#include <functional>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __shared__
#define __align__(n) __attribute__((aligned(n)))
#define __launch_bounds__(n)
#define __trap __builtin_trap

using Bits = unsigned long long;
struct Dim { unsigned x, y, z; };
static Dim threadIdx, blockIdx, blockDim, gridDim;

static void __assertfail(const char* text, const char* file, unsigned line, const char* function, int) {
    fprintf(stderr, "%s:%u: %s: block: [0,0,0], thread: [0,0,0] Assertion `%s` failed.\n", file, line, function, text);
}

namespace kernq {
__align__(128) unsigned char dynamic_local[1 << 16];
static float from_half(unsigned short x) { return __builtin_bit_cast(_Float16, x); }
template <class T> unsigned short to_half(T x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }
static Bits global_id(unsigned group, unsigned size, Bits local) { return Bits(group) * size + local; }
static Bits global_offset_x() { return 0; }
static auto global_offset_y = global_offset_x, global_offset_z = global_offset_x;
}

enum State { READY, DONE, BARRIER, SHUFFLE, BALLOT };
struct Fibre {
    ucontext_t context;
    State state;
    unsigned mask, from;
    Bits given, result;
    char stack[1 << 17];
};
static Fibre fibres[1024], *running;
static ucontext_t scheduler;
static std::function<void()> kernel;

static Bits wait(State state, unsigned mask, Bits given, unsigned from = 0) {
    running->state = state, running->mask = mask, running->given = given, running->from = from;
    swapcontext(&running->context, &scheduler);
    return running->result;
}

// Wakes those who wait with this fibre, if they have all come.
static void release(unsigned index, unsigned count) {
    Fibre &one = fibres[index], *warp = fibres + index / 32 * 32;
    std::vector<Fibre*> party;
    Bits votes = 0;
    for (Fibre* other = fibres; other < fibres + count; ++other) {
        bool is_named = other >= warp && other < warp + 32 && one.mask >> (other - warp) & 1;
        if (other->state == DONE || !(one.state == BARRIER || is_named)) continue;
        if (other->state != one.state || other->mask != one.mask) return;
        party.push_back(other);
        if (other->given) votes += one.state == BARRIER ? 1 : 1u << (other - warp);
    }
    for (Fibre* each : party) {
        bool is_there = each->mask >> each->from & 1;
        each->result = each->state != SHUFFLE ? votes : is_there ? warp[each->from].given : 0xBAD;
        each->state = READY;
    }
}

static bool run_block() {
    unsigned count = blockDim.x * blockDim.y * blockDim.z, left = count;
    for (Fibre* each = fibres; each < fibres + count; ++each) {
        getcontext(&each->context);
        each->context.uc_stack = {each->stack, 0, sizeof each->stack};
        makecontext(&each->context, [] { kernel(), wait(DONE, 0, 0); }, 0);
        each->state = READY;
    }
    for (bool moved = true; std::exchange(moved, false);) {
        for (unsigned i = 0; i < count; ++i) {
            if (fibres[i].state > DONE) release(i, count);
            if (fibres[i].state != READY) continue;
            threadIdx = {i % blockDim.x, i / blockDim.x % blockDim.y, i / blockDim.x / blockDim.y};
            swapcontext(&scheduler, &(running = fibres + i)->context);
            left -= running->state == DONE, moved = true;
        }
    }
    return left == 0;
}

template <class T> T argument(void* bytes) { T x; memcpy(&x, bytes, sizeof x); return x; }
template <class... T, size_t... I> void call(void (*f)(T...), void** all, std::index_sequence<I...>) {
    f(argument<T>(all[I])...);
}

// Returns false on a deadlock.
template <class... T> bool launch(void (*entry)(T...), Dim* sizes, void** arguments) {
    kernel = [=] { call(entry, arguments, std::index_sequence_for<T...>()); };
    gridDim = sizes[0], blockDim = sizes[1];
    for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)
        for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
            for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x)
                if (!run_block()) return false;
    return fflush(stdout) == 0;
}

#define __syncthreads() wait(BARRIER, 0, 0)
#define __syncthreads_or(x) bool(wait(BARRIER, 0, x))
#define __syncthreads_and(x) !__syncthreads_or(!(x))
#define __ballot_sync(mask, x) unsigned(wait(BALLOT, mask, x))
#define __syncwarp(mask) __ballot_sync(mask, 0)
#define __any_sync(mask, x) bool(__ballot_sync(mask, x))
#define __all_sync(mask, x) !__any_sync(mask, !(x))
#define __shfl_sync(mask, x, from) wait(SHUFFLE, mask, x, from)
#define __threadfence() void()
#define __threadfence_block() void()

static bool within(void* at, void* start, Bits size) { return Bits((char*)at - (char*)start) < size; }
#define __isLocal(at) within(at, fibres, sizeof fibres)
#define __isShared(at) within(at, kernq::dynamic_local, sizeof kernq::dynamic_local)
#define __isGlobal(at) !(__isLocal(at) || __isShared(at))

#define ATOMIC(name, next) \
    template <class T> T atomic##name(T* at, T x) { T old = *at; *at = next; return old; }
ATOMIC(Add, old + x) ATOMIC(Exch, x) ATOMIC(Min, std::min(old, x)) ATOMIC(Max, std::max(old, x))
ATOMIC(And, old & x) ATOMIC(Or, old | x) ATOMIC(Xor, old ^ x)
template <class T> T atomicCAS(T* at, T old, T x) { return atomicExch(at, *at == old ? x : *at); }

#define __popc __builtin_popcount
#define __popcll __builtin_popcountll
#define __clz(x) ((x) ? __builtin_clz(x) : 32)
#define __clzll(x) ((x) ? __builtin_clzll(x) : 64)
#define __brev(x) unsigned(__brevll(x) >> 32)
#define __mul64hi(a, b) (__int128(a) * (b) >> 64)
#define __umul64hi(a, b) ((unsigned __int128)(a) * (b) >> 64)
#define __fmul_rn(a, b) ((a) * (b))
#define __dmul_rn __fmul_rn
#define __fdividef(a, b) ((a) / (b))
#define __sinf sinf
#define __expf expf
#define __logf logf
#define __powf powf
static Bits __brevll(Bits x) { Bits y = 0; for (int i = 64; i--; x >>= 1) y = y << 1 | (x & 1); return y; }
// Like CUDA's, it overflows where the result is the largest number.
template <class T> T rough_hypot(T x, T y) { T h = hypot(x, y); return isinf(nextafter(h, T(INFINITY))) ? INFINITY : h; }
#define hypot rough_hypot
template <class T> T rsqrt(T x) { return 1 / sqrtl(x); }
template <class T> T sinpi(T x) { return x == floor(x) ? 0 * x : sinl(M_PIl * remainderl(x, 2)); }
template <class T> T cospi(T x) { return sinl(M_PIl * (0.5L - fabsl(remainderl(x, 2)))); }
