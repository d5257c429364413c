"""SPIR-V as translated for NVIDIA GPUs, run on the host and on a GPU.

The answers come from NumPy, or from the SYCL device running the SPIR-V itself.
"""

import functools
import itertools
import math
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

from kernq.errors import Error, Reason
from kernqd.compiler import retarget
from kernqd.compiler.ir import spirv
from kernqd.compiler.ir.spirv.binary import read, write
from kernqd.compiler.languages import language_named
from kernqd.compiler.languages.spirv import describe
from kernqd.protocol.assertions import with_assertion
from kernqd.protocol.source import Source, Translation
from kernqd.worker.devices.interface import backend_named
from tests.support import conformance, operations, python_tables
from tests.support.conformance import Scratch
from tests.support.front_ends import check_case, launch, python_instance
from tests.support.nvrtc import H100
from tests.support.prebuilt import prebuilt, spirv_of
from tests.support.retargeted import GpuBench, HostBench, ptx_of
from tests.support.slices import Bench


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.prebuild)


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    return HostBench(tmp_path_factory)


@pytest.fixture(scope="module")
def gpu():
    return GpuBench.or_skip("cuda", "opencl")


@pytest.fixture(params=["host", "gpu"])
def bench(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(autouse=True)
def _no_undefined_behaviour(capfd):
    yield
    assert "runtime error" not in (reports := capfd.readouterr().err), reports


@functools.cache
def sycl():
    return Bench("sycl", "opencl")


def results(bench, translation, name, arguments, size, local):
    """Run a kernel on copies, and return its last argument."""
    copies = [each.copy() for each in arguments]
    launch(bench, translation, name, copies, size, local, sliced=isinstance(bench, GpuBench))
    return copies[-1]


def on_sycl(translation, name, arguments, size, local):
    key = (translation.code, name, [each.tobytes() for each in arguments], size, local)
    data = prebuilt(
        key,
        bytes,
        backend_named("sycl").discover,
        lambda: results(sycl(), translation, name, arguments, size, local).tobytes(),
    )
    return np.frombuffer(data, arguments[-1].dtype).reshape(arguments[-1].shape)


def python_kernel(text, name, arguments, dimensions):
    return prebuilt(
        (text, name),
        Translation,
        lambda: language_named("python").version(H100),
        lambda: python_instance(SimpleNamespace(info=H100), text, name, arguments, dimensions),
    )


def conformance_program(language, case):
    text = conformance.source(language)
    if language == "python":
        return python_kernel(text, case.kernel, case.arguments, len(case.global_size))
    return spirv_of(language, text)


@pytest.mark.parametrize(
    ("program", "table"),
    [
        pytest.param(tables, table, id=table.name)
        for tables in operations.PROGRAMS.values()
        for table in tables
    ],
)
def test_operations_agree_with_the_sycl_device(bench, program, table):
    translation = spirv_of("opencl", "".join(each.source() for each in program))
    job = (translation, table.name, table.arguments(), (operations.ROWS,), (32,))
    table.check(results(bench, *job), on_sycl(*job))


@pytest.mark.parametrize(
    "name", ["memory", "control", "atomics", "work_groups", "sub_groups", "divergence"]
)
def test_features_agree_with_the_sycl_device(bench, name):
    translation = spirv_of("opencl", conformance.source("opencl", "retargeted"))
    values = np.random.default_rng(0).integers(-(2**31), 2**31, 1024, np.int32)
    shape = [(160,), (80,)] if name in ("sub_groups", "divergence") else [(80, 2), (40, 2)]
    job = (translation, name, [values, np.zeros((161, 64), np.int64)], *shape)
    found, expected = results(bench, *job), on_sycl(*job)
    wrong = np.flatnonzero((found != expected).any(axis=0))
    np.testing.assert_array_equal(found[:, wrong], expected[:, wrong], f"columns {wrong}")


@pytest.mark.parametrize(
    ("bench", "language"),
    [slow("host", "sycl"), ("host", "python"), ("gpu", "sycl"), ("gpu", "python")],
    indirect=["bench"],
)
def test_libraries_agree_with_the_sycl_device(bench, language):
    arguments = [np.random.default_rng(0).uniform(0.1, 4, 128).astype("f4"), np.zeros((129, 32))]
    text = conformance.source(language, "retargeted")
    is_sycl = language == "sycl"
    translation = (
        spirv_of(language, text) if is_sycl else python_kernel(text, "library", arguments, 1)
    )
    job = (translation, "library", arguments, (128,), (64,))
    np.testing.assert_allclose(results(bench, *job), on_sycl(*job), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_hypot_reaches_the_largest_number(bench, name, dtype):
    source = f"""kernel void k(global {name}* a, global {name}* b, global {name}* out) {{
        size_t i = get_global_id(0);
        out[i] = hypot(a[i], b[i]);
    }}"""
    limits = np.finfo(dtype)
    edges = [0, limits.tiny, 1e-3, 1, -(2**31), limits.max / 2**30, -limits.max, np.inf, np.nan]
    a, b = np.array(list(itertools.product(edges, repeat=2)), dtype).T
    found = results(bench, spirv_of("opencl", source), "k", [a, b, np.zeros_like(a)], (81,), (27,))
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(found, np.hypot(a, b), rtol=4 * limits.eps)


@pytest.mark.parametrize("name", conformance.CASES)
@pytest.mark.parametrize("language", ["opencl", slow("sycl"), slow("python")])
def test_conformance_on_the_host(host, language, name):
    case = conformance.CASES[name]()
    check_case(host, conformance_program(language, case), case, sliced=False)


@pytest.mark.parametrize("sliced", [False, True], ids=["whole", "sliced"])
@pytest.mark.parametrize("name", conformance.CASES)
@pytest.mark.parametrize("language", ["opencl", "sycl", "python"])
def test_conformance_on_a_gpu(gpu, language, name, sliced):
    case = conformance.CASES[name]()
    check_case(gpu, conformance_program(language, case), case, sliced)


LAUNCHES = r"""
    typedef struct { char tag; double2 at; short rest[3]; } Record;
    kernel void by_value(char c, Record r, float3 v, ushort s, long8 wide, local float* a,
                         local long* b, global double* out) {
        int i = get_local_id(0);
        a[i] = v.z + i, b[i] = wide.s7 * i, r.rest[i % 3] += i;
        barrier(CLK_LOCAL_MEM_FENCE);
        out[i] = c + r.tag + r.at.y + r.rest[2] + s + a[2 - i] + b[2 - i];
    }
    kernel void print(global int* x) {
        printf("%d|%5.2f|%s|%c|%#lx|%hhu|100%%|\"\\\n",
               *x, 2.5f, *x ? "yes" : "no", 'q', 1L << 40, 257);
        printf("%v2hld|%.1v3hlf|%v2hhx\n", (int2)(*x, 4), (float3)(1, 2, 3), (uchar2)(255, 16));
    }
    kernel void rare(global int* in, global long* out) {
        int a = in[get_global_id(0)], b = in[get_global_id(0) + 1];
        uint sum;
        out += 12 * get_global_id(0);
        *out++ = a % (b >> 20 | 1);
        *out++ = (float)(a >> 12) + (float)(b >> 20 | 1);
        *out++ = __builtin_add_overflow((uint)a, (uint)b, &sum), *out++ = sum;
        *out++ = bitfield_insert(a, b, 5, 9), *out++ = bitfield_extract_signed(a, 5, 9);
        *out++ = bit_reverse((uchar)a);
        *out++ = dot(as_uchar4(a), as_char4(b));
        *out++ = dot_acc_sat_4x8packed_ss_int(a, b, INT_MAX);
        *out++ = sub_group_rotate(a, 3);
        *out++ = !!to_global((int*)in) + 2 * !!to_local((int*)in) + 4 * !!to_private(&a);
        *out++ = sub_group_non_uniform_reduce_xor(a);
    }
    kernel void template(global long* out) { out[get_global_id(0) % 1024] += get_global_id(0); }
"""


def test_lanes_meet_without_the_reductions_of_newer_gpus(gpu, monkeypatch):
    def for_turing(code, kernels, device):
        return to_ptx(code, kernels, replace(device, architecture="sm_75"))

    to_ptx = retarget.to_ptx
    monkeypatch.setattr(retarget, "to_ptx", for_turing)
    test_features_agree_with_the_sycl_device(gpu, "divergence")


def test_values_and_local_memory_arrive_as_laid_out(bench):
    fields = {"names": ["tag", "y", "last"], "formats": ["i1", "f8", "i2"], "offsets": [0, 24, 36]}
    record = np.array((-2, 0.25, 700), np.dtype({**fields, "itemsize": 48}))[()]
    vector, wide = (np.void(each.tobytes()) for each in (np.float32([1, 2, 3, 0]), np.arange(8)))
    arguments = [np.int8(-50), record, vector, np.uint16(60_000), wide]
    arguments += [Scratch(3, np.float32), Scratch(3, np.int64), out := np.zeros(3)]
    launch(bench, spirv_of("opencl", LAUNCHES), "by_value", arguments, (3,), (3,), sliced=False)
    np.testing.assert_array_equal(out, 60_651.25 + 8 * np.arange(3)[::-1] + [0, 0, 2])


def test_rare_instructions_agree_with_numpy(bench):
    translation = spirv_of("opencl", LAUNCHES)
    module = read(spirv.isolate(translation.code, ["rare"]))
    floored = {138: 139, 129: 141}  # No front end has OpSMod or OpFMod, so swap them in.
    for function in module.functions.values():
        function.body[:] = [i._replace(op=floored.get(i.op, i.op)) for i in function.body]
    values = np.random.default_rng(0).integers(-(2**31), 2**31, 33, np.int32)
    job = (describe(write(module)), "rare", [values, np.zeros((32, 12), np.int64)], (32,), (32,))

    a, b = values[:-1].astype(np.int64), values[1:].astype(np.int64)
    signed, unsigned = (values.view(kind).reshape(33, 4).astype(int) for kind in "bB")
    expected = [
        a % (b >> 20 | 1),
        (a >> 12) % (b >> 20 | 1),
        *np.divmod(a % 2**32 + b % 2**32, 2**32),
        a & ~(511 << 5) | (b & 511) << 5,
        a << 50 >> 55,
        [int(f"{each % 256:08b}"[::-1], 2) for each in a],
        (unsigned[:-1] * signed[1:]).sum(axis=1),
        2**31 - 1 + np.minimum((signed[:-1] * signed[1:]).sum(axis=1), 0),
        np.roll(a, -3),
        [5] * 32,
        [np.bitwise_xor.reduce(a)] * 32,
    ]
    np.testing.assert_array_equal(results(bench, *job).T, expected)


ODD_WIDTHS = """
    #define KERNEL SYCL_EXT_ONEAPI_FUNCTION_PROPERTY(( \
        sycl::ext::oneapi::experimental::nd_range_kernel<1>)) void
    #define ID sycl::ext::oneapi::this_work_item::get_nd_item<1>().get_global_id(0)
    KERNEL sums(const long *in, long *out) {
        unsigned narrow = 0;
        unsigned long wide = 0, cubes = 0, count = in[ID];
        for (unsigned i = 0; i < unsigned(count); i++) narrow += i;
        for (unsigned long i = 0; i < count; i++) wide += i, cubes += i * i * i;
        out[3 * ID] = narrow, out[3 * ID + 1] = wide, out[3 * ID + 2] = cubes;
    }
    template <int N> void operate(long x, long y, long *out) {
        using U = unsigned _BitInt(N);
        using S = _BitInt(N);
        U a = U(x) * U(x), b = U(y) - a;
        U all[] = {a + b, a / (b >> 9 | 1), a % (b >> 9 | 1), U(S(a) / (S(b) >> 9 | 1)),
                   U(S(a) % (S(b) >> 9 | 1)), (a << (y & 7)) ^ ~b, S(a) < S(b) ? a : U(-b), a < b};
        #pragma unroll
        for (int i = 0; i < 8; i++) out[i] = long(S(all[i]) >> N / 2) ^ long(all[i] & 0xFFFFF);
    }
    KERNEL operations(const long *in, long *out) {
        operate<33>(in[ID], in[ID + 1], out + 16 * ID);
        operate<100>(in[ID], in[ID + 1], out + 16 * ID + 8);
    }
"""


def test_loops_that_the_compiler_sums_in_33_or_65_bits(bench):
    counts = [0, 1, 10, 70_000, 2**32 - 1, 2**33 + 5, 2**62 + 2**31]
    arguments = [np.int64(counts), np.zeros((len(counts), 3), np.uint64)]
    found = results(bench, spirv_of("sycl", ODD_WIDTHS), "sums", arguments, (len(counts),), (1,))
    assert found.tolist() == [
        [math.comb(n % 2**32, 2) % 2**32, math.comb(n, 2) % 2**64, math.comb(n, 2) ** 2 % 2**64]
        for n in counts
    ]


def test_integers_of_odd_widths_agree_with_python(bench):
    def operate(bits, x, y):
        def signed(n):
            return (n + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)

        a, b = x * x % 2**bits, (y - x * x) % 2**bits
        divisor = signed(b) >> 9 | 1
        quotient = math.trunc(Fraction(signed(a), divisor))
        answers = [a + b, *divmod(a, b >> 9 | 1), quotient, signed(a) - quotient * divisor]
        answers += [a << (y & 7) ^ ~b, a if signed(a) < signed(b) else -b, a < b]
        return [signed(n) >> bits // 2 ^ n & 0xFFFFF for n in answers]

    values = np.random.default_rng(0).integers(-(2**63), 2**63, 33)
    arguments = [values, np.zeros((32, 16), np.int64)]
    found = results(bench, spirv_of("sycl", ODD_WIDTHS), "operations", arguments, (32,), (32,))
    pairs = itertools.pairwise(values.tolist())
    assert found.tolist() == [operate(33, x, y) + operate(100, x, y) for x, y in pairs]


def test_printf_takes_opencl_formats(bench, capfd):
    launch(bench, spirv_of("opencl", LAUNCHES), "print", [np.int32([-3])], (1,), sliced=False)
    assert capfd.readouterr().out == (
        '-3| 2.50|yes|q|0x10000000000|1|100%|"\\\n-3,4|1.0,2.0,3.0|ff,10\n'
    )


def test_ids_pass_32_bits_and_padding_does_nothing(gpu):
    out, size = np.zeros(1024, np.int64), 2**33 + 1000
    last_groups = [((2**33 // 256, 0, 0), (4, 1, 1))]
    launch(gpu, spirv_of("opencl", LAUNCHES), "template", [out], (size,), (256,), boxes=last_groups)
    np.testing.assert_array_equal(out, [*range(2**33, size), *[0] * 24])


@pytest.mark.parametrize(
    "name", ["operators-uint64-int64", "operators-complex64-complex64", "math-float64-float64"]
)
def test_pythons_arithmetic_on_the_host_and_through_nvrtc(host, name):
    (table,) = (each for each in python_tables.TABLES if each.name == name)
    arguments = table.arguments()
    translation = python_kernel(table.source(), "k", arguments, 1)
    launch(host, translation, "k", arguments, (python_tables.ROWS,), (32,), sliced=False)
    assert table.differences(*arguments) == []
    assert not ptx_of(translation, ["k"], H100).kernels[0].uses_groups


STAND_IN = """
global int happened;
void __devicelib_assert_fail(constant char *test, constant char *file, int line,
                             constant char *function, ulong x, ulong y, ulong z) { happened = 1; }
kernel void k(global int *x) {
    size_t i = get_global_id(0);
    if (x[i]) __devicelib_assert_fail("!x[i]", "k.cpp", 7, "k", i, 0, 0);
}
"""


def test_an_assert_is_noticed_though_icpx_has_linked_in_a_stand_in(host, capfd):
    code = spirv_of("opencl", STAND_IN, options=("-cl-std=CL2.0", "-cl-opt-disable")).code
    translation = language_named("spirv").translate(Source("spirv", code), H100)
    results(host, translation, "k", [np.int32(np.arange(64) == 17)], (64,), (32,))
    error = with_assertion(Error(Reason.KERNEL_FAULT, ""), capfd.readouterr().err)
    assert error.message == "An assert failed on line 7 of k.cpp: !x[i]"
    assert error.details["x"] == 17
