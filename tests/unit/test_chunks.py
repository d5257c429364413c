import random

import pytest

from kernq.v1.buffer_pb2 import ReadBufferResponse, WriteBufferRequest
from kernq.v1.service_pb2 import ClientMessage
from kernq.wire.chunks import ahead_of, split, unwrap, wrap, wrap_all


@pytest.mark.parametrize("size", [0, 1, 127, 128, 16383, 16384, 1 << 20, 1 << 21])
@pytest.mark.parametrize("kind", [ReadBufferResponse, WriteBufferRequest])
def test_chunks_are_what_protobuf_writes_and_reads(kind, size):
    data = (bytes(range(251)) * (size // 251 + 1))[:size]
    assert kind.FromString(wrap(kind, data)) == kind(data=data)
    assert unwrap(kind, kind(data=data).SerializeToString()) == data
    assert unwrap(kind, wrap(kind, data) + b"\x78\x01") == data  # with a field from the future


@pytest.mark.parametrize("size", [0, 1, 300_000, 512 << 10, (512 << 10) + 1, 5 << 20])
def test_the_last_chunk_shares_the_message_that_follows(size):
    data, goodbye = random.Random(size).randbytes(size), ClientMessage(goodbye=True)
    messages = ahead_of(goodbye.SerializeToString(), list(wrap_all(ClientMessage, data)))
    chunks, rests = zip(*(split(ClientMessage, message) for message in messages), strict=True)
    assert b"".join(filter(None, chunks)) == data
    assert rests == (b"",) * (len(messages) - 1) + (goodbye.SerializeToString(),)
    assert ClientMessage.FromString(messages[-1]).goodbye
    assert len(messages) == 1 or size > 512 << 10


def test_a_chunk_that_is_cut_short_is_left_for_protobuf_to_refuse():
    whole = wrap(ClientMessage, bytes(300))
    for length in range(len(whole)):
        assert split(ClientMessage, whole[:length]) == (None, whole[:length])
