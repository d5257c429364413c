"""Every setting, declared once. The flags, the TOML keys and the reference page come from here."""

from __future__ import annotations

import difflib
import math
import os
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from kernq._protocol import own_socket
from kernq._units import parse_size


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


def path(value: object) -> Path:
    if not isinstance(value, str | Path) or not str(value):
        raise ValueError("it must be a path")
    return Path(value).expanduser().absolute()


def names(value: object) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    if not items or not all(isinstance(item, str) and item for item in items):
        raise ValueError("it must be a text, or a list of texts")
    return tuple(items)


def _folder(systemd: str, xdg: str, fallback: str) -> Path:
    if given := os.environ.get(systemd):
        return Path(given)
    return Path(os.environ.get(xdg) or Path.home() / fallback) / "kernq"


def _setting(parse: Callable[[object], Any], default: object, help: str, shown: str = "") -> Any:
    """Declare a setting. `default` is a value as users write it, None, or a function."""

    def make() -> Any:
        value = default() if callable(default) else default
        return None if value is None else parse(value)

    metadata = {"parse": parse, "help": help, "default": shown or str(default)}
    return field(default_factory=make, metadata=metadata)


@dataclass(frozen=True)
class Settings:
    listen: tuple[str, ...] = _setting(
        names,
        lambda: f"unix:{own_socket()}",
        "Where to listen: HOST:PORT or unix:PATH. May be given several times.",
        shown="the local socket",
    )
    state_dir: Path = _setting(
        path,
        lambda: _folder("STATE_DIRECTORY", "XDG_STATE_HOME", ".local/state"),
        "Where the daemon keeps its state.",
        shown="~/.local/state/kernq",
    )
    devices: tuple[str, ...] | None = _setting(
        names,
        None,
        "The devices (cuda:0) or back ends (cuda, sycl) to use. May be given several times.",
        shown="all",
    )
    cache_dir: Path = _setting(
        path,
        lambda: _folder("CACHE_DIRECTORY", "XDG_CACHE_HOME", ".cache"),
        "Where the JIT cache lives.",
        shown="~/.cache/kernq",
    )
    cache_size: int = _setting(size, "2GiB", "The most that the JIT cache may hold on disk.")
    slice_seconds: float = _setting(
        positive, 0.02, "The target length of a slice. Tiny values give one group a slice."
    )
    watchdog_seconds: float = _setting(
        positive, 5, "The longest that one piece of a launch may run before its worker is killed."
    )
    compile_seconds: float = _setting(positive, 120, "The longest that one compile may take.")
    compile_memory: int = _setting(size, "4GiB", "The most memory that one compile may take.")
    compile_slots: int = _setting(
        count, 3, "How many compiles run at once. One slot is always left for other users."
    )
    max_allocation: int | None = _setting(
        size, None, "The largest single device allocation.", shown="the device's limit"
    )
    job_seconds: float = _setting(positive, 3600, "The most device time for one job.")
    device_memory: int | None = _setting(
        size, None, "The most memory that one user may hold on a device.", shown="all of it"
    )
    max_queued_jobs: int = _setting(
        count, 256, "The most unfinished jobs that one user may have, besides one that runs."
    )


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
    except ValueError as error:
        raise SettingsError(f"The setting {name} cannot be {value!r}: {error}.") from None


def _read_toml(config: Path) -> dict[str, object]:
    try:
        return tomllib.loads(config.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise SettingsError(f"The config file {config} cannot be read: {error}.") from None
