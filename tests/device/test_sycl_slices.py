"""The SYCL back end on a real device: launches in pieces against NumPy."""

import math
import random

import numpy as np
import pytest

from kernqd.worker.devices.interface import Grid, LocalMemory
from tests.support.slices import ORIGIN, Bench, boxes_of, fetch, grid_of, run_boxes


@pytest.fixture(scope="module")
def sycl():
    return Bench.or_skip("sycl", "opencl")


def shuffled(groups, box):
    boxes = boxes_of(groups, box)
    random.Random(1).shuffle(boxes)
    return boxes


IDS = """
    __attribute__((noinline)) void record(global uint* out, uint d) {
        out[0] += get_global_id(d), out[1] += get_group_id(d), out[2] += get_local_id(d);
        out[3] += get_global_size(d), out[4] += get_num_groups(d), out[5] += get_work_dim();
    }
    kernel void k(global uint* out) {
        for (uint d = 0; d < 3; d++) record(out + get_global_linear_id() * 18 + d * 6, d);
    }
"""


@pytest.fixture(scope="module")
def ids(sycl):
    return sycl.kernel(IDS, sliceable=False), sycl.kernel(IDS)


@pytest.mark.parametrize(
    ("dimensions", "groups", "local", "box"),
    [
        (1, (13, 1, 1), (5, 1, 1), (4, 1, 1)),
        (2, (3, 7, 1), (4, 2, 1), (2, 3, 1)),
        (3, (5, 3, 2), (2, 3, 4), (1, 1, 1)),
        (3, (5, 3, 4), (2, 1, 3), (5, 2, 3)),
    ],
)
def test_slices_in_any_order_equal_the_whole_launch(sycl, ids, dimensions, groups, local, box):
    size = grid_of(groups, local).global_size
    item = np.indices(size[::-1]).reshape(3, -1)[::-1].T
    columns = np.broadcast_arrays(item, item // local, item % local, size, groups, dimensions)
    expected = np.stack(columns, axis=-1)
    for kernel, boxes in zip(ids, [[(ORIGIN, groups)], shuffled(groups, box)], strict=True):
        out = sycl.zeros(expected.size)
        run_boxes(kernel.bind([out], Grid(size, local, groups, dimensions)), boxes)
        np.testing.assert_array_equal(fetch(out, *expected.shape), expected)


def test_local_memory_barriers_and_atomics(sycl):
    kernel = sycl.kernel("""kernel void k(global uint* x, local uint* part, global uint* sums) {
        local uint last;
        size_t i = get_local_id(0);
        last = 0, part[i] = x[get_global_id(0)];
        for (size_t step = get_local_size(0) / 2; step; step /= 2) {
            barrier(CLK_LOCAL_MEM_FENCE);
            if (i < step) last = part[i] += part[i + step];
        }
        if (i == 0) sums[get_group_id(0)] += last, atomic_add(sums + get_num_groups(0), last);
    }""")
    x = np.random.default_rng(2).integers(1000, size=(23, 32), dtype=np.uint32)
    sums, grid = sycl.zeros(24), grid_of((23, 1, 1), (32, 1, 1))
    launch = kernel.bind([sycl.upload(x), LocalMemory(4 * 32), sums], grid)
    run_boxes(launch, shuffled(grid.groups, (3, 1, 1)))
    np.testing.assert_array_equal(fetch(sums, 24), [*x.sum(1), x.sum()])


def test_padding_work_items_do_nothing(sycl):
    kernel = sycl.kernel("""kernel void k(global uint* out) {
        out[get_global_id(2)*256 + get_global_id(1)*16 + get_global_id(0)] += get_global_size(0);
    }""")
    out, grid = sycl.zeros(4 * 16 * 16), grid_of((2, 4, 2), (8, 4, 2), global_size=(11, 13, 3))
    run_boxes(kernel.bind([out], grid), shuffled(grid.groups, (1, 3, 1)))
    expected = np.zeros((4, 16, 16))
    expected[:3, :13, :11] = 11
    np.testing.assert_array_equal(fetch(out, 4, 16, 16), expected)


def test_ids_beyond_32_bits(sycl):
    kernel = sycl.kernel(
        "kernel void k(global ulong* o) { o[get_local_id(0)] = get_global_id(0); }"
    )
    out, grid = sycl.zeros(8), grid_of((2**33, 1, 1), (4, 1, 1))
    run_boxes(kernel.bind([out], grid), [((2**33 - 1, 0, 0), (1, 1, 1))])
    assert fetch(out, 4, dtype=np.uint64).tolist() == [2**35 - 4 + i for i in range(4)]


@pytest.mark.parametrize("barrier", ["", "barrier(CLK_GLOBAL_MEM_FENCE);"])
def test_late_groups_are_skipped_whole_and_reported(sycl, barrier):
    kernel = sycl.kernel(f"""kernel void k(global uint* runs, uint rounds) {{
        uint noise = get_global_id(0) + 1;
        for (uint i = 0; i < rounds; i++) noise ^= noise << 13, noise ^= noise >> 17;
        {barrier}
        size_t row = get_group_id(2) * get_num_groups(1) + get_group_id(1);
        atomic_add(runs + row * get_num_groups(0) + get_group_id(0), noise != 0);
    }}""")
    groups, origin, box = (21, 13, 4), (1, 3, 1), (20, 10, 3)
    runs, grid = sycl.zeros(math.prod(groups)), grid_of(groups, (8, 3, 2))
    # Left alone, this would take several seconds.
    slow = kernel.bind([runs, np.uint32(1_000_000).tobytes()], grid)
    skipped = slow.start(origin, box, 0.01).wait()
    assert skipped.size

    ran = np.full(math.prod(box), 48)
    ran[skipped] = 0
    expected = np.zeros(groups[::-1], np.uint32)
    expected[1:, 3:, 1:] = ran.reshape(box[::-1])
    np.testing.assert_array_equal(fetch(runs, *groups[::-1]), expected)

    rest = np.transpose(np.unravel_index(skipped, box[::-1])[::-1]) + origin
    run_boxes(kernel.bind([runs, bytes(4)], grid), [(tuple(at), (1, 1, 1)) for at in rest.tolist()])
    expected[1:, 3:, 1:] = 48
    np.testing.assert_array_equal(fetch(runs, *groups[::-1]), expected)
