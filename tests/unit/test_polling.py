"""When a wait polls, and that the daemon's loop keeps its timers meanwhile."""

import asyncio
import socket

import pytest

from kernq.wire import polling
from kernqd.daemon.operations.loop import Loop


@pytest.fixture(autouse=True)
def spare_cores(monkeypatch):
    monkeypatch.setattr(polling, "HAS_SPARE_CORES", True)


def looks_of(poller, monkeypatch, waits):
    """Count the looks in each of these waits, on a clock that a look moves by a millisecond."""
    now, counts = [0.0], []
    monkeypatch.setattr(polling, "perf_counter", lambda: now[0])
    for seconds in waits:
        end = now[0] + seconds
        counts.append(0)

        def look(end=end):
            counts[-1] += 1
            now[0] += 1 / 1024
            return now[0] >= end

        def block(end=end):
            now[0] = end
            return True

        assert poller.wait(look, block)
    return counts


def test_it_polls_only_after_a_short_wait_and_never_for_long(monkeypatch):
    short, long = 2 / 1024, 1.0
    waits = [short, short, long, long, short, short]
    assert looks_of(polling.Poller(), monkeypatch, waits) == [0, 2, 5, 0, 0, 2]
    assert not any(looks_of(polling.Poller(wanted=False), monkeypatch, waits))
    monkeypatch.setattr(polling, "HAS_SPARE_CORES", False)
    assert not any(looks_of(polling.Poller(), monkeypatch, waits))


def test_the_loop_serves_sockets_and_timers():
    async def ping_pong():
        loop, heard = asyncio.get_running_loop(), []
        near, far = socket.socketpair()
        with near, far:
            far.setblocking(False)
            for number in range(50):
                loop.note_job(number % 4 // 3)
                loop.call_later(number % 3 * 0.003, near.send, bytes([number]))
                heard += await loop.sock_recv(far, 1)
        return heard

    with asyncio.Runner(loop_factory=Loop) as runner:
        assert runner.run(ping_pong()) == list(range(50))
