"""The kernels that the imitation can run. Each has its CUDA C++, and a twin in Python.

The C++ is really compiled, and gives the kernel its signature and traits. A twin may return the
seconds that its block takes.
"""

import re
import sys
from typing import NamedTuple

import numpy as np

from tests.support.fake_cuda.device import gpu, require

_DTYPES = {"int": "i4", "long": "i8", "float": "f4", "float3": "f4", "double": "f8", "char": "i1"}
_PRELUDE = "#define X (blockIdx.x * size_t(blockDim.x) + threadIdx.x)\n"

_twins = {}


class Twin(NamedTuple):
    text: str
    function: object
    parameters: list  # the type of each, and a star if it is a pointer

    @property
    def sizes(self):
        return [8 if star else np.dtype(_DTYPES[type]).itemsize for type, star in self.parameters]

    def arguments(self, values):
        return [
            _array(value, _DTYPES[type]) if star else np.frombuffer(value, _DTYPES[type])[0]
            for (type, star), value in zip(self.parameters, values, strict=True)
        ]


def _array(pointer, dtype):
    rest = gpu.memory.at(int.from_bytes(pointer, "little"))
    return rest[: rest.size - rest.size % np.dtype(dtype).itemsize].view(dtype)


def source():
    return _PRELUDE + "".join(f"__global__ {twin.text}\n" for twin in _twins.values())


def twin_of(symbol):
    (twin,) = [twin for name, twin in _twins.items() if symbol.startswith(f"_Z{len(name)}{name}")]
    return twin


def kernel(text):
    def register(function):
        parameters = re.findall(r"(\w+) (\*?)\w+[,)]", text.partition("{")[0])
        _twins[function.__name__] = Twin(text, function, parameters)

    return register


@kernel("void test(int *out) { out[X] = X; }")
def test(block, out):
    """A daemon tries its device with a kernel of this name."""
    out[block.x] = block.x


@kernel("void add(int *data, int amount) { data[X] += amount; }")
def add(block, data, amount):
    data[block.x] += amount


@kernel("void mix(long *state, long factor, char term) { state[X] = state[X] * factor + term; }")
def mix(block, state, factor, term):
    """What it leaves depends on the order of its launches."""
    state[block.x] = state[block.x] * factor + term


@kernel("""void count(int *runs, int width, int height) {
    int y = blockIdx.y * blockDim.y + threadIdx.y, z = blockIdx.z * blockDim.z + threadIdx.z;
    atomicAdd(&runs[(z * height + y) * width + X], 1);
}""")
def count(block, runs, width, height):
    x, y, z = block.ids
    runs[(z * height + y) * width + x] += 1


@kernel("""void toil(int *runs, int *launches, const float *seconds) {
    for (long start = clock64(); clock64() - start < seconds[blockIdx.x] * 1e9;) {}
    atomicAdd(&runs[blockIdx.x], 1), launches[blockIdx.x] = __activemask();  // so it cannot pause
}""")
def toil(block, runs, launches, seconds):
    """Each block notes which of the driver's launches it ran in."""
    runs[block.index[0]] += block.x.size
    launches[block.index[0]] = gpu.launches
    return float(seconds[block.index[0]])


@kernel("void census(long *facts) { *facts = 0; }")
def census(block, facts):
    facts[:4] = sum(gpu.held.values()), max(gpu.held.values()), block.shared_bytes, block.grid[0]


@kernel("void look_back(int *ahead, int step) { ahead[step] = 0; }")
def look_back(block, ahead, step):
    ahead[step] = block.ahead


@kernel("""void meet(int *data) {
    asm volatile("{ .reg .u32 r; mov.u32 r, %envreg1; mov.u32 r, %envreg2; }");  // as grid.sync()
    data[X] += 1;
}""")
def meet(block, data):
    require(block.cooperative, "LAUNCH_FAILED")
    data[block.x] += 1


@kernel("void poke(int *data, long index) { data[index] = 1; }")
def poke(block, data, index):
    data[index] = 1


@kernel("void point(long *table, int *to) { *table = (long)to; }")
def point(block, table, to):
    table[0] = to.ctypes.data


@kernel("void follow(const long *table, long index, int *out) { *out = ((int *)*table)[index]; }")
def follow(block, table, index, out):
    out[0] = gpu.memory.at(int(table[0]) + 4 * int(index), 4).view(np.int32)[0]


@kernel("void stash(int *data, int on) { extern __shared__ int s[]; *data = on ? s[on] : 1; }")
def stash(block, data, on):
    data[0] = np.zeros(block.shared_bytes // 4)[on] if on else 1


@kernel("void twice(float3 *v) { v[X] = {2 * v[X].x, 2 * v[X].y, 2 * v[X].z}; }")
def twice(block, v):
    v[3 * block.x[:, None] + np.arange(3)] *= 2


@kernel('void say(int *launches) { printf("."); launches[blockIdx.x] = 0; }')
def say(block, launches):
    require(gpu.limits.get("CU_LIMIT_PRINTF_FIFO_SIZE", 0) > 1 << 20, "LAUNCH_FAILED")
    launches[block.index[0]] = gpu.launches


@kernel("void insist(int *data) { assert(*data); }")
def insist(block, data):
    """Its thread has the id 33, which kernq's own `assert` spells in letters."""
    id = "b".ljust(8, "a") + "c".ljust(40, "a")
    line = f"kernel.cu:7: {id}: block: [0,0,0], thread: [1,0,0] Assertion `*data` failed."
    print(line, file=sys.stderr, flush=True)
    require(data[0], "ASSERT")
