"""Compilers, their caps, and the cache."""

from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from tests.support import languages, portable
from tests.support.daemon import eventually, failure, freeze
from tests.support.portable import blow_up, fresh

CONSTANT = '#include "lib/value.h"\nKERNEL put(GLOBAL int *out) { out[0] = VALUE * SCALE; }'


def endless():
    """The preprocessor evaluates this for hours, in next to no memory."""
    macros = "".join(f"#define E{n + 1} {f'E{n} ' * 10}\n" for n in range(12))
    return fresh(f"#define E0\n{macros}KERNEL slow(GLOBAL int *out) {{ E12 }}")


def put(gpu, value, scale=1, source=CONSTANT):
    headers = {"lib/value.h": f"#define VALUE {value}"}
    program = portable.compile(gpu, source, headers=headers, defines={"SCALE": scale})
    out = np.zeros(1, np.int32)
    program["put"].run(out, global_size=1)
    return program.cached, out[0]


def test_the_key_has_headers_and_defines(gpu):
    source = fresh(CONSTANT)
    results = [put(gpu, *values, source) for values in [(2, 1), (2, 1), (3, 1), (3, 5)]]
    assert results == [(False, 2), (True, 2), (False, 3), (False, 15)]


def test_the_cache_outlives_the_daemon_and_survives_damage(new_daemon, backend, tmp_path):
    first = new_daemon(backend, cache_dir=tmp_path).start()
    assert put(first.connect(), 4) == (False, 4)
    first.stop()
    second = new_daemon(backend, cache_dir=tmp_path).start()
    gpu = second.connect()
    assert put(gpu, 4) == (True, 4)
    assert second.settled().events("compiled") == []
    assert put(gpu, 5) == (False, 5)

    for entry in tmp_path.glob("jit/*/*"):
        data = bytearray(entry.read_bytes())
        data[len(data) // 2] ^= 1
        entry.write_bytes(data)
    assert put(gpu, 4) == (False, 4)

    second.reload(cache_space=(size := max(e.stat().st_size for e in tmp_path.glob("jit/*/*")) * 2))
    for value in range(6, 9):
        assert put(gpu, value) == (False, value)
    assert 0 < sum(entry.stat().st_size for entry in tmp_path.glob("jit/uid-*/*")) <= size


def test_the_key_has_the_cpu_drivers_settings(new_daemon, backend, gpu):
    if gpu.devices()[0].is_gpu:
        pytest.skip("it is the CPU device's driver that has these settings")
    source = fresh(CONSTANT)
    assert put(gpu, 4, source=source) == (False, 4)
    other = new_daemon(backend, env={"CL_CONFIG_USE_VECTORIZER": "False"}).start()
    assert put(other.connect(), 4, source=source) == (False, 4)


def test_eight_requests_make_one_compile(daemon):
    clients, source = [daemon.connect() for _ in range(8)], fresh(CONSTANT)
    before = len(daemon.settled().events("compiled"))
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda gpu: put(gpu, 9, source=source), clients))
    assert sorted(results) == [(False, 9)] + [(True, 9)] * 7
    assert [event["stage"] for event in daemon.settled().events("compiled")[before:]] == [
        "translate",
        "build",
    ]


def test_a_source_error_has_the_whole_log_and_is_remembered(gpu):
    lines = "".join(f"    out[0] = missing_{n};\n" for n in range(15))
    source = fresh(f"KERNEL wrong(GLOBAL int *out) {{\n{lines}}}")
    first, second = (failure("COMPILE_FAILED", portable.compile, gpu, source) for _ in range(2))
    assert "missing_0" in first.message
    assert "missing_14" in first.details["log"]
    assert (first.details.get("cached"), second.details.get("cached")) == (None, True)


def test_warnings_come_back_even_from_the_cache(gpu):
    source = fresh('#warning "mind the gap"\nKERNEL quiet() {}')
    assert all("mind the gap" in portable.compile(gpu, source).log for _ in range(2))


@pytest.mark.parametrize(
    ("setting", "value", "source"),
    [("compile_memory", "150MiB", blow_up), ("compile_seconds", 1, endless)],
)
def test_a_cap_is_named_and_remembered(daemon, gpu, setting, value, source):
    daemon.reload(**{setting: value})
    text = source()
    first, second = (failure("COMPILE_LIMIT", portable.compile, gpu, text) for _ in range(2))
    assert first.details["setting"] == second.details["setting"] == setting
    assert second.details["cached"]
    daemon.reload(compile_seconds=120, compile_memory="4GiB")
    assert put(gpu, 1)[1] == 1


@pytest.mark.parametrize("is_stalled", [False, True])
def test_time_that_a_compile_waits_for_a_busy_host_does_not_count(daemon, gpu, is_stalled):
    """The compiler is held up for longer than its cap, or until the daemon gives up."""
    put(gpu, 1, source=fresh(CONSTANT))  # Its compiler is now warm.
    daemon.reload(compile_seconds=(cap := 0.6 if is_stalled else 2))
    text, idle = endless(), {c: c.cpu_times().user for c in daemon.children("compiler")}
    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(failure, "COMPILE_LIMIT", portable.compile, gpu, text)
        (compiler,) = eventually(lambda: [c for c in idle if c.cpu_times().user > idle[c] + 0.03])
        freeze(compiler)
        if not is_stalled:
            assert not wait([outcome], timeout=1.5 * cap).done
            compiler.resume()
        assert ("host may be busy" in outcome.result().message) == is_stalled
    again = failure("COMPILE_LIMIT", portable.compile, gpu, text)
    assert again.details.get("cached", False) != is_stalled


def test_a_new_memory_cap_is_not_held_down_by_a_warm_compilers_old_one(daemon, gpu):
    portable.compile(gpu, fresh("KERNEL before() {}"))
    warm = daemon.children("compiler")
    daemon.reload(compile_memory="5GiB")
    portable.compile(gpu, fresh("KERNEL after() {}"))
    assert warm
    eventually(lambda: not set(warm) & set(daemon.children("compiler")))


def test_a_killed_compiler_is_not_remembered_and_holds_no_device(daemon, gpu, common):
    text, data = endless(), np.zeros(4, np.int32)
    common["add"].run(data, 1, global_size=4)

    def busy_compiler():
        spent = {child: child.cpu_times().user for child in daemon.children("compiler")}
        for child, seconds in spent.items():
            if seconds - idle.setdefault(child, seconds) > 2.5 and child.status() == "running":
                return child
        return None

    for _ in range(2):
        idle = {}
        with ThreadPoolExecutor(1) as pool:
            outcome = pool.submit(failure, "COMPILER_CRASHED", portable.compile, gpu, text)
            victim = eventually(busy_compiler, 60)
            common["add"].run(data, 1, global_size=4)
            victim.kill()
            assert "SIGKILL" in outcome.result().message
    assert (data == 3).all()
    assert put(gpu, 1)[1] == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"options": ["-I/etc"]}, "include="),
        ({"options": ["-w -Werror"]}, "an item of its own"),
        ({"options": ["-arch=sm_80"]}, "Leave it out"),
        ({"include": ["absent"]}, "no folder 'absent'"),
        ({"include": [3]}, "list of folders"),
        ({"options": ["-load", "x.so"]}, "not allowed"),
        ({"defines": {"A B": 1}}, "macro's name"),
        ({"defines": {"A": "1\n#include <x>"}}, "one line"),
        ({"defines": ["A"]}, "dicts"),
        ({"headers": {"/etc/x.h": ""}}, "relative path"),
        ({"headers": {f"{n}.h": "" for n in range(1025)}}, "limit is 1,024"),
        ({"headers": {"big.h": " " * (17 << 20)}}, "bytes of source"),
        ({"headers": {"huge.h": " " * (40 << 20)}}, "one request"),
    ],
)
def test_what_comes_with_a_source_is_checked(gpu, options, words):
    assert words in failure("INVALID_ARGUMENT", portable.compile, gpu, **options).message


def test_languages_that_are_unknown_or_not_here(gpu):
    assert "opencl" in failure("INVALID_ARGUMENT", gpu.compile, "", language="glsl").message
    for language, why in gpu.devices()[0].missing_languages.items():
        assert why in failure("UNSUPPORTED", gpu.compile, "", language=language).message


def test_a_file_brings_its_includes_whatever_its_encoding(gpu, tmp_path):
    cuda = portable.language_of(gpu) == "cuda"
    files = {
        "common/value.h": "#pragma once\n#define OUTER 100",
        "src/value.h": '// caf\xe9\n#include "../common/value.h"\n#include "deep/value.h"',
        "src/deep/value.h": '#include "../../common/value.h"\n#define INNER 23',
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text.encode("latin-1"))
    head = "__global__ void put(int *out)" if cuda else "kernel void put(global int *out)"
    path = tmp_path / "src" / ("put.cu" if cuda else "put.cl")
    text = '\ufeff#include "value.h"\r\n// \u03c0 \u2248 3\r\n'
    text += f"{head} {{ *out = OUTER + \\\r\nINNER; }}"
    path.write_bytes(text.encode())
    out = np.zeros(1, np.int32)
    gpu.compile(path)["put"].run(out, global_size=1)
    assert out[0] == 123
    assert "cannot be read" in failure("INVALID_ARGUMENT", gpu.compile, "absent.cl").message


@pytest.mark.parametrize("language", languages.WITH_POINTERS)
def test_headers_are_found_in_the_include_folders_in_order(gpu, language, tmp_path):
    languages.require(gpu, language)
    suffix, head = {
        "opencl": ("CL", "kernel void put(global int *out)"),
        "sycl": ("Cpp", languages.SYCL_HEAD + "#include <cmath>\nKERNEL void put(int *out)"),
        "cuda": ("CUH", "#include <math.h>\n__global__ void put(int *out)"),
    }[language]
    includes = '#include <lib/all.h>\n#include "near.h"\n#include "given.h"\n'
    text = f"{includes}{head} {{ *out = sqrt(1.0f * NEAR) + FIRST + OWN + LAST; }}"
    files = {
        "a b/lib/all.h": '#pragma once\n#include "math.h"\n#include <first.h>\n#include "all.h"',
        "a b/lib/math.h": "#define OWN 20",
        "a b/first.h": "#define FIRST 300",
        "é/first.h": "#error the first folder comes first",
        "é/near.h": "#define NEAR 4",
        "é/last.h": "#define LAST 4000",
        "src/near.h": "#define NEAR 1",
        f"src/put.{suffix}": text,
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    path, out = tmp_path / "src" / f"put.{suffix}", np.zeros(2, np.int32)
    more = {"headers": {"given.h": "#include <last.h>"}}
    assert "include=" in failure("COMPILE_FAILED", gpu.compile, path, **more).message
    more["include"] = [tmp_path / "a b", str(tmp_path / "é")]
    gpu.compile(path, **more)["put"].run(out[:1], global_size=1)
    gpu.compile(text, language=language, **more)["put"].run(out[1:], global_size=1)
    assert out.tolist() == [4321, 4322]
