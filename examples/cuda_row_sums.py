"""CUDA C++: the sums of a matrix's rows, from a template with warp shuffles."""

import numpy as np
from common import KERNELS, connect

import kernq

ROWS, COLUMNS, WARPS = 2048, 1000, 8

with connect() as gpu:
    program = gpu.compile(KERNELS / "row_sums.cu")
    for c_type, dtype in ("int", np.int32), ("double", np.float64):
        matrix = np.random.default_rng(0).uniform(0, 100, (ROWS, COLUMNS)).astype(dtype)
        sums = np.empty(ROWS, dtype)
        row_sums = program[f"row_sums<{c_type}>"]
        row_sums.run(matrix, COLUMNS, kernq.Out(sums), grid=ROWS // WARPS, block=(32, WARPS))
        np.testing.assert_allclose(sums, matrix.sum(axis=1))
        print(f"{row_sums.name} summed {ROWS:,} rows. The result matches NumPy's.")
