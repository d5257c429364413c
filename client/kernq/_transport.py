"""Decides how each of a job's arrays travels: alone or in a pack, and with the job or after it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from kernq._arrays import PlacedArray
from kernq._script import ArrayForm, Place
from kernq.session.delivery import Delivery, JobArray
from kernq.session.host import description_of
from kernq.session.pack import Pack, room_for
from kernq.session.session import Session
from kernq.session.updates import Updates
from kernq.wire.protocol import SCRIPT_INLINE_BYTES, WINDOW_BYTES

BATCH_BYTES = SCRIPT_INLINE_BYTES // 2
"""What a queue's batch may carry. A larger write is a batch of its own, and follows it."""

_MANY_ARRAYS = 8
_SMALL_BYTES = 1 << 20
_PACK_BYTES = 1 << 30
_WORTH_A_WINDOW = 1 << 15
# Inline arrays are sent again from the start after a cut. They also wait in the daemon's memory,
# where a user's full queue of larger ones has no room.
_FEW_JOBS, _MODEST_BYTES = 4, 3 << 20


def load(
    placed: Sequence[PlacedArray], session: Session, client_id: str, detach: bool
) -> tuple[Delivery, tuple[ArrayForm, ...], tuple[Place, ...]]:
    arrays: Sequence[JobArray] = placed
    places: Sequence[Place] = range(len(placed))
    if len(placed) > _MANY_ARRAYS and not detach:
        most = min(device.max_allocation for device in session.link.welcome.devices)
        arrays, places = _pack(placed, min(most, _PACK_BYTES))
    may_inline, small_bytes = not detach, 0
    for array in arrays:
        may_inline &= not array.tiled
        small_bytes += array.host.size if array.host.size <= WINDOW_BYTES else 0
    window, room = None, -1
    if may_inline:
        if small_bytes >= _WORTH_A_WINDOW:
            window = session.mover.windows.borrow(client_id)
        room = BATCH_BYTES if session.link.unfinished_jobs < _FEW_JOBS else _MODEST_BYTES
        room = WINDOW_BYTES if window else room
    forms, size = [], 0
    for array in arrays:
        host = array.host
        if (array.on_host and host.size <= BATCH_BYTES) or size + host.size <= room:
            array.inline, size = True, size + host.size + -host.size % 64
        form = ArrayForm(
            host.dtype, host.shape, array.upload, array.download, array.inline, array.on_host
        )
        if not array.inline:
            description = description_of(host.dtype) if detach else ""
            form = form._replace(
                tiled=array.tiled, halo=array.halo, name=array.name, description=description
            )
        forms.append(form)
    delivery = Delivery(session.mover, arrays, window, detach)
    both = [a for a in placed if a.upload and a.download and a.writable and not a.tiled]
    delivery.updates = Updates(session.updates, both)
    return delivery, tuple(forms), tuple(places)


def _pack(placed: Sequence[PlacedArray], most: int) -> tuple[list[JobArray], list[Place]]:
    """Gather small arrays that go the same way into packs of at most `most` bytes."""
    arrays: list[JobArray] = []
    places: list[Place] = [0] * len(placed)
    alike: defaultdict[tuple[bool, bool], list[PlacedArray]] = defaultdict(list)
    small = min(most // 2 - 256, _SMALL_BYTES)
    for a in placed:
        alone = a.tiled or a.cleared or a.on_host or a.download > a.writable
        if alone or not 0 < a.host.size <= small:
            places[a.number] = len(arrays)
            arrays.append(a)
        else:
            alike[a.upload, a.download].append(a)
    for (upload, download), left in alike.items():
        while left:
            ends = np.cumsum(room_for(np.array([a.host.size for a in left])))
            count = np.searchsorted(ends, most, "right")
            members, left, index = left[:count], left[count:], len(arrays)
            pack = Pack([a.name for a in members], [a.host for a in members], blank=not upload)
            arrays.append(JobArray(f"{members[0].name} and others", pack, True, True, download))
            for a, start in zip(members, pack.starts, strict=True):
                places[a.number] = (index, start, a.host.dtype, a.host.array.shape)
    return arrays, places
