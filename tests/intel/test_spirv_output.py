"""What each SPIR-V pass writes, before Khronos's validator and Intel's GPU compiler."""

import functools
import os
import re
import subprocess

import pytest

from kernqd.compiler.ir import spirv
from kernqd.protocol.pausing import Frame
from tests.support import conformance, intel, pausable_kernels
from tests.support.addresses import translation
from tests.support.front_ends import bench_for, python_instance

pytestmark = intel.needs_tools

PROGRAMS = [
    ("opencl", "conformance"),
    ("opencl", "addresses"),
    ("sycl", "conformance"),
    ("python", "matmul"),
]
# All are validated. Intel's compiler is slow, and gets these, which need no doubles.
COMPILED = {
    ("opencl", "conformance"): "ids3 reduce",
    ("opencl", "addresses"): "move_bytes add_rows search_together greet staged vectors",
    ("sycl", "conformance"): "histogram",
    ("python", "matmul"): "matmul",
}

# A new pass belongs here.
PASSES = {
    "isolated": lambda code: code,
    "stoppable": spirv.make_sliceable,
    "sliceable": functools.partial(spirv.make_sliceable, stoppable=False),
    "virtual": spirv.make_virtual,
    "inlined": spirv.for_the_cpu_driver,
    "both": lambda code: spirv.make_sliceable(spirv.make_virtual(code), stoppable=False),
}


@functools.cache
def translated(language, name):
    bench = bench_for(language)
    if language != "python":
        return translation(bench.info, language, name)
    case = conformance.CASES[name]()
    text, dimensions = conformance.source(language), len(case.global_size)
    return python_instance(bench, text, name, case.arguments, dimensions)


def isolated(program, names=None):
    made = translated(*program)
    symbols = {kernel.name: kernel.symbol for kernel in made.kernels}
    return spirv.isolate(made.code, [symbols[name] for name in names or symbols])


def run(command, code, folder):
    (folder / "k.spv").write_bytes(code)
    env = os.environ | {"LD_LIBRARY_PATH": str(intel.DRIVER)}
    done = subprocess.run([*command, "k.spv"], cwd=folder, env=env, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def compiles(code, model, folder):
    """ocloc can exit with 0 when it has died, so this goes by what it says."""
    said = run([intel.OCLOC, "compile", "-device", model, "-spirv_input", "-file"], code, folder)[1]
    print(said)
    return "Build succeeded" in said


@pytest.mark.parametrize("program", PROGRAMS, ids="-".join)
def test_every_pass_writes_valid_spirv(program, tmp_path):
    for name, rewrite in PASSES.items():
        code = rewrite(isolated(program))
        for form in (code, spirv.make_plain(code)):
            assert run([intel.SPIRV_VAL], form, tmp_path) == (0, ""), name


@pytest.mark.parametrize("model", intel.MODELS)
@pytest.mark.parametrize("program", PROGRAMS, ids="-".join)
def test_intels_gpu_compiler_takes_what_every_pass_writes(program, model, tmp_path):
    code = isolated(program, COMPILED[program].split())
    for name, rewrite in PASSES.items():
        assert compiles(spirv.make_plain(rewrite(code)), model, tmp_path), name


_STRIDES = """kernel void k(global float *sums, global const float *data, int n) {
    for (int i = get_local_id(0); i < n; i += get_local_size(0)) sums[get_global_id(0)] += data[i];
}"""


@pytest.mark.parametrize("seed", [None, 1, 3, 4])
def test_both_tools_take_a_kernel_that_can_pause(seed, tmp_path):
    made = bench_for("opencl").translate(pausable_kernels.source(seed) if seed else _STRIDES)
    code, outcomes = spirv.make_pausable(PASSES["sliceable"](made.code))
    assert isinstance(outcomes["k"], Frame)
    assert run([intel.SPIRV_VAL], code, tmp_path) == (0, "")
    assert compiles(spirv.make_plain(code), "acm-g10", tmp_path)


_COUNTED = """kernel void k(global uint *state, uint turns) {
    uint x = state[get_global_id(0)];
    for (uint turn = 0; turn < turns; turn++) x = (x ^ x >> 7) * 2654435761u;
    state[get_global_id(0)] = x;
}"""


def test_pausing_costs_a_short_launch_no_lanes_and_a_long_one_half(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("IGC_ShaderDumpEnable", "1")
    monkeypatch.setenv("IGC_DumpToCurrentDir", "1")

    def lanes(code):
        """List each entry point's, by the names of the compiler's dumps."""
        dumps = tmp_path_factory.mktemp("igc")
        assert compiles(spirv.make_plain(code), "acm-g10", dumps)
        return sorted(int(re.search(r"simd(\d+)", each.name)[1]) for each in dumps.glob("*.asm"))

    code = PASSES["sliceable"](bench_for("opencl").translate(_COUNTED).code)
    assert lanes(code) == [32]
    assert lanes(spirv.make_pausable(code)[0]) == [16, 32]


def test_both_tools_can_fail(tmp_path):
    python = isolated(("python", "matmul"))
    assert run([intel.SPIRV_VAL], python[:-4], tmp_path)[0]
    # These are what `make_plain` is for.
    assert not compiles(python, "tgllp", tmp_path)
    assert not compiles(spirv.make_virtual(isolated(PROGRAMS[0], ["reduce"])), "tgllp", tmp_path)
