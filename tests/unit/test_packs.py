"""Packs of small arrays, sent and written back in chunks that fall anywhere."""

import itertools

import numpy as np
import pytest

from kernq.session.host import HostArray
from kernq.session.pack import ALIGNMENT, Pack


def packed(rng):
    arrays = []
    for _ in range(rng.integers(1, 12)):
        array = rng.integers(0, 100, (rng.integers(1, 9), 6)).astype(
            rng.choice(["u1", "f8", ">i4"])
        )
        arrays.append(array[:, ::2] if rng.random() < 0.3 else array)
    names = [f"a{number}" for number in range(len(arrays))]
    pack = Pack(names, [HostArray(array, "") for array in arrays], blank=False)
    cuts = sorted({0, pack.size, *rng.integers(0, pack.size, 6).tolist()})
    return pack, arrays, pack.starts, list(itertools.pairwise(cuts))


@pytest.mark.parametrize("seed", range(40))
def test_each_member_is_found_at_its_start_and_takes_its_own_results(seed):
    pack, arrays, starts, chunks = packed(np.random.default_rng(seed))
    pack.copy_to(memoryview(copy := bytearray(pack.size)))
    assert copy == pack.get(0, pack.size)
    device = bytearray(b"".join(pack.get(low, high - low) for low, high in chunks))
    assert len(device) == pack.size
    right = [array + 1 for array in arrays]
    for array, start in zip(arrays, starts, strict=True):
        assert start % ALIGNMENT == 0
        there = np.frombuffer(device, array.dtype.newbyteorder("<"), array.size, start)
        np.testing.assert_array_equal(there, array.ravel())
        there += 1
    for low, high in chunks:
        pack.put(low, bytes(device[low:high]))
    assert all(map(np.array_equal, arrays, right))
    assert not pack.overrun


@pytest.mark.parametrize("seed", range(20))
def test_a_write_just_past_a_member_names_it(seed):
    rng = np.random.default_rng(seed)
    pack, arrays, starts, chunks = packed(rng)
    device, culprit = bytearray(pack.get(0, pack.size)), rng.integers(len(arrays))
    device[starts[culprit] + arrays[culprit].nbytes + rng.integers(64)] = 0
    for low, high in chunks:
        pack.put(low, bytes(device[low:high]))
    assert pack.overrun == f"a{culprit}"
