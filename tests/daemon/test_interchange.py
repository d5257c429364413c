"""What crosses to other processes and libraries: pickles, and arrays by DLPack."""

import concurrent.futures
import copy
import functools
import multiprocessing
import operator
import pickle

import numpy as np
import pytest

import kernq
from tests.support import languages, portable
from tests.support.daemon import environment, failure

X = np.arange(64, dtype=np.float32)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_a_kernel_runs_in_another_process_with_the_token_that_is_there(
    new_daemon, backend, monkeypatch
):
    daemon = new_daemon(backend)
    token = daemon.user("add", "ada")
    saxpy = portable.compile(daemon.start().connect(daemon.tcp, token=token))["saxpy"]
    assert token.encode() not in pickle.dumps(saxpy)
    assert daemon.tcp.encode() in pickle.dumps(saxpy)
    y = np.ones(64, np.float32)
    pickle.loads(pickle.dumps(saxpy)).run(2, X, y, global_size=64)
    np.testing.assert_array_equal(y, 1 + 2 * X)

    def new_pool():
        return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    run = functools.partial(saxpy.run, 2, X, y, global_size=64, local_size=16)
    with new_pool() as pool:
        assert pool.submit(operator.attrgetter("name"), saxpy).result() == "saxpy"
        failure("UNAUTHENTICATED", pool.submit(run).result)
    monkeypatch.setenv("KERNQ_TOKEN", token)
    with new_pool() as pool:
        assert [pool.submit(run).result().local_size for _ in range(3)] == [(16,)] * 3
    assert len(daemon.settled().events("job ended", user="ada", result="ok")) == 4
    assert token not in daemon.log()


def test_a_program_of_any_language_outlives_its_client_as_a_pickle(daemon, gpu, kernels):
    saved, names = pickle.dumps(kernels), list(kernels)
    gpu.close()
    later = daemon.connect()
    program, data = pickle.loads(saved), later.zeros(32, np.float64)
    assert list(program) == names
    program["number"].run(data, global_size=32)
    later.run([pickle.loads(pickle.dumps(program["number"])).step(data, global_size=32)])
    np.testing.assert_array_equal(data, 2 * np.arange(32))


@pytest.mark.parametrize("folder", ["a ö", "a%41?", "a" * 100])
def test_a_relative_address_holds_in_another_directory(daemon, monkeypatch, folder):
    (here := daemon.folder / folder).mkdir()
    monkeypatch.chdir(here)
    with kernq.connect("unix:../socket") as gpu:
        saved = pickle.dumps(portable.compile(gpu)["saxpy"])
    if folder == "a ö":  # The others have no absolute form that a socket can take.
        monkeypatch.chdir("/")
    pickle.loads(saved).run(2, X, y := np.ones(64, np.float32), global_size=64)
    np.testing.assert_array_equal(y, 1 + 2 * X)


def test_defines_headers_and_instances_travel_too(gpu):
    language = "cuda" if portable.language_of(gpu) == "cuda" else "sycl"
    languages.require(gpu, language)
    head = languages.SYCL_HEAD if language == "sycl" else "#define KERNEL __global__\n"
    source = f'{head}#include "b.h"\ntemplate <class T> KERNEL void put(T *out) {{ *out = A + B; }}'
    options = {"defines": {"A": 30}, "headers": {"b.h": "#define B 12"}}
    put, out = gpu.compile(source, language=language, **options)["put<int>"], np.zeros(1, np.int32)
    pickle.loads(pickle.dumps(put)).run(out, global_size=1)
    assert out == 42


def test_what_cannot_be_pickled_says_what_to_do(gpu):
    buffer = gpu.to_device(X)
    assert "buffer.read()" in failure("INVALID_ARGUMENT", pickle.dumps, buffer[2:]).message
    assert "buffer.copy()" in failure("INVALID_ARGUMENT", copy.deepcopy, buffer).message
    assert "kernq.connect(" in failure("INVALID_ARGUMENT", pickle.dumps, gpu).message
    np.testing.assert_array_equal(copy.copy(buffer), X)
    is_cuda = portable.language_of(gpu) == "cuda"
    source = f"{'__device__' if is_cuda else 'global'} int n;\n"
    source += "KERNEL count(GLOBAL int *out) { *out = ++n; }"
    counter = portable.compile(gpu, source, options=[] if is_cuda else ["-cl-std=CL2.0"])
    assert "global variables" in failure("UNSUPPORTED", pickle.dumps, counter["count"]).message


def test_arrays_that_speak_only_dlpack_are_read_and_written(gpu, common):
    y = np.ones((64, 2), np.float32)
    common["saxpy"].run(2, OnlyDLPack(X), OnlyDLPack(y[:, 1]), global_size=64)
    common["saxpy"].run(3, OnlyDLPack(X), kernq.Out(OnlyDLPack(y[:, 0])), global_size=64)
    np.testing.assert_array_equal(y.T, [3 * X, 1 + 2 * X])
    buffer = gpu.to_device(OnlyDLPack(X))
    buffer.read(OnlyDLPack(y[:, 0]))
    np.testing.assert_array_equal(y[:, 0], X)

    def refuse(**_):
        raise BufferError("it is elsewhere")

    elsewhere = OnlyDLPack(X)
    elsewhere.__dlpack__ = refuse
    error = failure("INVALID_ARGUMENT", common["saxpy"].run, 2, elsewhere, y, global_size=64)
    assert "Argument 'x'" in error.message
    assert "copy it to the host" in error.message


def test_a_buffer_exports_a_host_copy(gpu):
    buffer = gpu.to_device(X.reshape(8, 8))
    exported = np.from_dlpack(buffer[2:4])
    np.testing.assert_array_equal(exported, X.reshape(8, 8)[2:4])
    exported[:] = 0
    np.testing.assert_array_equal(np.from_dlpack(buffer, device="cpu", copy=True).ravel(), X)
    with pytest.raises(BufferError, match="without a copy"):
        np.from_dlpack(buffer, copy=False)


def test_pytorch_takes_a_buffer_and_gives_a_tensor(gpu, common, backend):
    if backend != "cuda":
        pytest.skip("needs an NVIDIA GPU, for the sake of PyTorch's tensors on it")
    torch = pytest.importorskip("torch")
    tensor = torch.as_tensor(gpu.to_device(X))
    common["saxpy"].run(2, X, tensor, global_size=64)
    np.testing.assert_array_equal(tensor, 3 * X)
    on_gpu = OnlyDLPack(tensor.cuda())
    assert "copy it to the host" in failure("INVALID_ARGUMENT", gpu.to_device, on_gpu).message
