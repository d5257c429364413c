"""The things that a client does. Each round submits jobs and checks all that comes back."""

import contextlib

import numpy as np

import kernq
from tests.soak.queues import queued, queued_stray
from tests.support import portable

_COUNTERS = 1 << 14


def small(session):
    _saxpy(session, session.between(1, 2000))


def large(session):
    """Too large to go inline, and at times too large for one allocation."""
    _saxpy(session, 64 * session.between(4_200, 12_000))


def checked(session):
    _saxpy(session, session.between(1, 2000), checked=True)


def tiled(session):
    count = 1024 * session.between(session.quota // 16_000, session.quota // 6_000)
    x, y = session.integers(count, np.float32), session.integers(count, np.float32)
    arrays = kernq.In(x, tiled=True), kernq.InOut(y, tiled=True)
    step = session.program["saxpy"].step(2.0, *arrays, global_size=count, local_size=64)
    session.run([step], [(y, y + 2 * x)])


def stray(session):
    data = session.integers(session.between(1, 2000))
    step = session.program["add"].step(data, 1, global_size=len(data) + 1, checked=True)
    session.run([step], [(data, data + 1)], refusal="OUT_OF_BOUNDS")


def sliced(session):
    state, rounds = session.integers(64 * 512, np.uint32), session.between(100, 8000)
    step = session.program["churn"].step(state, rounds, 0, global_size=len(state), local_size=64)
    session.run([step], [(state, portable.churned(state, rounds))])


def step_list(session):
    count, amounts = session.between(1, 5000), session.integers(session.between(1, 20))
    source, middle, out = (session.integers(count) for _ in range(3))
    add, copy = session.program["add"], session.program["copy"]
    steps = [
        kernq.Copy(source, to=middle),
        *(add.step(middle, int(amount), global_size=count) for amount in amounts),
        copy.step(middle, out, global_size=count),
    ]
    right = source + amounts.sum()
    session.run(steps, [(middle, right), (out, right), (source, source.copy())])


def buffers(session):
    data = session.integers(int(session.random.choice([100, 10_000, 300_000])))
    buffer, out = session.gpu.to_device(data), np.zeros_like(data)
    session.run([session.program["copy"].step(buffer, out, global_size=len(data))], [(out, data)])
    np.testing.assert_array_equal(buffer.read(), data)
    if session.random.random() < 0.5:  # The rest are left to the garbage collector.
        buffer.free()


def counters(session):
    """Each job of a burst adds one to a digit of its own, which shows how often it has run."""
    buffer, before = session.counters or (session.gpu.zeros(_COUNTERS, np.int32), 0)
    session.counters = None
    add, digits = session.program["add"], range(session.between(1, 9))
    jobs = [session.submit(add.step(buffer, 4**digit, global_size=_COUNTERS)) for digit in digits]
    finished = []
    for job in jobs:
        session.maybe_cancel(job)
    for job in jobs:
        try:
            job.result()
        except kernq.Error as error:
            session.ended(job.id, error)
        else:
            session.ended(job.id)
        finished.append(session.tally.outcomes[job.id] == "ok")
    after = buffer.read()
    added = after - before
    assert not (added >> 2 * len(digits)).any(), "the counters have changed by themselves"
    for digit, whole in zip(digits, finished, strict=True):
        runs = set(np.unique(added >> 2 * digit & 3).tolist())
        assert runs <= ({1} if whole else {0, 1}), f"a job's work-items ran {runs} times"
    session.count(sum(finished))
    session.counters = buffer, after


def detached(session):
    """Half of them are fetched by a later client."""
    data = session.integers(int(session.random.choice([100, 300_000])))
    right = data + 7
    job = session.submit(session.program["add"].step(data, 7, global_size=len(data)), detach=True)
    fetched = np.zeros_like(data)
    with session.checking([(fetched, right)], lambda: job.id):
        if session.random.random() < 0.5:
            session.close()
            session.connect()
            job = session.gpu.job(job.id)
        session.maybe_cancel(job)
        fetched[:] = job.result().arrays["data"]
    assert session.tally.outcomes[job.id] in ("ok", "CANCELLED", "UNAVAILABLE"), "it was lost"
    session.connect()
    if session.tally.outcomes[job.id] == "UNAVAILABLE":  # That may have been the wait's alone.
        with contextlib.suppress(kernq.Error):
            session.gpu.job(job.id).result()
    session.gpu.delete_result(job.id)


def fresh(session):
    factor, data = session.between(2, 1 << 20), session.integers(256)
    source = f"KERNEL scale(GLOBAL int *data) {{ data[get_global_id(0)] *= {factor}; }}"
    scale = portable.compile(session.gpu, source)["scale"]
    session.run([scale.step(data, global_size=len(data))], [(data, data * factor)])


def endless(session):
    """A job that would take hours is cancelled, or its client walks away."""
    out = np.zeros(session.random.choice([1, 300_000]), np.uint32)
    job = session.submit(session.program["endure"].step(out, global_size=1 << 36, local_size=64))
    with session.checking([(out, out.copy())], lambda: job.id, refusal="CANCELLED"):
        if session.random.random() < 0.5:
            next(event for event in job.events() if event.kind not in ("queued", "waiting"))
        session.will_cancel(job)
        job.cancel() if session.random.random() < 0.6 else session.close()
        job.result()


def _saxpy(session, count, **options):
    a = session.between(1, 100)  # All are small integers, so float32 is exact.
    x, y = session.integers(count, np.float32), session.integers(count, np.float32)
    step = session.program["saxpy"].step(float(a), x, y, global_size=count, **options)
    session.run([step], [(y, y + a * x), (x, x.copy())])


WEIGHTS = {
    small: 500,
    counters: 80,
    step_list: 100,
    checked: 80,
    queued: 60,
    buffers: 60,
    large: 40,
    stray: 20,
    queued_stray: 15,
    sliced: 15,
    detached: 15,
    endless: 6,
    tiled: 4,
    fresh: 3,
}
