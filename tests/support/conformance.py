"""The launches of the conformance suite, and what NumPy says that they should give.

The kernels are in tests/kernels, once for each language. Sizes here have x first, and all arrays
are flat. Most kernels add to their output, so that a group which runs twice is caught.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

KERNELS = Path(__file__).parents[1] / "kernels"
SUFFIXES = {"opencl": "cl", "cuda": "cu", "sycl": "sycl.cpp", "python": "dpex.py.txt"}


def source(language, name="conformance"):
    return (KERNELS / f"{name}.{SUFFIXES[language]}").read_text()


@dataclass
class Scratch:
    """Work-group local memory."""

    count: int
    dtype: type


@dataclass
class Case:
    kernel: str
    arguments: list
    global_size: tuple
    local_size: tuple | None  # None where any will do
    output: int  # a position among the arguments
    expected: np.ndarray

    def check(self, result):
        if self.expected.dtype.kind == "f":
            np.testing.assert_allclose(result, self.expected.ravel(), rtol=1e-4, atol=1e-4)
        else:
            np.testing.assert_array_equal(result, self.expected.ravel())


def ids(global_size, local_size):
    def pack(xyz):
        return xyz[0] + 1000 * xyz[1] + 1_000_000 * xyz[2] + np.zeros(sizes[::-1], np.int64)

    sizes, group = (np.array([*size, 1, 1][:3]) for size in (global_size, local_size))
    ids = np.indices(sizes[::-1])[::-1]
    across = group.reshape(3, 1, 1, 1)
    fields = [ids, ids // across, sizes // group, ids % across, sizes]
    expected = np.stack([pack(field) for field in fields], axis=-1)
    out = np.zeros(expected.size, np.int64)
    return Case(f"ids{len(global_size)}", [out], global_size, local_size, 0, expected)


def reduce():
    values = np.random.default_rng(1).integers(-1000, 1000, 64 * 101, np.int32)
    arguments = [values, np.zeros(101, np.int32), Scratch(64, np.int32)]
    return Case("reduce", arguments, values.shape, (64,), 1, values.reshape(-1, 64).sum(axis=1))


def matmul():
    random = np.random.default_rng(2)
    a, b = random.random((24, 32), np.float32), random.random((32, 40), np.float32)
    tile = Scratch(64, np.float32)
    arguments = [a.ravel(), b.ravel(), np.zeros(24 * 40, np.float32), np.int32(32), tile, tile]
    return Case("matmul", arguments, (40, 24), (8, 8), 2, a @ b)


def histogram():
    values = np.random.default_rng(3).integers(0, 300, 32 * 97, np.int32)
    arguments = [values, np.zeros(300, np.int32)]
    return Case("histogram", arguments, values.shape, (32,), 1, np.bincount(values, minlength=300))


def spiral():
    angles = np.linspace(0, 20, 1001, dtype=np.float32)
    z = 1.5 * np.sqrt(angles) * np.exp(3j * angles.astype(np.float64))
    arguments = [angles, np.zeros(2 * 1001, np.float32), np.float32(1.5)]
    return Case("spiral", arguments, angles.shape, None, 1, z.view(np.float64))


CASES = {
    "ids1": lambda: ids((203,), (7,)),
    "ids2": lambda: ids((20, 21), (4, 3)),
    "ids3": lambda: ids((10, 9, 8), (2, 3, 4)),
    "reduce": reduce,
    "matmul": matmul,
    "histogram": histogram,
    "spiral": spiral,
}
