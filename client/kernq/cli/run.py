"""`kernq run`: one launch, from files to files."""

from __future__ import annotations

import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

import kernq
from kernq.cli import options
from kernq.cli.following import conclude, follow
from kernq.cli.output import print_json, say
from kernq.errors import invalid

if TYPE_CHECKING:
    from kernq.cli.files import Output

_NEGATIVE_NUMBER = re.compile(r"-(\d|\.\d|inf)")


def _launch_option(*names: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel="Launch")


def _size(*names: str, help: str) -> Any:
    return _launch_option(*names, help=help, metavar="SIZE")


def run(
    file: options.File,
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME=]ARGUMENT", help="The kernel's arguments."),
    ] = None,
    global_size: Annotated[
        str | None, _size("--global-size", "--global", "-g", help="Work-items: 1024, 640x480.")
    ] = None,
    local_size: Annotated[
        str | None, _size("--local-size", "--block", "-l", help="Work-items in one group.")
    ] = None,
    grid: Annotated[str | None, _size("--grid", help="Groups, in place of --global-size.")] = None,
    global_offset: Annotated[
        str | None, _size("--global-offset", help="The first global id: 512, 8x0.")
    ] = None,
    shared_bytes: Annotated[
        int, _launch_option("--shared-bytes", metavar="N", help="CUDA's dynamic shared memory.")
    ] = 0,
    checked: Annotated[
        bool, _launch_option("--checked", help="Catch accesses outside the arrays.")
    ] = False,
    whole: Annotated[bool, _launch_option("--no-split", help="Run whole, unsliced.")] = False,
    tiled: Annotated[
        list[str] | None,
        _launch_option("--tiled", metavar="NAME[=HALO]", help="Stream this array by rows."),
    ] = None,
    time_limit: Annotated[
        float | None, _launch_option("--time-limit", metavar="SECONDS", help="Of device time.")
    ] = None,
    detach: Annotated[
        bool, _launch_option("--detach", help="Print the job's id for `kernq wait`, and leave.")
    ] = False,
    kernel: options.KernelName = None,
    language: options.Language = None,
    defines: options.Defines = None,
    include: options.Include = None,
    flags: options.CompilerOptions = None,
    address: options.Address = None,
    device: options.Device = None,
    private: options.Private = False,
    as_json: options.Json = False,
) -> None:
    """Compile a file, and launch one of its kernels.

    `kernq run saxpy.cl 2.5 x.npy inout:y.npy:new.npy --global-size 1000`

    * `2.5`, `true`, `1,2,3`, `float32:2.5`: a number or a vector
    * `x.npy`: an input, which is never changed
    * `inout:y.npy:new.npy`: an input, saved afterwards as new.npy, or in place without that
    * `out:z.npy:640x480:float32`: an output that starts as zeros
    * `local:256:float32`: local memory

    A dtype may be left out where the kernel declares it.
    """
    from kernq.cli.arguments import Arguments
    from kernq.cli.files import save

    for word in words or ():
        if word.startswith("-") and not _NEGATIVE_NUMBER.match(word):
            raise invalid(f"There is no option {word}. See kernq run --help.")
    if detach and private:
        raise invalid("A private daemon ends with the command, so --detach cannot use --local.")
    launch = _geometry(global_size, local_size, grid, global_offset)
    if shared_bytes:
        launch["shared_bytes"] = shared_bytes

    with options.connect(address, device, private) as gpu:
        program = options.compile_file(
            gpu, file, language, defines, include, flags, kernel, checked
        )
        chosen = program[kernel or _only_kernel(program)]
        arguments = Arguments(chosen, words or (), file, tiled or ())
        if not as_json:
            _warn(chosen.program.log, arguments.unsaved)
        with arguments.reworded_errors():
            step = chosen.step(*arguments.values, split=not whole, checked=checked, **launch)
            job = gpu.submit([step], time_limit=time_limit, detach=detach)
            if detach:
                _tell_how_to_fetch(job.id, arguments.outputs, address, as_json)
                return
            report = follow(job, chosen.name, as_json)
    save(arguments.outputs)
    conclude(job.id, report, arguments.outputs, as_json)


def _geometry(
    global_size: str | None, local_size: str | None, grid: str | None, offset: str | None
) -> dict[str, Any]:
    from kernq.cli.arguments import parse_sizes

    if (global_size is None) == (grid is None) or (grid and not local_size):
        raise invalid("Give either --global-size, in work-items, or --grid and --block.")
    given = {
        "global_size": global_size,
        "local_size": local_size,
        "grid": grid,
        "global_offset": offset,
    }
    try:
        return {name: parse_sizes(text) for name, text in given.items() if text is not None}
    except ValueError as error:
        raise invalid(str(error)) from None


def _only_kernel(program: kernq.Program) -> str:
    match list(program):
        case [name]:
            return name
        case names:
            listed = ", ".join(names) or "none"
            raise invalid(f"Choose a kernel with --kernel. The file has: {listed}.", kernels=names)


def _warn(log: str, unsaved: Sequence[str]) -> None:
    if log.strip():
        say(log.rstrip())
    for name in unsaved:
        advice = f"The kernel may change '{name}', which is not saved. To keep it, use inout:."
        say(advice, "note", "yellow")


def _tell_how_to_fetch(
    id: str, outputs: Sequence[Output], address: str | None, as_json: bool
) -> None:
    targets = [f"{output.name}={output.path}" for output in outputs]
    where = ["--address", address] if address else []
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    command = join(["kernq", "wait", id, *targets, *where])
    if as_json:
        print_json({"job": id, "fetch": command})
    else:
        print(id, flush=True)
        say(command, "To fetch the result")
