"""`kernq check`: what the compiler makes of a file."""

from __future__ import annotations

from dataclasses import dataclass

import typer

import kernq
from kernq.cli import options
from kernq.cli.failures import exit_code
from kernq.cli.output import cell, console, print_json, say
from kernq.errors import Error, Reason
from kernq.wire.units import show_size


@dataclass
class _Finding:
    name: str
    parameters: tuple[kernq.Parameter, ...]
    generic: bool
    limits: kernq.Limits | None = None
    error: Error | None = None


def check(
    file: options.File,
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
    """Compile a file, and show its kernels' signatures and limits."""
    with options.connect(address, device, private) as gpu:
        program = options.compile_file(gpu, file, language, defines, include, flags, kernel)
        findings = [_examine(program[name]) for name in ([kernel] if kernel else program)]
    if as_json:
        facts = {name: getattr(program, name) for name in ("language", "cached", "log")}
        print_json(facts | {"variables": program.variables, "kernels": findings})
    else:
        if program.log.strip():
            say(program.log.rstrip())
        for finding in findings:
            _show(finding)
        for name, size in program.variables.items():
            say(f"a variable of {show_size(size)}", name, stderr=False)
    if errors := [finding.error for finding in findings if finding.error]:
        raise typer.Exit(max(map(exit_code, errors)))


def _examine(kernel: kernq.Kernel) -> _Finding:
    """One kernel that cannot be built does not hide the others."""
    finding = _Finding(kernel.name, kernel.parameters, kernel.generic)
    try:
        finding.limits = None if kernel.generic else kernel.limits()
    except Error as error:
        if error.reason in (Reason.UNAVAILABLE, Reason.UNAUTHENTICATED):
            raise
        finding.error = error
    return finding


def _show(finding: _Finding) -> None:
    declared = ", ".join(f"{p.type} {p.name}".strip() for p in finding.parameters)
    console().print(cell(finding.name, "bold") + cell(f"({declared})"), soft_wrap=True)
    if error := finding.error:
        say(error.message.replace("\n", "\n  "), f"  {error.reason}", "bold red", stderr=False)
    elif not (limits := finding.limits):
        say("  It is generic: each of its forms is built when it is launched.", stderr=False)
    else:
        written = [p.name or str(n) for n, p in enumerate(finding.parameters) if p.writable]
        facts = {
            "device": limits.device,
            "group size": f"at most {limits.max_group_size:,}, "
            f"best in multiples of {limits.group_multiple}",
            "required size": "x".join(map(str, limits.required_local_size)),
            "local memory": limits.local_bytes and show_size(limits.local_bytes),
            "registers": limits.registers,
            "may write": ", ".join(written),
            "runs whole": limits.why_whole and f"because {limits.why_whole}",
            "cannot pause": limits.why_no_pause and f"because {limits.why_no_pause}",
        }
        for label, fact in facts.items():
            if fact:
                say(f"  {label:<14} {fact}", stderr=False)
