"""SPIR-V as translated for NVIDIA GPUs, run on the host and on a GPU.

The answers come from NumPy, or from the SYCL device running the SPIR-V itself.
"""

import functools
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

from kernqd.compiling import retarget
from kernqd.compiling.languages import language_named
from kernqd.compiling.source import Translation
from kernqd.devices.interface import backend_named
from tests.support import conformance, operations
from tests.support.conformance import Scratch
from tests.support.front_ends import check_case, launch, python_instance
from tests.support.pieces import Bench
from tests.support.prebuilt import H100, prebuilt, spirv_of
from tests.support.retargeted import GpuBench, HostBench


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


def sycl_program():
    """Both files as one, since a compile takes seconds."""
    return spirv_of("sycl", conformance.source("sycl") + conformance.source("sycl", "retargeted"))


def conformance_program(language, case):
    text = conformance.source(language)
    if language == "python":
        return python_kernel(text, case.kernel, case.arguments, len(case.global_size))
    return sycl_program() if language == "sycl" else spirv_of(language, text)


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


@pytest.mark.parametrize("language", ["sycl", "python"])
def test_libraries_agree_with_the_sycl_device(bench, language):
    arguments = [np.random.default_rng(0).uniform(0.1, 4, 128).astype("f4"), np.zeros((129, 32))]
    if language == "sycl":
        translation = sycl_program()
    else:
        translation = python_kernel(
            conformance.source(language, "retargeted"), "library", arguments, 1
        )
    job = (translation, "library", arguments, (128,), (64,))
    np.testing.assert_allclose(results(bench, *job), on_sycl(*job), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", conformance.CASES)
@pytest.mark.parametrize("language", ["opencl", "sycl", "python"])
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
