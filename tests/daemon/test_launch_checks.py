"""What is refused before anything runs, and how it is put."""

import numpy as np
import pytest

import kernq
from tests.support import portable
from tests.support.daemon import failure

X = np.zeros(1000, np.float32)
INTS = np.zeros(1000, np.int32)


@pytest.mark.parametrize(
    ("kernel", "arguments", "words"),
    [
        ("saxpy", (2.0, X), "takes 3 arguments, and got 2"),
        ("saxpy", (2.0, X, X.copy(), 1), "saxpy(float a, const float* x, float* y)"),
        ("saxpy", (2.0, X.astype(float), X), ".astype(np.float32)"),
        ("saxpy", (np.float64(2), X, X), "float32"),
        ("saxpy", (1e39, X, X), "too large"),
        ("saxpy", (X, 2.0, X), "'a'"),
        ("saxpy", (2.0, 3, X), "Pass a NumPy array"),
        ("saxpy", (2.0, [1.0, 2.0], X), "np.array(list, dtype)"),
        ("saxpy", (2.0, [X], X), "table of pointers"),
        ("saxpy", ("2", X, X), "got a str"),
        ("saxpy", (2.0, X.astype(object), X), "dtype object"),
        ("saxpy", (2.0, kernq.Local(4, "f4"), X), "local memory"),
        ("add", (INTS, 1 << 31), "from -2147483648 to 2147483647"),
        ("add", (INTS, 1 << 70), "64 bits"),
        ("add", (INTS, 1.5), "Pass an int"),
        ("crash", (-1,), "from 0 to"),
    ],
)
def test_arguments(common, kernel, arguments, words):
    error = failure("INVALID_ARGUMENT", common[kernel].run, *arguments, global_size=1000)
    assert words in error.message
    failure("INVALID_ARGUMENT", common[kernel].submit, *arguments, global_size=1000)


@pytest.mark.parametrize(
    ("sizes", "words"),
    [
        ({}, "Give either global_size"),
        ({"global_size": 10.0}, "Give an int"),
        ({"global_size": -1}, "from 0"),
        ({"global_size": (1, 1, 1, 1)}, "4 dimensions"),
        ({"global_size": (4, 4), "local_size": 4}, "number of dimensions"),
        ({"global_size": 4, "local_size": 0}, "has a zero"),
        ({"global_size": 1 << 20, "local_size": 1 << 20}, "too large"),
        ({"global_size": (1 << 40, 1 << 40)}, "2^62"),
        ({"grid": 4}, "give block too"),
    ],
)
def test_sizes(common, sizes, words):
    assert words in failure("INVALID_LAUNCH", common["add"].run, INTS, 1, **sizes).message


def test_divisibility_names_the_nearest_sizes(common):
    error = failure("INVALID_LAUNCH", common["add"].run, INTS, 1, global_size=1000, local_size=64)
    assert error.details["global_sizes"] == [960, 1024]
    assert error.details["local_sizes"] == [50, 100]
    assert "960 and 1024" in error.message


def test_a_misspelt_kernel(common):
    assert (
        "Did you mean 'saxpy'" in failure("INVALID_ARGUMENT", common.__getitem__, "saxpi").message
    )


def test_too_much_local_memory(gpu):
    limit = gpu.devices()[0].local_memory
    if portable.language_of(gpu) == "cuda":
        kernel, more = portable.compile(gpu, "KERNEL k() {}")["k"], {"shared_bytes": limit + 4}
    else:
        kernel = portable.compile(gpu, "KERNEL k(local int *room) { room[0] = 1; }")["k"]
        more = {"room": kernq.Local(limit // 4 + 1, np.int32)}
    assert failure("INVALID_LAUNCH", kernel.run, global_size=1, **more).details["limit"] == limit


def test_a_required_group_size(gpu):
    cuda = portable.language_of(gpu) == "cuda"
    demand = "__launch_bounds__(16)" if cuda else "__attribute__((reqd_work_group_size(16, 1, 1)))"
    source = f"KERNEL {demand} k(GLOBAL int *out) {{ out[0] = get_local_size(0); }}"
    kernel, out = portable.compile(gpu, source)["k"], np.zeros(1, np.int32)
    assert "16" in failure("INVALID_LAUNCH", kernel.run, out, global_size=64, local_size=32).message
    assert kernel.run(out, global_size=64).local_size == (16,) == tuple(out)


def test_a_register_hungry_kernel(gpu):
    if portable.language_of(gpu) != "cuda":
        pytest.skip("needs an NVIDIA GPU: only there do registers bound a group")
    source = """KERNEL hungry(float *data, int rounds) {
        float r[120];
        size_t i = get_global_id(0);
        #pragma unroll
        for (int k = 0; k < 120; k++) r[k] = data[i] + k;
        for (int round = 0; round < rounds; round++) {
            #pragma unroll
            for (int k = 0; k < 120; k++) r[k] = fmaxf(r[k], r[(k + 7) % 120] - 1);
        }
        float sum = 0;
        #pragma unroll
        for (int k = 0; k < 120; k++) sum += r[k];
        data[i] = sum;
    }"""
    kernel, data = portable.compile(gpu, source)["hungry"], np.zeros(1 << 16, np.float32)
    error = failure("INVALID_LAUNCH", kernel.run, data, 2, grid=64, block=1024)
    fits = error.details["max_local_size"]
    assert fits == kernel.limits().max_group_size < 1024
    assert f"{error.details['registers']} registers" in error.message
    assert f"local_size={fits}" in error.message
    r = np.arange(120.0)
    for k in [*range(120)] * 2:
        r[k] = max(r[k], r[(k + 7) % 120] - 1)
    kernel.run(data, 2, global_size=len(data))
    assert (data == r.sum()).all()
    kernel.run(data, 0, grid=1, block=fits)


def test_the_report_notes_an_idle_device_and_a_whole_launch(gpu, common):
    add = common["add"]
    idle = add.run(INTS.copy(), 1, global_size=64, local_size=64).notes
    assert any("idle" in note for note in idle) == (gpu.devices()[0].compute_units > 1)
    assert not add.run(INTS.copy(), 1, global_size=1).notes
    assert add.run(np.zeros(1 << 20, np.int32), 1, global_size=1 << 20).notes == []
    assert "split=False" in add.run(INTS.copy(), 1, global_size=1000, split=False).notes[0]
