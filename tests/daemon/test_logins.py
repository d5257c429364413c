"""Several saved logins, and the files that people edit or pass around."""

import codecs
import io
import pickle
import sys

import pytest

from kernq import __version__, connect
from kernq.session.config import login_path
from tests.support import portable
from tests.support.cli import kernq
from tests.support.daemon import failure, kernqd


@pytest.fixture(autouse=True)
def _no_logins(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))


@pytest.fixture(scope="module")
def hosts(launcher):
    with launcher() as east, launcher() as west:
        east.tokens = {name: east.user("add", name) for name in ("ada", "boss")}
        west.tokens = {"bo": west.user("add", "bo")}
        yield east.start(), west.start()


def login(daemon, user, *words):
    return kernq("login", daemon.tcp, "--token", daemon.tokens[user], *words)


def who(*address, **options):
    with connect(*address, **options) as gpu:
        return gpu.usage()[0].user


def test_named_logins_stand_beside_the_default(hosts, monkeypatch):
    east, west = hosts
    login(east, "ada")
    assert 'connect("west")' in login(west, "bo", "--name", "west").err
    login(east, "boss", "--name", "east.admin")
    assert login_path("west").stat().st_mode & 0o777 == 0o600
    assert [who(), who("west"), who("east.admin")] == ["ada", "bo", "boss"]
    assert [who(east.tcp), who(west.tcp)] == ["ada", "bo"]
    assert who("east.admin", token=east.tokens["ada"]) == "ada"
    assert kernq("top", "--address", "west", "--json").json["users"][0]["user"] == "bo"

    monkeypatch.setenv("KERNQ_TOKEN", east.tokens["ada"])
    monkeypatch.setenv("KERNQ_ADDRESS", "west")
    assert who() == "bo"
    assert kernq("logout", "--name", "west", "--json").json["removed"]
    assert "logins: east.admin." in failure("INVALID_ARGUMENT", connect).message
    assert login_path().exists()


def test_an_address_with_several_logins_needs_a_name(hosts):
    east, _ = hosts
    login(east, "ada", "--name", "mine")
    login(east, "boss", "--name", "admin")
    assert "admin, mine" in failure("INVALID_ARGUMENT", connect, east.tcp).message
    assert who(east.tcp, token=east.tokens["ada"]) == "ada"
    with connect("mine") as gpu:
        saved = pickle.dumps(portable.compile(gpu)["saxpy"])
    assert "connect(name)" in failure("INVALID_ARGUMENT", pickle.loads(saved).limits).message
    with connect("mine"):
        assert pickle.loads(saved).limits().max_group_size


@pytest.mark.parametrize("name", ["", "../login", "a/b", ".a", "host:1", "a b", "a\n", "a" * 65])
def test_a_bad_name_is_refused_and_nothing_is_touched(hosts, name, tmp_path):
    east, _ = hosts
    login(east, "ada")
    for words in (["login", east.tcp], ["logout"]):
        assert "cannot be named" in kernq(*words, "--name", name, code=2).err
    assert list(tmp_path.rglob("*.toml")) == [login_path()]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "lacks version = 1"),
        ("version = 2", "newer kernq"),
        ("version = 1", "no address"),
        ('version = 1\naddress = "host"', "no address"),
        ("version = 1\naddress = host:1", "line 2"),
    ],
)
def test_a_damaged_login_is_named_with_its_cause(text, cause):
    login_path("lab").parent.mkdir(parents=True)
    login_path("lab").write_text(text)
    message = failure("INVALID_ARGUMENT", connect, "lab").message
    assert "lab.toml" in message
    assert cause in message


def test_files_saved_as_on_windows(new_daemon, tmp_path, monkeypatch):
    def resave(path):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
        return path

    kernqd("certificate", "localhost", "--out", tmp_path)
    certificate, key = resave(tmp_path / "kernqd.crt"), resave(tmp_path / "kernqd.key")
    daemon = new_daemon(tls_certificate=certificate, tls_key=key)
    resave(daemon.config)
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"\ufeff{daemon.user('add', 'ada')}\r\n"))
    kernq("login", daemon.start().tcp, "--certificate", certificate)
    resave(login_path())
    assert who() == "ada"


def test_both_commands_tell_their_version():
    assert kernq("--version").out == f"kernq {__version__}\n"
    assert kernqd("--version").stdout == f"kernqd {__version__}\n"
