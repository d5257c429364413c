"""What NVRTC makes, through the PTX passes and the assembler. None of them needs a GPU."""

import pytest

from kernq.errors import Error
from kernqd.compiler.ir import ptx
from tests.support.nvrtc import H100, translate

pytest.importorskip("cuda.bindings", reason="kernq[cuda] is not installed")

from kernqd.compiler.assemblers import cuda as assembler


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
    capped, registers = assembler.build(H100, assembler.capped(hungry, {"k": 32}))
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
