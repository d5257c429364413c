"""Plain objects to replies."""

from __future__ import annotations

from msgspec.structs import asdict

from kernq.errors import Error
from kernq.v1 import buffer_pb2, device_pb2, job_pb2, program_pb2, status_pb2
from kernq.wire.protocol import LAYOUT_KINDS, encode_error
from kernqd.core.planning.arguments import visible
from kernqd.core.planning.datatypes import declared, matching_dtype, number_dtypes
from kernqd.core.planning.layouts import offered
from kernqd.core.planning.request import Layout
from kernqd.daemon.jobs import events
from kernqd.daemon.jobs.programs import Program
from kernqd.daemon.state.database import JobRecord
from kernqd.daemon.workers.device import SharedDevice
from kernqd.protocol.signature import Passing, Signature

_MAX_LOG = 2 << 20  # A reply must stay under the 4 MiB that clients take by default.

PASSING = {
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
        fp16=info.fp16,
        max_local_size=info.max_local_size,
        cache_bytes=info.cache_bytes,
        cache_line=info.cache_line,
        sub_group_sizes=info.sub_group_sizes,
        languages=shared.found.compilers,
        missing_languages=shared.found.missing,
        trouble=shared.supply.trouble.message if shared.supply.trouble else "",
        memory_held=shared.ledger.held.total(),
        memory_swapped=shared.ledger.on_host.total(),
        jobs=shared.uses.total(),
        busy_seconds=shared.turns.busy_seconds,
    )


def program(compiled: Program) -> program_pb2.Program:
    return program_pb2.Program(
        kernels=map(_kernel, compiled.translation.kernels),
        cached=compiled.cached,
        log=_bounded(compiled.translation.log),
        stateful=compiled.stateful,
        variables={variable.name: variable.size for variable in compiled.translation.variables},
    )


def job_info(record: JobRecord) -> status_pb2.JobInfo:
    fields = record._asdict()
    del fields["user_key"], fields["outcome"]
    return status_pb2.JobInfo(**fields)


def with_bounded_log(error: Error) -> Error:
    if isinstance(log := error.details.get("log"), str):
        return Error(error.reason, error.message, **error.details | {"log": _bounded(log)})
    return error


def event(into: job_pb2.JobEvent, happened: events.Event) -> None:
    match happened:
        case events.Finished():
            finished = into.finished
            _results(finished, happened)
            if happened.parts:
                finished.parts.extend(map(_part, happened.parts))
            for stored in happened.stored:
                layout = finished.stored.add(
                    name=stored.name, description=stored.description
                ).layout
                layout.kind, layout.item_size = (
                    LAYOUT_KINDS[stored.layout.kind],
                    stored.layout.item_size,
                )
                layout.shape.extend(stored.layout.shape)
        case events.Done():
            into.done.batch = happened.batch
            _results(into.done, happened)
        case events.Progress():
            into.progress.fraction, into.progress.note = happened.fraction, happened.note
        case events.Warned():
            into.warning.text = happened.text
        case events.Queued():
            into.queued.device, into.queued.warning = happened.device, happened.warning
            into.queued.credit = happened.credit
        case events.Started():
            into.started.SetInParent()
        case events.Waiting():
            into.waiting.why = happened.why
        case events.Upload():
            into.upload.parts.extend(map(_part, happened.parts))
        case events.Download():
            into.download.parts.extend(map(_part, happened.parts))
        case events.Output():
            into.output.text, into.output.replaces = happened.text, happened.replaces
        case Error():
            into.failed.CopyFrom(encode_error(with_bounded_log(happened)))


def _results(
    into: job_pb2.JobEvent.Finished | job_pb2.JobEvent.Done, results: events.Finished | events.Done
) -> None:
    into.report.CopyFrom(job_pb2.Report(**asdict(results.report)))
    for index, data in results.arrays.items():
        into.arrays[index] = data


def _part(part: events.Part) -> job_pb2.Part:
    return job_pb2.Part(**asdict(part))


def _kernel(signature: Signature) -> program_pb2.Kernel:
    parameters = [
        program_pb2.Parameter(
            name=p.name,
            type=declared(p),
            passing=PASSING[p.passing],
            writable=p.writable,
            size=p.type.size,
            dtype=matching_dtype(p.type) or "",
            element=layout(element) if (element := offered(p.type.target or p.type)) else None,
            number_dtypes=number_dtypes(p),
        )
        for p in visible(signature)
    ]
    return program_pb2.Kernel(
        name=signature.name,
        parameters=parameters,
        generic=signature.generic,
        slowest_first=signature.slowest_first,
        unsupported=signature.unsupported,
        direct=not signature.follows_pointers,
        local_size_hint=signature.hinted_group,
    )


def layout(plain: Layout) -> buffer_pb2.Layout:
    fields = (
        buffer_pb2.Layout.Field(name=field.name, offset=field.offset, layout=layout(field.layout))
        for field in plain.fields
    )
    return buffer_pb2.Layout(
        kind=LAYOUT_KINDS[plain.kind],
        item_size=plain.item_size,
        shape=plain.shape,
        fields=fields,
    )


def _bounded(log: str) -> str:
    data = log.encode()
    if len(data) <= _MAX_LOG:
        return log
    return data[:_MAX_LOG].decode(errors="ignore") + f"\n(cut: the log had {len(data):,} bytes)"
