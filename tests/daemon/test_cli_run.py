"""`kernq run`, `check`, and the commands that follow a job up."""

import shlex
import signal
from pathlib import Path

import numpy as np
import pytest

from tests.support import languages, portable
from tests.support.cli import Terminal, kernq, write_source
from tests.support.daemon import ROOT, eventually

MORE = """
KERNEL number(GLOBAL int *out, int split) {
    out[get_global_id(1) * get_global_size(0) + get_global_id(0)] = split * get_group_id(0) + BASE;
}
KERNEL values(GLOBAL float *out, float4 v, uchar small, ulong large, GLOBAL const int *none) {
    out[0] = v.x, out[1] = v.w, out[2] = small, out[3] = large >> 60, out[4] = none == 0;
}
KERNEL shout(int n) { printf("[bold]%d[/nothing] :smile: \\033]0;title\\007\\n", n); }
"""
X = np.arange(100, dtype=np.float32)


@pytest.fixture
def file(daemon, gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("KERNQ_ADDRESS", daemon.address)
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    np.save("y.npy", X + 1)
    return write_source(
        gpu, "kernels", "#ifndef BASE\n#define BASE 0\n#endif" + portable.COMMON + MORE
    )


def saxpy(file, *words, code=0):
    return kernq("run", file, "-k", "saxpy", "-g", 100, *words, code=code)


def folder():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def test_inputs_stay_as_they_are_unless_told(file):
    before = folder()
    assert "'y', which is not saved" in saxpy(file, 2, "x.npy", "y.npy").err
    assert folder() == before
    ran = saxpy(file, "-2.5e0", "x.npy", "inout:y.npy:new.npy")
    assert (ran.out, "Saved y, float32[100], as new.npy." in ran.err) == ("", True)
    np.testing.assert_array_equal(np.load("new.npy"), X + 1 - 2.5 * X)
    assert folder().items() > before.items()
    Path("y.npy").chmod(0o600)
    saxpy(file, "float32:2", "y=inout:y.npy", "x=y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), 3 * (X + 1))
    assert Path("y.npy").stat().st_mode & 0o777 == 0o600


def test_a_global_offset(file):
    kernq("run", file, "-k", "saxpy", "-g", 36, "--global-offset", 64, 2, "x.npy", "inout:y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), X + 1 + 2 * X * (X >= 64))


def test_new_outputs_defines_grids_and_json(file):
    words = "-k number -D BASE=7 --grid 3x2 --block 2 out:z.npy:2x6 split=10 --json"
    report = kernq("run", file, *words.split()).json
    assert np.load("z.npy").tolist() == [[7, 7, 17, 17, 27, 27]] * 2
    assert (report["saved"], report["local_size"]) == ({"out": "z.npy"}, [2, 1])


def test_vectors_wide_integers_and_null(file):
    words = "-k values -g 1 out:z.npy:5:float32 -1,2,3,4.5 true 0xF000000000000000 null"
    kernq("run", file, *words.split())
    assert np.load("z.npy").tolist() == [-1, 4.5, 1, 15, 1]


def test_the_only_kernel_with_local_memory(file, gpu):
    languages.require(gpu, "opencl")
    np.save("bytes.npy", data := np.arange(512).astype(np.uint8) // 3)
    words = "bytes.npy local:256 out:counts.npy:256 -g 512 -l 64"
    kernq("run", ROOT / "examples/kernels/histogram.cl", *words.split())
    np.testing.assert_array_equal(np.load("counts.npy"), np.bincount(data, minlength=256))


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("2 x.npy out:x.npy:100", "x.npy is an input"),
        ("2 x.npy inout:y.npy:link.npy", "link.npy is an input"),
        ("2 out:z.npy:100 out:./z.npy:100", "Two outputs"),
        ("2 x.npy out:no/z.npy:100", "folder is missing"),
        ("2 x.npy out:100:z.npy", "not the name of a .npy file"),
        ("2 x.npy out:z.npy", "no form of argument"),
        ("2 x.npy out:z.npy:-1", "not a size"),
        ("2 x.npy out:z.npy:100:float", "not a dtype"),
        ("2 x.npy out:z.npy:100:int32", "Give float32"),
        ("2 x.npy out:z.npy:9999999999x9999999999", "Argument 'y'"),
        ("2 missing.npy y.npy", "cannot be read"),
        ("2 junk.npy y.npy", "does not hold an array"),
        ("2 objects.npy y.npy", "does not hold an array"),
        ("two x.npy y.npy", "neither a number"),
        ("uint8:300 x.npy y.npy", "does not fit uint8"),
        ("2 x.npy", "takes 3 arguments"),
        ("a=2 x.npy y.npy", "has no name"),
        ("2 x=x.npy x=y.npy", "given twice"),
        ("2 x.npy z=y.npy", "no parameter 'z'"),
        ("2 x.npy y.npy --chekced", "no option --chekced"),
        ("2 x.npy y.npy --grid 4", "either --global-size"),
        ("2 x.npy y.npy -l 7", "not a multiple"),
        ("2 x.npy y.npy --local --detach", "private daemon"),
        ("2 x.npy y.npy --time-limit soon", "--time-limit"),
    ],
)
def test_a_slip_is_named_and_nothing_is_written(file, words, said):
    Path("link.npy").symlink_to("x.npy")
    Path("junk.npy").write_text("1, 2, 3")
    np.save("objects.npy", np.array([{}]))
    before = folder()
    assert said in saxpy(file, *words.split(), "--json", code=2).json["error"]["message"]
    assert folder() == before


def test_a_failed_job_writes_nothing(file):
    before = folder()
    words = "-k saxpy -g 101 --checked 2 x.npy inout:y.npy --json"
    error = kernq("run", file, *words.split(), code=1).json["error"]
    assert (error["reason"], error["details"]["index"]) == ("OUT_OF_BOUNDS", 100)
    words = f"-k endure -g {1 << 36} -l 64 --time-limit 0.3 out:z.npy:1"
    warning, _, failure = kernq("run", file, *words.split(), code=1).err.partition("TIME_LIMIT: ")
    assert warning.startswith("warning: At this rate")
    assert "raise --time-limit" in warning
    assert "raise --time-limit" in failure
    assert folder() == before


def test_the_source_and_the_kernel_must_be_clear(file, gpu):
    assert "saxpy" in kernq("run", file, "-g", 1, code=2).err
    assert "--language" in kernq("check", "x.npy", code=2).err
    broken = write_source(gpu, "broken", "KERNEL f() { undeclared[0] = 1; }")
    assert "undeclared" in kernq("check", broken, code=1).err


def test_what_a_kernel_prints_is_only_text(file):
    words, printed = ["run", file, "-k", "shout", "-g", 1, 7], "[bold]7[/nothing] :smile: "
    assert kernq(*words).out == printed + "\033]0;title\007\n"
    assert kernq(*words, "--json").json["output"].startswith(printed)
    with Terminal(*words) as terminal:
        assert terminal.finish() == 0
    assert (printed + r"\x1b]0;title\x07").encode() in terminal.seen
    assert b"\033]0" not in terminal.seen


def test_check_shows_signatures_and_limits(file, gpu):
    shown = kernq("check", file, "-k", "saxpy").out
    assert shown.startswith("saxpy(float a, const float* x, float* y)\n")
    assert "may write      y\n" in shown
    one = write_source(gpu, "one", '#warning "mind"\nKERNEL f(GLOBAL int *a) { *a = 1; }')
    checked = kernq("check", one, "--json").json
    assert "mind" in checked["log"]
    assert checked["kernels"][0]["limits"]["max_group_size"] >= 64


def test_check_goes_on_past_a_kernel_that_cannot_run(file, gpu):
    languages.require(gpu, "opencl")
    Path("two.cl").write_text("kernel void bad(image2d_t a) {}\nkernel void good(int a) {}")
    bad, good = kernq("check", "two.cl", code=2).out.split("good(")
    assert ("UNSUPPORTED" in bad, "group size" in good) == (True, True)


def test_a_detached_job_is_fetched_later(file):
    sent = saxpy(file, 2, "x.npy", "inout:y.npy:new.npy", "--detach")
    id, before = sent.out.strip(), folder()
    assert "y.npy exists" in kernq("wait", id, code=2).err
    assert "no array 'z'" in kernq("wait", id, "z=z.npy", code=2).err
    assert folder() == before
    kernq(*shlex.split(sent.err)[shlex.split(sent.err).index("wait") :])
    assert kernq("wait", id, "--force", "--json").json["saved"] == {"y": "y.npy"}
    for name in ("new.npy", "y.npy"):
        np.testing.assert_array_equal(np.load(name), 3 * X + 1)
    assert "finished (detached)" in eventually(lambda: _row(kernq("jobs").out, id))
    kernq("delete", id)
    assert kernq("wait", id, "--json", code=2).json["error"]["reason"] == "NOT_FOUND"


def test_ctrl_c_ends_a_wait_and_cancel_ends_the_job(file):
    words = f"-k endure -g {1 << 36} -l 64 out:z.npy:1 --detach --json"
    id = kernq("run", file, *words.split()).json["job"]
    try:
        with Terminal("wait", id) as terminal:
            terminal.expect(b"%")
            terminal.process.send_signal(signal.SIGINT)
            assert terminal.finish() == 130
        eventually(lambda: "running" in _row(kernq("top", "--once").out, id))
    finally:
        kernq("cancel", id)
    assert kernq("wait", id, code=4).err.startswith("CANCELLED: ")


def test_ctrl_c_cancels_a_run(file, gpu):
    with Terminal("run", file, "-k", "endure", "-g", 1 << 36, "-l", 64, "out:z.npy:1") as terminal:
        terminal.expect(b"%")
        id = gpu.jobs(ended=0)[-1].id
        terminal.process.send_signal(signal.SIGINT)
        assert terminal.finish() == 130
    eventually(lambda: any(job.id == id and job.state == "cancelled" for job in gpu.jobs()))
    assert not Path("z.npy").exists()


def _row(table, id):
    return next((line for line in table.splitlines() if line.startswith(id)), "")


def test_headers_come_from_the_folders_that_are_named(file, gpu):
    Path("lib").mkdir()
    Path("lib/base.h").write_text("#define BASE 7")
    source = Path(write_source(gpu, "uses", "#include <base.h>\n" + MORE))
    source = source.rename(source.name.upper())
    kernq("check", source, code=1)
    kernq("check", source, "--include", "lib", "-k", "number")
    kernq("run", source, "-Ilib", "-k", "number", "out:N.NPY:2", 0, "-g", 2)
    assert np.load("N.NPY").tolist() == [7, 7]
