"""Which launches are queued in a row, and with which values."""

import struct

import pytest

from kernqd.protocol.pausing import RoomLayout
from kernqd.worker.prepared import PreparedLaunch

ORDER = [0] * 10 + [1, 0]


@pytest.mark.parametrize(
    ("weight", "room", "step", "ahead", "count"),
    [
        (1 / 128, None, 0, 0, 10),
        (1 / 4, None, 0, 0.5, 2),
        (1 / 128, None, 9, 0, 1),
        (1 / 128, None, 11, 0, 1),
        (1, None, 0, 0, 1),
        # A kernel with no loop of its own may still pause, in one that its built-ins bring along.
        (1 / 128, RoomLayout(1, 1, 16), 0, 0, 1),
    ],
)
def test_a_row_ends_at_another_step_or_a_full_weight(weight, room, step, ahead, count):
    launch = PreparedLaunch(None, (1, 2), struct.Struct("1s2s"), weight, room)
    assert launch.in_a_row(ORDER, step, ahead) == count
    rows = launch.values(bytes(range(40)), 3, count)
    assert list(rows) == [(bytes([n]), bytes([n + 1, n + 2])) for n in range(3, 3 + 3 * count, 3)]
