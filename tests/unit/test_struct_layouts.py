"""What compilers tell of a struct, and which data the planner takes for it."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from kernq.session.host import describe
from kernq.v1 import buffer_pb2
from kernqd.compiler.languages import sycl
from kernqd.core.planning.datatypes import Subject, array_mismatch
from kernqd.core.planning.layouts import as_python, offered
from kernqd.daemon.rpc import decode
from kernqd.protocol.signature import DataType, Kind, Member
from kernqd.protocol.source import Source
from tests.support import nvrtc, opencl

KINDS = {"i": Kind.INT, "u": Kind.UINT, "f": Kind.FLOAT}
CPP = """
#include <array>
#include <complex>
#include <cstddef>
#include <utility>
#define EXTRA int made, by_macro;
typedef unsigned long long Count;
enum class Mode : short { on };
namespace physics {
struct Base { size_t inherited; };
template <class T> struct Body : Base {
    const Count count = 1;
    union { int whole; double real; };
    int bits : 3;
#if EXTRA_MODE
    double absent;
#endif
    Mode mode;
    std::array<T, 3> at;
    std::complex<double> z;
    std::pair<bool, T> flagged;
    Body *next;
    EXTRA
    static const int fixed = 1;
    METHOD int twice(int count) const { return 2 * count; }
};
}
"""
CPP_FIELDS = {
    "inherited": ("u8", 0),
    "count": ("u8", 8),
    "real": ("f8", 16),
    "mode": ("i2", 26),
    "at": (("f4", 3), 28),
}


def dtype_of(kernel):
    return np.dtype(eval(as_python(offered(kernel.parameters[0].type))))


def fields_of(kernel):
    return {name: tuple(field) for name, field in dtype_of(kernel).fields.items()}


def check_cpp(kernel, z):
    rest = {
        "z": ("c16", z),
        "flagged": (np.dtype([("first", "?"), ("second", "f4")], align=True), z + 16),
        "next": ("u8", z + 24),
        "made": ("i4", z + 32),
        "by_macro": ("i4", z + 36),
    }
    assert fields_of(kernel) == {n: (np.dtype(t), at) for n, (t, at) in (CPP_FIELDS | rest).items()}


def test_cuda_tells_of_classes():
    pytest.importorskip("cuda.bindings")
    kernels = nvrtc.kernels(
        f"""#include <cuda_fp16.h>
        {CPP}
        struct Small {{ float3 v[2]; __half h; uchar4 c; }};
        __global__ void k(physics::Body<float> *p) {{}}
        __global__ void small(Small p) {{}}""",
        defines={"METHOD": "__device__"},
    )
    check_cpp(kernels["k"], z=48)
    assert fields_of(kernels["small"]) == {
        "v": (np.dtype(("f4", (2, 3))), 0),
        "h": (np.dtype("f2"), 24),
        "c": (np.dtype(("u1", 4)), 28),
    }


@opencl.needs_compiler
def test_sycl_tells_of_classes():
    text = f"""#include <sycl/sycl.hpp>
        #define METHOD
        #define KERNEL SYCL_EXT_ONEAPI_FUNCTION_PROPERTY( \\
            (sycl::ext::oneapi::experimental::nd_range_kernel<1>))
        {CPP}
        struct Small {{ sycl::float3 v[2], one; sycl::half h; sycl::marray<int, 2> m; }};
        KERNEL void k(physics::Body<float> *p) {{}}
        KERNEL void small(Small p) {{}}"""
    source = Source("sycl", text.encode(), options=("-Werror",))
    kernels = {kernel.name: kernel for kernel in sycl.translate(source, nvrtc.H100).kernels}
    check_cpp(kernels["k"], z=40)
    assert fields_of(kernels["small"]) == {
        "v": (np.dtype(("f4", (2, 4))), 0),
        "one": (np.dtype(("f4", 3)), 32),
        "h": (np.dtype("f2"), 48),
        "m": (np.dtype(("i4", 2)), 52),
    }


@opencl.needs_compiler
def test_opencl_tells_of_structs_in_source_that_is_no_cpp():
    kernels = opencl.kernels(
        """#include "types.h"
        kernel void k(global struct Packed *restrict p) {
            global char *bytes = (global void *)p;
            float pair[] = {p->late, bytes[1]};
        }""",
        headers={
            "types.h": """
            #ifdef __cplusplus
            #include <vector>
            #endif
            struct __attribute__((packed)) Packed {
                char c; float3 v; half h; global int *to; uint late __attribute__((aligned(32)));
            };"""
        },
    )
    assert fields_of(kernels["k"]) == {
        "c": (np.dtype("i1"), 0),
        "v": (np.dtype(("f4", 3)), 1),
        "h": (np.dtype("f2"), 17),
        "to": (np.dtype("u8"), 19),
        "late": (np.dtype("u4"), 32),
    }
    kernels = opencl.kernels("""typedef struct { float class; char name[2]; long n; } Odd;
        kernel void odd(global Odd *p) { p->n = 1; }""")
    assert dtype_of(kernels["odd"]) == np.dtype("f4,V2,i8", align=True)


def struct_of(dtype):
    if not dtype.names:
        return DataType(dtype.name, KINDS[dtype.kind], dtype.itemsize)
    members = (Member(n, at, struct_of(t.base), t.shape) for n, (t, at) in dtype.fields.items())
    return DataType("S", Kind.STRUCT, dtype.itemsize, members=tuple(members))


def mismatch(given, wanted, shape=(2,)):
    describe(message := buffer_pb2.Layout(), np.dtype(given), shape)
    return array_mismatch(decode.layout(message), struct_of(np.dtype(wanted)), Subject("p"))


def numbers_in(dtype, start=0):
    if not dtype.base.names and not dtype.shape:
        return {(start, dtype.kind == "f", dtype.itemsize)}
    if dtype.shape:
        parts = [(dtype.base, at) for at in range(0, dtype.itemsize, dtype.base.itemsize)]
    else:
        parts = dtype.fields.values()
    return {number for part, at in parts for number in numbers_in(part, start + at)}


def records(inner):
    fields = st.lists(
        st.tuples(inner, st.sampled_from([(), (), (2,), (2, 2)])), min_size=1, max_size=3
    )
    return fields.map(
        lambda each: np.dtype([(f"f{n}", *f) for n, f in enumerate(each)], align=True)
    )


RECORDS = records(
    st.recursive(st.sampled_from(["i2", "u4", "f4", "i8", "f8"]), records, max_leaves=4)
)


@given(RECORDS)
def test_the_offered_dtype_is_the_struct_and_passes(dtype):
    assert np.dtype(eval(as_python(offered(struct_of(dtype))))) == dtype
    assert mismatch(dtype, dtype) is None


@given(RECORDS, st.data())
def test_a_flat_record_passes_until_one_number_changes(dtype, data):
    numbers = sorted(numbers_in(dtype))
    assume(len(numbers) <= 16)

    def flat(changed=None):
        formats = [f"{'uf'[real ^ (at == changed)]}{size}" for at, real, size in numbers]
        offsets = [at for at, _, _ in numbers]
        names = [f"at{at}" for at in offsets]
        return {"names": names, "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize}

    assert mismatch(flat(), dtype) is None
    assert "differ" in mismatch(flat(data.draw(st.sampled_from(numbers))[0]), dtype)


def spaced(size, **fields):
    formats, offsets = zip(*fields.values(), strict=True)
    return {"names": list(fields), "formats": formats, "offsets": offsets, "itemsize": size}


PADDED = spaced(32, mass=("f4", 0), v=("3f4", 16))


@pytest.mark.parametrize(
    ("given", "wanted", "shape", "passes"),
    [
        ("u4", "u1,u1,u1,u1", (2,), True),
        ("f4", "u1,u1,u1,u1", (2,), False),
        ("u1,u1,u1,u1,f4", "u4,f4", (2,), True),
        ("i4,i4", np.dtype("i1,i4", align=True), (2,), False),
        (np.dtype("i1,i4", align=True), "i4,i4", (2,), False),
        ("S4,f4", "4i1,f4", (2,), True),
        (np.dtype("i4,f8", align=True), [("n", "i4"), ("pad", "f4"), ("x", "f8")], (2,), True),
        ("i4,i4,f8", [("n", "i4"), ("_pad0", "f4"), ("x", "f8")], (2,), True),
        (spaced(12, b=("i4", 4)), [("a", "f4"), ("b", "i4"), ("c", "f4")], (2,), True),
        (spaced(32, m=("f4", 0), xyz=("3f4", 4)), PADDED, (2,), False),
        ([("mass", "f4"), ("v", "3f4"), ("rest", "4f4")], PADDED, (2,), False),
        ("f4", PADDED, (2, 8), True),
        ("f4", PADDED, (2, 4), False),
        ("f4", PADDED, (16,), False),
        ("f4", [("m", "f4", (3, 3))], (2, 3, 3), True),
        ("f4", "f4,f4,f4", (3, 2), False),
        ("f4", "f4,f4,f4", (4,), False),
        ("f4", "f4,f4,f4,i4", (2, 4), True),
        ("i4", "f4,f4,f4,i4", (2, 4), True),
        ("f8", "f4,f4,f4,i4", (2, 2), False),
        ("u8", "u4,u4", (2,), True),
        ("i8", "i4,i4", (3,), True),
        ("i8", "i4,i4", (3, 2), False),
        ("i4", "f4,f4", (3, 2), False),
        ([("a", "f4,i4", 9999), ("n", "f4")], [("a", "f4,i4", 9999), ("n", "i4")], (2,), False),
    ],
)
def test_what_passes(given, wanted, shape, passes):
    assert (mismatch(given, wanted, shape) is None) == passes
