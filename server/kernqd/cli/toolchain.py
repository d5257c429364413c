"""`kernqd toolchain`."""

from __future__ import annotations

import argparse

from kernqd import toolchains
from kernqd.cli.flags import Commands, add_config, read_settings


def add_to(commands: Commands) -> None:
    parser = commands.add_parser(
        "toolchain", help="install a compiler that needs its own environment"
    )
    command = parser.add_subparsers(required=True, metavar="VERB").add_parser(
        "install", help="install it, unless it is there; a running daemon finds it by itself"
    )
    command.set_defaults(action=_install)
    command.add_argument("name", choices=toolchains.NAMES)
    add_config(command, only=["toolchain_dir"])


def _install(options: argparse.Namespace) -> None:
    folder = read_settings(options).toolchain_dir
    if toolchains.locate(options.name, folder):
        return
    from rich.console import Console
    from rich.text import Text

    console = Console(stderr=True, markup=False, highlight=False)
    console.print(f"Installing the {options.name} toolchain in {folder}. That takes some GB.")
    with console.status("") as status:

        def show(line: str) -> None:
            status.update(Text(line)) if console.is_terminal else console.print(line)

        toolchains.install(options.name, folder, show)
    console.print("Done.")
