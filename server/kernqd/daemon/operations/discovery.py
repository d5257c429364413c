"""Finds the devices that the settings ask for, and says why any cannot be used."""

from __future__ import annotations

import asyncio
import os
from typing import NamedTuple

import structlog

from kernq.errors import Error, Reason
from kernqd.daemon.children.confiner import BACKENDS
from kernqd.daemon.compiling.compiler import Compiler
from kernqd.daemon.operations import nodes
from kernqd.protocol.compiling import Found
from kernqd.settings import Settings, SettingsError

_UNSTOPPABLE = (
    "cannot end a slice early, so slices start small and grow.\n"
    "A kernel whose later work-groups cost far more than its first may meet the watchdog."
)

log = structlog.get_logger()


class Finding(NamedTuple):
    subject: str  # a back end or a device
    text: str
    serious: bool  # a device that is here is lost, or cannot be shared


class Survey(NamedTuple):
    devices: list[Found]
    findings: list[Finding]


class _Runtime(NamedTuple):
    hidden_by: dict[str, str]  # variables of the children's environment
    advice: str


_LEVEL_ZERO = _Runtime(
    {"ONEAPI_DEVICE_SELECTOR": "opencl:*"},
    "Level Zero crashes when it lists devices, so kernq goes without it.\nInstall a newer "
    "libze_loader: 1.8, which is Debian 12's libze1, crashes so, and 1.33 works.",
)
_SYSTEM_OPENCL = _Runtime(
    {"OCL_ICD_VENDORS": "none", "OCL_ICD_FILENAMES": ""},
    "One of this host's OpenCL drivers crashes when it lists devices, so kernq goes without them."
    "\nMend or remove it: they are named in /etc/OpenCL/vendors and OCL_ICD_FILENAMES.",
)
# SYCL starts every runtime in one process. If that fails, these are left out in turn.
_SUSPECTS = {"sycl": ([_LEVEL_ZERO], [_SYSTEM_OPENCL], [_LEVEL_ZERO, _SYSTEM_OPENCL])}


async def find_devices(compiler: Compiler, settings: Settings) -> list[Found]:
    """Return the devices to use, GPUs first."""
    found = await survey(compiler, settings)
    for subject, text, serious in found.findings:
        (log.warning if serious else log.info)("about devices", subject=subject, why=text)
    return chosen(found, settings)


def chosen(found: Survey, settings: Settings) -> list[Found]:
    def named(name: str) -> list[Found]:
        return [device for device in found.devices if name in (device.info.id, device.info.backend)]

    problems = [f"{finding.subject}: {finding.text}" for finding in found.findings]
    for name in settings.devices or ():
        if not named(name):
            problems += [f"{device.info.id} is {device.info.name}." for device in found.devices]
            raise SettingsError(
                "\n".join([f"The setting devices names {name!r}, which is not here.", *problems])
            )
    if not found.devices:
        raise Error(Reason.UNAVAILABLE, "\n".join(["No device was found.", *problems]))
    wanted = settings.devices or BACKENDS
    devices = [device for device in found.devices if any(device in named(n) for n in wanted)]
    return sorted(devices, key=lambda device: not device.info.is_gpu)


async def survey(compiler: Compiler, settings: Settings) -> Survey:
    """Look at each back end that the settings name."""
    wanted, found = settings.devices or BACKENDS, Survey([], [])
    backends = [name for name in BACKENDS if any(w.split(":")[0] == name for w in wanted)]
    answers = await asyncio.gather(*(_probe(compiler, backend) for backend in backends))
    without_gpu = []
    for backend, answer in zip(backends, answers, strict=True):
        if isinstance(answer, Error) and _may_be_a_runtimes_fault(answer):
            answer = await _without_broken_runtimes(compiler, backend, answer, found.findings)
        if isinstance(answer, Error):
            found.findings.append(Finding(backend, answer.message, serious=False))
            answer = []
        for device in answer:
            info, asked_for = device.info, bool({backend, device.info.id} & {*wanted})
            if why := info.unusable or info.unshareable:
                found.findings.append(Finding(info.id, f"{info.name} {why}", serious=asked_for))
            if not info.stoppable:
                found.findings.append(Finding(info.id, f"{info.name} {_UNSTOPPABLE}", False))
            if not info.unusable:
                found.devices.append(device)
        if not any(device.info.is_gpu for device in answer):
            without_gpu.append(backend)
    # Beside a card that works, an integrated GPU with no runtime is most likely not wanted.
    missed = bool(settings.devices) or not any(device.info.is_gpu for device in found.devices)
    for backend in without_gpu:
        if why := nodes.why_no_gpu(backend):
            found.findings.append(Finding(backend, why, serious=missed and backend in wanted))
    return found


async def _probe(compiler: Compiler, backend: str) -> list[Found] | Error:
    try:
        return list(await compiler.probe(backend))
    except Error as error:
        return error


def _may_be_a_runtimes_fault(failure: Error) -> bool:
    """One broken runtime can also empty the whole list, as an admin's own selector may mean to."""
    is_empty = "none_listed" in failure.details and "ONEAPI_DEVICE_SELECTOR" not in os.environ
    return is_empty or failure.reason is Reason.COMPILER_CRASHED


async def _without_broken_runtimes(
    compiler: Compiler, backend: str, failure: Error, findings: list[Finding]
) -> list[Found] | Error:
    """Find what can be had. All later children inherit the environment that worked."""
    before = dict(os.environ)
    for runtimes in _SUSPECTS.get(backend, ()):
        for runtime in runtimes:
            os.environ.update(runtime.hidden_by)
        compiler.dismiss_idle()
        if not isinstance(answer := await _probe(compiler, backend), Error):
            findings += [Finding(backend, runtime.advice, serious=True) for runtime in runtimes]
            return answer
        os.environ.clear()
        os.environ.update(before)
    if failure.reason is not Reason.COMPILER_CRASHED:
        return failure
    said = str(failure.details["log"])[-1000:]
    message = f"The driver died while it listed devices: {failure.details['cause']}. Reinstall it."
    return Error(Reason.UNAVAILABLE, f"{message}\n{said}".strip())
