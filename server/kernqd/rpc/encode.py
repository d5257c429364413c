"""Plain objects to replies."""

from __future__ import annotations

from kernq._protocol import encode_error
from kernq.errors import Error
from kernq.v1 import device_pb2, job_pb2, program_pb2
from kernqd.ir.signature import Passing, Signature
from kernqd.jobs import events
from kernqd.jobs.programs import Program
from kernqd.planning.datatypes import declared
from kernqd.workers.device import SharedDevice

_MAX_LOG = 2 << 20  # A reply must stay under the 4 MiB that clients take by default.

_PASSING = {
    Passing.VALUE: program_pb2.Parameter.PASSING_VALUE,
    Passing.GLOBAL: program_pb2.Parameter.PASSING_GLOBAL,
    Passing.LOCAL: program_pb2.Parameter.PASSING_LOCAL,
    Passing.UNKNOWN: program_pb2.Parameter.PASSING_UNSPECIFIED,
}


def device(shared: SharedDevice) -> device_pb2.Device:
    info = shared.info
    return device_pb2.Device(
        id=info.id,
        name=info.name,
        is_gpu=info.is_gpu,
        driver=info.driver,
        memory=info.memory,
        max_allocation=shared.max_allocation,
        compute_units=info.compute_units,
        max_group_size=info.max_group,
        local_memory=info.local_memory,
        fp64=info.fp64,
        languages=shared.found.compilers,
        missing_languages=shared.found.missing,
    )


def program(compiled: Program) -> program_pb2.Program:
    return program_pb2.Program(
        kernels=map(_kernel, compiled.translation.kernels),
        cached=compiled.cached,
        log=_bounded(compiled.translation.log),
    )


def with_bounded_log(error: Error) -> Error:
    if isinstance(log := error.details.get("log"), str):
        return Error(error.reason, error.message, **error.details | {"log": _bounded(log)})
    return error


def event(into: job_pb2.JobEvent, happened: events.Event) -> None:
    match happened:
        case events.Finished():
            report = happened.report
            into.finished.MergeFrom(
                job_pb2.JobEvent.Finished(
                    report=job_pb2.Report(
                        slices=report.slices,
                        longest_slice_seconds=report.longest_slice_seconds,
                        device_seconds=report.device_seconds,
                        queue_seconds=report.queue_seconds,
                        local_size=report.local_size,
                        notes=report.notes,
                        device=report.device,
                    ),
                    arrays=happened.arrays,
                    buffers=happened.buffers,
                )
            )
        case events.Progress():
            into.progress.fraction = happened.fraction
        case events.Queued():
            into.queued.device = happened.device
        case events.Started():
            into.started.SetInParent()
        case events.Waiting():
            into.waiting.why = happened.why
        case events.Upload():
            into.upload.buffers.update(happened.buffers)
        case events.Output():
            into.output.text = happened.text
        case Error():
            into.failed.CopyFrom(encode_error(with_bounded_log(happened)))


def _kernel(signature: Signature) -> program_pb2.Kernel:
    parameters = [
        program_pb2.Parameter(
            name=p.name, type=declared(p), passing=_PASSING[p.passing], writable=p.writable
        )
        for p in signature.parameters
    ]
    return program_pb2.Kernel(name=signature.name, parameters=parameters)


def _bounded(log: str) -> str:
    data = log.encode()
    if len(data) <= _MAX_LOG:
        return log
    return data[:_MAX_LOG].decode(errors="ignore") + f"\n(cut: the log had {len(data):,} bytes)"
