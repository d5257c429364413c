"""Idle buffers move to host memory for another user's sake, and come back."""

import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernq
from kernq.exec.memory import Block
from tests.support import cli, fake_cuda, languages, portable
from tests.support.daemon import environment, eventually, failure
from tests.support.fake_cuda import kernels as twins

MIB = 1 << 20
ROOM = 60 * MIB  # on the small devices, beside two contexts
COUNT = 42 * MIB // 4  # 70% of that
SMALL_CPU = {"CL_CONFIG_CPU_FORCE_GLOBAL_MEM_SIZE": f"{(512 + ROOM // MIB) / 0.97 + 0.5:.0f}MB"}

# To move most of a large card's memory takes minutes, and as much host memory.
SMALL_GPU = 10 << 30
_TELL_LESS = f"""
import sys
if "kernqd.compiler.child" in sys.orig_argv:
    from cuda.bindings import driver as cu
    cu.cuDeviceTotalMem = lambda device: (cu.CUresult.CUDA_SUCCESS, {SMALL_GPU})
"""
_TAKE_THE_REST = f"""
import sys
from cuda.bindings import driver as cu
cu.cuInit(0), cu.cuCtxSetCurrent(cu.cuDevicePrimaryCtxRetain(0)[1])
spare = cu.cuMemGetInfo()[1] - {SMALL_GPU}
print(spare <= 0 or cu.cuMemAlloc(spare)[0] == cu.CUresult.CUDA_SUCCESS, flush=True)
sys.stdin.read()
"""

SOURCE = """
KERNEL add(GLOBAL int *data, int amount) { data[get_global_id(0)] += amount; }
KERNEL point(GLOBAL long *table, GLOBAL int *to) { *table = (long)to; }
KERNEL follow(GLOBAL const long *table, long index, GLOBAL int *out) {
    *out = ((GLOBAL int *)*table)[index];
}
KERNEL stir(GLOBAL uint *data, uint key) {
    size_t i = get_global_id(0);
    data[i] = data[i] * 3 + (uint)(i ^ i >> 32) + key;
}
KERNEL count_wrong(GLOBAL const uint *data, uint factor, uint term, GLOBAL int *wrong) {
    size_t i = get_global_id(0);
    if (data[i] != factor * (uint)(i ^ i >> 32) + term) atomic_add(wrong, 1);
}
"""


def came_back(report):
    return any("came back" in note for note in report.notes)


def with_users(daemon):
    daemon.tokens = {name: daemon.user("add", name) for name in ("ada", "bo")}
    return daemon.start()


@pytest.fixture
def small_device(backend, tmp_path):
    """Give a daemon's variables. Another process takes all of a GPU but what it is told of."""
    if backend == "sycl":
        yield SMALL_CPU
        return
    (tmp_path / "sitecustomize.py").write_text(_TELL_LESS)
    command = [sys.executable, "-c", _TAKE_THE_REST]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as ballast:
        assert ballast.stdout.readline() == b"True\n"
        yield {"PYTHONPATH": f"{tmp_path}:{environment()['PYTHONPATH']}"}


def test_two_users_who_each_hold_most_of_the_device_take_turns(new_daemon, backend, small_device):
    """On a GPU it needs the card to itself."""
    lab = with_users(new_daemon(backend, env=small_device))
    users = [lab.connect(token=token) for token in lab.tokens.values()]
    assert users[0].devices()[0].memory <= SMALL_GPU
    count = int(0.7 * users[0].devices()[0].memory) // 4096 * 1024 if backend == "cuda" else COUNT
    programs = [portable.compile(gpu, SOURCE) for gpu in users]
    buffers, factor, terms = [], 4, [4 * key + 10 for key in range(2)]
    for key, (gpu, program) in enumerate(zip(users, programs, strict=True)):
        buffers.append(gpu.zeros(count, np.uint32))
        program["stir"].run(buffers[-1], key, global_size=count)
    for key, (program, data) in enumerate(zip(programs, buffers, strict=True)):
        assert came_back(program["stir"].run(data, key + 10, global_size=count))
        wrong = np.zeros(1, np.int32)
        program["count_wrong"].run(data, factor, terms[key], wrong, global_size=count)
        assert wrong == 0
    assert users[0].usage()[0].swap_memory > count  # over a quarter of its bytes
    ids = np.arange(count - 2048, count, dtype=np.uint64)
    for data, term in zip(buffers, terms, strict=True):
        expected = (ids ^ ids >> 32).astype(np.uint32) * factor + term
        np.testing.assert_array_equal(data[-2048:].read(), expected)


@pytest.fixture(scope="module", params=["sycl", "imitated-cuda"])
def _lab(request, launcher):
    """A CPU device moves a buffer whole, to a new address. CUDA moves parts, and keeps it."""
    if request.param == "sycl":
        pytest.importorskip("dpctl")
        launch = launcher("sycl", env=SMALL_CPU)
    else:
        pytest.importorskip("cuda.bindings", reason="kernq[cuda] is not installed")
        env = fake_cuda.environment(TOTAL_BYTES=int((1280 * MIB + ROOM) / 0.97))
        launch = launcher("cuda", env=env, max_allocation="4MiB")
    with launch as daemon:
        daemon.on_cuda = request.param != "sycl"
        yield with_users(daemon)


@pytest.fixture
def lab(_lab):
    settings = dict(_lab.settings)
    yield _lab
    for gpu in list(_lab._clients):
        gpu.close()
    for token in _lab.tokens.values():
        gpu = _lab.connect(token=token)
        eventually(lambda gpu=gpu: not (usage := gpu.usage()[0]).device_memory + usage.swap_memory)
    _lab.close_clients()
    _lab.settings = settings
    _lab.reload()


class Person:
    def __init__(self, lab, name):
        self.gpu = gpu = lab.connect(token=lab.tokens[name])
        self.program = (
            gpu.compile(twins.source(), language="cuda")
            if lab.on_cuda
            else portable.compile(gpu, SOURCE)
        )
        self.anchor = gpu.zeros(1, np.int64)  # It keeps the worker, and so the room, as it is.

    def fill_up(self, count=COUNT):
        self.expected = np.random.default_rng(id(self)).integers(1 << 30, size=count, dtype="i4")
        self.data = self.gpu.to_device(self.expected)
        return self

    def work(self):
        self.expected[-64:] += 1
        return self.program["add"].run(self.data[-64:], 1, global_size=64)

    def check(self):
        assert np.array_equal(self.data.read(), self.expected)

    @property
    def swapped(self):
        return self.gpu.usage()[0].swap_memory


@pytest.fixture
def ada(lab):
    return Person(lab, "ada")


@pytest.fixture
def bo(lab):
    return Person(lab, "bo")


def test_an_idle_buffer_gives_way_to_a_job_and_all_can_see_it(lab, ada, bo, monkeypatch):
    lab.reload(swap_memory="26MiB" if lab.on_cuda else "42MiB")
    ada.fill_up().work()
    array = np.zeros(COUNT, np.int32)
    job = bo.program["add"].submit(array, 1, global_size=64)
    assert "other users hold" in portable.wait_for(job, "waiting").text
    assert any("idle buffers moved to host memory" in note for note in job.result().notes)
    assert array.sum() == 64
    (usage,), (device,) = ada.gpu.usage(), ada.gpu.devices()
    assert usage.swap_memory == device.memory_swapped == (26 if lab.on_cuda else 42) * MIB
    assert usage.swap_memory + usage.device_memory == 4 * COUNT + 8
    monkeypatch.setenv("KERNQ_TOKEN", lab.tokens["ada"])
    monkeypatch.setenv("COLUMNS", "150")
    screen = cli.kernq("top", "--once", "--address", lab.address).out
    assert screen.count("Swapped") == screen.count(f" {usage.swap_memory // MIB} MiB") == 2

    ada.expected[1::2] = 7  # Reads and writes leave it where it is.
    ada.data.write(ada.expected)
    ada.check()
    assert ada.swapped == usage.swap_memory
    assert came_back(ada.work())
    assert not ada.swapped
    assert not came_back(ada.work())
    ada.check()


def test_a_stored_pointer_stays_valid_or_its_buffer_stays_put(lab, ada, bo):
    ada.fill_up().program["point"].run(ada.anchor, ada.data, global_size=1)
    if lab.on_cuda:
        bo.fill_up()
        assert ada.swapped
    else:
        assert "others hold" in failure("MEMORY_LIMIT", bo.fill_up).message
    out = np.zeros(1, np.int32)
    ada.program["follow"].run(ada.anchor, COUNT - 1, out, global_size=1)
    assert out == ada.expected[-1]


@pytest.mark.parametrize("_lab", ["sycl"], indirect=True)
@pytest.mark.parametrize("way", ["struct", "table", "helper"])
def test_any_way_to_store_a_pointer_is_seen(ada, bo, way):
    source = """typedef struct { long tag; GLOBAL int *to; } Node;
        __attribute__((noinline)) void put(GLOBAL Node *node, GLOBAL int *to) { node->to = to; }
        KERNEL by_struct(GLOBAL Node *out, GLOBAL int *to) { *out = (Node){1, to + 1}; }
        KERNEL by_helper(GLOBAL Node *out, GLOBAL int *to) { put(out, to); }
        KERNEL by_table(GLOBAL Node *out, GLOBAL int *GLOBAL *rows) {
            out->tag = *(GLOBAL long *)rows;
        }"""
    kernel, data = portable.compile(ada.gpu, source)[f"by_{way}"], ada.fill_up().data
    out = ada.gpu.zeros(1, [("tag", "i8"), ("to", "u8")])
    kernel.run(out, [data] if way == "table" else data, global_size=1)
    failure("MEMORY_LIMIT", bo.fill_up)


def test_usm_keeps_its_address_or_stays_put(lab, ada, bo):
    block = Block(ada.gpu._session, 4 * COUNT, None).buffer
    kernq.Buffer(block, (COUNT,), np.dtype("i4")).fill(5)
    ada.anchor.write([block.address])
    if lab.on_cuda:
        bo.fill_up()
    else:
        failure("MEMORY_LIMIT", bo.fill_up)
    ada.program["follow"].run(ada.anchor, COUNT - 1, out := np.int32([0]), global_size=1)
    assert out == 5


def test_small_buffers_move_too_and_the_oldest_first(lab, ada, bo):
    lab.reload(swap_memory="24MiB")
    arrays = np.random.default_rng(0).integers(99, size=(20, 2 * MIB), dtype=np.uint8)
    buffers = [ada.gpu.to_device(array) for array in arrays]
    bo.fill_up()
    assert ada.swapped == 24 * MIB
    lab.reload(swap_memory="42MiB")
    assert not came_back(ada.gpu.run([kernq.Copy(buffers[-1], to=buffers[-2])]))
    assert came_back(ada.gpu.run([kernq.Copy(buffers[0], to=buffers[1])]))
    arrays[-2], arrays[1] = arrays[-1], arrays[0]
    assert np.array_equal([buffer.read() for buffer in buffers], arrays)
    bo.check()


def test_swap_memory_bounds_what_moves_and_the_quota_counts_it(lab, ada, bo):
    lab.reload(swap_memory="20MiB")
    ada.fill_up()
    assert "swap_memory" in failure("MEMORY_LIMIT", bo.fill_up).message
    assert not ada.swapped
    lab.reload(swap_memory="42MiB", device_memory="50MiB")
    bo.fill_up().data.free()
    assert failure("MEMORY_LIMIT", ada.gpu.zeros, 9 * MIB, np.uint8).details["limit"] == 50 * MIB
    lab.reload(swap_memory=0)
    ada.work()
    failure("MEMORY_LIMIT", bo.fill_up)
    ada.check()


def test_a_buffer_that_cannot_come_back_can_still_be_read(lab, ada, bo):
    ada.fill_up()
    bo.fill_up()
    lab.reload(swap_memory=0)
    error = failure("MEMORY_LIMIT", ada.program["add"].run, ada.data, 1, global_size=1)
    assert "to bring back its buffers" in error.message
    ada.check()


def test_busy_users_both_get_on_and_seldom_change_places(lab, ada, bo):
    ada.fill_up(), bo.fill_up()
    before = len(lab.settled().events("memory moved"))
    returns, jobs = {ada: 0, bo: 0}, {ada: 0, bo: 0}

    def work(person):
        while sum(returns.values()) < 5:
            returns[person] += came_back(person.work())
            jobs[person] += 1

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, [ada, bo]))
    assert all(returns.values())
    assert min(jobs.values()) > 30
    assert len(lab.settled().events("memory moved")) - before <= 6
    ada.check(), bo.check()


@pytest.mark.parametrize("_lab", ["imitated-cuda"], indirect=True)
def test_kept_buffers_that_do_not_fit_together_outlast_a_restart(lab, ada, bo):
    for person in (ada, bo):
        person.fill_up().data.keep("data")
        person.work()
    assert ada.swapped
    lab.restart()
    for name, old in {"ada": ada, "bo": bo}.items():
        person = Person(lab, name)
        person.data, person.expected = person.gpu.buffer("data"), old.expected
        person.program["add"].submit(person.data, 1, global_size=64, detach=True).result()
        person.expected[:64] += 1
        person.check()
    for token in lab.tokens.values():
        lab.connect(token=token).buffer("data").free()


def test_a_crash_or_a_cancel_leaves_nothing_behind_on_the_host(lab, ada, bo):
    ada.fill_up(), bo.fill_up()
    job = ada.program["add"].submit(ada.data, 0, global_size=1)
    job.cancel()
    with contextlib.suppress(kernq.Error):
        job.result()
    ada.check()
    bo.work()
    assert ada.swapped
    failure("KERNEL_FAULT", ada.program["follow"].run, ada.anchor, 2, np.int32([0]), global_size=1)
    failure("BUFFER_LOST", ada.data.read)
    eventually(lambda: not ada.swapped)
    bo.work(), bo.check()


@pytest.mark.parametrize("_lab", ["imitated-cuda"], indirect=True)
def test_the_driver_gets_back_what_has_moved(ada, bo):
    def held():
        ada.program["census"].run(facts := np.zeros(4, np.int64), global_size=1)
        return facts[0]

    before = ada.fill_up() and held()
    bo.fill_up()
    assert before - held() == pytest.approx(ada.swapped, abs=2 * fake_cuda.PAGE_BYTES)


@pytest.mark.parametrize("_lab", ["sycl"], indirect=True)
def test_a_running_job_keeps_its_buffer_and_tiles_find_room(lab, ada, bo):
    endure = portable.compile(ada.gpu)["endure"]
    ada.fill_up(59 * MIB // 4)
    running = endure.submit(ada.data.view(np.uint32), global_size=1 << 36, local_size=64)
    portable.wait_for(running, "started")
    rows = np.zeros((8, MIB), np.int32)
    tiled = kernq.InOut(rows.reshape(-1), tiled=True)
    waiting = bo.program["add"].submit(tiled, 1, global_size=rows.size)
    failure("STILL_RUNNING", waiting.result, 0.6)
    assert not ada.swapped
    running.cancel()
    waiting.result()
    assert rows.all()
    ada.check()


@pytest.mark.parametrize("_lab", ["sycl"], indirect=True)
@pytest.mark.parametrize("language", ["sycl", "python"])
def test_a_plain_kernel_in_any_language_leaves_its_buffer_free_to_move(ada, bo, language):
    data = ada.gpu.zeros(COUNT // 2, np.float64)
    number = languages.memory_program(ada.gpu, language)["number"]
    number.run(data, global_size=len(data))
    bo.fill_up()
    assert ada.swapped
    np.testing.assert_array_equal(data.read(), np.arange(len(data)))
