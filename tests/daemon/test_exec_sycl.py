"""`kernq exec`, with programs that icpx has compiled."""

import re
import signal

import pytest

from tests.support.programs import compile_sycl, find_icpx, run, sycl


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    return sycl("shapes", tmp_path_factory.mktemp("icpx"), "-O2")


@pytest.fixture(scope="session")
def extras(tmp_path_factory):
    return sycl("extras", tmp_path_factory.mktemp("icpx"), "-O2")


@pytest.mark.parametrize("options", [[], ["--checked"]], ids=["plain", "checked"])
@pytest.mark.parametrize("name", ["table", "linked", "threads", "neighbours"])
def test_pointers_in_memory_mean_the_same_on_both_sides(daemon, shapes, name, options):
    assert run(daemon, [shapes, name], *options)[0] == "right\n"


@pytest.mark.parametrize("options", [[], ["--checked"]], ids=["plain", "checked"])
def test_a_pointer_may_lie_a_row_before_its_array(daemon, shapes, options):
    assert run(daemon, [shapes, "from_one"], *options)[0] == "right\n"


def test_reductions_constants_host_tasks_and_printing(daemon, shapes):
    out, err = run(daemon, [shapes, "features"])
    assert out == "stream 42\nprintf 81920\nright\n"
    assert "Print' ran as 1 work-group" not in err  # It is a single_task.


def test_each_group_size_is_right_or_told_one_that_fits(daemon, shapes):
    out, err = run(daemon, [shapes, "hierarchical"])
    assert re.fullmatch(r"(refused (16|32)\n)+right\n", out)
    assert "is too large for kernel 'hierarchical(sycl::queue&)::Cube'" in err
    assert re.search(r"Use a work-group size of \(\d+, \d+, \d+\) or less", err)


def test_a_single_group_is_noted_once(daemon, shapes):
    out, err = run(daemon, [shapes, "one_group"])
    assert out == "right\n"
    assert err.count("Lonely' ran as 1 work-group, which left most of the device idle") == 1


def test_a_long_loop_outlasts_the_watchdog(new_daemon, backend, shapes):
    daemon = new_daemon(backend, watchdog_seconds=0.5).start()
    turns = 300_000_000 if backend == "cuda" else 1_400_000_000
    assert run(daemon, [shapes, "long_loop", 7, turns])[0] == "right\n"
    assert sum(job.device_seconds for job in daemon.connect().jobs()) > 3 * 0.5


@pytest.mark.parametrize("options", [[], ["--checked"]], ids=["plain", "checked"])
def test_work_items_that_pause_keep_their_ids(daemon, shapes, options):
    assert run(daemon, [shapes, "long_loop", 64, 30_000_000], *options)[0] == "right\n"


def test_an_allocation_may_be_over_max_allocation(new_daemon, backend, shapes):
    daemon = new_daemon(backend, max_allocation="256MiB").start()
    assert run(daemon, [shapes, "large", 1 << 30])[0] == "right\n"


@pytest.mark.parametrize("options", [[], ["--checked"]], ids=["plain", "checked"])
def test_rows_on_the_stack_are_named(daemon, shapes, options):
    out, err = run(daemon, [shapes, "table", "stack"], *options, code=2)
    assert out.startswith("failed")
    assert re.search("OUT_OF_BOUNDS: .* a pointer to the program's stack", err)
    assert "malloc_shared" in err


@pytest.mark.parametrize(("name", "place"), [("table", "heap"), ("loop", "stack")])
def test_a_stored_host_pointer_is_stopped_and_not_left_to_crash(daemon, shapes, name, place):
    """The device may well have memory at that address, and then there would be no crash."""
    _, err = run(daemon, [shapes, name, place], code=2)
    assert re.search(f"OUT_OF_BOUNDS: .* a pointer to the program's {place}", err)


def test_a_loop_of_launches_keeps_its_order_and_may_carry_a_host_pointer(daemon, shapes):
    assert run(daemon, [shapes, "loop"])[0] == "right\n"


def test_a_captured_host_pointer_is_refused(daemon, shapes):
    _, err = run(daemon, [shapes, "host_pointer"], code=2)
    assert re.search(r"kernel '.*Captured' is 0x\w+, a pointer to the program's heap", err)


def test_a_freed_pointer_is_refused(daemon, shapes):
    assert "It may have been freed" in run(daemon, [shapes, "freed"], code=2)[1]


def test_a_host_read_of_device_memory_is_explained(daemon, shapes):
    assert "use malloc_shared" in run(daemon, [shapes, "peek"], code=-signal.SIGSEGV)[1]


def test_checked_stops_an_overrun(daemon, shapes):
    _, err = run(daemon, [shapes, "overrun"], "--checked", code=2)
    assert re.search(r"Work-item 100 .* tried to write 4 bytes at offset 400 .* 400 bytes", err)


def test_a_kernel_that_blows_up_the_build_is_named_and_the_others_run(new_daemon, backend, extras):
    daemon = new_daemon(backend, compile_seconds=5).start()
    out, err = run(daemon, [extras, "swollen"])
    assert out == "refused\n82\n"
    assert "COMPILE_LIMIT: Compiling kernel 'main::Swollen'" in err
    assert re.search(r"Function 'unsigned int swell<1\d>\(unsigned int\)' comes to", err)


@pytest.mark.parametrize("options", [[], ["--checked"]], ids=["plain", "checked"])
def test_the_host_reads_and_writes_device_globals(daemon, extras, options):
    assert run(daemon, [extras, "globals"], *options)[0] == "45 15 11\n"


def test_bfloat16_links_its_library(daemon, extras):
    assert run(daemon, [extras, "bfloat16"])[0] == "256 260\n"


def test_a_debug_build_runs_and_its_assert_is_named(daemon, extras, tmp_path):
    debug = sycl("extras", tmp_path, "-O0", "-g")
    assert run(daemon, [debug, "bfloat16"])[0] == "256 260\n"
    for binary, options in [(debug, []), (debug, ["--checked"]), (extras, [])]:
        _, err = run(daemon, [binary, "assert"], *options, code=2)
        assert "Work-item 17 of kernel 'main::Insist' stopped" in err
        assert "i[0] != 17" in err


@pytest.mark.skipif(not find_icpx(), reason="needs icpx: run .ci/icpx")
def test_a_program_without_spirv_is_told_how_to_get_some(new_daemon, tmp_path, monkeypatch):
    (source := tmp_path / "ahead.cpp").write_text("""#include <sycl/sycl.hpp>
        int main() try { sycl::queue().single_task([] {}).wait(); } catch (...) { return 2; }
    """)
    home = find_icpx().parents[1]
    with monkeypatch.context() as compiling:
        compiling.setenv("OCL_ICD_FILENAMES", str(home / "lib/libintelocl.so"))
        binary = compile_sycl(source, tmp_path / "ahead", "-fsycl-targets=spir64_x86_64")
    _, err = run(new_daemon().start(), [binary], code=2)
    assert "ahead of time, for spir64_x86_64" in err
    assert "Add spir64 to its -fsycl-targets" in err
