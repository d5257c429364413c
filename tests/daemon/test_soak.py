"""A short soak, proof that its audits can fail, and the faults that longer soaks have found."""

from collections import Counter

import grpc
import numpy as np
import pytest

import kernq
from tests.soak import gauges
from tests.soak.driver import audit_ends, audit_levels, soak
from tests.soak.plan import Plan
from tests.soak.queues import queued, queued_stray
from tests.soak.rounds import WEIGHTS
from tests.soak.session import Session
from tests.support import portable
from tests.support.daemon import eventually, failure
from tests.support.long_work import kill_workers
from tests.support.raw import RawClient
from tests.support.relay import Relay


def test_a_short_soak(backend):
    plan = Plan(
        jobs=600,
        seconds=12,
        clients=4,
        users=2,
        processes=1,
        backend=backend,
        laps=2,
        restarts=2,
        drop_seconds=1,
        outages=0,
        hang_seconds=60,
        own_card=0,
    )
    figures = soak(plan)
    assert not figures["faults"], "\n".join(figures["faults"])
    assert figures["checked_by_kind"].keys() == {"restarts", *(round.__name__ for round in WEIGHTS)}
    assert figures["mishaps"].keys() & {"workers killed", "compilers killed"}


@pytest.mark.parametrize(
    ("told", "logged", "sound"),
    [
        ("ok", ["ok"], True),
        ("UNAVAILABLE", [], True),
        ("ok", [], False),
        ("ok", ["ok", "ok"], False),
        ("ok", ["CANCELLED"], False),
        ("CANCELLED", ["INTERNAL"], False),
    ],
)
def test_the_audit_of_ends(told, logged, sound):
    ends = [{"job": "a", "result": result} for result in logged]
    assert any(audit_ends({"a": told}, Counter(), ends)) != sound
    assert any(audit_ends({}, Counter([told]), ends)) != sound


@pytest.mark.parametrize("name", gauges.SLACK)
def test_the_audit_of_levels(name):
    level = dict.fromkeys(gauges.SLACK, 10)
    risen = level | {name: 11 + gauges.SLACK[name]}
    assert not any(audit_levels([level, risen, risen]))
    assert name in next(audit_levels([level, level, risen]))


def test_a_session_notices_a_wrong_result(daemon):
    def wrong(session):
        data = session.integers(8)
        session.run([session.program["add"].step(data, 1, global_size=7)], [(data, data + 1)])

    session = Session(daemon.address, None, seed=0, quota=0)
    assert session.play(wrong) == 0
    session.close()
    assert "not equal" in session.tally.faults[0]


@pytest.mark.parametrize("round", [queued, queued_stray])
def test_a_queue_gets_through_every_cut(daemon, round):
    """In the soak a round may fail, for a worker may have been killed. Here none may."""
    with Relay(daemon.tcp) as relay:
        session = Session(relay.address, None, seed=0, quota=0, relay=relay, cuts=1)
        checked = [session.play(round) for _ in range(15)]
        session.close()
    assert not session.tally.faults, session.tally.faults[0]
    assert all(checked)


def test_a_lost_buffer_does_not_keep_its_workers_shared_memory(daemon, gpu):
    buffer = gpu.to_device(np.ones(1000, np.int32))

    def mapped():
        return len(gauges.shared_memory(daemon.pid, "/memfd:kernqd-shared"))

    assert mapped()
    kill_workers(daemon)
    eventually(lambda: mapped() == len(daemon.children("worker")))
    failure("BUFFER_LOST", buffer.read)
    failure("BUFFER_LOST", buffer.write, np.ones(1000, np.int32))


def test_a_cancel_that_comes_with_the_end_of_an_upload_is_not_lost(daemon):
    with grpc.insecure_channel(daemon.tcp) as channel, RawClient(channel) as raw:
        language = portable.language_of(daemon.connect())
        text = portable.text(language)
        raw.call("Compile", language=language, text=text, program_id="p")
        launch = {
            "program_id": "p",
            "kernel": "endure",
            "arguments": [{"region": {"array": 0}}],
            "global_size": [1 << 36],
            "local_size": [64],
        }
        array = {"layout": {"kind": "KIND_UINT", "item_size": 4, "shape": [1]}, "upload": True}
        raw.send(submit=[{"id": "j", "steps": [{"launch": launch}], "arrays": [array]}])
        upload = raw.until("upload")
        raw.send(moved=[{"job_id": "j", "sequence": upload.sequence}], cancel=["j"])
        assert raw.until("finished", "failed").failed.reason == "CANCELLED"


def test_tiles_shrink_if_a_buffer_is_made_while_their_job_waits(daemon, gpu, common):
    daemon.reload(device_memory="64MiB")
    holder = common["endure"].submit(np.zeros(5 << 20, "u4"), global_size=1 << 36, local_size=64)
    portable.wait_for(holder, "started")
    data = np.zeros(1 << 25, np.int32)
    tiled = kernq.InOut(data, tiled=True)
    job = common["add"].submit(tiled, 1, global_size=len(data), local_size=64)
    portable.wait_for(job, "waiting")
    with gpu.zeros(64_000, np.int32):
        holder.cancel()
        job.result()
    assert (data == 1).all()
