"""The `kernqd` command."""

from __future__ import annotations

import argparse
import asyncio
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

from kernq.errors import Error, Reason
from kernqd import settings
from kernqd.daemon import serve
from kernqd.logs import configure_logging
from kernqd.settings import Settings, SettingsError, load_settings


def run(arguments: Sequence[str]) -> int:
    options = _parser().parse_args(arguments)
    try:
        options.action(options)
    except SettingsError as error:
        return _fail(options, Error(Reason.INVALID_ARGUMENT, str(error)), os.EX_CONFIG)
    except Error as error:
        return _fail(options, error, os.EX_UNAVAILABLE)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("kernqd", description="Shares GPUs between users' kernels.")
    parser.set_defaults(lifeline=None)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("serve", help="run the daemon", allow_abbrev=False)
    command.set_defaults(action=_serve)
    command.add_argument("--config", type=Path, help="A TOML file of settings. Flags override it.")
    # `kernq.local()` passes a socket. Settings come in on it, the addresses or an error go out,
    # and the daemon stops when it closes.
    command.add_argument("--lifeline", type=int, help=argparse.SUPPRESS)
    for setting in fields(Settings):
        parse = setting.metadata["parse"]
        command.add_argument(
            "--" + setting.name.replace("_", "-"),
            action="append" if parse is settings.names else "store",
            default=argparse.SUPPRESS,
            metavar={settings.size: "SIZE", settings.path: "PATH", settings.names: "NAME"}.get(
                parse, "N"
            ),
            help=f"{setting.metadata['help']} Default: {setting.metadata['default']}.",
        )
    return parser


def _serve(options: argparse.Namespace) -> None:
    given = {s.name: getattr(options, s.name) for s in fields(Settings) if s.name in options}
    if options.lifeline is not None:
        with os.fdopen(options.lifeline, "rb", closefd=False) as line:
            given |= json.loads(line.readline())
    chosen = load_settings(options.config, given)
    configure_logging()
    asyncio.run(serve(chosen, lambda addresses: _tell(options, listen=addresses), options.lifeline))


def _tell(options: argparse.Namespace, **news: object) -> None:
    if options.lifeline is not None:
        os.write(options.lifeline, json.dumps(news).encode() + b"\n")


def _fail(options: argparse.Namespace, error: Error, status: int) -> int:
    print(f"kernqd: {error.message}", file=sys.stderr)
    _tell(options, reason=error.reason, message=error.message)
    return status
