"""What a user is told of a kernel that failed an assert, crashed, hung or printed too much."""

import numpy as np
import pytest

from tests.support import languages, portable
from tests.support.daemon import failure

ASSERTS = {
    "sycl": """#include <cassert>
        #include <sycl/sycl.hpp>
        SYCL_EXT_ONEAPI_FUNCTION_PROPERTY((sycl::ext::oneapi::experimental::nd_range_kernel<2>))
        void k(int *o) {
            auto i = sycl::ext::oneapi::this_work_item::get_nd_item<2>().get_global_linear_id();
            assert(o[i] == 5 && "want five: 100%d");
        }""",
    "cuda": """#include <cassert>
        __global__ void k(int *o) {
            size_t x = blockIdx.x * blockDim.x + threadIdx.x;
            size_t y = blockIdx.y * blockDim.y + threadIdx.y;
            size_t i = 1024 * y + x;
            assert(o[i] == 5 && "want five: 100%d");
        }""",
}


@pytest.fixture(scope="module")
def finely_slicing(launcher, backend):
    """Its launches begin with a slice of one group, however fast the device is."""
    with launcher(backend, slice_seconds=9e-4) as daemon:
        yield daemon.start()


@pytest.mark.parametrize("checked", [False, True])
@pytest.mark.parametrize("language", ASSERTS)
def test_a_failed_assert_gives_its_text_line_and_work_item(finely_slicing, language, checked):
    gpu = finely_slicing.connect()
    languages.require(gpu, language)
    kernel, data = gpu.compile(ASSERTS[language], language=language)["k"], np.full(1 << 22, 5, "i4")
    launch = {"global_size": languages.ordered(language, 1024, 4096), "checked": checked}
    assert kernel.run(data, **launch).slices > 1
    data[4000 * 1024 + 777] = 4
    error = failure("KERNEL_FAULT", kernel.run, data, **launch)
    item = languages.ordered(language, 777, 4000)
    assert error.message.startswith(f"Work-item {item} of kernel 'k' stopped. An assert failed")
    assert 'o[i] == 5 && "want five: 100%d"' in error.message
    assert "line 6 of " in error.message
    assert "checked=True" not in error.message
    assert (error.details["line"], tuple(error.details["work_item"])) == (6, item)


def test_a_crash_names_the_group_size_only_if_kernq_chose_it(common):
    chosen = common["add"].run(np.zeros(4096, "i4"), 1, global_size=4096).local_size
    error = failure("KERNEL_FAULT", common["add"].run, None, 1, global_size=4096)
    assert f"kernq chose local_size={chosen[0]}." in error.message
    assert tuple(error.details["local_size"]) == chosen
    error = failure("KERNEL_FAULT", common["add"].run, None, 1, global_size=4096, local_size=8)
    assert "local_size" not in error.message


def test_a_crash_does_not_suggest_checking_when_that_is_on(gpu):
    source = "KERNEL k(int far) { LOCAL volatile int room[4]; room[far] = 1; }"
    for compiled, launched in [(True, False), (False, True)]:
        kernel = portable.compile(gpu, source, checked=compiled)["k"]
        error = failure("KERNEL_FAULT", kernel.run, 1 << 29, global_size=1, checked=launched)
        assert "checked=True" not in error.message
        assert "local and private arrays" in error.message


def test_the_watchdog_names_the_group_size(daemon, common):
    daemon.reload(watchdog_seconds=0.5)
    error = failure(
        "WATCHDOG", common["hang"].run, np.zeros(2, "i4"), global_size=(2, 3), split=False
    )
    assert f"kernq chose local_size={tuple(error.details['local_size'])}." in error.message


def test_a_million_printed_lines_end_with_the_cut_noted(gpu):
    source = r"""KERNEL say(GLOBAL int *done) {
        printf("line %d\n", (int)get_global_id(0));
        done[get_global_id(0)] = 1;
    }"""
    done = np.zeros(1 << 20, "i4")
    report = portable.compile(gpu, source)["say"].run(done, global_size=len(done))
    assert done.all()
    assert len(report.output) == 1 << 20
    assert any("cut off" in note for note in report.notes)
