"""Random kernels with all that makes pausing hard, in OpenCL C or in CUDA C++.

Each is `k(out, data, tally, n)` over one dimension, in groups of `GROUP`. `out` has a uint for each
work-item, and `inputs` makes the rest. No result depends on the order in which work-items run, or
on the size of a sub-group.
"""

import random

import numpy as np

from tests.support import portable

GROUP = 64
DATA, TALLY = 256, 8  # uints
N = 3  # the kernel's `n`, on which the lengths of its loops depend

_PRELUDES = {
    "opencl": """
#define SUB_GROUP_SUM(v) sub_group_reduce_add(v)
#define SUB_GROUP_SIZE get_sub_group_size()
#define LANE get_sub_group_local_id()
#define GROUP_ANY(v) (uint)(work_group_any(v) != 0)
#define LOCAL_POINTER local
""",
    "cuda": """
__device__ inline uint SUB_GROUP_SUM(uint v) {
    for (int d = 16; d; d /= 2) v += __shfl_xor_sync(~0u, v, d);
    return v;
}
#define SUB_GROUP_SIZE 32u
#define LANE (threadIdx.x % 32)
#define GROUP_ANY(v) (uint)(__syncthreads_or(v) != 0)
#define LOCAL_POINTER
""",
}
_STATE = "uint x = gid * 2654435761u + 1, y = data[gid % 256]; float f = 1; ulong w = gid;"


def inputs(seed, groups):
    """Return `out`, `data` and `tally` as they are before the launch."""
    data = np.random.default_rng(seed).integers(0, 1 << 32, DATA, dtype=np.uint32)
    return np.zeros(groups * GROUP, np.uint32), data, np.zeros(TALLY, np.uint32)


def source(seed, language="opencl"):
    """The same seed gives the same kernel in both languages."""
    return portable.text(language, _PRELUDES[language] + _Generator(seed).program())


class _Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.groups = self.random.random() < 0.7
        self.sub_groups = self.groups and self.random.random() < 0.4
        self.helpers = []
        self.names = 0

    def program(self):
        scope = _Scope(together=self.groups)
        body = self.block(scope) + self.loop(scope) + self.block(scope)
        tiles = f"""
    LOCAL uint tile[{GROUP}], spare[{GROUP}];
    LOCAL_POINTER uint *near = tile, *far = spare;
    uint lid = get_local_id(0), group = get_group_id(0);
    tile[lid] = gid, spare[lid] = ~gid;
    BARRIER;"""
        return f"""{"".join(self.helpers)}
KERNEL k(GLOBAL uint *out, GLOBAL const uint *data, GLOBAL uint *tally, int n) {{
    uint gid = get_global_id(0);{tiles if self.groups else ""}
    {_STATE}
    uint own[8];
    for (int i = 0; i < 8; i++) own[i] = gid + i;
    {body}
    for (int i = 0; i < 8; i++) x = x * 31 + own[i];
    out[gid] += x ^ y ^ (uint)(f * 4096) ^ (uint)(w >> 20){" ^ near[lid]" if self.groups else ""};
}}
"""

    def name(self, letter):
        self.names += 1
        return f"{letter}{self.names}"

    def block(self, scope):
        kinds = [self.arithmetic] * 2
        if scope.depth < 3 and self.names < 10:
            kinds += [self.loop] * 3 + [self.branch, self.call]
        if scope.together:
            kinds += [self.exchange] * 2
        if scope.exits:
            kinds += [self.leave]
        count = self.random.randint(1, 3)
        return "".join(self.random.choice(kinds)(scope) for _ in range(count))

    def arithmetic(self, scope):
        i = self.random.choice(scope.counters)
        return self.random.choice(
            [
                f"x = (x ^ x >> 7) * 2654435761u + {i};\n",
                f"y += data[({i} + gid) % 256] ^ x;\n",
                f"x += data[{i} % 256] * y;\n",
                "f = f * 0.5f + (x & 15);\n",
                f"w = w * 6364136223846793005ul + y + {i};\n",
                f"own[x % 8] += y + {i}; y ^= own[y % 8];\n",
                f"atomic_add(tally + {i} % 8, x);\n",
            ]
        )

    def exchange(self, scope):
        """Something that the whole group does together."""
        step = self.random.randrange(1, GROUP)
        choices = [
            f"near[lid] += x; BARRIER; y += near[(lid + {step}) % {GROUP}]; BARRIER;\n",
            f"far[lid] = near[(lid + {step}) % {GROUP}] + x; BARRIER;"
            " { LOCAL_POINTER uint *was = near; near = far; far = was; }\n",
            "x += GROUP_ANY(y % 64 == 0);\n",
        ]
        if self.sub_groups:
            choices += [
                "{ uint sum = SUB_GROUP_SUM(x); if (LANE == 0) atomic_add(tally, sum); }"
                " y += SUB_GROUP_SUM(1u) == SUB_GROUP_SIZE;\n"
            ] * 2
        return self.random.choice(choices)

    def condition(self, scope, uniform):
        i = self.random.choice(scope.counters)
        if uniform:
            return self.random.choice([f"({i} + n) % 3 == 0", f"data[{i} % 256] % 2", "n > 2"])
        return self.random.choice(["x % 3 == 0", "gid % 5 < 3", f"(y + {i}) % 4 == 1"])

    def branch(self, scope):
        uniform = self.random.random() < 0.5
        inner = scope.inside(uniform, exits=scope.exits)
        otherwise = f"else {{\n{self.block(inner)}}}" if self.random.random() < 0.4 else ""
        return f"if ({self.condition(scope, uniform)}) {{\n{self.block(inner)}}} {otherwise}\n"

    def leave(self, scope):
        return f"if ({self.condition(scope, scope.together)}) {self.random.choice(scope.exits)};\n"

    def loop(self, scope):
        i, uniform = self.name("i"), self.random.random() < 0.55
        exits = ["break", "continue"]
        if scope.in_helper:
            exits.append(f"return x + {i}" if uniform else "return x + y")
        elif not self.groups:
            exits.append("{ out[gid] = x; return; }")
        if uniform:
            bounds = ["n", "n + 2", "3", "data[7] % 4 + 1"]
            bounds += ["n + group % 3"] if scope.together else []
            head = f"for (uint {i} = 0; {i} < {self.random.choice(bounds)}; {i}++)"
            return f"{head} {{\n{self.block(scope.inside(True, i, exits))}}}\n"
        body = self.block(scope.inside(False, exits=exits))
        return self.random.choice(
            [
                f"for (uint {i} = x % 7; {i}; {i}--) {{ y += {i};\n{body}}}\n",
                f"for (int {i} = gid % 16; {i} < 9 * n; {i} += 8) {{ x += data[{i}];\n{body}}}\n",
                f"{{ uint {i} = 0; do {{\n{body}}} while (++{i} < 2 * n && x % 4); y += {i}; }}\n",
                f"for (GLOBAL const uint *{i} = data + gid % 4; {i} < data + 2 * n; {i}++)"
                f" {{ x += *{i};\n{body}}}\n",
                f"for (uint *{i} = own + y % 4; {i} < own + 2 * n; {i}++)"
                f" {{ *{i} += x;\n{body}}}\n",
            ]
        )

    def call(self, scope):
        name = self.name("h")
        body = self.loop(_Scope(together=False, depth=max(scope.depth, 1), in_helper=True))
        self.helpers.append(f"""
HELPER uint {name}(uint seed, uint *own, GLOBAL const uint *data, GLOBAL uint *tally, int n) {{
    uint gid = get_global_id(0);
    {_STATE}
    x ^= seed;
    {body}
    return x ^ y ^ (uint)(f * 4096) ^ (uint)(w >> 20);
}}
""")
        return f"x += {name}(y, own, data, tally, n);\n"


class _Scope:
    """`together` says that the whole group comes here, and `counters` are the same in all of it."""

    def __init__(self, together, depth=0, counters=("1",), exits=(), in_helper=False):
        self.together, self.depth, self.in_helper = together, depth, in_helper
        self.counters, self.exits = counters, exits

    def inside(self, uniform, counter=None, exits=()):
        # A few work-items must not leave a loop in which the group does something together.
        if self.together and not uniform and exits is self.exits:
            exits = ()
        counters = (*self.counters, counter) if counter else self.counters
        return _Scope(self.together and uniform, self.depth + 1, counters, exits, self.in_helper)


_MIX = "x = x * 3 + i % 7 + (i >> 9);"
UNIFORM_COUNTERS = [
    f'_Pragma("unroll 1") {loop}'
    for loop in (
        f"for (int i = 0; i < n; i++) {_MIX}",
        f"for (int i = -n; i <= n; i += 3) {_MIX}",
        f"for (unsigned i = ~0u - n; i < ~0u; i++) {_MIX}",
        f"for (int i = 7; i < n * 999983; i += 65521) {_MIX}",
        f"for (int i = blockIdx.x; i < 400 * n; i += gridDim.x) {_MIX}",
        f"for (int i = 0; i < n; i++) {{ if (x % 61 == 60) break; {_MIX} }}",
        f"for (int i = 0; i < n; i++) {{ if (t % 3 == 0) return; if (x & 1) q[t] = i; {_MIX} }}",
    )
]
"""Loops in CUDA C++ whose counter is the same in all of a warp's lanes."""
