"""OpenCL C: a histogram, with local memory and atomics."""

import numpy as np
from common import KERNELS, connect

import kernq

data = np.random.default_rng(0).binomial(255, 0.5, 1 << 20).astype(np.uint8)
counts = np.empty(256, np.uint32)

with connect() as gpu:
    histogram = gpu.compile(KERNELS / "histogram.cl")["histogram"]
    tally = kernq.Local(256, np.uint32)
    histogram.run(data, tally, kernq.Out(counts), global_size=len(data), local_size=256)

np.testing.assert_array_equal(counts, np.bincount(data, minlength=256))
print(f"The commonest byte is {counts.argmax()}. The result matches NumPy's.")
