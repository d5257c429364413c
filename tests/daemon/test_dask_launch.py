"""How `kernq.dask.launch` cuts a launch, and what it refuses. Dask's threads run the parts."""

import numpy as np
import pytest

import kernq
from kernq import In, InOut, Out
from tests.support import portable
from tests.support.daemon import failure
from tests.support.languages import ordered
from tests.support.spread import SOURCE, blurred, group_sums

pytest.importorskip("dask", reason="kernq[dask] is not installed")

import dask
import dask.array as da

import kernq.dask

launch = kernq.dask.launch


@pytest.fixture
def spread(gpu):
    return portable.compile(gpu, SOURCE)


def uneven(random, length):
    cuts = np.sort(random.integers(0, length + 1, random.integers(1, 8)))
    return tuple(np.diff([0, *cuts, length]).tolist())


@pytest.mark.parametrize("seed", range(6))
def test_a_stencil_over_any_chunks(daemon, kernels, language, seed):
    random = np.random.default_rng(seed)
    width, height, reach = (int(random.integers(*span)) for span in [(2, 70), (40, 300), (1, 20)])
    if seed % 3 == 0:  # Then a part is several tiles.
        daemon.reload(device_memory=4 * width * 150 + 1024)
    image = random.integers(0, 1000, (height, width)).astype(">f4" if seed % 2 else "f4")
    ones = np.ones((height, width), np.float32)
    source = da.from_array(image, (uneven(random, height), width // 2))
    target = da.from_array(ones, (uneven(random, height), -1)).persist()
    rounded = {"grid": (-(-width // 8), -(-height // 4)), "block": (8, 4)}
    sizes = rounded if seed % 2 else {"global_size": (width, height)}
    sizes = {name: ordered(language, *size) for name, size in sizes.items()}
    arrays = In(source, halo=reach), InOut(target)
    (out,) = launch(kernels["blur"], *arrays, width, height, reach, **sizes)
    assert (out.chunks, out.dtype) == (target.chunks, target.dtype)
    np.testing.assert_array_equal(out, 1 + blurred(image, reach))
    assert (target == 1).all()


def test_parts_see_the_whole_launchs_ids_and_only_those_asked_for_run(gpu, spread):
    n = 64 * 1000
    values = da.arange(n, dtype=np.int32, chunks=7001)
    weights, before = np.arange(64, dtype=np.int32), gpu.usage()[0].jobs
    outputs = Out(da.empty((1000, 2), dtype=np.int64, chunks=(100, 2))), Out(values)
    sums, ids = launch(spread["group_sums"], values, weights, *outputs, grid=1000, block=64)
    expected = group_sums(np.arange(n), weights)
    weights[:] = 0
    np.testing.assert_array_equal(sums[-5:], expected[-5:])
    assert gpu.usage()[0].jobs == before + 2  # The last chunk of sums lies in two parts.
    sums, ids = dask.compute(sums, ids)
    np.testing.assert_array_equal(sums, expected)
    np.testing.assert_array_equal(ids, n - np.arange(n))


def test_an_array_larger_than_any_memory_is_touched_only_where_asked(kernels):
    n = 1 << 36
    (out,) = launch(kernels["number"], InOut(da.ones(n, chunks=1 << 24)), global_size=n)
    assert out[-3:].compute().tolist() == [n - 2, n - 1, n]
    larger = InOut(da.ones(2 * n, chunks=1 << 26))
    error = failure("MEMORY_LIMIT", launch, kernels["number"], larger, global_size=2 * n)
    assert "768 GiB" in error.message


@pytest.mark.parametrize("n", [0, 1, 10_007])
def test_launches_chain_and_take_what_tiles_take(common, n):
    x = np.arange(n, dtype=np.float32)
    y = da.ones(n, dtype=np.float32, chunks=1013)
    (y,) = launch(common["saxpy"], 2, In(x, tiled=True), InOut(y), global_size=n)
    (y,) = launch(common["saxpy"], 1, x, y=InOut(y + 1), global_size=n)
    (y,) = launch(common["saxpy"], 2, In(y), Out(y), global_size=n)
    np.testing.assert_array_equal(y, 4 + 6 * x)


def test_a_plain_array_goes_to_every_part_in_any_language(kernels, language):
    image = np.arange(600, dtype=np.float32).reshape(60, 10)
    like, size = da.empty_like(image, chunks=(16, -1)), ordered(language, 10, 60)
    (out,) = launch(kernels["blur"], image, Out(like), 10, 60, 25, global_size=size)
    np.testing.assert_array_equal(out, blurred(image, 25))


def test_an_access_beyond_the_rows_and_the_halo_is_an_error(kernels, language):
    image, size = da.ones((64, 256), dtype=np.float32, chunks=(16, -1)), ordered(language, 256, 64)
    (out,) = launch(kernels["blur"], In(image, halo=1), Out(image), 256, 64, 2, global_size=size)
    error = failure("OUT_OF_BOUNDS", out.compute)
    assert error.details["argument"] == "image"
    assert "halo=2 or more, or pass a NumPy array" in error.message


def test_a_result_that_was_not_unpacked_is_named():
    assert "Unpack" in failure("INVALID_ARGUMENT", In, (da.zeros(4),), halo=1).message


def test_an_output_that_is_read_beyond_its_rows_is_offered_no_halo(gpu):
    source = "KERNEL k(GLOBAL int *a) { size_t i = get_global_id(0); a[i] = i ? a[i - 1] + 1 : 0; }"
    like = Out(da.empty(128, dtype=np.int32, chunks=64))
    (out,) = launch(portable.compile(gpu, source)["k"], like, global_size=128, local_size=64)
    assert "Out has no halo" in failure("OUT_OF_BOUNDS", out.compute).message


def test_a_tiled_numpy_output_gives_only_its_shape_and_dtype(common):
    n = 1 << 36
    like, x = np.broadcast_to(np.float32(7), n), da.ones(n, dtype=np.float32, chunks=1 << 24)
    (out,) = launch(common["saxpy"], 2, x, Out(like, tiled=True), global_size=n)
    assert (out.shape, out.dtype) == (like.shape, like.dtype)


def test_an_output_that_all_parts_write_is_refused_by_name(spread):
    n, count = 1 << 14, spread["histogram"]
    values = da.arange(n, dtype=np.int32, chunks=n // 4) % 8

    def refusal(reason, bins):
        error = failure(
            reason, lambda: launch(count, values, bins, da_out, global_size=n)[0].compute()
        )
        assert error.details["argument"] == "bins"
        assert "'bins'" in error.message
        assert "out.sum(axis=0)" in error.message

    da_out, plain = Out(values), np.zeros(8, np.int32)
    for bins in (plain, Out(plain), InOut(plain), In(plain)):
        refusal("INVALID_ARGUMENT", bins)
    assert not plain.any()
    alone = failure("INVALID_ARGUMENT", launch, count, values, plain, In(values), global_size=n)
    assert alone.details["argument"] == "bins"
    refusal("OUT_OF_BOUNDS", Out(da.zeros(8, dtype=np.int32)))
    refusal("UNSUPPORTED", Out(da.zeros((1, 8), dtype=np.int32)))
    refusal("INVALID_LAUNCH", Out(da.zeros(9001, dtype=np.int32)))


def test_what_else_cannot_be_cut_is_refused_at_once(gpu, common):
    x, saxpy = da.ones(4096, dtype=np.float32, chunks=1024), common["saxpy"]

    def refusal(reason, *arguments, **more):
        return failure(reason, launch, saxpy, 2, *arguments, global_size=4096, **more).message

    assert "buffer.read()" in refusal("INVALID_ARGUMENT", gpu.zeros(4096, "f4"), Out(x))
    assert "in a list" in refusal("INVALID_ARGUMENT", [x], Out(x))
    assert "kernq.InOut" in refusal("INVALID_ARGUMENT", x, x)
    assert "no output" in refusal("INVALID_ARGUMENT", x, In(x))
    assert "takes 3 arguments" in refusal("INVALID_ARGUMENT", Out(x))
    assert "compute_chunk_sizes" in refusal("INVALID_ARGUMENT", x[x > 0], Out(x))
    assert "without rows" in refusal("INVALID_ARGUMENT", x.sum(), Out(x))
    assert "from_delayed" in refusal("INVALID_ARGUMENT", dask.delayed(np.ones)(4096), Out(x))
    assert "a Buffer" in refusal("INVALID_ARGUMENT", In(gpu.zeros(4096, "f4"), tiled=True), Out(x))
    by_value = failure("INVALID_ARGUMENT", launch, saxpy, x[:1], x, Out(x), global_size=4096)
    assert "compute()" in by_value.message
    assert "float32" in refusal("INVALID_ARGUMENT", x.astype(float), Out(x))
    assert "NumPy array" in refusal("INVALID_LAUNCH", x[:2500], Out(x))
    assert "kernel.run" in refusal("UNSUPPORTED", x, Out(x), split=False)
    assert "kernel.run" in refusal("UNSUPPORTED", x, Out(x), global_offset=64, local_size=64)


def test_chunks_that_are_not_what_their_array_promised_are_refused(common):
    x = da.ones(4096, dtype=np.float32, chunks=1024)
    for change in (lambda c: c[1:], lambda c: c.astype(np.int32), np.ma.masked_array):
        wrong = x.map_blocks(change, meta=np.empty(0, np.float32))
        (out,) = launch(common["saxpy"], 2, wrong, Out(x), global_size=4096)
        assert "A chunk of 'x'" in failure("INVALID_ARGUMENT", out.compute).message


def test_what_a_part_prints_is_printed(spread, capsys):
    data = da.zeros(4096, dtype=np.int32, chunks=1024)
    launch(spread["announce"], Out(data), global_size=4096)[0].compute()
    assert capsys.readouterr().out == "item 3000\n"
