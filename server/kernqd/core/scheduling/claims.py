"""Claims on a device's memory, and the choice of buffers that could leave it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import Protocol

STEP_BYTES = 256 << 20
"""A buffer that can move in parts goes this much at a time, so that another comes in meanwhile."""


@dataclass(eq=False, slots=True)
class Claim:
    user: str
    size: int
    quota: int  # the most that this user may hold
    lasting: bool  # held until the user lets go, like a buffer, and not just until a job ends
    needs: Collection[BufferClaim] = ()  # must be on the device for as long as this is granted
    follows: Hashable = None  # so must every exposed buffer of this address space
    headroom: int = 0  # more bytes that must be free before it is granted
    brought_back: int = 0  # bytes that were moved for its sake
    pushed_out: int = 0


@dataclass(eq=False, slots=True)
class BufferClaim(Claim):
    """Its first bytes are on the device and the rest on the host. Those on their way are both."""

    grain: int = 0  # It is cut at multiples of this.
    keeps_address: bool = False
    space: Hashable = None
    exposed: bool = False  # Its address may be stored where a kernel can find it.
    stuck: bool = False  # It has failed to move.
    last_used: Callable[[], float] | None = None  # None while it is being made
    on_device: int = 0
    on_host: int = 0

    @property
    def movable(self) -> bool:
        return self.lasting and not self.stuck and (self.keeps_address or not self.exposed)

    @property
    def at_rest(self) -> int:
        """The bytes on the device that are not on their way."""
        return self.size - self.on_host


@dataclass(frozen=True, slots=True)
class Move:
    buffer: BufferClaim
    on_device: int  # afterwards
    gain: int  # bytes that come onto the device; negative if they leave


class Host(Protocol):
    """Where buffers go."""

    def swap_room(self, user: str) -> int:
        """Return what is left of the user's `swap_memory`."""

    def spare(self) -> int:
        """Return the bytes that the host can take from all users together."""


def cover(
    shortfall: int, buffers: Iterable[BufferClaim], host: Host, returning: int
) -> dict[BufferClaim, int]:
    """Choose the bytes to take from each buffer in turn, until they come to `shortfall`.

    They come to less if there is no more to be had. `returning` bytes leave the host meanwhile.
    """
    chosen: dict[BufferClaim, int] = {}
    taken: Counter[str] = Counter()
    spare: int | None = None
    for buffer in buffers:
        if (wanted := shortfall - taken.total()) <= 0:
            break
        spare = host.spare() if spare is None else spare
        if buffer.grain > max(spare, STEP_BYTES):
            continue
        there, grain = buffer.at_rest, buffer.grain
        most = min(
            host.swap_room(buffer.user) - taken[buffer.user], spare + returning - taken.total()
        )
        left = max(0, (there - wanted) // grain * grain, -((most - there) // grain) * grain)
        if left < there:
            chosen[buffer] = there - left
            taken[buffer.user] += there - left
    return chosen
