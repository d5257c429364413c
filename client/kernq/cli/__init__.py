"""The `kernq` command. NumPy and gRPC are loaded only once a command needs them."""

from __future__ import annotations

import functools
import io
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

from kernq import __version__
from kernq.cli import buffers, check, demo, execute, jobs, login, run, status, top
from kernq.cli.failures import INTERRUPTED, exit_code, show_error
from kernq.errors import DoubtfulResultWarning, Error, Reason, invalid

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
    warnings.simplefilter("ignore", DoubtfulResultWarning)  # Each is shown as a note.
    try:
        # On its own, typer would tell of a bad command line in prose.
        sys.exit(app(arguments, "kernq", standalone_mode="--json" not in arguments) or 0)
    except _UsageError as cause:
        error = invalid(cause.format_message())
        show_error(error, as_json=True)
        sys.exit(exit_code(error))


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"kernq {__version__}")
        raise typer.Exit


@app.callback()
def _common_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def _guarded(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def guarded(as_json: bool, **options: Any) -> None:
        try:
            command(as_json=as_json, **options)
        except (Error, UnicodeEncodeError) as cause:
            error = (
                cause if isinstance(cause, Error) else invalid(f"An argument is not text: {cause}")
            )
            show_error(error, as_json)
            raise typer.Exit(exit_code(error)) from None
        except KeyboardInterrupt:
            if as_json:
                show_error(Error(Reason.CANCELLED, "The command was interrupted."), as_json)
            raise typer.Exit(INTERRUPTED) from None

    return guarded


def _add(panel: str, *commands: Callable[..., None], **context_settings: bool) -> None:
    for command in commands:
        app.command(rich_help_panel=panel, context_settings=context_settings)(_guarded(command))


# To the parser, the demo's settings and a kernel's negative numbers are unknown options.
_add("Kernels", demo.demo, run.run, ignore_unknown_options=True)
_add("Kernels", check.check)
app.command("exec", rich_help_panel="Kernels", context_settings={"allow_interspersed_args": False})(
    execute.execute
)
_add("Jobs", jobs.jobs, jobs.wait, jobs.cancel, jobs.delete, buffers.buffers)
_add("Daemon", status.devices, top.top, status.usage, login.login, login.logout)
