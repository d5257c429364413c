"""Structs are checked field by field, in every language that has them."""

import re

import numpy as np
import pytest

import kernq
from tests.support import languages
from tests.support.daemon import failure
from tests.support.prebuilt import spirv_of

HEADS = {
    "opencl": "#define KERNEL kernel void\n#define GLOBAL global\n",
    "cuda": "#define KERNEL __global__ void\n#define GLOBAL\n",
    "sycl": """
        #include <sycl/sycl.hpp>
        using sycl::float4;
        #define KERNEL SYCL_EXT_ONEAPI_FUNCTION_PROPERTY( \\
            (sycl::ext::oneapi::experimental::nd_range_kernel<1>)) void
        #define GLOBAL
    """,
}
SOURCE = """
typedef struct Point { float x, y; } Point;
typedef struct Tag { short id; double mass; } Tag;
typedef struct Body { unsigned char kind; Tag tags[2]; float4 v; unsigned grid[2][4]; } Body;
typedef struct Either { int which; union { float real; int whole; } value; } Either;

KERNEL points(GLOBAL const Point *p, GLOBAL float *o) { o[0] = p[1].x; o[1] = p[1].y; }
KERNEL point(Point p, GLOBAL float *o) { o[0] = p.x; o[1] = p.y; }
KERNEL tags(GLOBAL const Tag *p, GLOBAL float *o) { o[0] = p[1].id; o[1] = p[1].mass; }
KERNEL rows(GLOBAL Point *GLOBAL *p, GLOBAL float *o) { o[0] = p[0][1].x; o[1] = p[0][1].y; }
KERNEL either(Either p, GLOBAL float *o) { o[0] = p.which; o[1] = p.value.whole; }
KERNEL bodies(GLOBAL Body *p, Body one) {
    p[1] = one;
    p[1].tags[1].mass += one.kind + one.grid[1][2];
}
"""
POINT = np.dtype([("x", "f4"), ("y", "f4")])
TAG = np.dtype([("id", "i2"), ("mass", "f8")], align=True)
BODY = np.dtype(
    {
        "names": ["kind", "tags", "v", "grid"],
        "formats": ["u1", (TAG, 2), ("f4", 4), ("u4", (2, 4))],
        "offsets": [0, 8, 48, 64],
        "itemsize": 96,
    }
)
XY = np.array([[0, 0], [3, 4]], "f4")


@pytest.fixture(params=[*languages.WITH_POINTERS, "spirv"])
def language(request):
    return request.param


@pytest.fixture
def program(gpu, language):
    languages.require(gpu, "opencl" if language == "spirv" else language)
    if language == "spirv":
        return gpu.compile(spirv_of("opencl", HEADS["opencl"] + SOURCE).code, language="spirv")
    return gpu.compile(HEADS[language] + SOURCE, language=language)


def pair(kernel, argument):
    kernel.run(argument, out := np.zeros(2, "f4"), global_size=1)
    return out.tolist()


def refusal(kernel, argument):
    return failure("INVALID_ARGUMENT", pair, kernel, argument).message


@pytest.mark.filterwarnings("error:Argument")
def test_other_ways_to_hold_the_same_bytes_pass(program):
    for data in (
        XY,
        XY.ravel(),
        XY.view(POINT),
        XY.view("f4,f4"),
        XY.view([("xy", "f4", 2)]),
        XY.view("c8"),
        XY.view("u1"),
        XY.view("V8"),
    ):
        assert pair(program["points"], data) == [3, 4], data.dtype
        assert pair(program["point"], data.reshape(2, -1)[1]) == [3, 4], data.dtype
    other_sign = np.array([(0, 0), (3, 4)], np.dtype("u2,f8", align=True))
    assert pair(program["tags"], other_sign) == [3, 4]
    assert pair(program["tags"], np.array([(0, 0, 0), (3, 0, 4)], "i2,3i2,f8")) == [3, 4]
    assert pair(program["either"], np.int32([3, 4])) == [3, 4]


def test_wrong_fields_are_refused_with_both_layouts(gpu, program):
    for dtype in ("f8", "i8", "i4,i4", "f4,i4", [("xy", "f8")]):
        data = np.zeros(2, dtype)
        for message in (
            refusal(program["points"], data),
            refusal(program["points"], gpu.to_device(data)[1:]),
            refusal(program["point"], data[0]),
            refusal(program["rows"], [data]),
        ):
            assert re.search(r"Point, 8 bytes +yours, 8 bytes\n +0 +\w+: float32 +0 ", message)
    assert "float64" in refusal(program["points"], XY.astype(float))
    assert "int32[2]" in refusal(program["points"], XY.astype("i4"))
    misplaced = {"names": ["a", "b"], "formats": ["i2", "f8"], "offsets": [0, 2], "itemsize": 16}
    assert re.search(r"8 +\w+: float64 +2 +b: ", refusal(program["tags"], np.zeros(2, misplaced)))
    assert "differ" in refusal(program["either"], np.float32([3, 4]))


def test_plain_numbers_that_may_be_the_bits_pass_with_a_warning(gpu, program):
    mixed = np.array([(0, 0), (3, 4)], TAG)
    for name, data in [
        ("points", XY.view("u8")[:, 0]),
        ("points", gpu.to_device(XY.view("u4"))),
        ("point", XY.view("u8")[1, 0]),
        ("rows", [XY.view("u4")]),
        ("tags", mixed.view("f8").reshape(2, 2)),
        ("tags", mixed.view("i2").reshape(2, 8)),
    ]:
        with pytest.warns(RuntimeWarning, match=r"(?s)not converted.*yours.*view\(np.uint8\)"):
            assert pair(program[name], data) == [3, 4]


def test_a_launch_that_passed_does_not_vouch_for_other_fields(gpu, program):
    good, bad, out = XY.view(POINT)[:, 0], XY.view("f4,i4")[:, 0], gpu.zeros(2, "f4")
    for name, pick in [("points", slice(None)), ("point", 1)]:
        for _ in range(3):
            assert pair(program[name], good[pick]) == [3, 4]
        assert "differ" in refusal(program[name], bad[pick])
    with gpu.queue() as queue:
        for _ in range(3):
            queue.launch(program["point"], good[1], out, global_size=1)
        failure("INVALID_ARGUMENT", queue.launch, program["point"], bad[1], out, global_size=1)
    assert out.read().tolist() == [3, 4]


def test_a_nested_field_is_checked_in_an_array_and_by_value(program, language):
    tag = np.dtype([("id", "i2"), ("mass", "i8")], align=True)
    formats = ["u1", (tag, 2), ("f4", 4), ("u4", (2, 4))]
    wrong = np.dtype({"names": BODY.names, "formats": formats, "offsets": [0, 8, 48, 64]})
    for many, one in [(wrong, BODY), (BODY, wrong)]:
        arguments = np.zeros(2, many), np.zeros((), one)
        error = failure("INVALID_ARGUMENT", program["bodies"].run, *arguments, global_size=1)
        assert f"'{'f1[0].f1' if language == 'spirv' else 'tags[0].mass'}'" in error.message
        assert "16  tags[2].mass: int64" in error.message


def test_the_offered_dtype_gives_the_right_result(program, language):
    kernel = program["bodies"]
    dtype = kernel.dtype("p")
    message = failure("INVALID_ARGUMENT", kernel.run, XY, XY, global_size=1).message
    assert eval(re.search(r"which is (np.dtype\(.*\))\.$", message)[1]) == dtype == kernel.dtype(1)
    assert dtype == BODY or language == "spirv"
    many, one = np.zeros(2, dtype), np.array((1, [(2, 3), (4, 5)], [6, 7, 8, 9], 10), dtype)
    kernel.run(many, one, global_size=1)
    assert many.view(BODY)["tags"][1].tolist() == [(2, 3), (4, 16)]
    assert many.view(BODY)["v"][1].tolist() == [6, 7, 8, 9]
    assert program["points"].dtype("o" if language != "spirv" else 1) == np.float32
    assert program["rows"].dtype(0) == program["point"].dtype(0)
    failure("INVALID_ARGUMENT", kernel.dtype, "nobody")


def test_fields_of_one_type_in_the_wrong_order_are_refused(program, language):
    swapped = XY.view([("y", "f4"), ("x", "f4")])
    if language == "spirv":  # It keeps no names.
        assert pair(program["points"], swapped) == [3, 4]
    else:
        assert "field 'x'" in refusal(program["points"], swapped)


def test_local_memory_needs_only_the_size(gpu):
    languages.require(gpu, "opencl")
    source = """typedef struct Pair { float x; int n; } Pair;
        kernel void k(local Pair *p, global float *o) {
            p->x = 3, p->n = 4;
            o[0] = p->x, o[1] = p->n;
        }
    """
    kernel = gpu.compile(source, language="opencl")["k"]
    for dtype in ("f8", "i4,i4", kernel.dtype("p")):
        assert pair(kernel, kernq.Local(1, dtype)) == [3, 4]
    assert "kernq.Local((count, 8), np.uint8)" in refusal(kernel, kernq.Local(1, "f4"))
    assert pair(kernel, kernq.Local((1, 8), np.uint8)) == [3, 4]
