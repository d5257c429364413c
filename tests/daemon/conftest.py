"""Daemons for tests. A test that takes `backend` runs on the SYCL CPU device and on CUDA."""

import contextlib
import importlib.util
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.support import languages, portable, prebuilt
from tests.support.daemon import Daemon


def _absent(backend):
    if backend == "sycl":
        return "" if importlib.util.find_spec("dpctl") else "needs dpctl"
    return "" if any(Path("/dev").glob("nvidia[0-9]*")) else "needs an NVIDIA GPU"


@pytest.fixture(scope="session", params=["sycl", "cuda"])
def backend(request):
    if why := _absent(request.param):
        pytest.skip(why)
    return request.param


@pytest.fixture(scope="session")
def launcher(tmp_path_factory):
    """A context manager for a daemon that is not yet started. All share one JIT cache."""
    cache = tmp_path_factory.mktemp("cache")

    @contextlib.contextmanager
    def launch(backend=None, **settings):
        if prebuilt.wanted_by_daemons(backend):
            settings.setdefault("program", ["-m", "tests.support.prebuilt_daemon"])
        backend = backend or next(name for name in ("sycl", "cuda") if not _absent(name))
        folder = tempfile.mkdtemp(prefix="kq-")  # A socket's path must be short.
        daemon = Daemon(folder, **{"cache_dir": cache, "devices": f"{backend}:0"} | settings)
        try:
            yield daemon
        finally:
            try:
                daemon.stop()
            finally:
                shutil.rmtree(folder, ignore_errors=True)

    return launch


@pytest.fixture
def new_daemon(launcher):
    """Make daemons for one test. Without a back end, the first that is here serves."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **settings: stack.enter_context(launcher(*args, **settings))


@pytest.fixture(scope="module")
def own(launcher, backend):
    """A daemon for one module, whose tests may restart it."""
    with launcher(backend) as daemon:
        yield daemon.start()


@pytest.fixture(scope="session")
def _common_daemon(launcher, backend):
    with launcher(backend) as daemon:
        yield daemon.start()


@pytest.fixture
def daemon(_common_daemon):
    """The daemon that most tests share. What a test reloads is undone afterwards."""
    settings = dict(_common_daemon.settings)
    yield _common_daemon
    _common_daemon.close_clients()
    if _common_daemon.settings != settings:
        _common_daemon.settings = settings
        _common_daemon.reload()
    assert _common_daemon.alive


@pytest.fixture
def gpu(daemon):
    return daemon.connect()


@pytest.fixture
def common(gpu):
    return portable.compile(gpu)


@pytest.fixture(params=languages.ALL)
def language(request):
    return request.param


@pytest.fixture
def kernels(gpu, language):
    """Those of the memory tests, in each language."""
    return languages.memory_program(gpu, language)
