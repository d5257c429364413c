"""Kernels that are written once, and compiled as OpenCL C on SYCL and as CUDA C++ on CUDA."""

import math
import uuid
from collections import defaultdict

import numpy as np

_PRELUDES = {
    "opencl": """
#define KERNEL kernel void
#define GLOBAL global
#define LOCAL local
#define HELPER
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE)
""",
    "cuda": """
#define KERNEL extern "C" __global__ void
#define GLOBAL
#define LOCAL __shared__
#define HELPER __device__
#define BARRIER __syncthreads()
#define atomic_add atomicAdd
#define AXIS(v, d) size_t(d == 0 ? v.x : d == 1 ? v.y : v.z)
#define get_local_id(d) AXIS(threadIdx, d)
#define get_local_size(d) AXIS(blockDim, d)
#define get_group_id(d) AXIS(blockIdx, d)
#define get_num_groups(d) AXIS(gridDim, d)
#define get_global_id(d) (get_group_id(d) * get_local_size(d) + get_local_id(d))
#define get_global_size(d) (get_num_groups(d) * get_local_size(d))
typedef unsigned char uchar;
typedef unsigned int uint;
typedef unsigned long ulong;
""",
}

COMMON = """
KERNEL saxpy(float a, GLOBAL const float *x, GLOBAL float *y) {
    size_t i = get_global_id(0);
    y[i] += a * x[i];
}

KERNEL copy(GLOBAL const int *from, GLOBAL int *to) {
    to[get_global_id(0)] = from[get_global_id(0)];
}

KERNEL add(GLOBAL int *data, int amount) { data[get_global_id(0)] += amount; }

// Work-items from `first` on take `rounds` steps of a generator. See `churned`.
KERNEL churn(GLOBAL uint *state, uint rounds, uint first) {
    size_t i = get_global_id(0);
    uint x = state[i];
    for (uint round = 0; round < (i >= first ? rounds : 0); round++) {
        x ^= x << 13;
        x ^= x >> 17;
        x ^= x << 5;
    }
    state[i] = x + 1;
}

KERNEL endure(GLOBAL uint *out) {
    uint x = get_global_id(0) | 1;
    for (uint round = 0; round < 50000; round++) x = (x ^ x >> 7) * 2654435761u;
    if (x == 0) out[0] = 1;
}

KERNEL hang(GLOBAL volatile int *flag) { while (flag[0] == 0) {} }

KERNEL crash(ulong address) { *(GLOBAL volatile int *)address = 1; }
"""

_paces = defaultdict(list)  # of `churn`, in rounds a second, by device and number of work-items


def language_of(gpu):
    return "cuda" if gpu.devices()[0].id.startswith("cuda") else "opencl"


def text(language, source=COMMON):
    return _PRELUDES[language] + source


def compile(gpu, source=COMMON, **options):
    language = language_of(gpu)
    return gpu.compile(text(language, source), language=language, **options)


def fresh(source):
    return f"{source}\n// {uuid.uuid4()}"


def blow_up(levels=9):
    """Each macro repeats the one before ten times."""
    macros = "".join(f"#define M{n + 1} {f'M{n} ' * 10}\n" for n in range(levels))
    return fresh(f"#define M0 out[0] += 1;\n{macros}KERNEL big(GLOBAL int *out) {{ M{levels} }}")


def churned(state, rounds):
    """What `churn` makes of these. A step is linear over GF(2), so it can be squared."""

    def apply(columns, x):
        return np.bitwise_xor.reduce([(x >> bit & 1) * columns[bit] for bit in range(32)])

    columns = np.uint32(1) << np.arange(32, dtype=np.uint32)
    columns ^= columns << 13
    columns ^= columns >> 17
    columns ^= columns << 5
    while rounds:
        if rounds & 1:
            state = apply(columns, state)
        columns, rounds = apply(columns, columns), rounds >> 1
    return state + 1


def outlast(seconds, run):
    """Call `run` with ever more work, until it takes that long. Return the last work and report."""
    work = 64
    while (took := (report := run(work)).device_seconds) < seconds:
        work = int(work * min(1.2 * seconds / took, 4 if took < 0.05 else math.inf))
    return work, report


def rounds_for(churn, items, seconds):
    """How many rounds keep this many work-items busy for about that long, or longer.

    A busy moment makes the device look slow, so this goes by the best pace that it has seen.
    """
    state, sizes = np.ones(items, np.uint32), {"global_size": items, "local_size": 64}

    def run(rounds):
        return churn.run(state, rounds, 0, **sizes)

    rounds, report = outlast(0.1, run)
    paces = _paces[report.device, items]
    paces.append(rounds / report.device_seconds)
    while len(paces) < 4:
        paces.append(rounds / run(rounds).device_seconds)
    return int(max(paces) * seconds) + 1


def long_job(gpu, **options):
    """Submit a job that would take hours, in groups of about a millisecond."""
    out = np.zeros(1, np.uint32)
    return compile(gpu)["endure"].submit(out, global_size=1 << 36, local_size=64, **options)


def wait_for(job, kind):
    """Return the job's first event of this kind."""
    for event in job.events():
        if event.kind == kind:
            return event
    raise AssertionError(f"the job ended without {kind}: {event}")
