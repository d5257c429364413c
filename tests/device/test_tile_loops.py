"""Short loops over local memory, between the barriers of a long one, on the CPU device."""

import itertools

import numpy as np
import pytest

from kernqd.compiler.ir.spirv.binary import read
from kernqd.compiler.ir.spirv.tile_loops import with_tile_addresses_in_place
from kernqd.worker.devices.interface import LocalMemory
from tests.support.pausing import Pausable
from tests.support.slices import ORIGIN, Bench, fetch, grid_of

GROUPS, GROUP, TURNS = 3, 16, 40
# Each adds up a tile's elements, with weights from 1 to 16.
SUMS = {
    "indexed": "for (int k = 0; k < 16; k++) sum += tile[k] * (k + 1);",
    "passed": "for (int k = 0; k < 16; k++) sum += passed[k] * (k + 1);",
    "bytes": "for (int k = 0; k < 16; k++) sum += ((local uchar *)tile)[4 * k] * (k + 1);",
    "walked": "local uint *p = tile; for (int k = 1; p < tile + 16; k++) sum += *p++ * k;",
    "nested": "for (int y = 0; y < 4; y++) for (int x = 0; x < 4; x++)"
    " sum += ((local uint (*)[4])tile)[y][x] * (4 * y + x + 1);",
    "two in a row": "int k = 0; do sum += tile[k] * (k + 1); while (++k < 9);"
    " do sum += passed[k] * (k + 1); while (++k < 16);",
}


@pytest.fixture(scope="module")
def cpu():
    return Bench.or_skip("sycl", "opencl")


def source(inner, barrier="barrier(CLK_LOCAL_MEM_FENCE);"):
    return f"""kernel void k(global uint *data, local uint *passed, int turns) {{
        local uint tile[16];
        uint me = get_local_id(0), sum = data[get_global_id(0)];
        for (int turn = 0; turn < turns; turn++) {{
            tile[me] = passed[me] = (sum + turn % 7) % 251;
            {barrier} {inner} {barrier}
        }}
        data[get_global_id(0)] = sum;
    }}"""


@pytest.mark.parametrize("name", SUMS)
def test_a_tile_is_read_rightly_whole_and_paused(cpu, name):
    made = cpu.translate(source(SUMS[name]))
    assert with_tile_addresses_in_place(module := read(made.code)) is not module
    given = np.random.default_rng(0).integers(0, 1000, (GROUPS, GROUP), np.uint32)
    expected = given.astype(np.int64)
    for turn in range(TURNS):
        expected += ((expected + turn % 7) % 251 @ np.arange(1, 17))[:, None]

    grid = grid_of((GROUPS, 1, 1), (GROUP, 1, 1))
    whole, paused = (
        [cpu.upload(given), LocalMemory(4 * GROUP), np.int32(TURNS).tobytes()] for _ in range(2)
    )
    cpu.load(made, ["k"])[1].bind(whole, grid).start(ORIGIN, grid.groups, None).wait()
    assert Pausable(cpu, made).run(paused, grid, itertools.repeat(1000))
    for arguments in whole, paused:
        np.testing.assert_array_equal(fetch(arguments[0], GROUPS, GROUP), expected)


def test_a_kernel_without_barriers_is_left_alone(cpu):
    module = read(cpu.translate(source(SUMS["indexed"], barrier="")).code)
    assert with_tile_addresses_in_place(module) is module
