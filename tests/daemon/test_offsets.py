"""`global_offset`, in every language and on every device."""

import numpy as np
import pytest

import kernq
from tests.support import conformance, languages, portable, prebuilt
from tests.support.daemon import failure
from tests.support.languages import ordered

WITH_GLOBAL_IDS = ["opencl", "sycl", "python"]
WAYS = {"sliced": {}, "whole": {"split": False}, "checked": {"checked": True}}


@pytest.fixture(scope="module")
def fine(launcher, backend):
    """One group a slice."""
    with launcher(backend, slice_seconds=1e-9) as daemon:
        yield daemon.start().connect()


def program(gpu, language):
    languages.require(gpu, language)
    if language == "python":
        return gpu.compile(conformance.source(language, "offsets"), language=language)
    return gpu.compile((conformance.KERNELS / "offsets.h").read_text(), language=language)


@pytest.mark.parametrize("language", WITH_GLOBAL_IDS)
class TestWithGlobalIds:
    @pytest.mark.parametrize(
        ("size", "group", "offset", "way"),
        [
            ((35,), (7,), (3,), "whole"),
            ((35,), (7,), (2**40 + 1,), "sliced"),
            ((12, 9), (4, 3), (0, 1001), "sliced"),
            ((12, 9), (4, 3), (5, 2**33), "checked"),
            ((4, 9, 8), (2, 3, 4), (7, 2**31 - 2, 11), "sliced"),
        ],
    )
    def test_only_global_ids_are_shifted(self, fine, language, size, group, offset, way):
        kernel = program(fine, language)["ids" if language == "python" else f"ids{len(size)}"]
        places = np.stack(np.indices(size), axis=-1)
        if language == "opencl":  # where the first dimension is the fastest
            places = np.moveaxis(places.T, 0, -1)
        ids, groups = np.zeros((2, places.size), np.int64)
        sizes = {"global_size": size, "local_size": group, "global_offset": offset}
        kernel.run(ids, groups, **sizes, **WAYS[way])
        np.testing.assert_array_equal(ids, (places + offset).ravel())
        np.testing.assert_array_equal(groups, (places // group).ravel())

    def test_a_padded_range_with_an_offset_that_changes_from_step_to_step(self, gpu, language):
        kernel, count = program(gpu, language)["remainders"], 10_007
        offsets = [5, 0, 20_000, 2**31 - 9, 2**32 - 9, 2**62 - count]
        outs = [np.zeros(count + 2000, np.int64) for _ in offsets]
        report = gpu.run(
            [
                kernel.step(out, global_size=count, global_offset=offset)
                for out, offset in zip(outs, offsets, strict=True)
            ]
        )
        assert count % report.local_size[0]
        for out, offset in zip(outs, offsets, strict=True):
            np.testing.assert_array_equal(out[:count], 1 + (offset + np.arange(count)) % 1009)
            assert not out[count:].any()

    def test_ids_that_the_kernel_narrows_wrap_round(self, gpu, language):
        out, ids = np.zeros(256, np.int64), np.arange(256) + 2**32 - 101
        kernel = program(gpu, language)["narrow"]
        kernel.run(out, global_size=256, local_size=64, global_offset=ids[0])
        np.testing.assert_array_equal(out[ids % 256], ids % 2**32)


def test_an_id_that_is_narrowed_with_saturation_does_not_wrap(gpu):
    languages.require(gpu, "opencl")
    source = """kernel void k(global uchar *out) {
        out[get_global_id(0) - 200] = convert_uchar_sat(get_global_id(0));
    }"""
    out = np.zeros(128, np.uint8)
    gpu.compile(source, language="opencl")["k"].run(out, global_size=128, global_offset=200)
    np.testing.assert_array_equal(out, np.minimum(np.arange(200, 328), 255))


def test_a_fault_names_the_work_item_by_its_global_id(kernels, language):
    data = np.zeros(8, np.int32)
    sizes = {"global_size": (2, 4), "local_size": (2, 2), "global_offset": (2, 4)}
    sizes = {name: ordered(language, *size) for name, size in sizes.items()}
    error = failure("OUT_OF_BOUNDS", kernels["poke"].run, data, data, 0, 8, checked=True, **sizes)
    assert tuple(error.details["work_item"]) == ordered(language, 2, 5)


def test_a_part_of_an_array_with_a_group_size_of_kernqs_choosing(kernels):
    for first, count in [(768, 1009), (7, 100), (1000, 0)]:
        data, ids = np.zeros(2000), np.arange(2000)
        kernels["number"].run(data, global_size=count, global_offset=first)
        np.testing.assert_array_equal(data, ids * ((first <= ids) & (ids < first + count)))


def test_tiles_take_an_offset_along_their_rows_only(daemon, kernels, language):
    daemon.reload(device_memory="64KiB")
    image = np.arange(400 * 48, dtype=np.float32).reshape(400, 48)
    out = np.zeros_like(image)

    def blur(*offset):
        arrays = kernq.In(image, tiled=True), kernq.Out(out, tiled=True)
        sizes = {"global_size": (16, 400), "global_offset": offset}
        sizes = {name: ordered(language, *size) for name, size in sizes.items()}
        return kernels["blur"].run(*arrays, 48, 400, 0, **sizes)

    assert any("tiles" in note for note in blur(32, 0).notes)
    np.testing.assert_array_equal(out, 3 * image * (np.arange(48) >= 32))
    assert "global_offset" in failure("UNSUPPORTED", blur, 0, 16).message


def test_offsets_that_make_no_sense_are_refused(common):
    data = np.zeros(8, np.int32)
    for offset in [-1, 0.5, "1", (1, 1), 2**62, 2**64]:
        launch = {"global_size": 8, "global_offset": offset}
        error = failure("INVALID_LAUNCH", common["add"].run, data, 1, **launch)
        assert "global_offset" in error.message
    common["add"].run(data, 1, global_size=8, global_offset=(0, 0, 0))
    assert data.tolist() == [1] * 8


def test_a_parameter_keeps_that_name(gpu):
    source = "KERNEL k(GLOBAL int *out, int global_offset) { *out = global_offset; }"
    out = np.zeros(1, np.int32)
    portable.compile(gpu, source)["k"].run(out, global_offset=7, global_size=1)
    assert out[0] == 7


def test_a_kernel_that_cannot_be_rewritten_refuses_an_offset(gpu, backend):
    if backend == "cuda":
        source = """__global__ void k(long long *out) {
            asm volatile("{ .reg .u32 __kernq_taken; }");
            *out = blockIdx.x;
        }"""
        kernel = gpu.compile(source, language="cuda")["k"]
    else:  # It calls the driver's own get_global_id, which a front end would have replaced.
        source = """size_t _Z13get_hidden_idj(uint);
            kernel void k(global long *out) { *out = _Z13get_hidden_idj(0); }"""
        code = prebuilt.spirv_of("opencl", source).code.replace(b"_hidden_", b"_global_")
        kernel = gpu.compile(code, language="spirv")["k"]
    out = np.ones(1, np.int64)
    error = failure("UNSUPPORTED", kernel.run, out, global_size=1, global_offset=1)
    assert "could not be rewritten" in error.message
    kernel.run(out, global_size=1)
    assert out[0] == 0


def test_code_that_was_compiled_for_small_ids_refuses_larger_ones(gpu):
    languages.require(gpu, "sycl")
    as_icpx_does = "#define SYCL_SMALL_IDS\n#define __SYCL_ID_QUERIES_FIT_IN_INT__ 1\n"
    source = as_icpx_does + (conformance.KERNELS / "offsets.h").read_text()
    kernel, out = gpu.compile(source, language="sycl")["remainders"], np.zeros(8, np.int64)
    kernel.run(out, global_size=8, global_offset=2**31 - 8)
    np.testing.assert_array_equal(out, 1 + np.arange(2**31 - 8, 2**31) % 1009)
    error = failure("INVALID_LAUNCH", kernel.run, out, global_size=8, global_offset=2**31 - 7)
    assert "-fno-sycl-id-queries-fit-in-int" in error.message


def test_in_cuda_it_shifts_the_blocks_and_not_the_grid(fine):
    languages.require(fine, "cuda")
    source = """
        __device__ __noinline__ int block() { return 100 * blockIdx.y + blockIdx.x; }
        __global__ void k(int *out) {
            out[blockIdx.y % gridDim.y * gridDim.x + blockIdx.x % gridDim.x] = block();
        }"""
    kernel, out = fine.compile(source, language="cuda")["k"], np.zeros((2, 3), np.int32)
    kernel.run(out, grid=(3, 2), block=(32, 2), global_offset=(6 * 32, 4 * 2))
    assert out.tolist() == [[406, 407, 408], [506, 507, 508]]
    error = failure("INVALID_LAUNCH", kernel.run, out, grid=3, block=32, global_offset=40)
    assert error.details["global_offsets"] == [32, 64]
