"""Rectangular copies. A kernel packs rows that lie far apart, so that the gaps do not travel."""

from __future__ import annotations

import contextlib

from kernq import _program
from kernq.errors import Error
from kernq.exec import moves
from kernq.exec.api.buffers import allocate
from kernq.exec.api.calls import Call, word
from kernq.exec.api.kernels import Kernel
from kernq.exec.api.launches import launch_once
from kernq.exec.api.objects import Context, Memory
from kernq.exec.api.programs import Program
from kernq.exec.memory import Kind
from kernq.exec.moves import Place, Rectangle
from kernq.exec.timeline import Event
from kernq.exec.units import Unit
from kernq.wire.addressing import ACCESSOR

_MOST_GAPS = 1 << 20  # in bytes. Up to this, moving them too is quicker than a build.
_NAME = f"{ACCESSOR}rows"
_SOURCE = f"""
kernel void {_NAME}(global uchar *to, global const uchar *from, ulong width, ulong rows,
                    ulong to_row, ulong to_slice, ulong from_row, ulong from_slice) {{
    ulong i = get_global_id(0), x = i % width, y = i / width % rows, z = i / width / rows;
    to[z * to_slice + y * to_row + x] = from[z * from_slice + y * from_row + x];
}}"""


def copy(call: Call, context: Context, source: Rectangle, target: Rectangle) -> Event:
    most = 2 * source.size + _MOST_GAPS
    if any(end.place.allocation and end.extent > most for end in (source, target)):
        with contextlib.suppress(Error):  # The quota may have no room for the packed rows.
            return _packed(call, context, source, target)
    return moves.copy_rectangle(call.peer, source, target)


def _packed(call: Call, context: Context, source: Rectangle, target: Rectangle) -> Event:
    if source.place.allocation and target.place.allocation:
        return _on_device(call, context, source, target)
    width, rows, _ = source.region
    staging = Place(allocate(call, source.size, Kind.BUFFER), 0)
    packed = Rectangle(staging, source.region, width, width * rows)
    return moves.in_turn(copy(call, context, source, packed), copy(call, context, packed, target))


def _on_device(call: Call, context: Context, source: Rectangle, target: Rectangle) -> Event:
    process = call.process
    if not process.row_copier:
        unit, program = Unit(language="opencl", text=_SOURCE), Program(context)
        unit.checked = process.setup.checked
        program.built = _program.Program(process.session, unit)
        process.row_copier = Kernel(process, program, _NAME)
    kernel: Kernel = process.row_copier
    kernel.arguments = [
        Memory(context, allocation, 0, range(at, allocation.size), 0)
        for allocation, at in (target.place, source.place)
        if allocation
    ]
    pitches = (target.row_pitch, target.slice_pitch, source.row_pitch, source.slice_pitch)
    kernel.arguments += map(word, (*source.region[:2], *pitches))
    launch = launch_once(call, kernel, (source.size,))
    kernel.arguments = []  # They would keep their memory from being released.
    return launch
