"""Split, tiled and checked memory on real devices, against NumPy."""

import ctypes
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernqd.protocol.addresses import MAX_STRING_BYTES, AccessKind
from kernqd.worker.devices import split
from kernqd.worker.devices.interface import LocalMemory
from kernqd.worker.devices.virtual import AddressSpace, Fault, Permission, pack
from tests.support import conformance
from tests.support.addresses import UNLIMITED, Job, Rig, as_bytes, padded_grid, translation
from tests.support.slices import ORIGIN, fetch

BODY = np.dtype([("mass", "f4", 9), ("kind", "i2"), ("name", "S5")], align=True)
SEEDED = settings(max_examples=25, deadline=None, derandomize=True, database=None)
LIMITS = st.integers(1, 3000) | st.just(UNLIMITED)

equal = np.testing.assert_array_equal


@pytest.fixture(scope="module", params=["sycl", "cuda"])
def rig(request):
    return Rig.or_skip(request.param, {"sycl": "opencl", "cuda": "cuda"}[request.param])


@pytest.fixture(params=[256, UNLIMITED], ids=["split", "whole"])
def job(rig, request):
    return Job(rig, request.param)


def only_on(backend):
    return pytest.mark.parametrize("rig", [backend], indirect=True)


def numbers(count, dtype=np.int32, high=100):
    return np.random.default_rng(count).integers(0, high, count).astype(dtype)


@pytest.mark.parametrize("name", conformance.CASES)
def test_conformance(job, name):
    case = conformance.CASES[name]()
    arguments, shared_bytes = [], 0
    for value in case.arguments:
        if not isinstance(value, conformance.Scratch):
            arguments.append(value)
        elif job.rig.language == "cuda":
            shared_bytes += value.count * np.dtype(value.dtype).itemsize
        else:
            arguments.append(LocalMemory(value.count * np.dtype(value.dtype).itemsize))
    kernel = job.rig.virtual(case.kernel, "conformance")
    sizes = case.global_size, case.local_size or (64,)
    assert job.run(kernel, arguments, *sizes, box=(3, 2, 1), shared_bytes=shared_bytes) is None
    case.check(case.arguments[case.output])


@SEEDED
@given(st.integers(1, 700), st.integers(1, 700), LIMITS)
def test_gathers_for_any_sizes_and_seams(rig, length, count, limit):
    values, places, out = numbers(length, np.float64), numbers(count, high=length), np.ones(count)
    assert Job(rig, limit).run("gather", [values, places, out], (count,), box=(5, 1, 1)) is None
    equal(out, 1 + values[places])


@SEEDED
@given(st.integers(1, 600), st.integers(1, 9), LIMITS)
def test_copies_for_any_sizes_and_seams(rig, size, count, limit):
    source, target = numbers(3 + size * count, np.int8), np.zeros(size * count, np.int8)
    assert Job(rig, limit).run("move_bytes", [target, source, np.int32(size)], (count,)) is None
    equal(target, source[3:])


@SEEDED
@given(st.integers(1, 3000), LIMITS, LIMITS, st.data())
def test_the_host_reaches_across_seams(rig, size, limit, other_limit, data):
    memory, other = (split.allocate(rig.device, size, each) for each in (limit, other_limit))
    expected, result = numbers(size, np.uint8), np.zeros(size, np.uint8)
    memory.write(0, as_bytes(expected))
    other.write(0, as_bytes(expected[::-1].copy()))
    length = data.draw(st.integers(1, size))
    filled, target, source = (data.draw(st.integers(0, size - length)) for _ in range(3))
    memory.fill(filled, length, 255)
    split.copy(memory, target, other, source, length)
    copied = expected[::-1][source : source + length].copy()
    expected[filled : filled + length] = 255
    expected[target : target + length] = copied
    memory.read(source, as_bytes(result[source:]))
    equal(result[source:], expected[source:])
    memory.free()
    other.free()


def test_a_kernel_that_is_not_sliceable(job):
    values, bins = numbers(640, high=300), np.zeros(300, np.int32)
    assert job.run(job.rig.virtual("count", sliceable=False), [values, bins], (640,)) is None
    equal(bins, np.bincount(values, minlength=300))


def test_structs_across_seams(job):
    bodies, out = np.zeros(100, BODY), np.zeros(100, BODY)
    bodies["mass"], bodies["kind"] = numbers(900).reshape(100, 9), numbers(100, high=9)
    bodies["name"] = np.arange(10000, 10100)
    assert job.run("reverse_bodies", [bodies, out, np.int32(99)], (100,)) is None
    bodies["mass"][np.arange(100), bodies["kind"]] += 1
    equal(out, bodies[::-1])


def test_fills_across_seams(job):
    rows = np.zeros((20, 75), np.int32)
    assert job.run("clear_rows", [rows, np.int32(75), np.int8(1)], (20,)) is None
    equal(rows, np.broadcast_to([0x01010101] * 74 + [0], rows.shape))


@pytest.mark.parametrize("optimised", [True, False])
def test_one_helper_reads_every_kind_of_memory(job, optimised):
    plain = {"opencl": "-cl-opt-disable", "cuda": "-G"}[job.rig.language]
    kernel = job.rig.virtual("every_space", options=() if optimised else (plain,))
    values, out, i = numbers(160), np.zeros(160, np.int32), np.arange(160)
    assert job.run(kernel, [values, out], (160,)) is None
    own = i + values * (i % 3 > 0) + (i % 3 > 1)
    shared = np.repeat(2 * values.reshape(5, 32).sum(axis=1), 32)
    primes = np.array([0, 2, 5, 10, 17])[i % 5]
    equal(out, own + shared + (i % 4) ** 2 + primes + np.cumsum(values) - values)


def test_pointers_behave_as_integers(job):
    data, out, i = numbers(600, np.int8), np.zeros(600, np.int64), np.arange(600)
    assert job.run("integers", [data, out], (600,)) is None
    equal(out, data[i & ~15] + 1000 * (i % 128) + 1_000_000 * i + (i < 9))


def test_tables_of_rows(job):
    a, b = numbers(7 * 150).reshape(7, 150), numbers(7 * 160).reshape(7, 160)
    sums = np.zeros_like(a)
    assert job.run("add_rows", [list(a), list(b), list(sums)], (150, 7), (32, 1)) is None
    equal(sums, a + b[:, :150])


def test_three_tables_of_100_000_rows(rig):
    job, out = Job(rig), np.zeros(1, np.int32)
    job.send(np.zeros(1, np.int32))
    row = job.allocate(4)
    row.write(0, as_bytes(np.int32([21])))
    rows = np.uint64([job.space.map(row, Permission.whole(4)) for _ in range(300_000)])
    arguments = [rows[:100_000], rows[-100_000:], np.full(100_000, job.send(out), np.uint64)]
    assert job.run("add_rows", arguments, (1, 100_000), (1, 50)) is None
    equal(out, [42])


def test_a_pointer_inside_a_struct(job):
    data = np.ones(300, np.float32)
    assert job.run("scale_view", [struct.pack("<Qq", job.send(data), 3)], (100,)) is None
    equal(data, np.tile([2, 1, 1], 100))


def run_in_tiles(job, name, source, extra, rows, halo):
    """Stream a two-dimensional array through a kernel, `rows` at a time."""
    height, row_bytes = len(source), source[0].nbytes
    out = np.zeros_like(source)
    width = source.shape[1]
    grid = padded_grid((width, height), (width, 1)) if width > 1 else padded_grid((height,), (1,))
    kernel = job.rig.virtual(name)
    for first in range(0, height, rows):
        end = min(first + rows, height)
        own = range(first * row_bytes, end * row_bytes)
        wide = range(max(first - halo, 0) * row_bytes, min(end + halo, height) * row_bytes)
        reading, writing = Permission(wide, range(0)), Permission(own, own)
        tile, result = job.allocate(reading.room), job.allocate(writing.room)
        tile.write(wide.start - reading.origin, as_bytes(source)[wide.start : wide.stop])
        job.space.free()
        job.space = AddressSpace(job.rig.device)
        pointers = [job.space.map(tile, reading), job.space.map(result, writing)]
        launch = job.bind(kernel, [*map(pack, pointers), *extra], grid)
        origin, box = ((0, first, 0), (1, end - first, 1))
        if width == 1:
            origin, box = (first, 0, 0), (end - first, 1, 1)
        launch.start(origin, box, None).wait()
        result.read(own.start - writing.origin, as_bytes(out[first:end]))
        tile.free()
        result.free()
        if fault := job.space.fault():
            return fault
    return out


@SEEDED
@given(st.integers(2, 70), st.integers(1, 30), st.integers(1, 9), LIMITS)
def test_tiles_with_halos(rig, width, height, rows, limit):
    image = numbers(width * height, np.float32).reshape(height, width)
    out = run_in_tiles(Job(rig, limit), "stencil", image, np.int32([width, height]), rows, halo=1)
    padded = np.pad(image, ((1, 1), (0, 0)))
    equal(out, padded[:-2] + image + padded[2:])


def test_tiles_keep_vectors_aligned(job):
    vectors = numbers(400, np.float32).reshape(100, 1, 4)
    out = run_in_tiles(job, "vectors", vectors, [], rows=37, halo=0)
    vectors[..., 0] += vectors[..., 3]
    equal(out, vectors)


def test_too_small_a_halo(job):
    image = np.ones((12, 33), np.float32)
    fault = run_in_tiles(job, "stencil", image, np.int32([33, 12]), rows=5, halo=0)
    x = fault.work_item[0]
    assert fault == Fault(AccessKind.READ, 0, 4 * (5 * 33 + x), 4, (x, 4, 0))


@pytest.mark.parametrize("index", [100, 101, -1, -(2**31), 2**31 - 1])
def test_a_stray_read(job, index):
    places, out = np.zeros(300, np.int32), np.zeros(300)
    places[217] = index
    fault = job.run("gather", [np.ones(100), places, out], (300,), box=(2, 1, 1))
    assert fault == Fault(AccessKind.READ, 0, 8 * index, 8, (217, 0, 0))
    equal(out[:192], 1)
    equal(out[256:], 0)  # later slices end at once


def test_a_stray_write_is_not_carried_out(job):
    data, places = np.zeros(400, np.int16), np.int64([199, 150, 200])
    memory = job.allocate(800)
    memory.fill(0, 800, 0)
    pointer = job.space.map(memory, Permission(range(800), range(300, 400)))
    fault = job.run("scatter", [pack(pointer), places], (3,), (1,), box=(1, 1, 1))
    assert fault == Fault(AccessKind.WRITE, 0, 400, 2, (2, 0, 0))
    memory.read(0, as_bytes(data))
    equal(np.flatnonzero(data), [150, 199])


def test_a_stray_atomic(job):
    fault = job.run("count", [np.int32([1, 70, 2]), np.zeros(70, np.int32)], (3,))
    assert fault == Fault(AccessKind.WRITE, 1, 280, 4, (1, 0, 0))


def test_an_access_that_is_partly_inside(job):
    fault = job.run("gather", [np.zeros(404, np.int8), np.int32([50]), np.zeros(1)], (1,))
    assert fault == Fault(AccessKind.READ, 0, 400, 8, (0, 0, 0))


def test_the_work_item_is_that_of_the_whole_launch(job):
    arguments = [np.zeros(4, np.int32), *np.int64([13, 8, 5])]
    fault = job.run("mark", arguments, (16, 9, 6), (4, 3, 2), box=(1, 2, 1))
    assert fault == Fault(AccessKind.WRITE, 0, -12, 4, (13, 8, 5))


def test_a_host_address_in_a_table(job):
    host, row = np.ones(1, np.int32), np.ones(1, np.int32)
    table = np.uint64([job.send(row), host.ctypes.data])
    fault = job.run("add_rows", [[row, row], [row, row], table], (1, 2), (1, 1))
    assert fault == Fault(AccessKind.WRITE, None, host.ctypes.data, 4, (0, 1, 0))
    equal(host, 1)


# In SPIR-V nothing tells a host address from a private one.
@pytest.mark.parametrize(
    ("rig", "is_null"), [("sycl", True), ("cuda", True), ("cuda", False)], indirect=["rig"]
)
def test_a_bad_pointer_in_a_helper_that_also_reads_private_memory(rig, is_null):
    host = np.ones(1, np.int32)
    address = 0 if is_null else host.ctypes.data
    fault = Job(rig).run("peek", [pack(address), np.zeros(1, np.int32)], (1,))
    assert fault == Fault(AccessKind.READ, None, address, 4, (0, 0, 0))


@pytest.mark.parametrize("name", ["search", "stride", "search_together"])
def test_a_loop_that_reads_zeros_for_ever_ends(job, name):
    fault = job.run(name, [np.ones(70, np.int32), np.zeros(32 * 500, np.int64)], (32 * 500,))
    assert (fault.kind, fault.buffer, fault.size) == (AccessKind.READ, 0, 4)
    assert fault.offset >= 280


@pytest.mark.parametrize(("name", "expected"), [("search", 90), ("search_together", 91)])
def test_such_a_loop_is_otherwise_left_alone(job, name, expected):
    out = np.zeros(64, np.int64)
    assert job.run(name, [np.int32([0] * 90 + [42]), out], (64,)) is None
    equal(out, expected)


def test_a_wait_for_a_work_item_that_strayed_ends(rig):
    fault = Job(rig).run("wait_for_flag", [np.zeros(1, np.int32), np.ones(1, np.int32)], (2,), (1,))
    assert fault == Fault(AccessKind.READ, 1, -4, 4, (0, 0, 0))


def test_printf_takes_strings_from_buffers(job, capfd):
    text = np.frombuffer(b"abc" + b"-" * 250 + b"across the seam\0", np.uint8).copy()
    assert job.run("greet", [text, np.int32(253)], (1,)) is None
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out == "253 across the seam,  1.50 abc literal|\n"


@pytest.mark.parametrize(
    ("length", "expected"),
    [(300, (AccessKind.READ, 0, 300, 1)), (2000, (AccessKind.PRINT, 0, 5, MAX_STRING_BYTES))],
)
def test_a_string_without_an_end(job, length, expected):
    fault = job.run("greet", [np.full(length, ord("x"), np.uint8), np.int32(5)], (1,))
    assert fault == Fault(*expected, (0, 0, 0))


@only_on("sycl")
def test_unaligned_vectors_across_seams(job):
    data, out = numbers(605, np.float32), np.zeros(602, np.float32)
    assert job.run("loose_vectors", [data, out], (200,)) is None
    equal(out[2:], data[1:601] + data[5:])
    fault = Job(job.rig, job.max_allocation).run("loose_vectors", [data, out[:-1]], (200,))
    assert fault == Fault(AccessKind.WRITE, 1, 4 * 599, 12, (199, 0, 0))


@only_on("sycl")
def test_misaligned_fields_in_a_vectorised_kernel(job):
    items, triples = np.zeros(512, "i1, i2, i4, f4, f8"), numbers(3 * 512, np.float32)
    for name in items.dtype.names:
        items[name] = numbers(512)
    assert job.run("busy", [items, triples, np.int32(3)], (512,)) is None
    for name in items.dtype.names:
        equal(items[name], numbers(512) + 1)
    equal(triples, numbers(3 * 512) + 1)


@only_on("sycl")
def test_halves_across_seams(job):
    data, out, padded = numbers(401, np.float16), np.zeros(403, "f2"), np.zeros(400, "f2")
    assert job.run("halves", [data, out, padded], (100,)) is None
    equal(out[3:], data[1:] + np.repeat(data[:100], 4))
    equal(padded.reshape(100, 4)[:, :3], data[:400].reshape(100, 4)[:, :3])


@only_on("sycl")
def test_built_ins_with_pointer_results(job):
    data, sums, exponents = numbers(200, np.float32), np.zeros(200, "f4"), np.zeros(200, "i4")
    assert job.run("second_results", [data, sums, exponents], (200,)) is None
    np.testing.assert_allclose(sums, np.sin(data) + np.cos(data) + np.frexp(data)[0], atol=1e-5)
    equal(exponents, np.frexp(data)[1])


@only_on("sycl")
def test_asynchronous_copies(job):
    data, out = numbers(299, np.int64), np.zeros(150, np.int64)
    assert job.run("staged", [data, out], (3 * 16,), (16,)) is None
    equal(out, data[::2])
    fault = Job(job.rig, job.max_allocation).run("staged", [data[:-1], out], (3 * 16,), (16,))
    assert fault == Fault(AccessKind.READ, 0, 8 * 298, 8, (2 * 16 + 49 % 16, 0, 0))


@only_on("sycl")
def test_sub_groups_keep_their_size(rig):
    _, plain = rig.load(translation(rig.info, "opencl"), ["sub_group_sizes"])
    expected, out = rig.zeros(64), np.zeros(64, np.uint32)
    plain.bind([expected], padded_grid((64,), (32,))).start(ORIGIN, (2, 1, 1), None).wait()
    assert Job(rig).run("sub_group_sizes", [out], (64,)) is None
    equal(out, fetch(expected, 64))


@only_on("cuda")
def test_calls_through_pointers_and_the_heap(job):
    data, out, i = numbers(201), np.zeros(200, np.int32), np.arange(200)
    assert job.run("indirect", [data, out], (200,), (40,)) is None
    equal(out, data[i + i % 2] + 100 + data[0])


@pytest.mark.parametrize("last", [0, 2, 4])
@only_on("cuda")
def test_inline_assembly(job, last):
    data, out = numbers(4 * 63 + last), np.zeros(64, np.int32)
    assert job.run("assembly", [data, out, np.int32(4 * last)], (64,)) is None
    equal(out, np.pad(data, (0, 4 - last)).reshape(64, 4).sum(axis=1))
