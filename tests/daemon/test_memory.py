"""Checked accesses, pointer tables, and arrays that are larger than they may be."""

import numpy as np
import psutil
import pytest

import kernq
from tests.support import portable
from tests.support.daemon import failure

SOURCE = """
KERNEL poke(GLOBAL const int *from, GLOBAL int *to, int read_at, int write_at) {
    if (get_global_id(0) == 2 && get_global_id(1) == 5) to[write_at] = from[read_at];
}

KERNEL rows(GLOBAL int *GLOBAL *a, GLOBAL int *GLOBAL *b, GLOBAL const int *lengths) {
    size_t row = get_global_id(0);
    for (int i = 0; i < lengths[row]; i++) b[row][i] += a[row][i] * (row + 1);
}

KERNEL follow(GLOBAL const ulong *addresses, GLOBAL int *out) {
    *out = *(GLOBAL int *)addresses[0];
}

KERNEL blur(GLOBAL const float *in, GLOBAL float *out, int width, int height, int reach) {
    size_t x = get_global_id(0), y = get_global_id(1);
    if (x >= width || y >= height) return;
    float up = y >= reach ? in[(y - reach) * width + x] : 0;
    float down = y + reach < height ? in[(y + reach) * width + x] : 0;
    out[y * width + x] += in[y * width + x] + up + down;
}

KERNEL gather(GLOBAL const int *from, GLOBAL const int *at, GLOBAL int *to) {
    atomic_add(&to[at[get_global_id(0)] / 2], from[at[get_global_id(0)]]);
}

KERNEL stray(GLOBAL int *data, uint bad) {
    size_t i = get_global_id(0);
    data[i == bad ? 0 : i] = 1;
}
"""


@pytest.fixture
def program(gpu):
    options = ["-cl-std=CL2.0"] if portable.language_of(gpu) == "opencl" else []
    return portable.compile(gpu, SOURCE, options=options)


def blurred(image, reach):
    padded = np.pad(image, ((reach, reach), (0, 0)))
    return image + padded[: -2 * reach] + padded[2 * reach :]


@pytest.mark.parametrize(
    ("read_at", "write_at", "expected"),
    [
        (10, 0, {"argument": "from", "offset": 40, "access": "read"}),
        (0, -1, {"argument": "to", "offset": -4, "access": "write"}),
        (0, 6, {"argument": "to", "offset": 24, "access": "write"}),
    ],
)
def test_checked_names_the_stray_access_and_spares_the_worker(
    gpu, program, read_at, write_at, expected
):
    buffer, data = gpu.zeros(10, np.int32), np.ones(10, np.int32)
    arguments = (data, buffer[2:8], read_at, write_at)
    error = failure(
        "OUT_OF_BOUNDS", program["poke"].run, *arguments, global_size=(4, 9), checked=True
    )
    assert (
        error.details.items()
        >= (expected | {"kernel": "poke", "size": 4, "work_item": [2, 5]}).items()
    )
    assert not buffer.read().any()
    program["poke"].run(data, buffer[2:8], 9, 5, global_size=(4, 9), checked=True)
    assert buffer.read().nonzero()[0].tolist() == [7]


def test_a_host_address_is_named_as_the_fault(program):
    host = np.ones(4, np.int32)
    table = np.uint64([host.ctypes.data])
    error = failure(
        "OUT_OF_BOUNDS", program["follow"].run, table, host, global_size=1, checked=True
    )
    assert error.details["address"] == host.ctypes.data
    assert "host address" in error.message
    error = failure("INVALID_ARGUMENT", program["rows"].run, table, [host], host, global_size=1)
    assert "pass a list of arrays" in error.message
    assert "host addresses" in error.message


@pytest.mark.parametrize("checked", [False, True])
def test_pointer_tables(gpu, program, checked):
    lengths = np.int32([3, 0, 100_000, 7, 1])
    a = [np.arange(n, dtype=np.int32) for n in lengths]
    matrix = gpu.zeros((2, 7), np.int32)
    b = [
        np.ones(3, np.int32),
        a[1],
        np.ones(100_000, np.int32)[::-1],
        matrix[1],
        np.ones(1, np.int32),
    ]
    program["rows"].run(kernq.In(a), b, lengths, global_size=5, checked=checked)
    for row, start in enumerate([1, 1, 1, 0, 1]):
        np.testing.assert_array_equal(np.asarray(b[row]), start + a[row] * (row + 1))
    wrong = [a[0], np.zeros(3)]
    assert (
        "row 1"
        in failure(
            "INVALID_ARGUMENT", program["rows"].run, wrong, b, lengths, global_size=1
        ).message
    )


def test_a_row_that_is_too_short_is_named(program):
    a, b = [np.ones(4, "i4"), np.ones(2, "i4")], list(np.zeros((2, 4), "i4"))
    error = failure(
        "OUT_OF_BOUNDS", program["rows"].run, a, b, np.int32([4, 4]), global_size=2, checked=True
    )
    assert (error.details["argument"], error.details["row"]) == ("a", 1)
    assert not np.any(b)


def test_without_tiles_the_refusal_comes_before_the_upload(daemon, program):
    daemon.reload(device_memory="8MiB")
    never_read = np.broadcast_to(np.float32(0), (1 << 20, 1 << 18))
    arguments = (never_read, np.zeros(4, "f4"), 1, 1, 1)
    error = failure("MEMORY_LIMIT", program["blur"].run, *arguments, global_size=(1, 1))
    assert error.details.items() >= {"argument": "in", "size": 1 << 40, "limit": 8 << 20}.items()
    assert "tiled=True" in error.message


def test_a_stencil_over_four_times_the_quota_from_and_to_memory_maps(
    daemon, gpu, program, tmp_path
):
    daemon.reload(device_memory="8MiB")
    shape = height, width = (8209, 1021)
    image, out = (np.memmap(tmp_path / n, np.float32, "w+", shape=shape) for n in ("in", "out"))
    image[:], out[:] = np.random.default_rng(0).integers(0, 1000, shape), 5

    def blur(halo):
        arrays = kernq.In(image, tiled=True, halo=halo), kernq.Out(out, tiled=True)
        return program["blur"].submit(*arrays, width, height, 2, global_size=(width, height))

    job = blur(halo=2)
    fractions = [event.fraction for event in job.events() if event.kind == "progress"]
    np.testing.assert_array_equal(out, blurred(np.asarray(image), 2))
    assert len(fractions) > 10
    assert fractions == sorted(fractions)
    assert any("tiles" in note for note in job.result().notes)
    error = failure("OUT_OF_BOUNDS", blur(halo=1).result)
    assert "halo=2" in error.message


@pytest.mark.parametrize("seed", range(8))
def test_tiles_of_any_size_and_any_mapping(daemon, gpu, program, common, seed):
    random = np.random.default_rng(seed)
    width, height, reach = (int(random.integers(*span)) for span in [(1, 70), (40, 300), (1, 4)])
    daemon.reload(device_memory=4 * width * int(random.integers(30, 90)) + 1024)
    image = random.integers(0, 1000, (height, width)).astype(">f4")
    out = np.ones((width, height), np.float32).T
    arrays = kernq.In(image, tiled=True, halo=reach), kernq.InOut(out, tiled=True)
    rounded = {"grid": (-(-width // 8), -(-height // 4)), "block": (8, 4)}
    sizes = rounded if seed % 2 else {"global_size": (width, height), "local_size": (1, 1)}
    first = program["blur"].step(*arrays, width, height, reach, **sizes)
    flat = np.zeros((height, width), np.float32)
    arrays = kernq.In(out, tiled=True), kernq.Out(flat, tiled=True)
    gpu.run([first, common["saxpy"].step(2.0, *arrays, global_size=flat.size, local_size=width)])
    np.testing.assert_array_equal(flat, 2 * (1 + blurred(image, reach)))


def test_a_failure_in_mid_stream_says_which_rows_were_written(daemon, gpu, program):
    daemon.reload(device_memory="64KiB")
    data = np.zeros(200_000, np.int32)
    tiled = kernq.Out(data, tiled=True)
    error = failure("OUT_OF_BOUNDS", program["stray"].run, tiled, 150_000, global_size=len(data))
    ((start, stop),) = error.details["written"]["data"]
    assert start == 0 < stop <= 150_000
    np.testing.assert_array_equal(data, np.arange(len(data)) < stop)
    assert "only its own rows" in error.message

    first, second = np.zeros((2, 200_000), np.int32)
    steps = [
        program["stray"].step(kernq.Out(array, tiled=True), at, global_size=len(array))
        for array, at in [(first, len(first)), (second, 150_000)]
    ]
    written = failure("OUT_OF_BOUNDS", gpu.run, steps).details["written"]
    assert written == {"data": [[0, len(first)]], "data.1": [[0, second.sum()]]}


def test_tiles_that_cannot_work_are_refused(daemon, common):
    daemon.reload(device_memory="64KiB")
    copy, a, b = common["copy"], np.zeros(1000, "i4"), np.zeros(1000, "i4")
    tiled = kernq.In(a, tiled=True), kernq.Out(b, tiled=True)
    failure("INVALID_LAUNCH", copy.run, *tiled, global_size=300)
    failure("UNSUPPORTED", copy.run, *tiled, global_size=1000, split=False)
    failure("UNSUPPORTED", copy.submit, *tiled, global_size=1000, detach=True)
    failure("INVALID_ARGUMENT", copy.run, tiled[0], kernq.Out(a, tiled=True), global_size=1000)
    failure("INVALID_ARGUMENT", kernq.Out, a, tiled=True, halo=1)
    wide = kernq.In(np.zeros((2, 1 << 20), "i4"), tiled=True)
    failure("MEMORY_LIMIT", copy.run, wide, b, global_size=2)


def test_the_daemons_memory_does_not_grow_with_the_data(daemon):
    daemon.reload(device_memory="32MiB")
    copy = portable.compile(daemon.connect(shared_memory=False))["copy"]
    process, peaks = psutil.Process(daemon.pid), []
    for count in (8 << 20, 80 << 20):
        out, peak = np.zeros(count, np.int32), 0
        ones = kernq.In(np.broadcast_to(np.int32(1), count), tiled=True)
        for _ in copy.submit(ones, kernq.Out(out, tiled=True), global_size=count).events():
            peak = max(peak, process.memory_info().rss)
        assert out.all()
        peaks.append(peak)
    assert peaks[1] - peaks[0] < 48 << 20


@pytest.fixture(scope="module")
def limited(launcher, backend):
    with launcher(backend, max_allocation="256MiB") as daemon:
        yield daemon.start().connect()


LARGE = {
    "sycl": """#include <sycl/sycl.hpp>
        namespace ext = sycl::ext::oneapi;
        namespace next = ext::experimental;
        #define KERNEL SYCL_EXT_ONEAPI_FUNCTION_PROPERTY((next::nd_range_kernel<1>)) void
        #define ID ext::this_work_item::get_nd_item<1>().get_global_id(0)
    """,
    "cuda": """#define KERNEL __global__ void
        #define ID (blockIdx.x * size_t(blockDim.x) + threadIdx.x)
    """,
}
BODY = """
    KERNEL number(double *data) { data[ID] += ID; }
    KERNEL sum(int **a, int **b, int **c, int width) {
        for (int i = 0; i < width; i++) c[ID][i] = a[ID][i] + b[ID][i];
    }
"""


def large_program(gpu):
    language = "sycl" if "sycl" in gpu.devices()[0].languages else "cuda"
    return gpu.compile(LARGE[language] + BODY, language=language)


@pytest.mark.parametrize("share", [1, 8])
def test_a_gibibyte_over_max_allocation(limited, share):
    data = np.ones(1 << 27)
    report = large_program(limited)["number"].run(data, global_size=len(data) // share)
    assert any("was split" in note for note in report.notes)
    for start in range(0, len(data), 1 << 22):
        written = np.arange(start, start + (1 << 22)) * (start < len(data) // share)
        assert np.array_equal(data[start : start + (1 << 22)], 1 + written)


def test_three_tables_of_rows(limited):
    a, b = np.random.default_rng(0).integers(0, 1000, (2, 50, 20), np.int32)
    c, kernel = np.zeros_like(a), large_program(limited)["sum"]
    kernel.run(list(a), list(b), list(c), 20, global_size=50)
    np.testing.assert_array_equal(c, a + b)
    addresses = np.uint64([row.ctypes.data for row in a])
    error = failure("INVALID_ARGUMENT", kernel.run, addresses, list(b), list(c), 20, global_size=50)
    assert (error.details["argument"], "host addresses" in error.message) == ("a", True)


def test_a_gather_with_atomics_across_seams(limited):
    options = ["-cl-std=CL2.0"] if portable.language_of(limited) == "opencl" else []
    count, seam = (1 << 26) + 1000, 1 << 26
    source, out = limited.zeros(count, np.int32), np.zeros(count // 2, np.int32)
    source[seam - 500 :].write(np.arange(1500, dtype=np.int32))
    at = np.random.default_rng(0).integers(seam - 500, count, 10_000, np.int32)
    portable.compile(limited, SOURCE, options=options)["gather"].run(
        source, at, out, global_size=len(at)
    )
    np.testing.assert_array_equal(out, np.bincount(at // 2, at - (seam - 500), len(out)))
