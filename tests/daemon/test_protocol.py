"""The gRPC interface itself: health, reflection, limits, and clients that misbehave."""

import contextlib
import random
import re

import grpc
import numpy as np
import psutil
import pytest
from google.protobuf.descriptor import FieldDescriptor
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from kernq.v1 import buffer_pb2, job_pb2
from tests.support import portable
from tests.support.daemon import eventually, failure
from tests.support.raw import RawClient, refusal

INT = buffer_pb2.Layout.KIND_INT


def ints(*shape):
    return {"kind": INT, "item_size": 4, "shape": shape}


@pytest.fixture
def channel(daemon):
    with grpc.insecure_channel(daemon.tcp) as channel:
        yield channel


@pytest.fixture
def raw(channel, gpu):
    language = portable.language_of(gpu)
    with RawClient(channel) as client:
        client.call("Compile", program_id="p", language=language, text=portable.text(language))
        client.call("CreateBuffer", buffer_id="b", layout=ints(8))
        yield client


def add_job(id, count, **array):
    arguments = [{"region": {"array": 0}}, {"integer": 5}]
    launch = {"program_id": "p", "kernel": "add", "arguments": arguments, "global_size": [count]}
    return job_pb2.JobRequest(
        id=id, steps=[{"launch": launch}], arrays=[{"layout": ints(count)} | array]
    )


def test_health_and_reflection(channel):
    for service in ("", "kernq.v1.Kernq"):
        reply = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service=service)
        )
        assert reply.status == reply.SERVING
    database = ProtoReflectionDescriptorDatabase(channel)
    assert "kernq.v1.Kernq" in database.get_services()
    assert database.FindFileContainingSymbol("kernq.v1.JobRequest").name == "kernq/v1/job.proto"


def test_a_job_sent_twice_runs_once_and_has_one_log_line(daemon, raw):
    job = add_job("twice", 2, inline=True, download=True)
    raw.send(submit=[job, job])
    assert raw.until("finished").finished.arrays[0] == np.int32([5, 5]).tobytes()
    raw.send(submit=[job, add_job("next", 1)])
    assert raw.until("finished").job_id == "next"
    assert len(daemon.settled().events("job ended", job="twice")) == 1


def test_a_refused_namesake_leaves_a_detached_result_alone(raw):
    job = add_job("kept", 2, download=True)
    job.detach = True
    raw.send(submit=[job])
    raw.until("finished")
    job.steps[0].launch.program_id = "dropped"
    raw.send(release=["kept"], submit=[job])
    assert raw.until("failed").failed.reason == "NOT_FOUND"
    raw.send(release=["kept"], watch=["kept"])
    assert raw.until("finished", "failed").finished.stored


def test_a_client_closed_for_its_unreleased_jobs_has_them_all_in_the_history(daemon, gpu, raw):
    raw.send(submit=[add_job("cut-off", 2, upload=True)])
    raw.until("upload")
    raw.send(submit=[{"id": f"n{n}", "time_limit": -1} for n in range(4200)])
    with pytest.raises(grpc.RpcError, match="limit is 4,096"):
        raw.until("finished")
    eventually(lambda: not gpu.jobs(ended=0, all_users=True))
    assert "cut-off" in [job.id for job in gpu.jobs(ended=99, all_users=True)]


def test_what_would_be_slow_to_decode_is_refused(raw):
    table = {"table": {"rows": [{"array": 0}] * 50_001}}
    cases = [{"kernel": "k" * 70_000}, {"clear": [0] * 100_001}, {"arguments": [table] * 2}]
    for number, launch in enumerate(cases):
        job = add_job(f"slow-{number}", 1)
        job.steps[0].launch.MergeFrom(job_pb2.Launch(**launch))
        raw.send(submit=[job])
        assert re.search("too long|limit is 100,000", raw.until("failed").failed.message)
    raw.send(release=[""] * 100_001)
    with pytest.raises(grpc.RpcError, match="limit is 100,000"):
        raw.until("finished")


def test_refused_jobs_do_not_keep_their_requests(daemon, raw):
    before = psutil.Process(daemon.pid).memory_info().rss
    for number in range(100):
        job = add_job(f"big-{number}", 1 << 18, inline=True, upload=True, data=bytes(1 << 20))
        job.steps[0].launch.kernel = "absent"
        raw.send(submit=[job])
        raw.until("failed")
    assert psutil.Process(daemon.pid).memory_info().rss - before < 80 << 20


def test_replies_fit_the_default_message_limit(raw):
    raw.call("CreateBuffer", buffer_id="large", layout=ints(5 << 20))
    assert (
        sum(len(r.data) for r in raw.call("ReadBuffer", buffer_id="large", size=20 << 20))
        == 20 << 20
    )


@pytest.mark.parametrize(
    ("method", "fields", "expected"),
    [
        ("ReadBuffer", {"buffer_id": "b", "offset": 30, "size": 3}, "INVALID_ARGUMENT"),
        ("WriteBuffer", {"buffer_id": "b", "offset": 32, "data": b"x"}, "INVALID_ARGUMENT"),
        ("ReadBuffer", {"buffer_id": "absent"}, "NOT_FOUND"),
        ("ReadBuffer", {"buffer_id": "results/../0"}, "NOT_FOUND"),
        ("ReadBuffer", {"buffer_id": "b", "client_id": "wrong"}, "NOT_FOUND"),
        ("CopyWindow", {"buffer_id": "b", "window": 1}, "INVALID_ARGUMENT"),
        ("CreateBuffer", {"buffer_id": "..", "layout": ints(1)}, "INVALID_ARGUMENT"),
        ("CreateBuffer", {"buffer_id": "c"}, "INVALID_ARGUMENT"),
        ("CreateBuffer", {"buffer_id": "c", "layout": ints(1 << 40, 1 << 40)}, "INVALID_ARGUMENT"),
        ("DescribeKernel", {"program_id": "absent"}, "NOT_FOUND"),
    ],
)
def test_refusals_are_statuses(raw, method, fields, expected):
    assert refusal(raw.call, method, **fields) == (expected, expected)


def test_a_client_that_stalls_holds_neither_the_device_nor_its_memory(daemon, gpu, common, raw):
    daemon.reload(stall_seconds=1)
    raw.send(submit=[add_job("up", 1 << 20, upload=True), add_job("down", 1 << 20, download=True)])
    raw.call("CreateBuffer", buffer_id="large", layout=ints(64 << 20))
    request = buffer_pb2.ReadBufferRequest(client_id=raw.id, buffer_id="large", size=256 << 20)
    unread = raw.stub.ReadBuffer(request)
    next(unread)
    raw.call("FreeBuffer", buffer_id="large")
    data = np.zeros(4, np.int32)
    common["add"].run(data, 1, global_size=4)
    assert data.all()
    assert raw.until("failed").failed.reason == "CANCELLED"
    eventually(
        lambda: {u.user: u.device_memory for u in gpu.usage(all_users=True)}["anonymous"] == 32
    )


def test_too_many_clients_jobs_or_requests(daemon, channel, gpu, common):
    with contextlib.ExitStack() as stack, pytest.raises(grpc.RpcError, match="limit is 128"):  # noqa: PT012
        for _ in range(129):
            stack.enter_context(RawClient(channel))

    daemon.reload(max_queued_jobs=2)
    jobs = [portable.long_job(gpu) for _ in range(3)]
    assert failure("QUEUE_FULL", portable.long_job, gpu).details["limit"] == 2
    for job in jobs:
        job.cancel()
        failure("CANCELLED", job.result)

    daemon.reload(request_rate=2)
    error = failure("QUEUE_FULL", lambda: [gpu.run([]) for _ in range(1000)])
    assert "request_rate" in error.message


def mutate(message, chance):
    """Change one field somewhere in the message to a value that is likely to hurt."""
    field = chance.choice(message.DESCRIPTOR.fields)
    value = getattr(message, field.name)
    if field.message_type:
        if not field.is_repeated:
            mutate(value, chance)
        elif value and chance.random() < 0.9:
            mutate(chance.choice(list(value)), chance)
        else:
            value.add()
        return
    choices = {
        FieldDescriptor.CPPTYPE_BOOL: [True, False],
        FieldDescriptor.CPPTYPE_DOUBLE: [0.0, -1.0, 1e308, float("nan"), float("inf")],
        FieldDescriptor.CPPTYPE_STRING: [b"", b"b", b"p", b"copy", b"\0" * 5, b"x" * 300],
    }.get(field.cpp_type, [0, 1, 2, 3, 7, 255, (1 << 31) - 1, (1 << 63) - 1, (1 << 64) - 1])
    with contextlib.suppress(ValueError):
        if field.is_repeated:
            value[chance.randint(0, len(value)) :] = [chance.choice(choices)]
        else:
            setattr(message, field.name, chance.choice(choices))


def test_mutated_jobs_are_run_or_cleanly_refused(daemon, raw):
    daemon.reload(device_memory="1MiB", job_seconds=0.2)
    chance, reasons = random.Random(1), set()
    for number in range(1200):
        job = add_job("", 8, inline=True, download=True)
        job.steps.add(
            fill={"target": {"buffer_id": "b", "layout": ints(2), "offset": 8}, "value": b"abcd"}
        )
        job.steps.add(copy={"source": {"array": 0}, "target": {"buffer_id": "b"}})
        for _ in range(chance.randint(1, 4)):
            mutate(chance.choice([job, job.steps[0].launch, job.arrays[0], *job.steps]), chance)
        job.id = f"fuzz-{number}"
        for step in job.steps:
            if step.HasField("launch"):
                step.launch.checked = True
        raw.send(submit=[job])
        event = raw.until("finished", "failed", "upload")
        if event.HasField("upload"):
            raw.send(cancel=[job.id])
            event = raw.until("failed")
        reasons.add(event.failed.reason)
        raw.send(release=[job.id])
    assert {"", "INVALID_ARGUMENT", "INVALID_LAUNCH", "NOT_FOUND"} <= reasons
    assert not reasons & {"INTERNAL", "KERNEL_FAULT", "BUFFER_LOST", "WATCHDOG"}


def test_credit_that_was_not_given_is_no_way_past_a_full_queue(daemon, raw):
    assert daemon.reload(max_queued_jobs=1)["event"] == "reloaded"
    for _ in range(2):
        portable.long_job(daemon.connect(daemon.tcp))
    job = add_job("bold", 2, inline=True)
    job.on_credit = True
    raw.send(submit=[job])
    assert raw.until("finished", "failed").failed.reason == "QUEUE_FULL"
