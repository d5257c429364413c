"""SYCL C++ through the real compiler, on the real SYCL device."""

import numpy as np
import pytest

from kernq.errors import Error
from kernqd.compiler.ir import spirv
from kernqd.compiler.ir.spirv.binary import read
from kernqd.compiler.ir.spirv.opcodes import Op
from kernqd.compiler.languages import sycl
from kernqd.core.planning.datatypes import declared
from kernqd.protocol.source import Instance, Source
from tests.support import conformance
from tests.support.conformance import Scratch
from tests.support.front_ends import bench_for, check_case, launch

HEADER = """
namespace syclex = sycl::ext::oneapi::experimental;
using sycl::ext::oneapi::this_work_item::get_nd_item;
#define KERNEL(n) SYCL_EXT_ONEAPI_FUNCTION_PROPERTY((syclex::nd_range_kernel<n>))
"""
INSTANCE = "scale<std::int32_t, 1 + 2>"


@pytest.fixture(scope="module")
def bench():
    return bench_for("sycl")


@pytest.fixture(scope="module")
def suite(bench):
    return bench.translate(conformance.source("sycl"))


@pytest.fixture(scope="module")
def features(bench):
    code = conformance.source("sycl", "features").encode()
    headers = {"lib/kernel.hpp": HEADER}
    source = Source("sycl", code, {"STEP": "7"}, headers, instances=(Instance(INSTANCE),))
    return sycl.translate(source, bench.info)


@pytest.fixture(scope="module")
def kernels(features):
    return {kernel.name: kernel for kernel in features.kernels}


@pytest.mark.parametrize("sliced", [False, True], ids=["whole", "sliced"])
@pytest.mark.parametrize("name", conformance.CASES)
def test_conformance(bench, suite, name, sliced):
    check_case(bench, suite, conformance.CASES[name](), sliced)


def test_kernels_have_the_users_names_and_lambdas_are_left_out(kernels):
    assert kernels.keys() == {
        *("physics::typed", "cheat", "twice(int *)", "twice(float *)", "mirror", "collective"),
        *("maths", "round_trip", "far", "count", "accessors", "picture"),
        *("unset", "counter", "scale", "scale<int, 3>", INSTANCE),
    }
    assert [name for name, kernel in kernels.items() if kernel.generic] == ["scale"]
    assert [name for name, kernel in kernels.items() if kernel.needs_fp64] == ["physics::typed"]
    assert all(kernel.slowest_first for kernel in kernels.values())


def test_parameters_are_exact(kernels):
    described = [
        (p.name, declared(p), p.type.kind, p.type.size)
        for p in kernels["physics::typed"].parameters
    ]
    assert described == [
        ("bodies", "physics::Particle*", "struct", 32),
        ("origin", "physics::Particle", "struct", 32),
        ("mode", "Mode", "integer", 2),
        ("n", "unsigned long", "uint", 8),
        ("flag", "bool", "bool", 1),
        ("h", "sycl::half", "float", 2),
        ("v", "sycl::vec<float, 3>", "float", 16),
        ("bytes", "const unsigned char*", "uint", 1),
        ("z", "std::complex<float>*", "float", 8),
        ("rows", "float**", "pointer", 8),
        ("grid", "int*", "int", 4),
        ("", "const Opaque*", "unknown", 0),
    ]
    assert kernels["cheat"].parameters[0].writable


def test_a_bound_that_is_assumed_of_an_id_is_passed_on_to_the_driver(bench):
    """icpx assumes one of each id. Without it, the CPU's driver gathers where it could load."""
    body = """KERNEL(2) void turn(const int *in, int *out, int n) {
        size_t row = get_nd_item<2>().get_global_id(0), column = get_nd_item<2>().get_global_id(1);
        __builtin_assume(row < 48), __builtin_assume(column < 48);
        int y = row, x = column;
        out[y * n + x] = in[x * n + y];
    }"""
    made = bench.translate(f"#include <sycl/sycl.hpp>\n{HEADER}{body}")
    given, turned = np.arange(48 * 48, dtype=np.int32).reshape(48, 48), np.zeros((48, 48), np.int32)
    launch(bench, made, "turn", [given, turned, np.int32(48)], (48, 48), (16, 4))
    np.testing.assert_array_equal(turned, given.T)

    code = spirv.isolate(made.code, [made.kernels[0].symbol])
    modules = read(code), read(spirv.make_sliceable(code))
    assert [sum(i.op == Op.ASSUME_TRUE for i in module) for module in modules] == [2, 4]


def test_every_kind_of_value_arrives(bench, features):
    particle = np.dtype([("place", "f4", 4), ("mass", "f8"), ("padding", "f8")])
    bodies, origin = np.zeros(5, particle), np.array([((0,) * 4, 0.25, 0)], particle)[0]
    vector = np.array([([0, 0, 100, 0],)], [("v", "f4", 4)])[0]
    z, grid = np.arange(5, dtype=np.complex64) + 1j, np.zeros((5, 4), np.int32)
    values = [origin, np.int16(1), np.uint64(1000), np.True_, np.float16(0.5), vector]
    arguments = [bodies, *values, np.arange(5, dtype=np.uint8), z, 0, grid, 0]
    launch(bench, features, "physics::typed", arguments, (5,))
    assert bodies["mass"].tolist() == [1102.75 + i for i in range(5)]
    assert z.tolist() == [(i + 1j) ** 2 for i in range(5)]
    assert grid.tolist() == [[0, 0, 0, 7]] * 5


def test_an_instance_runs_under_the_name_that_was_asked_for(bench, features):
    x = np.arange(10, dtype=np.int32)
    launch(bench, features, INSTANCE, [x], (10,), (4,))
    assert x.tolist() == list(range(0, 30, 3))


def test_static_local_memory_and_a_required_group(bench, features, kernels):
    kernel = kernels["mirror"]
    assert (kernel.dimensions, kernel.required_group, kernel.local_bytes) == (2, (8, 2, 1), 128)
    x = np.arange(6 * 24, dtype=np.int32).reshape(3, 2, 3, 8)
    expected = x[:, ::-1, :, ::-1] + 1000 * x[:, :1, :, :1]
    launch(bench, features, "mirror", [x], (24, 6), (8, 2))
    np.testing.assert_array_equal(x, expected)


def test_counting_in_local_memory_at_the_largest_group(bench, features):
    width = bench.load(features, ["count"])[1].limits.max_group
    values = np.random.default_rng(0).integers(-5, 5, (4, width), np.int32)
    counts = np.zeros(4, np.int32)
    launch(bench, features, "count", [values, counts, Scratch(1, np.int32)], (4 * width,), (width,))
    np.testing.assert_array_equal(counts, (values > 0).sum(axis=1))


def test_group_algorithms(bench, features):
    x = np.arange(192, dtype=np.float32).reshape(6, 32)
    scans, total = np.zeros_like(x), np.zeros(1, np.float32)
    launch(bench, features, "collective", [x, scans, total], (192,), (32,))
    np.testing.assert_array_equal(scans, x.cumsum(axis=1))
    assert total[0] == x.sum()


def test_standard_maths_keeps_nans(bench, features):
    x = np.array([0, 1.5, np.nan], np.float32)
    expected = np.nan_to_num(np.exp(x) + np.hypot(x, 1), nan=-1)
    launch(bench, features, "maths", [x], (3,))
    np.testing.assert_allclose(x, expected, rtol=1e-5)


def test_bfloat16_rounds_ties_to_even(bench, features):
    x = np.array([257, 259, -259, np.nan], np.float32)
    launch(bench, features, "round_trip", [x], (1,))
    np.testing.assert_array_equal(x, [256, 260, -260, np.nan])


def test_ids_beyond_32_bits(bench, features):
    out, size = np.zeros(16, np.uint64), 1 << 40
    last = [((size // 16 - 1, 0, 0), (1, 1, 1))]
    launch(bench, features, "far", [out], (size,), (16,), boxes=last)
    assert out.tolist() == [i // 3 + size // 5 for i in range(size - 16, size)]


def test_a_parameter_that_cannot_be_passed_says_what_to_take(kernels):
    assert "'scratch'" in kernels["accessors"].unsupported
    assert "work_group_memory<T[]>" in kernels["accessors"].unsupported
    assert "no images" in kernels["picture"].unsupported


def test_a_device_global_must_live_in_the_image(bench, features, kernels):
    assert "device_image_scope" in kernels["unset"].unsupported
    assert not kernels["counter"].unsupported
    x = np.zeros(1, np.int32)
    launch(bench, features, "counter", [x], (1,))
    assert x[0] == 1


def test_an_error_has_the_users_line(bench):
    with pytest.raises(Error, match=r"\n<source>:2:\d+: error: .* 'missing'") as caught:
        bench.translate("#include <sycl/sycl.hpp>\nint f() { return missing; }")
    assert caught.value.reason == "COMPILE_FAILED"


def test_a_whole_program_is_told_what_to_send(bench):
    program = "int main() { sycl::queue().single_task([] {}); }"
    with pytest.raises(Error, match=r"no lambda kernel\.\nSend each kernel as a free function"):
        bench.translate(program)
