"""`kernqd serve`."""

from __future__ import annotations

import argparse
import asyncio
import json
import os

from kernq.errors import Error, Reason
from kernqd.cli.flags import Commands, add_config, given_settings
from kernqd.daemon.logs import logging_to_standard_error
from kernqd.daemon.operations import allocator
from kernqd.settings import SettingsError, load_settings


def add_to(commands: Commands) -> None:
    command = commands.add_parser("serve", help="run the daemon", allow_abbrev=False)
    command.set_defaults(action=_serve)
    add_config(command)
    # `kernq.local()` passes a socket. Settings come in on it, the addresses or an error go out,
    # and the daemon stops when it closes.
    command.add_argument("--lifeline", type=int, help=argparse.SUPPRESS)


def _serve(options: argparse.Namespace) -> None:
    allocator.share_heaps()  # before any thread starts
    from kernqd.daemon.main import Daemon
    from kernqd.daemon.operations.loop import Loop

    given, lifeline = given_settings(options), options.lifeline
    if lifeline is not None:
        with os.fdopen(lifeline, "rb", closefd=False) as line:
            given |= json.loads(line.readline())

    def tell(**news: object) -> None:
        if lifeline is not None:
            os.write(lifeline, json.dumps(news).encode() + b"\n")

    try:
        with logging_to_standard_error():
            daemon = Daemon(lambda: load_settings(options.config, given))
            with asyncio.Runner(loop_factory=Loop) as runner:
                runner.run(daemon.serve(lambda addresses: tell(listen=addresses), lifeline))
    except SettingsError as error:
        tell(reason=Reason.INVALID_ARGUMENT, message=str(error))
        raise
    except Error as error:
        tell(reason=error.reason, message=error.message)
        raise
