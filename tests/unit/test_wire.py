"""What a child sends is untrusted."""

import asyncio
import random
import tracemalloc

import pytest

from kernq.errors import Reason
from kernqd.daemon.children.process import Channel, Child
from kernqd.protocol import work as m
from kernqd.protocol.framing import Failed, GarbageError, Reader, frame

REPLIES = [
    m.Done(),
    m.Beat(0.5),
    m.Finished({1: 2}, 0.1, 0.2, {0: -4}),
    Failed(Reason.WATCHDOG, "x", {"a": 1}),
]


def test_messages_survive_any_cutting():
    data, chance = b"".join(map(frame, REPLIES * 5)), random.Random(0)
    for _ in range(50):
        reader, got, at = Reader(m.RunReply), [], 0
        while at < len(data):
            got += reader.feed(data[at : (at := at + chance.randint(1, 40))])
        assert got == REPLIES * 5


def test_mutations_give_a_reply_or_garbage_in_bounded_memory():
    chance, outcomes = random.Random(1), set()
    nasty = [
        b"\xdd\x7f\xff\xff\xff",
        b"\xdf\x7f\xff\xff\xff",
        b"\xc6\x7f\xff\xff\xff",
        b"\x91" * 5000,
    ]
    tracemalloc.start()
    for _ in range(5000):
        body = bytearray(frame(chance.choice(REPLIES))[4:])
        at = chance.randrange(len(body))
        body[at : at + chance.randint(0, 2)] = chance.choice(
            [*nasty, *(chance.randbytes(n) for n in (0, 1, 1, 3))]
        )
        try:
            (reply,) = Reader(m.RunReply, limit=1 << 16).feed(
                len(body).to_bytes(4, "little") + body
            )
            outcomes.add(isinstance(reply, m.RunReply))
        except GarbageError:
            outcomes.add("garbage")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert outcomes == {True, "garbage"}
    assert peak < 8 << 20


def test_a_length_over_the_limit_is_refused_before_its_bytes_come():
    with pytest.raises(GarbageError):
        Reader(m.RunReply, limit=100).feed((101).to_bytes(4, "little"))


def test_a_failure_must_say_something():
    with pytest.raises(GarbageError):
        Reader(m.RunReply).feed(frame(Failed(Reason.KERNEL_FAULT, "")))


def test_garbage_ends_only_the_child_that_sent_it(tmp_path, monkeypatch):
    (tmp_path / "babbler.py").write_text(
        "import os, sys\nfd = int(sys.argv[2])\nwhile data := os.read(fd, 99): os.write(fd, data)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    async def main():
        heard = asyncio.Queue()
        channels = [Channel(m.RunReply, heard.put_nowait, 1000) for _ in range(2)]
        bad, good = (Child([channel]) for channel in channels)
        for child in (bad, good):
            await child.start("babbler")
        channels[0].send(m.Pause())  # It comes back, and is no reply.
        assert "garbage" in await bad.ended
        channels[1].send(m.Beat(0.25))
        assert await heard.get() == m.Beat(0.25)
        good.kill()
        await good.ended

    asyncio.run(main())
