"""On the CPU device, OpenCL C's multiply-adds round as they do in the driver's own build."""

import numpy as np
import pytest

from tests.support.slices import ORIGIN, Bench, fetch, grid_of

ITEMS, LANES = 64, 16


@pytest.fixture(scope="module")
def cpu():
    return Bench.or_skip("sycl", "opencl")


@pytest.mark.parametrize("width", ["", "2", "3", "16"])
@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_a_difference_of_squares_has_the_same_bits(cpu, name, dtype, width):
    import dpctl.memory
    import dpctl.program

    source = f"""kernel void k(global {name}{width} *data) {{
        {name}{width} x = data[2 * get_global_id(0)], y = data[2 * get_global_id(0) + 1];
        data[2 * get_global_id(0)] = x * x - y * y;
        data[2 * get_global_id(0) + 1] = x * x + y * y;
    }}"""
    given = np.random.default_rng(0).random(2 * ITEMS * LANES).astype(dtype)
    memory, grid = cpu.upload(given), grid_of((2, 1, 1), (ITEMS // 2, 1, 1))
    cpu.kernel(source).bind([memory], grid).start(ORIGIN, grid.groups, None).wait()

    queue = cpu.device.queue
    own = dpctl.memory.MemoryUSMDevice(given.nbytes, alignment=128, queue=queue)
    own.copy_from_host(given.view(np.uint8))
    kernel = dpctl.program.create_program_from_source(queue, source).get_sycl_kernel("k")
    queue.submit(kernel, [own], [ITEMS])

    stride, lanes = {"": (1, 1), "3": (4, 3)}.get(width) or (int(width), int(width))
    ours, theirs, given = (
        array.reshape(-1, 2, stride)[:ITEMS, :, :lanes]
        for array in (fetch(memory, given.size, dtype=dtype), own.copy_to_host().view(dtype), given)
    )
    np.testing.assert_array_equal(ours, theirs)
    np.testing.assert_allclose(ours[:, 1], (given**2).sum(1), rtol=1e-6)
