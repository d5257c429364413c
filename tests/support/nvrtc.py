"""Compiles CUDA C++ in the test's own process, for a GPU that need not be there."""

from kernqd.compiler import child
from kernqd.compiler.languages import cuda
from kernqd.protocol.compiling import Build, Translate
from kernqd.protocol.hardware import DeviceInfo, Form
from kernqd.protocol.source import Source

H100 = DeviceInfo(
    backend="cuda",
    index=0,
    name="NVIDIA H100",
    is_gpu=True,
    form=Form.PTX,
    architecture="sm_90",
    driver="CUDA 13.0",
    memory=80 << 30,
    max_allocation=80 << 30,
    compute_units=132,
    max_group=1024,
    max_local_size=(1024, 1024, 64),
    local_memory=232448,
    max_groups=(2**31 - 1, 65535, 65535),
    max_box=(2**31 - 1, 65535, 65535),
    max_slice_items=1 << 62,
    fp64=True,
    fp16=True,
)


def translate(text, **extras):
    return cuda.translate(Source("cuda", text.encode(), **extras), H100)


def kernels(text, **extras):
    return {kernel.name: kernel for kernel in translate(text, **extras).kernels}


def build(text, language="cuda", **extras):
    """Take a source all the way to machine code, as a compiler process would."""
    request = Translate(Source(language, text.encode(), **extras), H100)
    translated = child.translate(request, lambda: None)
    made = translated.translation
    return child.build_kernels(
        Build(made.code, translated.form, made.kernels, H100, False, made.build_options)
    )
