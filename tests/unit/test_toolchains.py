"""Installing a toolchain, with real installers and a tiny wheel in place of numba-dpex."""

import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from kernq.errors import Error
from kernqd import toolchains


@pytest.fixture
def pins(tmp_path, monkeypatch):
    wheel, info = tmp_path / "numba_dpex-0-py3-none-any.whl", "numba_dpex-0.dist-info"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("numba_dpex.py", "")
        archive.writestr(
            f"{info}/METADATA", "Metadata-Version: 2.1\nName: numba-dpex\nVersion: 0\n"
        )
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{info}/RECORD", "")
    pins = tmp_path / "pins.txt"
    pins.write_text(f"{wheel}\n")
    monkeypatch.setattr(toolchains, "_pins", lambda name: pins)
    monkeypatch.setattr(toolchains, "_PYTHON", "{}.{}".format(*sys.version_info))
    return pins


@pytest.mark.parametrize("installer", ["uv", "pip"])
def test_two_at_once_install_it_once(pins, tmp_path, monkeypatch, installer):
    if installer == "pip":
        monkeypatch.setattr(toolchains, "_uv", list)
    elif not toolchains._uv():
        pytest.skip("needs uv")
    folder, said = tmp_path / "toolchains", []
    assert toolchains.locate("python", folder) is None
    with ThreadPoolExecutor() as pool:
        roots = set(pool.map(lambda _: toolchains.install("python", folder, said.append), "ab"))
    assert roots == {toolchains.locate("python", folder)}
    assert said.count("Checking the installation") == 1
    assert list(roots.pop().glob("lib/*/site-packages/__pycache__/numba_dpex.*"))

    pins.write_text("other==1\n")
    assert toolchains.locate("python", folder) is None


def test_a_failed_installation_leaves_nothing_and_shows_why(pins, tmp_path):
    pins.write_text(f"{tmp_path}/absent-0-py3-none-any.whl\n")
    folder = tmp_path / "toolchains"
    with pytest.raises(Error, match=r"(?s)step failed: installing packages.*absent-0"):
        toolchains.install("python", folder)
    assert [path.suffix for path in folder.iterdir()] == [".lock"]


def test_with_no_suitable_python_it_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setattr(toolchains, "_uv", list)
    monkeypatch.setattr(toolchains, "_PYTHON", "3.0")
    with pytest.raises(Error, match=r"needs Python 3\.0.*pip install uv"):
        toolchains.install("python", tmp_path)


def test_an_unknown_name(tmp_path):
    with pytest.raises(Error, match="no toolchain 'rust'"):
        toolchains.locate("rust", tmp_path)
