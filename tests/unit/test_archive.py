"""An archive gives back what was written, or is called damaged."""

import asyncio
import random

import pytest

from kernqd.daemon.state.archive import Archive, DamagedError, Draft


async def write(path, parts):
    async def chunks(data):
        for start in range(0, len(data), 50):
            yield data[start : start + 50]

    draft = Draft(path)
    for name, data in parts.items():
        await draft.add(name, chunks(data))
    assert not path.exists()
    await draft.seal(12345)


async def read(path):
    archive = Archive.open(path, int)
    parts = {name: b"".join([c async for c in archive.read(name)]) for name in archive.parts}
    return archive.head, parts


@pytest.mark.parametrize("seed", range(3))
def test_any_flipped_bit_or_cut_is_noticed(tmp_path, seed):
    rng, path = random.Random(seed), tmp_path / "archive"
    parts = {"empty": b"", "a": rng.randbytes(rng.randrange(1, 120)), "b": rng.randbytes(7)}

    async def check():
        await write(path, parts)
        assert await read(path) == (12345, parts)
        whole = path.read_bytes()
        for at in range(len(whole)):
            flipped = bytes([whole[at] ^ 1 << rng.randrange(8)])
            for damaged in (whole[:at], whole[:at] + flipped + whole[at + 1 :]):
                path.write_bytes(damaged)
                with pytest.raises(DamagedError):
                    await read(path)

    asyncio.run(check())
