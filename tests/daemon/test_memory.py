"""Checked accesses, pointer tables, and arrays over max_allocation, in every language."""

import numpy as np
import pytest

import kernq
from tests.support import languages
from tests.support.daemon import failure
from tests.support.languages import memory_program, ordered

with_pointers = pytest.mark.parametrize("language", languages.WITH_POINTERS)


@pytest.fixture(scope="module")
def limited(launcher, backend):
    with launcher(backend, max_allocation="256MiB") as daemon:
        yield daemon.start().connect()


@pytest.mark.parametrize(
    ("read_at", "write_at", "expected"),
    [
        (10, 0, {"argument": "source", "offset": 40, "access": "read"}),
        (0, -1, {"argument": "target", "offset": -4, "access": "write"}),
        (0, 6, {"argument": "target", "offset": 24, "access": "write"}),
    ],
)
def test_checked_names_the_stray_access_and_spares_the_worker(
    gpu, kernels, language, read_at, write_at, expected
):
    buffer, data = gpu.zeros(10, np.int32), np.ones(10, np.int32)
    if language == "python" and write_at < 0:
        write_at -= 6  # A negative index counts from the end.
    launch = {"global_size": ordered(language, 4, 9), "checked": True}
    poke = kernels["poke"].run
    error = failure("OUT_OF_BOUNDS", poke, data, buffer[2:8], read_at, write_at, **launch)
    assert error.details["kernel"].partition("<")[0] == "poke"
    where = {"size": 4, "work_item": list(ordered(language, 2, 5))}
    assert error.details.items() >= (expected | where).items()
    assert not buffer.read().any()
    poke(data, buffer[2:8], 9, 5, **launch)
    assert buffer.read().nonzero()[0].tolist() == [7]


@with_pointers
def test_a_host_address_is_named_as_the_fault(kernels):
    host = np.ones(4, np.int32)
    table = np.uint64([host.ctypes.data])
    error = failure(
        "OUT_OF_BOUNDS", kernels["follow"].run, table, host, global_size=1, checked=True
    )
    assert error.details["address"] == host.ctypes.data
    assert "host address" in error.message


@with_pointers
@pytest.mark.parametrize("checked", [False, True])
def test_pointer_tables(gpu, kernels, checked):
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
    kernels["rows"].run(kernq.In(a), b, lengths, global_size=5, checked=checked)
    for row, start in enumerate([1, 1, 1, 0, 1]):
        np.testing.assert_array_equal(np.asarray(b[row]), start + a[row] * (row + 1))
    wrong = [a[0], np.zeros(3)]
    error = failure("INVALID_ARGUMENT", kernels["rows"].run, wrong, b, lengths, global_size=1)
    assert "row 1" in error.message


@with_pointers
def test_a_row_that_is_too_short_is_named(kernels):
    a, b = [np.ones(4, "i4"), np.ones(2, "i4")], list(np.zeros((2, 4), "i4"))
    error = failure(
        "OUT_OF_BOUNDS", kernels["rows"].run, a, b, np.int32([4, 4]), global_size=2, checked=True
    )
    assert (error.details["argument"], error.details["row"]) == ("a", 1)
    assert not np.any(b)


@with_pointers
def test_three_tables_of_rows(limited, language):
    a, b = np.random.default_rng(0).integers(0, 1000, (2, 50, 20), np.int32)
    c, kernel = np.zeros_like(a), memory_program(limited, language)["sum"]
    kernel.run(list(a), list(b), list(c), 20, global_size=50)
    np.testing.assert_array_equal(c, a + b)
    addresses = np.uint64([row.ctypes.data for row in a])
    error = failure("INVALID_ARGUMENT", kernel.run, addresses, list(b), list(c), 20, global_size=50)
    assert error.details["argument"] == "a"
    assert "host addresses" in error.message
    assert "pass a list of arrays" in error.message


@pytest.mark.parametrize("share", [1, 8])
def test_a_gibibyte_over_max_allocation(limited, language, share):
    number, data = memory_program(limited, language)["number"], np.ones(1 << 27)
    report = number.run(data, global_size=len(data) // share)
    assert any("was split" in note for note in report.notes)
    for start in range(0, len(data), 1 << 22):
        written = np.arange(start, start + (1 << 22)) * (start < len(data) // share)
        assert np.array_equal(data[start : start + (1 << 22)], 1 + written)


def test_a_gather_with_atomics_across_seams(limited, language):
    gather = memory_program(limited, language)["gather"]
    count, seam = (1 << 26) + 1000, 1 << 26
    source, out = limited.zeros(count, np.int32), np.zeros(count // 2, np.int32)
    source[seam - 500 :].write(np.arange(1500, dtype=np.int32))
    at = np.random.default_rng(0).integers(seam - 500, count, 10_000, np.int32)
    gather.run(source, at, out, global_size=len(at))
    np.testing.assert_array_equal(out, np.bincount(at // 2, at - (seam - 500), len(out)))


def test_memory_that_has_just_been_freed_comes_back_as_zeros_with_sound_guards(gpu, common):
    count = 1 << 20
    for _ in range(3):
        with gpu.zeros(count, np.int32) as buffer:
            assert not buffer.read().any()
            assert not common["add"].run(buffer, 1, global_size=count).notes
            with pytest.warns(kernq.errors.DoubtfulResultWarning):
                common["add"].run(buffer, 1, global_size=count + 64, local_size=64)
