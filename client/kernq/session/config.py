"""Where the daemon is and how to prove who we are: arguments, environment, then the saved login."""

from __future__ import annotations

import contextlib
import json
import os
import re
import socket
import sys
import tempfile
import tomllib
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path

from kernq.errors import Error, Reason, invalid
from kernq.wire.protocol import PEER_SUFFIX, SYSTEM_SOCKET, own_socket

_VERSION = 1
_ADDRESS = re.compile(r"unix:.+|.+:\d+")
_SOCKET_PATH = re.compile(rb"[^%?#]{1,107}")  # what both gRPC and the system take as it is
_NAMED_LOGINS = "logins"
_NAME = re.compile(r"[^\W_][\w.-]{0,63}")

USE_ANOTHER_HOST = (
    "Run `kernqd serve` on a Linux host, save its address with `kernq login HOST:PORT`, and then "
    "use kernq.connect() or the kernq command."
)

Pem = str | os.PathLike[str]
"""A PEM file's path, or its text."""


@dataclass(frozen=True)
class Target:
    address: str
    token: str = field(default="", repr=False)
    certificate: str = field(default="", repr=False)  # to trust, as PEM text
    client_certificate: str = field(default="", repr=False)  # with its key, for mutual TLS

    @property
    def socket(self) -> str | None:
        if not self.address.startswith("unix:"):
            return None
        return re.sub("^unix:(//(?=/))?", "", self.address)


def can_host_daemon() -> bool:
    return sys.platform == "linux" and hasattr(socket, "AF_UNIX")


def find_target(
    address: str | None,
    token: str | None = None,
    certificate: Pem | None = None,
    client_certificate: Pem | None = None,
) -> Target:
    """Fill in what was left out. A saved token goes only to the address that it was saved with.

    The address may be a login's name. That login then comes before the environment.
    """
    address = address or os.environ.get("KERNQ_ADDRESS")
    named = load_login(address) if address in login_names() else None
    environment = {} if named else dict(os.environ)
    token = environment.get("KERNQ_TOKEN") if token is None else token
    target = named or _login_for(_anchored(address), has_token=token is not None)
    if not isinstance(target.address, str) or not _ADDRESS.fullmatch(target.address):
        raise invalid(
            f"The address {target.address!r} is neither HOST:PORT, unix:PATH nor a login's name.\n"
            f"Your named logins: {', '.join(login_names()) or 'none'}. "
            "Add one with kernq login HOST:PORT --name NAME."
        )
    if target.socket and not hasattr(socket, "AF_UNIX"):
        raise Error(
            Reason.UNSUPPORTED,
            f"{target.address} is a Unix socket, and this system has none.\n{USE_ANOTHER_HOST}",
        )
    token = target.token if token is None else token
    if not isinstance(token, str):
        raise invalid(f"The token must be text, and is a {type(token).__name__}.")
    if not ((token := token.strip()).isascii() and token.isprintable()):
        raise Error(Reason.UNAUTHENTICATED, "The token has characters that no token has.")
    certificate = certificate or environment.get("KERNQ_CERTIFICATE")
    client_certificate = client_certificate or environment.get("KERNQ_CLIENT_CERTIFICATE")
    return replace(
        target,
        token=token,
        certificate=_pem(certificate or target.certificate),
        client_certificate=_pem(client_certificate or target.client_certificate),
    )


def login_path(name: str | None = None) -> Path:
    """Each login has a file of its own. The one without a name is the default."""
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "kernq")
    if name is None:
        return folder / "login.toml"
    if not _NAME.fullmatch(name):
        raise invalid(
            f"A login cannot be named {name!r}. Use up to 64 letters, digits, dots, dashes and "
            "underscores, starting with a letter or a digit."
        )
    return folder / _NAMED_LOGINS / f"{name}.toml"


def login_names() -> list[str]:
    try:
        files = login_path().with_name(_NAMED_LOGINS).glob("*.toml")
        return sorted(file.stem for file in files if _NAME.fullmatch(file.stem))
    except OSError:
        return []


def load_login(name: str | None = None) -> Target | None:
    path = login_path(name)
    try:
        saved = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        if (version := saved.get("version")) != _VERSION:
            newer = isinstance(version, int) and version > _VERSION
            raise ValueError(
                "a newer kernq wrote it" if newer else f"it lacks version = {_VERSION}"
            )
        if not _ADDRESS.fullmatch(str(saved.get("address"))):
            raise ValueError("it has no address of the form HOST:PORT or unix:PATH")
        return Target(**{f.name: str(saved[f.name]) for f in fields(Target) if f.name in saved})
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise invalid(
            f"The saved login {path} cannot be read ({error}). Remove it, and run kernq login."
        ) from None


def save_login(target: Target, name: str | None = None) -> Path:
    """Write the file so that it is never, even for a moment, readable by anyone else."""
    path = login_path(name)
    saved = {"version": _VERSION} | {key: value for key, value in asdict(target).items() if value}
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:
            draft.writelines(f"{key} = {json.dumps(value)}\n" for key, value in saved.items())
        Path(draft.name).replace(path)
    except OSError as error:
        raise invalid(f"The login cannot be saved in {path}: {error.strerror}.") from None
    return path


def _anchored(address: str | None) -> str | None:
    """Make a socket's path absolute, for a reconnect or a pickle in another working directory."""
    if isinstance(address, str) and (path := Target(address).socket) and path[0] != "/":
        with contextlib.suppress(OSError, UnicodeError):
            if _SOCKET_PATH.fullmatch(f"{(whole := Path(path).absolute())}{PEER_SUFFIX}".encode()):
                return f"unix:{whole}"
    return address


def _login_for(address: str | None, has_token: bool) -> Target:
    """Find what is saved for this address, in the default login or else in a named one."""
    default = load_login()
    if not address:
        return default or Target(local_address())
    if default and default.address == address:
        return default
    saved = ((name, load_login(name)) for name in login_names())
    fitting = {name: login for name, login in saved if login and login.address == address}
    if len({*fitting.values()}) > 1 and not has_token:
        raise invalid(
            f"You have several logins for {address}: {', '.join(fitting)}.\n"
            "Give one's name in place of the address.",
            logins=list(fitting),
        )
    return next(iter(fitting.values()), Target(address))


def local_address() -> str:
    if not can_host_daemon():
        raise Error(
            Reason.UNAVAILABLE,
            f"No daemon is named, and none can run on this system.\n{USE_ANOTHER_HOST}",
        )
    own = own_socket()
    # Its folder may be under /tmp, where someone else could have put a socket first.
    if own.exists() and own.stat().st_uid == os.getuid():
        return f"unix:{own}"
    return f"unix:{SYSTEM_SOCKET}"


def _pem(given: Pem) -> str:
    if isinstance(given, str) and (not given or "-----BEGIN" in given):
        return given
    try:
        text = Path(given).read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise invalid(f"The certificate {given} cannot be read: {error.strerror}.") from None
    except (TypeError, ValueError):
        raise invalid("A certificate is given as a path, or as PEM text.") from None
    if "-----BEGIN" not in text:
        raise invalid(f"The certificate {given} is not in PEM format.")
    return text
