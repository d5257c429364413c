"""LU factorisation: two thousand launches with shrinking ranges, sent as one job."""

import numpy as np
from common import connect, load

N = 1024

# A heavy diagonal makes pivoting needless.
matrix = np.random.default_rng(0).uniform(-1, 1, (N, N)) + N * np.eye(N)
factors = matrix.astype(np.float32)

with connect() as gpu:
    program = load(gpu, "lu.cl")
    steps = []
    for k in range(N - 1):
        rest = N - 1 - k
        steps.append(program["divide"].step(factors, N, k, global_size=rest))
        steps.append(program["eliminate"].step(factors, N, k, global_size=(rest, rest)))
    # The array is sent once, stays on the device from step to step, and comes back at the end.
    report = gpu.run(steps, progress=True)

lower, upper = np.tril(factors, -1) + np.eye(N), np.triu(factors)
np.testing.assert_allclose(lower @ upper, matrix, rtol=1e-5, atol=1e-5)
print(f"{len(steps):,} steps took {report.device_seconds:.2f} s. The result matches NumPy's.")
