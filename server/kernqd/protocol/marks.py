"""Byte offsets in the block through which a sliceable kernel and the host talk.

A group decides as one, before it does anything else, whether it is too late to run. If so it sets
`ANY`, sets its own byte to `SKIPPED`, and ends. The host launches the marked groups again later.
"""

STOP = 0
"""Set by the host when the slice's time is up, on devices whose kernels cannot read a clock."""

ANY = 64

SHORT = 65
"""Set by a kernel whose short form will do for this launch: see `kernqd.protocol.pausing`."""

FIRST_GROUP = 128
"""From here on, one byte for each group of the slice, x fastest."""

SKIPPED, PAUSED = 1, 2
