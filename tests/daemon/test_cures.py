"""A refusal's cure, followed to the letter, gives the right result."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import kernq
from tests.support import cli, languages, portable
from tests.support.daemon import failure

SOURCE = """
typedef struct Pair { float x, y; } Pair;
typedef struct Item { float price; int count; } Item;
KERNEL reals(GLOBAL float *a) { a[get_global_id(0)] *= 2; }
KERNEL ints(GLOBAL int *a) { a[get_global_id(0)] *= 2; }
KERNEL twos(GLOBAL float2 *a) { a += get_global_id(0); a->x *= 2, a->y *= 2; }
KERNEL pairs(GLOBAL Pair *a) { a += get_global_id(0); a->x *= 2, a->y *= 2; }
KERNEL keep(GLOBAL Item *a, Item item) { a[0] = item; }
KERNEL pick(GLOBAL float *a, float2 z) { a[0] = z.y; }
KERNEL letters(GLOBAL const char *text, char c, GLOBAL int *a) { a[0] = text[1] - c; }
KERNEL next(GLOBAL const float *x, GLOBAL float *y, int n) {
    size_t i = get_global_id(0);
    y[i] += x[i + 1 < n ? i + 1 : i];
}
"""
OPENCL = """
kernel void threes(global float3 *a) { a[get_global_id(0)] *= 2; }
kernel void scratch(local float4 *room, global float *a) {
    room[get_local_id(0)] = get_local_id(0);
    barrier(CLK_LOCAL_MEM_FENCE);
    a[get_local_id(0)] = room[3 - get_local_id(0)].w;
}
kernel void look(read_only image2d_t picture, global float4 *a) {
    *a = read_imagef(picture, (int2)(0, 0));
}
"""
SYCL = """#include <complex>
#include <sycl/sycl.hpp>
#define KERNEL SYCL_EXT_ONEAPI_FUNCTION_PROPERTY( \\
    (sycl::ext::oneapi::experimental::nd_range_kernel<1>))
KERNEL void turn(std::complex<float> *a) {
    auto &z = a[sycl::ext::oneapi::this_work_item::get_nd_item<1>().get_global_id(0)];
    z = {-z.imag(), z.real()};
}
KERNEL void ported(sycl::nd_item<1> item, float *a) { *a = 1; }
template <class T> KERNEL void one(T *a) { *a = 1; }
"""
REALS = np.arange(4.0)
COMPLEX = REALS + 1j * REALS[::-1]


@pytest.fixture
def program(gpu):
    return portable.compile(gpu, SOURCE)


def program_in(gpu, language, source):
    languages.require(gpu, language)
    return gpu.compile(source, language=language)


def refusal(kernel, *arguments, reason="INVALID_ARGUMENT", **named):
    return failure(reason, kernel.run, *arguments, **{"global_size": 4} | named).message


def after_the_cure(gpu, kernel, a):
    names = {"np": np, "gpu": gpu, "a": a}
    exec(re.search(r": (a = .*?\))\.( |$)", refusal(kernel, a))[1], names)
    kernel.run(names["a"], global_size=4)
    assert type(names["a"]) is type(a)
    return np.asarray(names["a"])


@pytest.mark.parametrize(
    ("kernel", "data", "expected"),
    [
        ("reals", REALS, 2 * REALS),
        ("ints", np.arange(4), 2 * REALS),
        ("ints", np.arange(4, dtype="u4"), 2 * REALS),
        ("ints", COMPLEX, 2 * REALS),
        ("twos", COMPLEX, 2 * COMPLEX),
        ("twos", np.c_[REALS, -REALS], 2 * np.c_[REALS, -REALS]),
        ("pairs", COMPLEX, 2 * COMPLEX),
        ("pairs", np.c_[REALS, -REALS], 2 * np.c_[REALS, -REALS]),
        ("pairs", np.int32([[1, 2]] * 4), [[2, 4]] * 4),
    ],
)
def test_conversions_lose_nothing(gpu, program, kernel, data, expected):
    for a in (data, gpu.to_device(data)):
        np.testing.assert_array_equal(after_the_cure(gpu, program[kernel], a), expected)
    assert "astype" not in refusal(program[kernel], gpu.to_device(data))


def test_rows_of_three_get_a_fourth(gpu):
    threes, rows = program_in(gpu, "opencl", OPENCL)["threes"], np.arange(12.0).reshape(4, 3)
    for a in (rows, gpu.to_device(rows)):
        np.testing.assert_array_equal(after_the_cure(gpu, threes, a)[:, :3], 2 * rows)
    assert "room of four" in refusal(threes, np.zeros(9, "f4"))


def test_real_numbers_for_complex_ones_stay_apart(gpu):
    turn = program_in(gpu, "sycl", SYCL)["turn"]
    for a in (REALS, COMPLEX):
        np.testing.assert_array_equal(after_the_cure(gpu, turn, a), 1j * a)


def test_values(program):
    a, keep = np.zeros(1, "f4"), program["keep"]
    assert "complex64" in refusal(program["pick"], a, np.complex128(1 + 2j))
    assert "tuple of 2 numbers" in refusal(program["pick"], a, 1.0)
    for z in (np.complex64(1 + 2j), 1 + 2j, (1, 2)):
        program["pick"].run(a := np.zeros(1, "f4"), z, global_size=1)
        assert a == 2

    items = np.zeros(1, keep.dtype("a"))
    cure = re.search(r"np.array\(.*\)\)", refusal(keep, items, (1.5, 2)))[0]
    keep.run(items, eval(cure, {"np": np, "kernel": keep, "values": (1.5, 2)}), global_size=1)
    assert items.tolist() == [(1.5, 2)]

    letters, a = program["letters"], np.zeros(1, "i4")
    cure = re.search(r"np.frombuffer.*\)", refusal(letters, "kq", 97, a))[0]
    text = eval(cure, {"np": np, "text": "kq"})
    assert "ord(" in refusal(letters, text, "a", a)
    letters.run(text, ord("a"), a, global_size=1)
    assert a == 16


def test_local_memory_that_was_left_out(gpu):
    scratch, a = program_in(gpu, "opencl", OPENCL)["scratch"], np.zeros(4, "f4")
    for arguments in [(a,), (64, a), (kernq.Local(3, "f8"), a)]:
        cure = re.search(r"kernq.Local\(.*\)", refusal(scratch, *arguments))[0]
        room = eval(cure, {"kernq": kernq, "np": np, "count": 4})
        scratch.run(room, out := a.copy(), global_size=4, local_size=4)
        assert out.tolist() == [3, 2, 1, 0]


def test_the_most_useful_refusal_comes_first(gpu):
    look, sycl = program_in(gpu, "opencl", OPENCL)["look"], program_in(gpu, "sycl", SYCL)
    for arguments, named in [((REALS,), {}), (("?",), {}), ((), {"a": REALS})]:
        assert "is an image" in refusal(look, *arguments, reason="UNSUPPORTED", **named)
        assert "get_nd_item" in refusal(sycl["ported"], *arguments, reason="UNSUPPORTED", **named)
        assert "program['one<float>']" in refusal(sycl["one"], *arguments, **named)


def test_slips_with_python_kernels(gpu):
    source = (
        "import numba_dpex as dpex\n"
        "@dpex.kernel\n"
        "def old(a, b):\n    b[dpex.get_global_id(0)] = a[0]\n"
        "def new(item, a, b):\n    b[item.get_id(0)] = a[1]\n"
    )
    program, b = program_in(gpu, "python", source), np.zeros(4)
    assert "item.get_" in refusal(program["old"], REALS, b, reason="COMPILE_FAILED")
    assert "takes 2 arguments after its item" in refusal(program["new"], b)
    assert "Its item is no argument" in refusal(program["new"], None, REALS, b)
    too_many = {"reason": "INVALID_LAUNCH", "global_size": (1, 1, 1, 4)}
    assert "one, two or three" in refusal(program["new"], REALS, b, **too_many)
    records = np.array([(1, 0)] * 4, [("x", "f8"), ("y", "f8")])
    assert "views such as a['x']" in refusal(program["new"], records, b)
    program["new"].run(records["x"], records["y"], global_size=4)
    assert records["y"].tolist() == [1] * 4


@pytest.mark.parametrize(
    ("arguments", "named", "words"),
    [
        (((2.0, REALS, REALS),), {}, "kernel.run(*args"),
        ((REALS, 2.0, REALS), {}, "Check the order"),
        ((2.0, range(4), REALS), {}, "with the dtype np.float32"),
        ((2.0, REALS, kernq.Out((4, 4))), {}, "np.empty(shape, dtype)"),
        ((kernq.In(2.0), REALS, REALS), {}, "number as it is"),
        ((2.0, REALS, REALS), {"local_work_size": 4}, "Did you mean local_size?"),
        ((2.0, REALS, REALS), {"tiled": True}, "kernq.In(a, tiled=True"),
        ((2.0, REALS, REALS), {"timeout": 1}, "time_limit"),
        ((2.0, REALS, REALS), {"detach": True}, "kernel.submit"),
        ((2.0, REALS, REALS), {"depth": 1}, "halo=rows"),
        ((2.0, REALS), {"delta": REALS}, "Its parameters are a, x, y"),
        ((2.0, REALS), {"ys": REALS}, "Its parameters are a, x, y"),
    ],
)
def test_slips_in_a_call(common, arguments, named, words):
    assert words in refusal(common["saxpy"], *arguments, **named)


def test_habits_from_other_libraries(common):
    with pytest.raises(AttributeError, match=r"Write program\['saxpy'\]"):
        _ = common.saxpy
    for habit in (lambda kernel: kernel(REALS), lambda kernel: kernel[1, 4]):
        with pytest.raises(TypeError, match=r"kernel\.run"):
            habit(common["saxpy"])
    assert "shape comes first" in failure("INVALID_ARGUMENT", kernq.Local, np.float32, 4).message
    assert "its len" in refusal(common["add"], REALS, 1, reason="INVALID_LAUNCH", global_size=REALS)


def test_an_array_that_is_too_large_still_goes_both_ways(daemon, common):
    daemon.reload(device_memory=2 << 20)
    a = np.arange(1 << 20, dtype="i4")
    message = refusal(common["add"], a, 1, reason="MEMORY_LIMIT", global_size=len(a))
    tiled = eval(re.search(r"kernq\.\w+\(.*?\)", message)[0], {"kernq": kernq, "a": a})
    common["add"].run(tiled, 1, global_size=len(a))
    np.testing.assert_array_equal(a, np.arange(1 << 20) + 1)


def test_checking_a_program_whose_variables_are_in_use(gpu):
    space = "__device__" if portable.language_of(gpu) == "cuda" else "global"
    source = f"{space} int calls; KERNEL k(GLOBAL int *a) {{ *a = ++calls; }}"
    kernel, a = portable.compile(gpu, source)["k"], np.zeros(1, "i4")
    kernel.run(a, global_size=1)
    message = refusal(kernel, a, reason="UNSUPPORTED", global_size=1, checked=True)
    assert "gpu.compile(source, checked=True)" in message
    kernel = portable.compile(gpu, source, checked=True)["k"]
    for calls in (1, 2):
        kernel.run(a, global_size=1)
        assert a == calls
    assert "checked=True" not in refusal(kernel, None, reason="OUT_OF_BOUNDS", global_size=1)


@pytest.fixture
def run(daemon, gpu, monkeypatch, tmp_path):
    """Runs a kernel from the command line, and returns what that said."""
    monkeypatch.setenv("KERNQ_ADDRESS", daemon.address)
    monkeypatch.chdir(tmp_path)
    np.save("z.npy", COMPLEX)
    file = cli.write_source(gpu, "kernels", SOURCE)
    return lambda line, code=0: cli.kernq("run", file, "-k", *shlex.split(line), code=code).err


def test_the_command_line_converts_a_file(run):
    exec(re.search(r"converted: (.*\))\.", run("twos inout:z.npy -g 4", 2))[1], {"np": np})
    run("twos inout:z-converted.npy -g 4")
    np.testing.assert_array_equal(np.load("z-converted.npy"), 2 * COMPLEX)
    np.testing.assert_array_equal(np.load("z.npy"), COMPLEX)


def test_the_command_line_takes_and_gives_structs(run):
    dtype = re.search(r"Save it with the dtype (.*)\.", run("keep out:a.npy:1 z.npy -g 1", 2))[1]
    np.save("item.npy", np.array((1.5, 2), eval(dtype)))
    run("keep out:a.npy:1 item.npy -g 1")
    assert np.load("a.npy")[["price", "count"]].tolist() == [(1.5, 2)]


def test_the_command_line_tiles_what_is_too_large(daemon, run):
    daemon.reload(device_memory=2 << 20)
    np.save("x.npy", x := np.arange(1 << 20, dtype="f4"))
    line = f"next x.npy inout:x.npy:y.npy {len(x)} -g {len(x)}"
    for code in (3, 3, 1):
        line += " " + re.search(r"--tiled [\w=]+", run(line, code))[0]
    run(line)
    np.testing.assert_array_equal(np.load("y.npy"), x + np.r_[x[1:], x[-1]])
    assert "one of the arrays: x, y" in run(f"{line} --tiled n", 2)


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ("reals out:a.npy:4:float64", 2, "Give float32 as its dtype."),
        ("reals a.npy", 2, "out:a.npy:SHAPE"),
        ("reals out:a.npy", 2, "Add a shape"),
        ("reals in:z.npy", 2, "just its file, z.npy"),
        ("reals a.csv", 2, "np.save"),
        ("reals 3", 2, "Pass a .npy file"),
        ("reals 1,2,3", 2, "Pass a .npy file"),
        ("pick out:a.npy:1 2.0f", 2, "Give 2.0."),
        ("pick out:a.npy:1 2", 2, "Pass 2 numbers"),
        ("reals out:a.npy:4 checked=True", 2, "Give --checked."),
        ("reals out:a.npy:4 --no-split", 0, "because --no-split was given"),
        ("reals null", 1, "Run it with --checked,"),
    ],
)
def test_the_command_line_speaks_its_own_language(run, line, code, words):
    Path("a.csv").write_text("1,2,3,4\n")
    said = run(f"{line} -g 4", code)
    assert words in said
    assert not re.search(r"kernq\.|NumPy|=True|=False|local_size=", said)


def test_the_command_line_leaves_the_users_code_alone(gpu, run):
    file = cli.write_source(gpu, "wrong", "KERNEL k() { checked=True; }")
    assert "{ checked=True; }" in cli.kernq("check", file, code=1).err
