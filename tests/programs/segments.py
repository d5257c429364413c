"""PyOpenCL's segmented scan, whose kernels have dozens of barriers. It knows nothing of kernq."""

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
from pyopencl.scan import GenericScanKernel
from pyopencl.tools import VectorArg

context = cl.create_some_context(interactive=False)
queue = cl.CommandQueue(context)
scan = GenericScanKernel(
    context,
    np.float64,
    [VectorArg(np.float64, "x", with_offset=True), VectorArg(np.int64, "first", with_offset=True)],
    input_expr="x[i]",
    is_segment_start_expr="first[i]",
    scan_expr="across_seg_boundary ? b : a + b",
    neutral="0",
    output_statement="x[i] = item;",
)
rows = np.random.default_rng(1).integers(0, 10, (30, 700)).astype(np.float64)
x = cla.to_device(queue, rows.ravel())
scan(x, cla.to_device(queue, (np.arange(rows.size) % 700 == 0).astype(np.int64)))
np.testing.assert_array_equal(x.get(), rows.cumsum(axis=1).ravel())
print("right")
