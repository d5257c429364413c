"""One suite, in every language, on every device: whole, sliced, paused, checked and split."""

import math
import os

import numpy as np
import pytest

import kernq
from tests.support import conformance, languages, portable, prebuilt
from tests.support.daemon import ROOT, environment


@pytest.fixture(scope="module")
def fine(launcher, backend):
    """One group a slice."""
    with launcher(backend, slice_seconds=1e-9) as daemon:
        yield daemon.start().connect()


@pytest.fixture(scope="module")
def restless(launcher, backend, tmp_path_factory):
    """Kernels pause in every loop. They are built for that, so the cache is not shared."""
    folders = [ROOT / "tests/support/restless", environment()["PYTHONPATH"]]
    env, cache = (
        {"PYTHONPATH": os.pathsep.join(map(str, folders))},
        tmp_path_factory.mktemp("cache"),
    )
    with launcher(backend, env=env, cache_dir=cache, slice_seconds=0.004) as daemon:
        yield daemon.start().connect()


@pytest.fixture(scope="module")
def cramped(launcher, backend):
    """Every array is split."""
    with launcher(backend, max_allocation=300) as daemon:
        yield daemon.start().connect()


def run(gpu, language, name, flags=(), **options):
    languages.require(gpu, language)
    case = conformance.CASES[name]()
    scratch = [a for a in case.arguments if isinstance(a, conformance.Scratch)]
    arguments = case.arguments[: len(case.arguments) - len(scratch)]
    if language == "cuda":
        options["shared_bytes"] = sum(4 * local.count for local in scratch)
    else:
        arguments += [kernq.Local(local.count, local.dtype) for local in scratch]
    sizes = {"global_size": languages.ordered(language, *case.global_size)}
    if case.local_size:
        sizes["local_size"] = languages.ordered(language, *case.local_size)
    if language == "spirv":
        source = prebuilt.spirv_of("opencl", conformance.source("opencl")).code
    else:
        source = conformance.source(language)
    kernel = gpu.compile(source, language=language, options=flags)[case.kernel]
    report = kernel.run(*arguments, **sizes, **options)
    case.check(arguments[case.output])
    assert report.local_size == sizes.get("local_size", report.local_size)
    return report, math.prod(
        -(-g // n) for g, n in zip(sizes["global_size"], report.local_size, strict=True)
    )


@pytest.mark.parametrize("name", conformance.CASES)
@pytest.mark.parametrize("language", [*languages.ALL, "spirv"])
class TestConformance:
    def test_whole(self, fine, language, name):
        report, _ = run(fine, language, name, split=False)
        assert report.slices == 1

    def test_one_group_a_slice(self, fine, language, name):
        report, groups = run(fine, language, name)
        assert report.slices == groups

    def test_checked(self, fine, language, name):
        run(fine, language, name, checked=True)

    def test_every_array_split(self, cramped, language, name):
        report, _ = run(cramped, language, name)
        assert any("was split" in note for note in report.notes)


@pytest.mark.parametrize("language", [*languages.ALL, "spirv"])
def test_paused_at_every_chance_and_at_random(restless, language):
    reports = [run(restless, language, name)[0] for name in conformance.CASES for _ in range(2)]
    assert max(report.slices for report in reports) > 3
    run(restless, language, "matmul", checked=True)


def test_a_range_of_a_split_buffer(cramped):
    data = np.arange(1000, dtype=np.int32)
    buffer = cramped.to_device(data)
    portable.compile(cramped)["add"].run(buffer[37:901], 5, global_size=864)
    buffer[3:500].fill(0x01020304)
    buffer[600:900].copy_from(buffer[250:550])
    data[37:901] += 5
    data[3:500] = 0x01020304
    data[600:900] = data[250:550]
    np.testing.assert_array_equal(buffer.read(), data)


@pytest.mark.parametrize("name", conformance.CASES)
def test_with_the_drivers_optimiser_off(fine, name):
    run(fine, "opencl", name, ["-cl-opt-disable"])
