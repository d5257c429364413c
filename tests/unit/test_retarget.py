"""SPIR-V to PTX, as far as it can be checked without running it."""

import contextlib
import re
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from kernq.errors import Error
from kernqd.compiler import retarget
from kernqd.compiler.ir import UntranslatableError, ptx, spirv, spirv_to_cuda
from kernqd.compiler.ir.spirv_to_cuda.convergence import meetings
from kernqd.protocol import ptx_slice
from tests.support import conformance, operations
from tests.support.nvrtc import H100
from tests.support.prebuilt import spirv_of
from tests.support.retargeted import ptx_of

pytest.importorskip("cuda.bindings", reason="kernq[cuda] is not installed")

from kernqd.compiler.assemblers import cuda as assembler

SAMPLES = """
    kernel void plain(global float4* a, const global float4* restrict b, float k) {
        size_t i = get_global_id(1) * 1000 + 3 * (int)get_global_id(0);
        a[i] = k * b[i] + a[i];
    }
    kernel void sized(global int* a) { a[get_global_id(0)] = get_global_size(0); }
    __attribute__((reqd_work_group_size(8, 4, 2))) kernel void bounded(global int* a) { *a = 1; }
    kernel void punned(global int* i, global float* f, global int* o) { *i = 1, *f = 2, *o = *i; }

    kernel void rank(global int* a) { *a = get_work_dim(); }
    __attribute__((intel_reqd_sub_group_size(16))) kernel void narrow(global int* a) { *a = 1; }
    int __elsewhere(int);
    kernel void unlinked(global int* a) { *a = __elsewhere(*a); }
    kernel void misprint(global int* a) { printf("%v2hlf", *a); }
    kernel void größe(global int* a) { *a = 1; }
    kernel void roomy(global int* a) {
        local int all[13000];
        all[a[0]] = 1;
        barrier(CLK_LOCAL_MEM_FENCE);
        a[1] = all[a[2]];
    }
"""


def sample(name, device=H100):
    return ptx_of(spirv_of("opencl", SAMPLES), [name], device).code.decode()


@pytest.mark.parametrize(
    ("architecture", "names"),
    [("sm_75", ["memory", "atomics", "divergence"]), ("sm_90", ["control", "sub_groups"])],
)
def test_features_assemble(architecture, names):
    device = replace(H100, architecture=architecture)
    translation = spirv_of("opencl", conformance.source("opencl", "retargeted"))
    built = ptx_of(translation, names, device)
    _, registers = assembler.build(device, ptx.make_sliceable(built.code))
    assert registers.keys() >= set(names)


@pytest.mark.parametrize("program", operations.PROGRAMS)
def test_operations_compile_and_may_be_padded(program):
    tables = operations.PROGRAMS[program]
    translation = spirv_of("opencl", "".join(each.source() for each in tables))
    names = [each.name for each in tables if each.type in ("char", "ulong", "half")]
    built = ptx.signatures(ptx_of(translation, names, H100).code)
    assert {each.symbol: each.uses_groups for each in built} == dict.fromkeys(names, False)


def test_simple_code_comes_out_as_if_written_in_cuda():
    code = sample("plain")
    assert {"ld.global.nc.v4.f32", "st.global.v4.f32", "fma.rn.f32"} <= set(code.split())
    assert ".local" not in code


def test_a_required_group_bounds_the_launch():
    assert re.search(r"\.maxntid 64\b", sample("bounded"))


@pytest.mark.parametrize("architecture", ["sm_90", "sm_120"])
def test_nvrtc_infers_nothing_from_the_types_of_pointers(architecture):
    assert "ld.global" in sample("punned", replace(H100, architecture=architecture))


def test_only_kernels_that_read_the_global_size_lose_their_padding():
    translation = spirv_of("opencl", SAMPLES)
    pairs = zip(translation.kernels, retarget.adapt(translation).kernels, strict=True)
    (unadapted,) = (before for before, after in pairs if before.uses_groups != after.uses_groups)
    assert unadapted.name == "sized"
    with pytest.raises(Error, match="padding"):
        retarget.to_ptx(spirv.isolate(translation.code, ["sized"]), [unadapted], H100)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("rank", "get_work_dim"),
        ("narrow", "sub-group size of 16"),
        ("unlinked", "'__elsewhere'"),
        ("misprint", "%v2hlf"),
        ("größe", "a name"),
        ("roomy", "52000 bytes"),
    ],
)
def test_refusals_name_the_kernel_and_the_cause(name, cause):
    with pytest.raises(Error, match=f"UNSUPPORTED: Kernel '{name}'.*{cause}"):
        sample(name)


def test_lanes_go_round_a_loop_before_any_leaves_it():
    # 2 heads a loop, in which 3 is optional; 5 follows the loop.
    flow = {1: [2], 2: [5, 3, 4], 3: [4, 5], 4: [2], 5: []}
    places = meetings(flow, 1, [3, 5])
    assert places.at_blocks[3] < places.on_edges[4, 2] < places.at_blocks[5]
    assert not meetings(flow, 1, [5]).on_edges
    with pytest.raises(UntranslatableError, match="jumps into a loop"):
        meetings({1: [2, 3], 2: [3], 3: [2]}, 1, [3])


@settings(max_examples=60)
@given(st.sampled_from(["reduce", "spiral"]), st.integers(0, 10_000), st.integers(0, 80))
def test_damaged_spirv_is_translated_or_refused(name, position, word):
    code = bytearray(spirv.isolate(spirv_of("opencl", conformance.source("opencl")).code, [name]))
    struct.pack_into("<I", code, 4 * position % len(code), word)
    with contextlib.suppress(Error):
        kernels = spirv.signatures(bytes(code))
        text = spirv_to_cuda.translate(bytes(code), kernels)
        assert text.count("__global__") == len(kernels)


def test_slicing_gives_a_translated_kernel_its_global_offset():
    plain = sample("plain")
    sliced = ptx.make_sliceable(plain.encode()).decode()
    for axis, name in enumerate(ptx_slice.OFFSET_REGISTERS[:2]):
        zeroed, at = rf"mov\.u64\s+{name}\s*,\s*0", ptx_slice.GLOBAL_OFFSET + 8 * axis
        assert re.search(zeroed, plain)
        assert not re.search(zeroed, sliced)
        assert re.search(rf"ld\.param\.u64\s+{name}\s*,\s*\[\s*__kernq_box\s*\+\s*{at}\s*]", sliced)
