"""Arrays and values as people have them."""

import array
import fractions

import numpy as np
import pytest

import kernq
from tests.support import portable
from tests.support.daemon import failure

VIEWS = {
    "plain": lambda a: a,
    "transposed": lambda a: a.T,
    "strided": lambda a: a[::2, 1::3],
    "reversed": lambda a: a[::-1, ::-1],
    "column": lambda a: a[:, 2],
    "0-d": lambda a: a[1, 2, ...],
    "empty": lambda a: a[:0],
}


@pytest.fixture(params=[True, False], ids=["shared", "grpc"])
def either(daemon, request):
    return daemon.connect(shared_memory=request.param)


@pytest.fixture
def number(either):
    """Adds each element's place in C order to it."""
    source = "KERNEL number(GLOBAL int *a) { a[get_global_id(0)] += get_global_id(0); }"
    return portable.compile(either, source)["number"]


@pytest.mark.parametrize("shape", [(7, 11), (1201, 1103)], ids=["small", "large"])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_the_kernel_sees_c_order_and_results_go_through_the_view(number, view, order, shape):
    base = np.random.default_rng(0).integers(0, 1000, shape).astype(f"{order}i4")
    expected = base.copy()
    view(expected)[...] += np.arange(view(base).size, dtype=np.int32).reshape(view(base).shape)
    number.run(view(base), global_size=view(base).size)
    np.testing.assert_array_equal(base, expected)


def test_an_array_of_many_chunks_and_a_memory_map(number, tmp_path):
    count = (30 << 20) + 17
    mapped = np.memmap(tmp_path / "data", np.int32, "w+", shape=count)
    mapped[:] = 5
    number.run(mapped, global_size=count)
    assert (np.fromfile(tmp_path / "data", np.int32) == np.arange(5, count + 5)).all()


def test_records_that_straddle_chunks(either):
    records = np.zeros(600_000, [("a", ">i4"), ("b", "<f4"), ("c", "<i4")])
    records["a"] = records["c"] = np.arange(len(records))
    source = """typedef struct { int a; float b; int c; } Record;
        KERNEL k(GLOBAL Record *r) { r += get_global_id(0); r->b = r->a; r->a += r->c; }"""
    portable.compile(either, source)["k"].run(records[::-1], global_size=len(records))
    assert (records["a"] == 2 * records["c"]).all()
    assert (records["b"] == records["c"]).all()


@pytest.mark.parametrize("count", [10, 1_000_000])
def test_directions(common, count):
    x, y = np.arange(count, dtype=np.float32), np.full(count, 7, np.float32)
    common["saxpy"].run(2.0, x, kernq.In(y), global_size=count)
    assert (y == 7).all()
    common["saxpy"].run(2.0, x, kernq.Out(y), global_size=count)
    assert (y == 2 * x).all()


@pytest.mark.parametrize("count", [10, 1_000_000])
def test_read_only_arrays(common, count):
    ones, out = np.broadcast_to(np.int32(1), count), np.zeros(count, np.int32)
    common["copy"].run(ones, out, global_size=count)
    assert (out == 1).all()
    common["add"].run(ones, 0, global_size=count)
    assert (
        "read-only"
        in failure("INVALID_ARGUMENT", common["add"].run, ones, 1, global_size=count).message
    )
    failure("INVALID_ARGUMENT", common["add"].run, kernq.Out(ones), 1, global_size=count)


def test_the_same_array_twice_is_one_on_the_device(gpu, common):
    x = np.arange(100, dtype=np.float32)
    common["saxpy"].run(2.0, x, x, global_size=100)
    assert (x == 3 * np.arange(100)).all()
    source = """KERNEL turn(GLOBAL const float *a, GLOBAL float *b) {
        b[get_global_id(0)] += a[99 - get_global_id(0)]; }"""
    portable.compile(gpu, source)["turn"].run(kernq.In(x), kernq.Out(x), global_size=100)
    assert (x == 3 * np.arange(100)[::-1]).all()


def test_in_and_out_are_kept_apart_in_tables_and_for_any_kind_of_array(gpu):
    source = """
        #define TURN(to, from) to[get_global_id(0)] += from[2 - get_global_id(0)]
        KERNEL flat(GLOBAL int *to, GLOBAL int *from) { TURN(to, from); }
        KERNEL rows(GLOBAL int *GLOBAL *to, GLOBAL int *GLOBAL *from) { TURN(to[0], from[0]); }"""
    program, x = portable.compile(gpu, source), array.array("i", [1, 2, 3])
    program["flat"].run(kernq.Out(x), kernq.In(x), global_size=3)
    assert x.tolist() == [3, 2, 1]
    program["rows"].run(kernq.Out([x]), [kernq.In(x)], global_size=3)
    assert x.tolist() == [1, 2, 3]
    error = failure("INVALID_ARGUMENT", program["flat"].run, kernq.Out(x), x, global_size=3)
    assert error.details["arguments"] == ["to", "from"]


def test_steps_from_in_to_out_swap_two_places(daemon, gpu, common):
    daemon.reload(device_memory="2.5MiB")
    x = np.ones(1 << 18, np.float32)
    step = common["saxpy"].step(-1.0, kernq.In(x), kernq.Out(x), global_size=len(x))
    gpu.run([step] * 5)
    assert (x == -1).all()


def test_an_array_beside_a_read_only_view_of_it(common):
    x = np.arange(4, dtype=np.float32)
    view = x.view()
    view.flags.writeable = False
    common["saxpy"].run(2.0, view, x, global_size=4)
    assert x.tolist() == [0, 3, 6, 9]


def test_a_step_keeps_the_record_as_it_was(gpu):
    source = (
        "typedef struct { int at, value; } P; KERNEL k(GLOBAL int *a, P p) { a[p.at] = p.value; }"
    )
    kernel, out = portable.compile(gpu, source)["k"], np.zeros(3, np.int32)
    record, steps = np.zeros(1, [("at", "i4"), ("value", "i4")])[0], []
    for at in range(3):
        record["at"], record["value"] = at, at + 10
        steps.append(kernel.step(out, record, global_size=1))
    gpu.run(steps)
    assert out.tolist() == [10, 11, 12]


def test_a_view_of_some_fields_spares_the_others(gpu):
    records = np.array([(1, 9), (2, 9)], [("x", "i4"), ("y", "i4")])
    source = "typedef struct { int x, y; } P; KERNEL k(GLOBAL P *p) { p[0].x = 5; }"
    portable.compile(gpu, source)["k"].run(kernq.Out(records[["x"]]), global_size=1)
    assert records.tolist() == [(5, 9), (0, 9)]


def test_a_range_in_a_with_block_leaves_its_buffer(gpu):
    buffer = gpu.zeros(3, np.int32)
    with buffer[1:] as rest:
        rest.fill(1)
    assert buffer.read().tolist() == [0, 1, 1]


def test_slips_about_jobs_are_kernq_errors(gpu):
    out = np.zeros(2, np.int32)
    job = gpu.submit([kernq.Fill(out, 4)])
    failure("INVALID_ARGUMENT", job.result, "soon")
    job.result(timeout=float("inf"))
    assert out.tolist() == [4, 4]
    for call in (gpu.job, gpu.cancel, gpu.delete_result):
        failure("INVALID_ARGUMENT", call, job)
    failure("INVALID_ARGUMENT", gpu.jobs, ended=-1)
    assert "The target" in failure("INVALID_ARGUMENT", gpu.run, [kernq.Fill([1], 2)]).message


def test_overlapping_outputs_are_refused_by_name(gpu):
    source = "KERNEL two(GLOBAL int *left, GLOBAL int *right) { *left = 1; *right = 2; }"
    two, data = portable.compile(gpu, source)["two"], np.zeros(10, np.int32)
    error = failure("INVALID_ARGUMENT", two.run, data[:6], data[4:], global_size=1)
    assert error.details["arguments"] == ["left", "right"]
    assert not data.any()
    two.run(data[::2], data[1::2], global_size=1)
    assert data[:3].tolist() == [1, 2, 0]


def test_anything_with_an_array_protocol(common):
    class Wrapper:
        def __init__(self, copies):
            self.data, self.copies = np.arange(4, dtype=np.int32), copies

        def __array__(self, dtype=None, copy=None):
            return self.data.copy() if self.copies else self.data

    viewed, plain = Wrapper(copies=False), array.array("i", [0] * 4)
    common["add"].run(viewed, 10, global_size=4)
    assert viewed.data.tolist() == [10, 11, 12, 13]
    common["copy"].run(Wrapper(copies=True), plain, global_size=4)
    assert plain.tolist() == [0, 1, 2, 3]
    failure("INVALID_ARGUMENT", common["add"].run, Wrapper(copies=True), 10, global_size=4)


def test_inputs_may_change_once_submit_returns(gpu, common):
    count = 1 << 20
    gate, source, out = (
        gpu.zeros(2 * count, np.int32),
        np.ones(count, np.int32),
        np.zeros(count, np.int32),
    )
    blocker = gpu.submit(
        [common["endure"].step(gpu.zeros(1, np.uint32), global_size=1 << 36), kernq.Fill(gate, 0)]
    )
    waiting = common["copy"].submit(source, gate[:count], global_size=count)
    viewing = common["copy"].submit(
        kernq.In(np.broadcast_to(source[:1], count)), gate[count:], global_size=count
    )
    free = common["copy"].submit(source, out, global_size=count)
    source[:] = 2
    assert "same buffers" in portable.wait_for(waiting, "waiting").text
    blocker.cancel()
    waiting.result(), viewing.result(), free.result()
    assert (gate.read() == 1).all()
    assert (out == 1).all()


def test_arguments_by_name(gpu):
    source = "KERNEL k(GLOBAL float *grid, int block, float a) { grid[0] = block * a; }"
    kernel, grid = portable.compile(gpu, source)["k"], np.zeros(1, np.float32)
    kernel.run(a=fractions.Fraction(1, 2), block=np.int32(3), grid=grid, global_size=1)
    assert grid[0] == 1.5
    kernel.run(grid, True, 4, grid=1, block=1)
    assert grid[0] == 4
    for named, words in [({"b": 1}, "no parameter 'b'"), ({"a": 1}, "no value for block")]:
        assert (
            words in failure("INVALID_ARGUMENT", kernel.run, grid, global_size=1, **named).message
        )
    assert (
        "twice" in failure("INVALID_ARGUMENT", kernel.run, grid, 1, 2, a=1, global_size=1).message
    )


def test_structs_and_vectors(gpu):
    source = """
        typedef struct { char tag; double mass; float4 at; } Body;
        KERNEL k(GLOBAL Body *bodies, Body model, float4 shift, float3 scale, GLOBAL float4 *out) {
            size_t i = get_global_id(0);
            bodies[i].mass += model.mass + model.tag;
            bodies[i].at.w = model.at.y + shift.w;
            out[i].z = scale.z;
        }"""
    body = np.dtype(
        {"names": ["tag", "mass", "at"], "formats": ["i1", "f8", "4f4"], "offsets": [0, 8, 16]}
    )
    kernel, bodies, out = (
        portable.compile(gpu, source)["k"],
        np.zeros(5, body),
        np.zeros((5, 4), "f4"),
    )
    model = np.array((3, 0.5, [0, 20, 0, 0]), body)[()]
    kernel.run(bodies, model, (0, 0, 0, 2), np.float32([1, 2, 9]), out, global_size=5)
    assert (bodies["mass"] == 3.5).all()
    assert (bodies["at"][:, 3] == 22).all()
    assert (out[:, 2] == 9).all()
    packed = np.zeros(5, [("tag", "i1"), ("mass", "f8"), ("at", "4f4")])
    for wrong in [(packed, model), (bodies, packed[0])]:
        error = failure(
            "INVALID_ARGUMENT", kernel.run, *wrong, (0,) * 4, (0,) * 3, out, global_size=5
        )
        assert "25 bytes, and Body has 32" in error.message


def test_an_array_of_3_vectors_follows_its_language(gpu):
    kernel = portable.compile(gpu, "KERNEL k(GLOBAL float3 *v) { v[get_global_id(0)].z = 1; }")["k"]
    width = 3 if portable.language_of(gpu) == "cuda" else 4
    vectors = np.zeros((8, width), np.float32)
    kernel.run(vectors, global_size=8)
    assert (vectors[:, 2] == 1).all()
    if width == 4:
        error = failure("INVALID_ARGUMENT", kernel.run, np.zeros((8, 3), "f4"), global_size=6)
        assert "room of four" in error.message


def test_half_complex_and_bool(gpu):
    cuda = portable.language_of(gpu) == "cuda"
    source = (
        ("#include <cuda_fp16.h>\n#define vload_half(i, p) __half2float(p[i])\n" * cuda)
        + """
        KERNEL k(GLOBAL const half *h, GLOBAL float2 *z, float2 w, GLOBAL uchar *positive) {
            size_t i = get_global_id(0);
            z[i].x += w.x * vload_half(i, h);
            z[i].y += w.y;
            positive[i] = z[i].x > 0;
        }"""
    )
    h, z, positive = np.float16([-1.5, 2]), np.complex64([1j, 2j]), np.zeros(2, bool)
    portable.compile(gpu, source)["k"].run(h, z, 2 + 3j, positive, global_size=2)
    assert z.tolist() == [-3 + 4j, 4 + 5j]
    assert positive.tolist() == [False, True]


def test_a_null_pointer(gpu):
    source = "KERNEL k(GLOBAL int *maybe, GLOBAL int *out) { *out = maybe ? 1 : 2; }"
    out = np.zeros(1, np.int32)
    portable.compile(gpu, source)["k"].run(None, out, global_size=1)
    assert out[0] == 2


def test_a_long_queue_of_large_inputs_does_not_fill_the_daemons_memory(daemon):
    daemon.reload(device_memory="64MiB")
    gpu, data = daemon.connect(daemon.tcp), np.zeros(2_000_000, np.int32)
    data.flags.writeable = False
    copy, jobs = portable.compile(gpu)["copy"], []
    out = gpu.zeros(1, np.uint32)
    jobs.append(portable.compile(gpu)["endure"].submit(out, global_size=1 << 36, local_size=64))
    jobs += [copy.submit(data, out.view(np.int32), global_size=1) for _ in range(150)]
    for job in reversed(jobs):
        job.cancel()
    for job in jobs:
        failure("CANCELLED", job.result)
