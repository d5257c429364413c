"""The code with which a thread consults the table, and records a fault.

A thread that strays ends there. The hardware does not wait for it at barriers, so only the waits
that programs write themselves need help.
"""

from __future__ import annotations

from enum import Enum, auto

from kernqd.protocol import addresses, ptx_slice
from kernqd.protocol.addresses import AccessKind, Entry, Record

V = "__virtual_"
"""Starts every name that this pass adds."""

TABLE = f"{V}table"
PARAMETER = f".param .b64 {V}parameter"

AT = f"{V}at"
"""Holds a virtual address before a look-up, and keeps it."""

REAL = f"{V}real"
"""Holds the real address afterwards."""

OPENING = f"""
    .reg .pred {V}p;
    .reg .b32 {V}count, {V}tag_shift, {V}n, {V}shift, {V}kind, {V}bytes;
    .reg .b64 {TABLE}, {AT}, {REAL}, {V}entry, {V}start, {V}room, {V}a, {V}b;
    ld.param.b64 {TABLE}, [{V}parameter];
    ld.global.nc.u32 {V}count, [{TABLE} + {addresses.COUNT}];
    ld.global.nc.u32 {V}tag_shift, [{TABLE} + {addresses.TAG_SHIFT}];
"""


class Others(Enum):
    """What an access makes of addresses that are not virtual."""

    FAULT = auto()
    PASS_ON_CHIP = auto()  # those of shared and local memory
    PASS = auto()  # all but null


def number_of(address: str) -> str:
    return f"""
        shr.u64 {V}a, {address}, {V}tag_shift;
        cvt.u32.u64 {V}n, {V}a;
        sub.u32 {V}n, {V}n, {addresses.FIRST_TAG};
    """


def shortcut(name: str, address: str, writes: bool, widest: int) -> str:
    """Describe a window in one allocation: accesses may start `limit` bytes from `start` on."""
    return f"""
        {number_of(address)}
        {_read_entry(writes)}
        setp.ge.u64 {V}p, {V}room, {widest};
        setp.ne.and.u64 {V}p, {V}b, 0, {V}p;
        sub.u64 {V}room, {V}room, {widest - 1};
        selp.b64 {name}_limit, {V}room, 0, {V}p;
        mov.b64 {name}_start, {V}start;
        sub.u64 {name}_delta, {V}b, {V}a;
    """


def declare_shortcut(name: str) -> str:
    return f"""
        .reg .b64 {name}_start, {name}_limit, {name}_delta;
        mov.b64 {name}_start, 0; mov.b64 {name}_limit, 0; mov.b64 {name}_delta, 0;
    """


def take_shortcut(name: str, done: str) -> str:
    return f"""
        sub.u64 {V}a, {AT}, {name}_start;
        setp.lt.u64 {V}p, {V}a, {name}_limit;
        add.u64 {REAL}, {AT}, {name}_delta;
        @{V}p bra {done};
    """


def look_up(size: str, writes: bool, others: Others, done: str) -> str:
    """Compute `REAL` and go to `done`, or to what follows. Aligned accesses never meet a seam."""
    passing = {
        Others.FAULT: "",
        Others.PASS_ON_CHIP: f"isspacep.global {V}p, {AT}; @!{V}p bra {done};",
        Others.PASS: f"""
            setp.ge.u32 {V}p, {V}n, {addresses.MAX_BUFFERS};
            setp.ge.and.u64 {V}p, {AT}, {addresses.NULL_BYTES}, {V}p;
            @{V}p bra {done};
        """,
    }
    return f"""
        {number_of(AT)}
        mov.b64 {REAL}, {AT};
        {passing[others]}
        {_read_entry(writes)}
        mov.b32 {V}kind, {AccessKind.WRITE if writes else AccessKind.READ};
        mov.b32 {V}bytes, {size};
        sub.u64 {V}start, {AT}, {V}start;
        setp.ge.u64 {V}p, {V}start, {V}room;
        cvt.u64.u32 {REAL}, {V}bytes;
        add.u64 {V}start, {V}start, {REAL};
        setp.gt.or.u64 {V}p, {V}start, {V}room, {V}p;
        @{V}p bra {V}fault;

        sub.u64 {V}a, {AT}, {V}a;
        add.u64 {REAL}, {V}b, {V}a;
        setp.ne.u64 {V}p, {V}b, 0;
        @{V}p bra {done};

        ld.global.nc.v2.u64 {{{V}start, {V}b}}, [{V}entry + {addresses.ENTRIES + Entry.SHIFT}];
        cvt.u32.u64 {V}shift, {V}start;
        shr.u64 {V}start, {V}a, {V}shift;
        cvt.u32.u64 {V}n, {V}start;
        mad.wide.u32 {V}b, {V}n, 8, {V}b;
        ld.global.nc.u64 {REAL}, [{V}b];
        shl.b64 {V}start, {V}start, {V}shift;
        sub.u64 {V}a, {V}a, {V}start;
        add.u64 {REAL}, {REAL}, {V}a;
    """


def end_if_alarmed(from_any_block: bool) -> str:
    """A plain load is cheap, and enough to learn of a fault in the thread's own block."""
    return f"""
        ld{".volatile" * from_any_block}.global.u32 {V}n, [{TABLE} + {Record.ALARM}];
        setp.ne.u32 {V}p, {V}n, 0;
        @{V}p exit;
    """


def fault() -> str:
    # In this form the ids do not count as a use of the grouping, so padded launches stay possible.
    ids = "".join(
        f"""
        .reg .u32 {V}block{axis}, {V}width{axis};
        .reg .u64 {V}thread{axis}, {V}id{axis}, {V}first{axis};
        mov.u32 {V}block{axis}, %ctaid.{axis};
        mov.u32 {V}width{axis}, %ntid.{axis};
        cvt.u64.u32 {V}thread{axis}, %tid.{axis};
        mad.wide.u32 {V}id{axis}, {V}block{axis}, {V}width{axis}, {V}thread{axis};
        {ptx_slice.read_offset(f"{V}first{axis}", index)}
        add.u64 {V}id{axis}, {V}id{axis}, {V}first{axis};
        st.global.u64 [{TABLE} + {Record.WORK_ITEM + 8 * index}], {V}id{axis};
        """
        for index, axis in enumerate("xyz")
    )
    return f"""
    {V}fault:
        st.volatile.global.u32 [{TABLE} + {Record.ALARM}], 1;
        membar.gl;
        atom.global.exch.b32 {V}n, [{TABLE} + {Record.CLAIM}], 1;
        setp.ne.u32 {V}p, {V}n, 0;
        @{V}p exit;
        st.global.u64 [{TABLE} + {Record.ADDRESS}], {AT};
        st.global.u32 [{TABLE} + {Record.SIZE}], {V}bytes;
        {ids}
        membar.gl;
        st.global.u32 [{TABLE} + {Record.KIND}], {V}kind;
        exit;
    """


def _read_entry(writes: bool) -> str:
    """For the buffer numbered `n`, read `start` and `room`, and the origin and base as a and b."""
    window = addresses.ENTRIES + addresses.window_fields(writes)[0]
    return f"""
        min.u32 {V}n, {V}n, {V}count;
        mad.wide.u32 {V}entry, {V}n, {addresses.ENTRY.size}, {TABLE};
        ld.global.nc.v2.u64 {{{V}start, {V}room}}, [{V}entry + {window}];
        ld.global.nc.v2.u64 {{{V}a, {V}b}}, [{V}entry + {addresses.ENTRIES + Entry.ORIGIN}];
    """
