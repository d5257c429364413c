"""The CUDA C++ front end and the assembler, neither of which needs a GPU."""

import re
from importlib import metadata

import pytest
from msgspec.structs import replace

from kernq.errors import Error
from kernqd.compiling.languages import cuda
from kernqd.compiling.languages import ptx as ptx_language
from kernqd.compiling.source import Instance
from kernqd.ir import Form, ptx
from kernqd.ir.ptx.reader import read
from kernqd.ir.ptx.writer import write
from kernqd.ir.signature import Kind, Passing
from kernqd.planning.datatypes import Layout, array_mismatch
from tests.support.nvrtc import H100, kernels, translate

pytest.importorskip("cuda.bindings", reason="kernq[cuda] is not installed")

from kernqd.devices.cuda import assembler

TYPES = {
    "unsigned short": (Passing.VALUE, "unsigned short", Kind.UINT, 2, 1, False),
    "real": (Passing.VALUE, "double", Kind.FLOAT, 8, 1, False),
    "int64_t": (Passing.VALUE, "long long", Kind.INT, 8, 1, False),
    "size_t": (Passing.VALUE, "unsigned long", Kind.UINT, 8, 1, False),
    "const bool": (Passing.VALUE, "bool", Kind.BOOL, 1, 1, False),
    "Mode": (Passing.VALUE, "Mode", Kind.UINT, 1, 1, False),
    "Body": (Passing.VALUE, "Body", Kind.STRUCT, 16, 1, False),
    "Pair<int, Pair<char, char>>": (
        (Passing.VALUE, "Pair<int, Pair<char, char> >", Kind.STRUCT, 8, 1, False)
    ),
    "float3": (Passing.VALUE, "float3", Kind.FLOAT, 12, 3, False),
    "__half": (Passing.VALUE, "__half", Kind.FLOAT, 2, 1, False),
    "const float* __restrict__": (Passing.GLOBAL, "float", Kind.FLOAT, 4, 1, False),
    "float* const": (Passing.GLOBAL, "float", Kind.FLOAT, 4, 1, True),
    "volatile int*": (Passing.GLOBAL, "int", Kind.INT, 4, 1, True),
    "uchar4*": (Passing.GLOBAL, "uchar4", Kind.UINT, 4, 4, True),
    "__nv_bfloat16*": (Passing.GLOBAL, "__nv_bfloat16", Kind.FLOAT, 2, 1, True),
    "const void*": (Passing.GLOBAL, "void", Kind.UNKNOWN, 0, 1, False),
    "Opaque*": (Passing.GLOBAL, "Opaque", Kind.UNKNOWN, 0, 1, True),
    "const Row*": (Passing.GLOBAL, "float", Kind.FLOAT, 4, 1, False),
    "int* const*": (Passing.GLOBAL, "int*", Kind.POINTER, 8, 1, True),
    "const int* const*": (Passing.GLOBAL, "int*", Kind.POINTER, 8, 1, False),
}


def test_the_compiler_reports_every_parameter_type():
    listed = ", ".join(f"{spelling} p{index}" for index, spelling in enumerate(TYPES))
    found = kernels(f"""
        #include <cstdint>
        #include <cuda_bf16.h>
        #include <cuda_fp16.h>
        typedef double real;
        typedef float Row[4];
        enum class Mode : unsigned char {{ fast }};
        struct Body {{ float mass; double charge; }};
        struct Opaque;
        template <class A, class B> struct Pair {{ A a; B b; }};
        extern "C" __global__ void k({listed}) {{}}
    """)["k"].parameters
    seen = [
        (p.passing, p.type.name, p.type.kind, p.type.size, p.type.lanes, p.writable) for p in found
    ]
    assert dict(zip(TYPES, seen, strict=True)) == TYPES
    assert [p.name for p in found] == [f"p{index}" for index in range(len(TYPES))]
    assert found[-1].type.target.kind is Kind.INT


def test_an_array_of_bfloat16_is_taken_only_as_its_bits():
    source = "#include <cuda_bf16.h>\n__global__ void k(__nv_bfloat16* a, __nv_bfloat162* b) {}"
    for parameter in kernels(source)["k"].parameters:
        assert array_mismatch(Layout("u", 2, (8,)), parameter.type) is None
        assert array_mismatch(Layout("f", 2, (8,)), parameter.type)
        assert "np.uint16" in array_mismatch(Layout("f", 4, (8,)), parameter.type)


def test_kernels_go_by_the_names_that_their_authors_use():
    found = kernels("""
        __global__ void twin(float* x) {}
        __global__ void twin(int* y, unsigned n) {}
        namespace a { namespace b { __global__ void __launch_bounds__(64) deep(short* z) {} } }
        namespace c { extern "C" __global__ void plain(double* w) {} }
        namespace { struct S { int i; }; __global__ void hidden(S s) {} }
        template <class T, int N> __global__ void fill(T* out) {}
        template __global__ void fill<float, 3>(float*);
        #define MAKE(T) extern "C" __global__ void made_##T(T* data) {}
        MAKE(long)
        // __global__ void unnamed(int wrong, int names) {}
        __global__ void unnamed(unsigned int, const float3) {}
        __global__ void nothing(void) {}
    """)
    assert {name: [(p.type.name, p.name) for p in k.parameters] for name, k in found.items()} == {
        "twin(float*)": [("float", "x")],
        "twin(int*, unsigned int)": [("int", "y"), ("unsigned int", "n")],
        "a::b::deep": [("short", "z")],
        "plain": [("double", "w")],
        "hidden": [("S", "s")],
        "fill": [],
        "fill<float, 3>": [("float", "out")],
        "made_long": [("long", "")],
        "unnamed": [("unsigned int", ""), ("float3", "")],
        "nothing": [],
    }


def test_parameters_keep_their_names_behind_any_macro_for_global():
    source = r"""
        #include "marks.h"
        #define EARLY LATE
        #define BOUNDED(n) \
            __global__ void /* a comment with a { */ __launch_bounds__(n)
        #define LATE __global__ void
        template <class T> __device__ T helper(T x) { return x; }
        #define INSTANCE(T) template __global__ void fill<T>(T*);
        template <class T> BOUNDED(32) fill(T* out) {}
        INSTANCE(int)
        template <class T> __device__ T other(T x) { return x; }
        BOUNDED(64) first(int* a) {}
        EARLY second(int* b) {}
        GIVEN third(int* c) {}
        constexpr int N = 1'000; INCLUDED() fourth(int* d) {}
        #define UNUSED __attribute__((unused))
        LATE fifth(int* e UNUSED, int* f) {}
    """
    header = "#define INCLUDED() GIVEN"
    found = kernels(source, defines={"GIVEN": "__global__ void"}, headers={"marks.h": header})
    assert {name: [p.name for p in kernel.parameters] for name, kernel in found.items()} == {
        "fill": [],
        "fill<int>": ["out"],
        "first": ["a"],
        "second": ["b"],
        "third": ["c"],
        "fourth": ["d"],
        "fifth": ["", "f"],
    }


def test_a_kernel_that_cannot_be_named_is_checked_by_size_and_spoils_no_other():
    found = kernels("""
        #define OPEN(name) namespace name {
        OPEN(other) extern "C" __global__ void astray(const float* x) {} }
        __global__ void fine(const float* x) {}
    """)
    assert found["astray"].parameters[0].passing is Passing.UNKNOWN
    assert found["astray"].parameters[0].writable
    assert found["fine"].parameters[0].passing is Passing.GLOBAL


TEMPLATES = """
    namespace maths {
        template <class T, int N = 2> __global__ void scale(T* x, const T* by) { *x *= by[N]; }
    }
    template <class T> __global__ void twin(T* a) {}
    template <class T> __global__ void twin(T* b, int n) {}
    template <class T> struct Void { using type = void; };
    template <class T> __global__ typename Void<T>::type odd(T value) {}
    template <class T> __device__ void helper(T) {}
"""


def test_templates_are_generic_and_instances_keep_the_names_they_were_asked_by():
    expected = {
        "maths::scale<float,4>": [("float", "x", True), ("float", "by", False)],
        "maths::scale<short>": [("short", "x", True), ("short", "by", False)],
        "maths::scale<short, 2>": [("short", "x", True), ("short", "by", False)],
        "twin<int>(int*, int)": [("int", "b", True), ("int", "n", False)],
        "odd<double>": [("double", "value", False)],
    }
    assert {name: k.generic for name, k in kernels(TEMPLATES).items()} == dict.fromkeys(
        ["maths::scale", "twin", "odd"], True
    )
    found = kernels(TEMPLATES, instances=tuple(map(Instance, expected)))
    for name, parameters in expected.items():
        assert [(p.type.name, p.name, p.writable) for p in found[name].parameters] == parameters
        assert not found[name].generic


@pytest.mark.parametrize(
    "name",
    ["maths::scale<4>", "maths::scale<dim3>", "scale<int>", "twin<int>", "helper<int>", "odd<", ""],
)
def test_a_wrong_instance_is_named(name):
    with pytest.raises(Error, match=f"COMPILE_FAILED.*but '{name}' does not"):
        translate(TEMPLATES, instances=(Instance("odd<int>"), Instance(name)))


def test_a_wrong_source_is_not_blamed_on_an_instance():
    with pytest.raises(Error, match="The source did not compile"):
        translate(TEMPLATES + "oops", instances=(Instance("odd<int>"),))


def test_variables_are_those_that_the_host_can_change():
    translation = translate("""
        __constant__ float weights[4];
        static __device__ int idle;
        namespace a { namespace { __device__ double2 hidden[3]; } }
        __device__ const int* cursor;
        __device__ int* const fixed = &idle;
        __device__ const int table[] = {1, 2};
        constexpr int size = 2;
        class Secret { static constexpr int value = 1; };
        __global__ void k(int* x) { static int calls; *x = table[calls++] + size + weights[1]; }
    """)
    sizes = {each.name: each.size for each in translation.variables}
    assert sizes == {"weights": 16, "idle": 4, "a::hidden": 48, "cursor": 8}
    image, _ = assembler.build(H100, ptx.isolate(translation.code, ["_Z1kPi"]))
    assert all(each.symbol.encode() + b"\0" in image for each in translation.variables)


def test_an_unused_variable_is_state_but_a_constant_is_not():
    assert ptx.has_state(translate("__device__ int n; __global__ void k() {}").code)
    assert not ptx.has_state(
        translate("const int n = 1; __global__ void k(int* x) { *x = n; }").code
    )


@pytest.mark.parametrize("standard", ["c++11", "c++20"])
def test_the_c_headers_that_kernels_include(standard):
    names = ["assert", "float", "limits", "math", "stddef", "stdint", "stdio", "stdlib", "string"]
    translation = translate(
        "".join(f"#include <{name}.h>\n#include <c{name}>\n" for name in names)
        + """#include <cuda.h>
        #include <cuda_runtime.h>
        static_assert(FLT_MAX == 3.40282347e38f && DBL_EPSILON * (1LL << 52) == 1, "");
        static_assert(INT_MAX == INT32_MAX && sizeof(std::uintptr_t) == 8 && M_PI > 3.14, "");
        __global__ void k(float* x, uint n) { x[n] = std::isnan(*x) ? -INFINITY : std::sqrt(*x); }
        """,
        options=(f"--std={standard}",),
    )
    assert translation.log == ""
    assert re.search(b"0fFF800000", translation.code)


def test_toolkit_headers_add_no_kernel_state_or_warning():
    translation = translate("""
        #include <cmath>
        #include <cstdint>
        #include <float.h>
        #include <limits>
        #include <cub/cub.cuh>
        __global__ void k(float* x) {
            using Scan = cub::BlockScan<float, 64>;
            __shared__ Scan::TempStorage room;
            Scan(room).InclusiveSum(std::numeric_limits<float>::min() + *x, x[threadIdx.x]);
        }""")
    assert [kernel.name for kernel in translation.kernels] == ["k"]
    assert (translation.log, translation.variables) == ("", ())
    assert not ptx.has_state(translation.code)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("#include <iostream>\nint main() { k<<<1, 1>>>(); }", "whole program.*Send only"),
        ("void launch() { k<<<1, 1>>>(); }", "host code.*Send only"),
        ("#include <vector>", "header that is for host code"),
        ("float twice(float x) { return 2 * x; }", "Mark it __device__"),
        ("__global__ void parent() { k<<<1, 1>>>(); }", "steps of one job"),
        ("texture<float, 2> picture;", "Pass the data as an array"),
        ("// int main() { k<<<1, 1>>>(); }\noops", "The source did not compile"),
    ],
)
def test_what_is_not_a_kernel_gets_advice(text, advice):
    with pytest.raises(Error, match=f"COMPILE_FAILED.*{advice}"):
        translate("__global__ void k() {}\n" + text)


def test_a_program_needs_a_kernel():
    with pytest.raises(Error, match=r"COMPILE_FAILED.*no kernel"):
        translate("__device__ void f() {}")


def test_a_texture_refuses_its_own_kernel_only():
    found = kernels("""
        __global__ void look(cudaTextureObject_t t, float* x) { *x = tex2D<float>(t, 0, 0); }
        __global__ void paint(cudaSurfaceObject_t s) { surf2Dwrite(1.0f, s, 0, 0); }
        __global__ void plain(float* x) {}
    """)
    assert {name for name, k in found.items() if "as an array" in k.unsupported} == {
        "look",
        "paint",
    }


@pytest.mark.parametrize(
    ("body", "written"),
    [
        ("const_cast<float*>(x)[*index] = 1;", True),
        ("atomicAdd((float*)x + *index, 1);", True),
        ("put(x + *index);", True),
        ("*unconst(x + *index) = 1;", True),
        ("Box box{x, *index}; put_boxed(box);", True),
        ("void (*f)(const float*) = *index ? put : look; f(x);", True),
        ("__shared__ const float* s[64]; s[threadIdx.x] = x; __syncthreads(); put(s[9]);", True),
        ('asm volatile("st.global.u32 [%0], %1;" :: "l"(x), "r"(*index));', True),
        ("out[*index] = x[*index];", False),
        ("look(x + *index); put(out);", False),
        ('printf("%p %f", x, x[*index]);', False),
        ('asm volatile("prefetch.global.L2 [%0];" :: "l"(x + *index));', False),
    ],
)
def test_casting_const_away_makes_a_parameter_writable(body, written):
    (kernel,) = translate(f"""
        #define HELPER __device__ __noinline__
        struct Box {{ const float* p; int at; }};
        __device__ float seen;
        HELPER void put(const float* p) {{ *const_cast<float*>(p) = 1; }}
        HELPER void look(const float* p) {{ seen = *p; }}
        HELPER float* unconst(const float* p) {{ return const_cast<float*>(p) + threadIdx.x; }}
        HELPER void put_boxed(const Box& box) {{ put(box.p + box.at); }}
        __global__ void k(const int* index, const float* x, float* out) {{ {body} }}
    """).kernels
    assert [p.writable for p in kernel.parameters] == [False, written, True]


def test_defines_headers_and_options_reach_the_compiler():
    translation = translate(
        '#include "lib/op.h"\n__global__ void k(T* x) { *x = op(*x); }',
        defines={"T": "unsigned int", "SCALE": "12345"},
        headers={
            "lib/op.h": '#include "scale.h"\ninline T op(T v) { return v * scale; }',
            "lib/scale.h": "const T scale = SCALE;",
        },
        options=("-default-device", "--std=c++11"),
    )
    assert b"12345" in translation.code
    assert translation.kernels[0].parameters[0].type.kind is Kind.UINT


def test_the_compiler_accepts_every_option_that_is_offered():
    examples = [re.sub(r"\|.*", "", shown).replace("NUMBER,...", "177") for shown in cuda.OPTIONS]
    for example, pattern in zip(examples, cuda.OPTIONS.values(), strict=True):
        assert pattern.fullmatch(example)
    assert "k" in kernels("__global__ void k() {}", options=tuple(examples))


def test_errors_and_warnings_carry_the_users_line_numbers():
    with pytest.raises(Error) as caught:
        translate("__global__ void k() {\n\n  oops = 1;\n}")
    assert caught.value.reason == "COMPILE_FAILED"
    assert re.search(r"kernel\.cu\(3\).*oops", caught.value.details["log"])
    assert "kernel.cu(2)" in translate("__global__ void k() {\n int unused; }").log


@pytest.mark.parametrize("language", [cuda, ptx_language])
def test_other_devices_are_refused(language):
    assert language.version(H100)
    with pytest.raises(Error, match=r"UNSUPPORTED.*NVIDIA"):
        language.version(replace(H100, form=Form.SPIRV))


@pytest.fixture(scope="module")
def zoo():
    return translate(
        """
        #include <cooperative_groups.h>
        #include <stdint.h>
        #include <stdio.h>
        __device__ __noinline__ int block() { return blockIdx.x + gridDim.y; }
        struct Shape { __device__ virtual int id() { return blockIdx.z; } };
        __global__ void map(float* y, int n) {
            int i = blockIdx.x * blockDim.x + threadIdx.x + 1;
            size_t j = (size_t)blockIdx.y * blockDim.y + threadIdx.y;
            if (i < n) y[j * n + i] = sinf(y[j * n + i - 1]);
        }
        __global__ void stride(float* y, int n) {
            for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
                atomicAdd(y, 1);
        }
        __global__ void helped(int* y) { *y = block(); printf("%d", *y); }
        __global__ void make(Shape** s) { *s = new Shape; }
        __global__ void use(Shape** s, int* y) { *y = (*s)->id(); }
        __global__ void lock(int* m) { while (atomicCAS(m, 0, 1)) {} }
        __global__ void together() { cooperative_groups::this_grid().sync(); }
        __global__ void ranked(int* y) { *y = cooperative_groups::this_grid().thread_rank(); }
        __global__ void __cluster_dims__(2) clustered() {}
        """,
        options=("-lineinfo",),
    )


def test_traits_of_compiled_kernels(zoo):
    def having(trait):
        return {kernel.name for kernel in zoo.kernels if trait(kernel)}

    assert having(lambda k: not k.uses_groups) == {"map", "lock"}
    assert having(lambda k: k.polls) == {"lock", "together"}
    assert having(lambda k: k.cooperative) == {"together"}
    assert having(lambda k: k.unsplittable) == {"together", "clustered"}


def test_rewritten_kernels_assemble_alone_and_together(zoo):
    for symbols in [[k.symbol for k in zoo.kernels], *([k.symbol] for k in zoo.kernels)]:
        _, registers = assembler.build(H100, ptx.make_sliceable(ptx.isolate(zoo.code, symbols)))
        assert set(registers) == {*symbols, "__kernq_stamp"}


def test_literals_are_not_state_but_variables_are():
    stateless = '__global__ void k(float* x) { printf("%f", sinf(*x)); assert(x); }'
    assert not ptx.has_state(translate(stateless).code)
    assert ptx.has_state(translate("__device__ int n; __global__ void k() { n++; }").code)


def test_a_kernel_is_held_to_the_registers_of_its_original():
    def build(values):
        return translate(f"""extern "C" __global__ void __launch_bounds__(256) k(float* x) {{
            float a[{values}];
            for (int i = 0; i < {values}; i++) a[i] = x[i * 7];
            for (int j = 0; j < x[0]; j++)
                for (int i = 0; i < {values}; i++) a[i] = a[i] * a[(i + 1) % {values}] + 1;
            for (int i = 0; i < {values}; i++) x[i] = a[i];
        }}""").code

    lean, hungry = build(4), build(48)
    free, registers = assembler.build(H100, hungry)
    assert registers["k"] > 48
    capped, registers = assembler.build(H100, write(assembler.capped(read(hungry), {"k": 32})))
    assert registers["k"] <= 32
    assert assembler.assemble(H100, hungry, lean) == capped
    assert assembler.assemble(H100, hungry, hungry + b"\n") == free


def test_the_assembler_reports_the_users_line_even_after_rewriting():
    code = b""".version 8.0
        .target sm_75
        .address_size 64
        .entry unused() { ret; }
        .entry k() { .reg .u32 a;
            mov.u32 a, %ctaid.x;
            frobnicate a;
        }"""
    with pytest.raises(Error, match=r"(?s)COMPILE_FAILED.*line 7.*frobnicate"):
        assembler.assemble(H100, ptx.make_sliceable(ptx.isolate(code, ["k"])), code)


def test_tensor_core_fragments():
    try:
        metadata.version("nvidia-cuda-crt")
    except metadata.PackageNotFoundError:
        pytest.skip("<mma.h> needs nvidia-cuda-crt")
    (kernel,) = translate("""#include <mma.h>
        using namespace nvcuda::wmma;
        __global__ void k(float* x) {
            fragment<accumulator, 16, 16, 16, float> tile;
            fill_fragment(tile, 1);
            store_matrix_sync(x, tile, 16, mem_row_major);
        }""").kernels
    assert kernel.uses_groups
