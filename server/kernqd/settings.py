"""Every setting, declared once. The flags, the TOML keys and the reference page come from here."""

from __future__ import annotations

import difflib
import math
import os
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any

from kernq.wire.protocol import own_socket
from kernq.wire.units import parse_size


class SettingsError(Exception):
    """The daemon cannot start as configured. The text names the setting."""


def positive(value: object) -> float:
    number = float(str(value))
    if not 0 < number < math.inf:
        raise ValueError("it must be a number above zero")
    return number


def count(value: object) -> int:
    if not str(value).isdecimal() or int(str(value)) < 1:
        raise ValueError("it must be a whole number above zero")
    return int(str(value))


def size(value: object) -> int:
    if (parsed := parse_size(str(value))) < 1:
        raise ValueError("it must be at least one byte")
    return parsed


def size_or_zero(value: object) -> int:
    return parse_size(str(value))


def path(value: object) -> Path:
    if not isinstance(value, str | Path) or not str(value):
        raise ValueError("it must be a path")
    return Path(value).expanduser().absolute()


def names(value: object) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    if not items or not all(isinstance(item, str) and item for item in items):
        raise ValueError("it must be a text, or a list of texts")
    return tuple(map(str, items))


def seconds(value: object) -> float:
    return 0.0 if float(str(value)) == 0 else positive(value)


def text(value: object) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError("it must be a text")
    return value


def _one_of(*words: str) -> Callable[[object], str]:
    def word(value: object) -> str:
        if value not in words:
            raise ValueError(f"it must be one of {', '.join(words)}")
        return str(value)

    return word


def _folder(systemd: str, xdg: str, fallback: str) -> Path:
    if given := os.environ.get(systemd):
        return Path(given)
    return Path(os.environ.get(xdg) or Path.home() / fallback) / "kernq"


def _cache_folder() -> Path:
    return _folder("CACHE_DIRECTORY", "XDG_CACHE_HOME", ".cache")


class Scope(Enum):
    START = "at start"
    RELOAD = "on SIGHUP"
    USER = "on SIGHUP, and for each user"


def _setting(
    scope: Scope, parse: Callable[[object], Any], default: object, help: str, shown: str = ""
) -> Any:
    """Declare a setting. `default` is a value as users write it, None, or a function."""

    def make() -> Any:
        value = default() if callable(default) else default
        return None if value is None else parse(value)

    metadata = {"scope": scope, "parse": parse, "help": help, "default": shown or str(default)}
    return field(default_factory=make, metadata=metadata)


_fixed = partial(_setting, Scope.START)
_live = partial(_setting, Scope.RELOAD)
_quota = partial(_setting, Scope.USER)


@dataclass
class Quotas:
    """The daemon's values are the defaults, and `kernqd user set` overrides them."""

    weight: float = _quota(positive, 1, "A user's share of device time, beside the others'.")
    job_seconds: float = _quota(positive, 3600, "The most device time for one job.")
    max_queued_jobs: int = _quota(
        count, 256, "The most unfinished jobs that a user may have, besides one that runs."
    )
    device_memory: int | None = _quota(
        size, None, "The most memory that a user may hold on one device.", "all of it"
    )
    swap_memory: int | None = _quota(
        size_or_zero,
        None,
        "The most host memory for a user's buffers that have moved off a device. With 0 none move.",
        "what the host can spare",
    )
    host_memory: int = _quota(
        size, "4GiB", "The most host memory for each of a user's workers, besides its arrays."
    )
    cache_space: int = _quota(size, "512MiB", "The most JIT cache that a user may fill.")
    result_space: int = _quota(
        size, "16GiB", "The most disk for a user's detached jobs, checkpoints and kept buffers."
    )
    request_rate: float = _quota(positive, 20000, "The most calls and jobs a second from a user.")


@dataclass
class Settings(Quotas):
    listen: tuple[str, ...] = _fixed(
        names,
        lambda: f"unix:{own_socket()}",
        "Where to listen: HOST:PORT or unix:PATH. May be given several times.",
        "the local socket",
    )
    metrics_listen: str | None = _fixed(
        text, None, "HOST:PORT for Prometheus metrics, which need no token.", "none"
    )
    tls_certificate: Path | None = _live(
        path, None, "A PEM certificate chain. With it, every TCP address uses TLS.", "none"
    )
    tls_key: Path | None = _live(path, None, "The certificate's private key.", "none")
    tls_client_ca: Path | None = _live(
        path, None, "For mutual TLS: who must have signed the clients' certificates.", "none"
    )
    local_users: str = _live(
        _one_of("any", "listed"),
        "any",
        "Who needs no token on a Unix socket: any Unix user, or those listed with a uid.",
    )
    sandbox: str = _fixed(
        _one_of("required", "optional", "off"),
        "required",
        "Whether to go on where the host cannot sandbox: required, optional or off.",
    )
    state_dir: Path = _fixed(
        path,
        lambda: _folder("STATE_DIRECTORY", "XDG_STATE_HOME", ".local/state"),
        "Where users, job history and results live.",
        "~/.local/state/kernq",
    )
    cache_dir: Path = _fixed(path, _cache_folder, "Where the JIT cache lives.", "~/.cache/kernq")
    toolchain_dir: Path = _fixed(
        path,
        lambda: _cache_folder() / "toolchains",
        "Where compilers with environments of their own live.",
        "~/.cache/kernq/toolchains",
    )
    devices: tuple[str, ...] | None = _fixed(
        names,
        None,
        "The devices (cuda:0) or back ends (cuda, sycl) to use. May be given several times.",
        "all",
    )
    max_allocation: int | None = _fixed(
        size, None, "The largest single device allocation.", "the device's limit"
    )
    slice_seconds: float = _fixed(
        positive, 0.02, "The target length of a slice. Tiny values give one group a slice."
    )
    watchdog_seconds: float = _live(
        positive,
        5,
        "How long a slice may run before its worker is killed, and a loop may make no progress.",
    )
    compile_seconds: float = _live(
        positive, 120, "The most processor time that one compile may take."
    )
    compile_memory: int = _live(size, "4GiB", "The most memory that one compile may take.")
    compile_slots: int = _fixed(
        count, 3, "How many compiles run at once. One slot is always left for other users."
    )
    cache_size: int = _live(size, "2GiB", "The most that the JIT cache may hold on disk.")
    idle_seconds: float = _live(positive, 600, "How long a worker that holds nothing is kept.")
    buffer_seconds: float = _live(positive, 86400, "How long an unused buffer is kept.")
    stall_seconds: float = _live(
        positive, 60, "How long a job waits for a client, or a worker, that moves none of its data."
    )
    result_seconds: float = _live(positive, 604800, "How long a detached job's results are kept.")
    checkpoint_seconds: float = _live(
        positive, 300, "Device time between checkpoints of a detached job."
    )
    history_days: float = _live(positive, 90, "How long jobs stay in the history.")
    drain_seconds: float = _live(seconds, 30, "How long attached jobs may go on after SIGTERM.")

    def quotas(self, overrides: Mapping[str, object]) -> Quotas:
        own = {quota.name: getattr(self, quota.name) for quota in fields(Quotas)}
        return Quotas(**own | {key: parse_setting(key, value) for key, value in overrides.items()})

    def take_over(self, fresh: Settings) -> list[str]:
        """Take the values that can change while running. Return the other changed ones' names."""
        left = []
        for setting in fields(self):
            value = getattr(fresh, setting.name)
            if setting.metadata["scope"] is not Scope.START:
                setattr(self, setting.name, value)
            elif value != getattr(self, setting.name):
                left.append(setting.name)
        return left


def load_settings(config: Path | None, flags: Mapping[str, object]) -> Settings:
    """Read the TOML file, if there is one, and let the flags override it."""
    given = (_read_toml(config) if config else {}) | dict(flags)
    return Settings(**{name: parse_setting(name, value) for name, value in given.items()})


def parse_setting(name: str, value: object) -> Any:
    parsers = {setting.name: setting.metadata["parse"] for setting in fields(Settings)}
    if name not in parsers:
        near = difflib.get_close_matches(name, parsers, n=1)
        hint = f"Did you mean {near[0]}?" if near else f"The settings are: {', '.join(parsers)}."
        raise SettingsError(f"There is no setting {name}. {hint}")
    try:
        return parsers[name](value)
    except (ValueError, RuntimeError) as error:  # the latter for a path like ~nobody-known
        raise SettingsError(f"The setting {name} cannot be {value!r}: {error}.") from None


def _read_toml(config: Path) -> dict[str, object]:
    try:
        return tomllib.loads(config.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SettingsError(f"The config file {config} cannot be read: {error}.") from None
