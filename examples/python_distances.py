"""Python: the distances between points, from a plain function. The client needs no numba-dpex."""

import math

import numpy as np
from common import connect

import kernq


def distances(item, a, b, out):
    i, j = item.get_id(0), item.get_id(1)
    total = np.float32(0)
    for axis in range(a.shape[1]):
        gap = a[i, axis] - b[j, axis]
        total += gap * gap
    out[i, j] = math.sqrt(total)


random = np.random.default_rng(0)
a, b = random.random((600, 3), np.float32), random.random((400, 3), np.float32)
out = np.empty((len(a), len(b)), np.float32)

with connect() as gpu:
    gpu.compile(distances)["distances"].run(a, b, kernq.Out(out), global_size=out.shape)

np.testing.assert_allclose(out, np.linalg.norm(a[:, None] - b, axis=2), atol=1e-6)
print(f"The nearest pair is {out.min():.4f} apart. The result matches NumPy's.")
