"""A compiler process. It takes one request at a time, and lives on for its user's next."""

from __future__ import annotations

from collections.abc import Callable

from kernq.errors import Error, Reason
from kernqd.compiler import languages, link_errors, retarget
from kernqd.compiler.assemblers import assemble
from kernqd.compiler.ir import UntranslatableError, passes_for, spirv
from kernqd.protocol import inside
from kernqd.protocol.compiling import (
    Begun,
    Build,
    Built,
    Found,
    Probe,
    Probed,
    Request,
    Translate,
    Translated,
)
from kernqd.protocol.framing import Failed, Message
from kernqd.protocol.hardware import DeviceInfo
from kernqd.protocol.languages import LANGUAGES
from kernqd.protocol.pausing import Frame
from kernqd.worker.devices.interface import backend_named


def probe(request: Probe) -> Probed:
    try:
        devices = backend_named(request.backend).discover()
    except ModuleNotFoundError as error:
        raise Error(
            Reason.UNAVAILABLE,
            f"{error.name} is not installed (pip install 'kernq[{request.backend}]').",
        ) from None
    return Probed(tuple(map(_with_languages, devices)))


def _with_languages(device: DeviceInfo) -> Found:
    compilers, missing = {}, {}
    for name in () if device.unusable else LANGUAGES:
        language = languages.language_named(name)
        try:
            version = language.version(device)
            if language.FORM is not device.form:
                version += f", {retarget.version(device)}"
            compilers[name] = version
        except Error as error:
            missing[name] = error.message
    return Found(device, compilers, missing)


def translate(request: Translate, begun: Callable[[], None]) -> Translated:
    language = languages.language_named(request.source.language)
    language.version(request.device)
    getattr(language, "warm_up", lambda: None)()
    passes = passes_for(language.FORM)
    begun()
    translation = language.translate(request.source, request.device)
    if translation.code and language.FORM is not request.device.form:
        translation = retarget.adapt(translation)
    stateful = bool(translation.code) and passes.has_state(translation.code)
    return Translated(translation, language.FORM, stateful)


def build(request: Build, begun: Callable[[], None]) -> Built:
    backend_named(request.device.backend).discover()
    begun()
    return build_kernels(request)


def build_kernels(request: Build) -> Built:
    passes = passes_for(request.form)
    code = passes.isolate(request.code, [kernel.symbol for kernel in request.kernels])
    try:
        return _rewrite_and_assemble(request, code)
    except Error as error:
        raise link_errors.in_users_words(
            error, passes.undefined_names(code), request.kernels
        ) from None


def _rewrite_and_assemble(request: Build, code: bytes) -> Built:
    device, options, passes = request.device, request.options, passes_for(request.device.form)
    if request.form is not device.form:
        code = retarget.to_ptx(code, request.kernels, device, options)
    if request.virtual:
        try:
            code = passes.make_virtual(code)
        except UntranslatableError as error:
            raise Error(
                Reason.UNSUPPORTED,
                f"Kernel '{request.kernels[0].name}' cannot be checked, tiled, or given an array "
                f"over max_allocation: {error}.\nRun it without those, or avoid that feature.",
            ) from None
    try:
        sliceable = passes.make_sliceable(code, device.stoppable)
    except UntranslatableError as error:
        why = f"it could not be rewritten ({error})"
        return Built(assemble(device, code, code, options), why)

    def attempt(rewritten: bytes) -> bytes | None:
        """Either the kernel is at a limit that a pass takes it over, or the last build says why."""
        try:
            return assemble(device, rewritten, code, options)
        except Error as error:
            if error.reason is not Reason.COMPILE_FAILED:
                raise
            return None

    why = "it does not build with the instructions that pausing adds, or not within the caps"
    reasons = dict.fromkeys(request.looping, why)
    if request.looping and request.may_pause:
        pausable, verdicts = passes.make_pausable(sliceable)
        frames = {name: each for name, each in verdicts.items() if isinstance(each, Frame)}
        reasons = {name: each for name, each in verdicts.items() if isinstance(each, str) and each}
        unsafe = why_unsafe_to_pause(device, code) if frames else ""
        if frames and not unsafe and (image := attempt(pausable)):
            return Built(image, "", frames, reasons, passes.has_state(code))
        reasons |= dict.fromkeys(frames, unsafe or why)
    if image := attempt(sliceable):
        return Built(image, "", why_no_pause=reasons)
    why = "it does not build with the few instructions that splitting adds"
    return Built(assemble(device, code, code, options), why)


def why_unsafe_to_pause(device: DeviceInfo, code: bytes) -> str:
    """Where it cannot vectorise, Intel's CPU driver imitates sub-groups, and mixes up phis."""
    if not device.is_gpu and spirv.demands_of(code).uses_sub_groups:
        return "it uses sub-groups, and the CPU's driver might then compute wrongly"
    return ""


def main() -> None:
    (descriptor,) = inside.begin()
    link: inside.Link[Request] = inside.Link(descriptor, Request)
    while True:
        reply: Message
        try:
            match request := link.receive():
                case Probe():
                    reply = probe(request)
                case Translate():
                    reply = translate(request, lambda: link.send(Begun()))
                case Build():
                    reply = build(request, lambda: link.send(Begun()))
        except Error as error:
            reply = Failed.of(error)
        link.send(reply)


if __name__ == "__main__":
    main()
