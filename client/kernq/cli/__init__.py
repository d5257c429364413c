"""The `kernq` command. NumPy and gRPC are loaded only once a command needs them."""

from __future__ import annotations

import contextlib
import functools
import io
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import typer

from kernq.cli import check, demo, jobs, login, run, status, top
from kernq.cli.failures import INTERRUPTED, exit_code, show_error
from kernq.errors import Error, Reason, invalid

_UsageError: Any = typer.BadParameter.__base__  # typer gives it no name of its own.

app = typer.Typer(
    help="Run your own compute kernels on a shared GPU.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # On its own, typer would tell of a bad command line in prose.
        sys.exit(app(arguments, "kernq", standalone_mode="--json" not in arguments) or 0)
    except _UsageError as cause:
        error = invalid(cause.format_message())
        show_error(error, as_json=True)
        sys.exit(exit_code(error))


@contextlib.contextmanager
def _reported(as_json: bool) -> Iterator[None]:
    try:
        yield
    except Error as error:
        show_error(error, as_json)
        raise typer.Exit(exit_code(error)) from None
    except KeyboardInterrupt:
        if as_json:
            show_error(Error(Reason.CANCELLED, "The command was interrupted."), as_json)
        raise typer.Exit(INTERRUPTED) from None


def _add(panel: str, command: Callable[..., None], **context_settings: bool) -> None:
    @functools.wraps(command)
    def guarded(**options: Any) -> None:
        with _reported(options["as_json"]):
            command(**options)

    app.command(rich_help_panel=panel, context_settings=context_settings)(guarded)


# To the parser, the demo's settings and a kernel's negative numbers are unknown options.
_add("Kernels", demo.demo, ignore_unknown_options=True)
_add("Kernels", run.run, ignore_unknown_options=True)
_add("Kernels", check.check)
for _command in (jobs.jobs, jobs.wait, jobs.cancel, jobs.delete):
    _add("Jobs", _command)
for _command in (status.devices, top.top, status.usage, login.login, login.logout):
    _add("Daemon", _command)
