"""A worker on the CPU device loads what the compiler built, and builds only if it must."""

import gc

import psutil
import pytest
from msgspec import structs

from kernqd import intel_runtime
from kernqd.compiler.assemblers import assemble
from kernqd.compiler.ir import spirv
from kernqd.worker.devices.sycl import building
from kernqd.worker.devices.sycl.images import Image
from tests.support.slices import ORIGIN, Bench, fetch, grid_of

SOURCE = """
global int calls = 40;
kernel void k(global int *out) { *out = ++calls; }
"""


@pytest.fixture(scope="module")
def cpu():
    if (bench := Bench.or_skip("sycl", "opencl")).info.is_gpu:
        pytest.skip("a GPU's machine code is not cached")
    return bench


@pytest.fixture(scope="module")
def built(cpu):
    made = cpu.translate(SOURCE)
    image = assemble(cpu.info, spirv.make_sliceable(made.code), made.code)
    return made.kernels[0], Image.decode(image)


def results(cpu, signature, image):
    module, out = cpu.device.load(image.encode(), True), cpu.zeros(1)
    launch, seen = module.kernel(signature).bind([out], grid_of((1, 1, 1), (1, 1, 1))), []
    for _ in range(2):
        launch.start(ORIGIN, (1, 1, 1), None).wait()
        seen += fetch(out, 1).tolist()
    return seen, module.checksum


@pytest.mark.parametrize(("change", "builds"), [({}, 0), ({"machine_code": b"\x7fELF spoilt"}, 1)])
def test_each_load_has_variables_of_its_own(cpu, built, change, builds, monkeypatch):
    signature, image = built
    seen, checksum = results(cpu, signature, image)
    calls, build = [], building._build
    monkeypatch.setattr(building, "_build", lambda *a: calls.append(a) or build(*a))
    assert results(cpu, signature, structs.replace(image, **change)) == (seen, checksum)
    assert (seen, len(calls)) == ([41, 42], builds)


def test_the_drivers_file_of_settings_is_part_of_what_the_code_is_good_for(monkeypatch, tmp_path):
    monkeypatch.setattr(intel_runtime, "lib_folder", lambda: tmp_path)
    before = intel_runtime.build_settings()
    (tmp_path / "cl.cfg").write_text("CL_CONFIG_USE_FAST_RELAXED_MATH = True")
    assert intel_runtime.build_settings() != before


@pytest.mark.parametrize(("change", "loads"), [({}, 200), ({"machine_code": b""}, 12)])
def test_a_program_goes_with_its_last_reference(cpu, built, change, loads):
    """One that stayed would keep 3.6 MiB if it was built here."""
    signature, image = built

    def resident_after(loads):
        for _ in range(loads):
            results(cpu, signature, structs.replace(image, **change))
        gc.collect()
        return psutil.Process().memory_info().rss

    settled = resident_after(loads // 4)
    assert resident_after(loads) - settled < 8 << 20
