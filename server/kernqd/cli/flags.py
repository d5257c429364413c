"""Settings as flags."""

from __future__ import annotations

import argparse
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Any

from kernqd import settings
from kernqd.settings import Settings, load_settings

Commands = Any
"""What `add_subparsers` returns. argparse gives its type no public name."""

_METAVARS = {
    settings.size: "SIZE",
    settings.path: "PATH",
    settings.count: "N",
    settings.positive: "N",
    settings.seconds: "N",
}


def add_settings(command: argparse.ArgumentParser, only: Collection[str] | None = None) -> None:
    for setting in fields(Settings):
        if only is None or setting.name in only:
            parse = setting.metadata["parse"]
            command.add_argument(
                "--" + setting.name.replace("_", "-"),
                action="append" if parse is settings.names else "store",
                default=argparse.SUPPRESS,
                metavar=_METAVARS.get(parse, "TEXT"),
                help=f"{setting.metadata['help']} Default: {setting.metadata['default']}.",
            )


def add_config(command: argparse.ArgumentParser, only: Collection[str] | None = None) -> None:
    command.add_argument("--config", type=Path, help="A TOML file of settings. Flags override it.")
    add_settings(command, only)


def given_settings(options: argparse.Namespace) -> dict[str, object]:
    return {s.name: getattr(options, s.name) for s in fields(Settings) if s.name in options}


def read_settings(options: argparse.Namespace, only: Collection[str] | None = None) -> Settings:
    given = given_settings(options)
    return load_settings(options.config, {k: v for k, v in given.items() if not only or k in only})
