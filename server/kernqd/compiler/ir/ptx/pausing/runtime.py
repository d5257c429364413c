"""The code that pausing adds, as text: see `kernqd.protocol.pausing`.

A thread that pauses saves its words and exits, so the hardware no longer waits for it. In a slot,
each word of a thread lies beside the same word of the others, and shared memory comes last. A
thread's first word is the number of the point where it paused, or zero if it has ended.

Where threads work together, some words at the end of dynamic shared memory say how many have left,
and which have paused. Those who miss one at a barrier or in a warp then pause too, and the last to
leave saves the shared memory.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from kernqd.compiler.ir.ptx.pausing.flattening import Memory
from kernqd.compiler.ir.ptx.syntax import Instruction
from kernqd.protocol import marks, pausing, ptx_slice
from kernqd.protocol.pausing import Field

K = f"{ptx_slice.PREFIX}pause_"
"""Starts the names of what is never saved."""

PARAMETER = f"{K}parameter"
DYNAMIC = f"{K}dynamic"
FUEL, POINT = f"{K}fuel", f"{K}point"
FRAME = f"{K}frame"
"""Holds the address of the thread's first word."""

_LEFT, _SLOT, _PAUSED_LANES = 0, 4, 16  # in the words that the block shares
SCRATCH_BYTES = _PAUSED_LANES + 4 * 32

_P, _A, _B, _C, _D = (f"{K}{name}" for name in ("p", "a32", "b32", "c32", "d32"))
_AT, _WIDE, _OTHER = (f"{K}{name}" for name in ("a64", "b64", "c64"))
_FIRST, _LOOKS = f"{K}first", f"{K}looks"
_UNROLLED_BYTES = 64
_GOLDEN = 2654435761  # spreads a row of numbers evenly

REGISTERS = f"""
    .reg .pred {_P}, {_FIRST};
    .reg .b32 {_A}, {_B}, {_C}, {_D}, {FUEL}, {POINT}, {_LOOKS};
    .reg .b64 {_AT}, {_WIDE}, {_OTHER}, {FRAME};
"""

NOT_RESUMING = f"mov.b32 {POINT}, 0; mov.b64 {FRAME}, 0;"
"""Said wherever it holds, so that the assembler keeps no register for them."""


def field(which: Field) -> str:
    return f"[{PARAMETER} + {8 * which}]"


REFILL = f"ld.param.u32 {FUEL}, {field(Field.FUEL)};"


def _number(target: str, place: str, size: str) -> str:
    """Count a thread within its block, or a block within its slice. It overwrites `_C` and `_D`."""
    steps = (
        f"mov.u32 {_C}, {size}.{axis}; mov.u32 {_D}, {place}.{axis};"
        f"mad.lo.u32 {target}, {target}, {_C}, {_D};"
        for axis in "yx"
    )
    return f"mov.u32 {target}, {place}.z; {''.join(steps)}"


def _thread(target: str) -> str:
    return _number(target, "%tid", "%ntid")


def _threads(target: str) -> str:
    steps = (f"mov.u32 {_D}, %ntid.{axis}; mul.lo.u32 {target}, {target}, {_D};" for axis in "yz")
    return f"mov.u32 {target}, %ntid.x; {''.join(steps)}"


def _unless_set(which: Field, label: str) -> str:
    return f"ld.param.u32 {_A}, {field(which)}; setp.eq.u32 {_P}, {_A}, 0; @{_P} bra {label};"


def _scratch(target: str) -> str:
    return f"""
        mov.u32 {target}, {DYNAMIC}; mov.u32 {_D}, %dynamic_smem_size;
        add.u32 {target}, {target}, {_D}; sub.u32 {target}, {target}, {SCRATCH_BYTES};
    """


def _read_order(fresh: str) -> str:
    """Put in `_A` the order of the block whose number is in `_B`, or go to `fresh`."""
    return f"""
        {_unless_set(Field.ORDERS, fresh)}
        mad.lo.u32 {_A}, {_B}, 4, {_A};
        ld.param.u64 {_AT}, {field(Field.EXTRA)};
        cvt.u64.u32 {_WIDE}, {_A}; add.u64 {_AT}, {_AT}, {_WIDE};
        ld.global.u32 {_A}, [{_AT}];
        setp.eq.u32 {_P}, {_A}, {pausing.FRESH}; @{_P} bra {fresh};
    """


def _find_slot(target: str) -> str:
    """Give the address of the slot whose number is in `_A`."""
    return f"""
        ld.param.u64 {target}, {field(Field.EXTRA)};
        ld.param.u64 {_WIDE}, {field(Field.FIRST_SLOT)}; add.u64 {target}, {target}, {_WIDE};
        ld.param.u64 {_WIDE}, {field(Field.SLOT_BYTES)}; cvt.u64.u32 {_OTHER}, {_A};
        mad.lo.u64 {target}, {_WIDE}, {_OTHER}, {target};
    """


_FIND_OWNER = f"ld.param.u64 {_AT}, {field(Field.EXTRA)}; mad.wide.u32 {_AT}, {_A}, 4, {_AT};"
_FIND_FRAME = f"{_find_slot(FRAME)} {_thread(_B)} mad.wide.u32 {FRAME}, {_B}, 4, {FRAME};"


_ANY_LANE = f"vote.sync.any.pred {_P}, {_P}, -1;"


def look(point: int, together: bool, as_warp: bool) -> str:
    """Pause if it is time to. `claim` comes back here if there is no slot."""
    return f"""
        ld.param.u64 {_AT}, [{ptx_slice.BOX} + {ptx_slice.DEADLINE}];
        setp.ne.u64 {_P}, {_AT}, 0; @!{_P} bra {K}untimed{point};
        ld.global.nc.u64 {_AT}, [{_AT}]; mov.u64 {_WIDE}, %globaltimer;
        setp.ge.u64 {_P}, {_WIDE}, {_AT};
    {K}untimed{point}:
        sub.u32 {_LOOKS}, {_LOOKS}, 1; setp.eq.or.u32 {_P}, {_LOOKS}, 0, {_P};
        {f"bar.red.or.pred {_P}, 0, {_P};" * together} {_ANY_LANE * as_warp}
        @{_P} bra {K}save{point};
    {K}on{point}:
        {REFILL}
    """


def barrier_vote(point: int, barrier: Instruction) -> str:
    """Do a barrier's work, and pause if a thread that is missing has paused.

    Threads pass the second barrier only when all have read the flag, so none can set it too soon.
    """
    name, number = barrier.operation, " ".join(barrier.operands[".red" in barrier.modifiers])
    aligned = ".aligned" * (".aligned" in barrier.modifiers)
    return f"""
        setp.eq.u32 {_P}, 0, 0;
        {name}.red.popc{aligned}.u32 {_B}, {number}, {_P};
        {_threads(_C)}
        setp.eq.u32 {_P}, {_B}, {_C}; @{_P} bra {K}on{point};
        {_unless_set(Field.SLOTS, f"{K}on{point}")}
        {_scratch(_A)}
        ld.volatile.shared.u32 {_A}, [{_A} + {_SLOT}]; setp.ne.u32 {_P}, {_A}, 0;
        {name}.red.or{aligned}.pred {_P}, {number}, {_P};
        @{_P} bra {K}save{point};
    {K}on{point}:
    """


def warp_vote(point: int, mask: str) -> str:
    """Pause if one of these lanes has. Those that are missing have exited, so all agree."""
    return f"""
        setp.eq.u32 {_P}, 0, 0;
        vote.sync.ballot.b32 {_B}, {_P}, {mask};
        xor.b32 {_B}, {_B}, {mask};
        setp.eq.u32 {_P}, {_B}, 0; @{_P} bra {K}on{point};
        {_unless_set(Field.SLOTS, f"{K}on{point}")}
        {_thread(_A)} shr.u32 {_A}, {_A}, 5; {_scratch(_C)} mad.lo.u32 {_A}, {_A}, 4, {_C};
        ld.volatile.shared.u32 {_A}, [{_A} + {_PAUSED_LANES}];
        and.b32 {_A}, {_A}, {_B}; setp.ne.u32 {_P}, {_A}, 0; @{_P} bra {K}save{point};
    {K}on{point}:
    """


def claim(point: int, as_warp: bool) -> str:
    """Find the block's slot, set `FRAME`, and leave the slot's number in `_A`.

    `_FIRST` tells whether this thread has just taken the slot for the block. Taken slots lie in
    long rows, and walking one costs milliseconds. So after the slot of its own number, a block
    tries as many as there are at random, and only then each in turn.
    """
    fresh, probe, next_, found = (
        f"{K}{name}{point}" for name in ("fresh", "probe", "next", "found")
    )
    return f"""
    {K}save{point}:
        setp.ne.u32 {_FIRST}, 0, 0;
        {_number(_B, "%ctaid", "%nctaid")}
        {_read_order(fresh)}
        sub.u32 {_A}, {_A}, {pausing.FIRST_SLOT};
        bra {found};
    {fresh}:
        {_unless_set(Field.SLOTS, f"{K}on{point}")}
        add.u32 {_C}, {_A}, {_A};
        setp.lt.u32 {_P}, {_B}, {_A}; mov.b32 {_A}, {_B};
        ld.param.u32 {_D}, {field(Field.FIRST_KEY)}; add.u32 {_B}, {_B}, {_D};
        @!{_P} bra {next_};
    {probe}:
        .pragma "nounroll";
        {_FIND_OWNER}
        ld.volatile.global.u32 {_D}, [{_AT}]; setp.eq.u32 {_P}, {_D}, 0;
        @{_P} atom.global.cas.b32 {_D}, [{_AT}], 0, {_B};
        setp.eq.u32 {_FIRST}, {_D}, 0;
        setp.eq.or.u32 {_P}, {_D}, {_B}, {_FIRST}; {_ANY_LANE * as_warp} @{_P} bra {found};
    {next_}:
        setp.eq.u32 {_P}, {_C}, 0; @{_P} bra {K}on{point};
        sub.u32 {_C}, {_C}, 1;
        ld.param.u32 {_D}, {field(Field.SLOTS)};
        mul.lo.u32 {_A}, {_B}, {_GOLDEN}; xor.b32 {_A}, {_A}, {_C};
        mul.lo.u32 {_A}, {_A}, {_GOLDEN}; mul.hi.u32 {_A}, {_A}, {_D};
        setp.lt.u32 {_P}, {_C}, {_D}; selp.b32 {_A}, {_C}, {_A}, {_P};
        bra {probe};
    {found}:
        {_FIND_FRAME}
        st.global.u32 [{FRAME}], {point};
    """


MARK = f"""
    {_FIND_OWNER}
    atom.global.cas.b32 {_D}, [{_AT}], {pausing.TAKEN}, {pausing.TAKEN - 1};
    setp.eq.or.u32 {_P}, {_D}, {pausing.TAKEN}, {_FIRST};
    {_number(_B, "%ctaid", "%nctaid")}
    ld.param.u64 {_AT}, [{ptx_slice.BOX} + {ptx_slice.MARKS}];
    @{_P} st.global.u8 [{_AT} + {marks.ANY}], 1;
    mad.wide.u32 {_AT}, {_B}, 1, {_AT};
    @{_P} st.global.u8 [{_AT} + {marks.FIRST_GROUP}], {marks.PAUSED};
"""
"""Sets the marks after `claim`. They are in host memory, so only one thread of a block does."""


class Words:
    """Writes the code that moves a thread's words, to its frame or from it."""

    def __init__(self, saving: bool) -> None:
        self._saving = saving
        self.text = f"{_threads(_C)}"

    def register(self, word: int, name: str, bits: int, base: str = "") -> None:
        """A predicate has one bit. A register is saved less the parameter at `base`, if given."""
        if bits == 64:
            self._wide(word, name, base)
        elif bits > 1:
            self._move(word, name, bits)
        elif self._saving:
            self.text += f"selp.b32 {_B}, 1, 0, {name};"
            self._move(word, _B)
        else:
            self._move(word, _B)
            self.text += f"setp.ne.u32 {name}, {_B}, 0;"

    def uniform(self, word: int, name: str) -> None:
        """Move a counter that all lanes share: see `uniform`. It must not be stored directly."""
        mix = f"mov.u32 {_D}, %tid.x; xor.b32 {_B}, {name if self._saving else _B}, {_D};"
        self.text += mix * self._saving
        self._move(word, _B)
        if self._saving:
            return
        self.text += f"{mix} mov.b32 {name}, 0;"
        for step in (16**digit for digit in reversed(range(8))):
            self.text += f"""
            {K}up{step}:
                .pragma "nounroll";
                setp.ge.u32 {_P}, {_B}, {step}; {_ANY_LANE} @!{_P} bra {K}reached{step};
                sub.u32 {_B}, {_B}, {step}; add.u32 {name}, {name}, {step}; bra {K}up{step};
            {K}reached{step}:
            """

    def array(self, word: int, array: Memory) -> None:
        """A small one is named word by word, so that it can still be kept in registers."""
        if array.size <= _UNROLLED_BYTES:
            for at in range(0, array.size, 4):
                self._local(
                    f"[{array.name} + {at}]", f"mad.wide.u32 {_AT}, {_C}, {4 * word + at}, {FRAME};"
                )
            return
        again = f"{K}{'out' if self._saving else 'in'}{word}"
        self.text += f"""
            mad.wide.u32 {_AT}, {_C}, {4 * word}, {FRAME};
            mov.u64 {_WIDE}, {array.name}; add.u64 {_OTHER}, {_WIDE}, {array.size};
        {again}:
            .pragma "nounroll";
        """
        self._local(f"[{_WIDE}]", "")
        self.text += f"""
            mad.wide.u32 {_AT}, {_C}, 4, {_AT}; add.u64 {_WIDE}, {_WIDE}, 4;
            setp.ne.u64 {_P}, {_WIDE}, {_OTHER}; @{_P} bra {again};
        """

    def _local(self, address: str, find: str) -> None:
        if self._saving:
            self.text += f"{find} ld.local.b32 {_B}, {address}; st.global.b32 [{_AT}], {_B};"
        else:
            self.text += f"{find} ld.global.b32 {_B}, [{_AT}]; st.local.b32 {address}, {_B};"

    def _wide(self, word: int, name: str, base: str) -> None:
        origin = f"ld.param.u64 {_OTHER}, {base};" if base else f"mov.b64 {_OTHER}, 0;"
        if self._saving:
            self.text += f"{origin} mov.b64 {_WIDE}, {name}; sub.u64 {_WIDE}, {_WIDE}, {_OTHER};"
            self.text += f"mov.b64 {{{_B}, {_D}}}, {_WIDE};"
        self._move(word, _B)
        self._move(word + 1, _D)
        if not self._saving:
            self.text += f"{origin} mov.b64 {_WIDE}, {{{_B}, {_D}}};"
            self.text += f"add.u64 {_WIDE}, {_WIDE}, {_OTHER}; mov.b64 {name}, {_WIDE};"

    def _move(self, word: int, name: str, bits: int = 32) -> None:
        self.text += f"mad.wide.u32 {_AT}, {_C}, {4 * word}, {FRAME};"
        if self._saving:
            self.text += f"st.global.b{bits} [{_AT}], {name};"
        else:
            self.text += f"ld.global.b{bits} {name}, [{_AT}];"


def copy_shared(arrays: Iterable[Memory], item_bytes: int, saving: bool) -> str:
    """Copy shared memory to the slot in `_A`, alone, or from it, with the whole block.

    An array of no size stands for dynamic shared memory, and must come last.
    """
    text = f"""
        {_find_slot(_AT)} {_threads(_C)}
        mad.lo.u32 {_B}, {_C}, {item_bytes}, {pausing.ALIGNMENT - 1};
        and.b32 {_B}, {_B}, {-pausing.ALIGNMENT}; mad.wide.u32 {_OTHER}, {_B}, 1, {_AT};
    """
    for number, array in enumerate(arrays):
        unit = next(n for n in (8, 4, 1) if array.size % n == array.alignment % n == 0)
        again, done = (f"{K}shared{number}{word}{saving:d}" for word in ("again", "done"))
        first = f"mov.b32 {_A}, 0;" if saving else f"{_thread(_A)} mul.lo.u32 {_A}, {_A}, {unit};"
        size = f"mov.b32 {_B}, {array.size};"
        if not array.size:
            size = f"mov.u32 {_B}, %dynamic_smem_size; sub.u32 {_B}, {_B}, {SCRATCH_BYTES};"
        there, here, type_ = f"[{_AT}]", f"[{_D}]", f".b{8 * unit}"
        move = f"ld.global{type_} {_WIDE}, {there}; st.shared{type_} {here}, {_WIDE};"
        if saving:
            move = f"ld.shared{type_} {_WIDE}, {here}; st.global{type_} {there}, {_WIDE};"
        text += f"""
            {first} {size} {f"mov.b32 {_C}, 1;" if saving else _threads(_C)}
            setp.ge.u32 {_P}, {_A}, {_B}; @{_P} bra {done};
        {again}:
            mad.wide.u32 {_AT}, {_A}, 1, {_OTHER};
            mov.u32 {_D}, {array.name}; add.u32 {_D}, {_D}, {_A};
            {move}
            mad.lo.u32 {_A}, {_C}, {unit}, {_A};
            setp.lt.u32 {_P}, {_A}, {_B}; @{_P} bra {again};
        {done}:
            add.u64 {_OTHER}, {_OTHER}, {pausing.aligned(array.size)};
        """
    return text


def opening(restore_shared: str, cooperates: bool, in_warps: bool, fresh: str, end: str) -> str:
    """Go to `fresh`, or to `end` if the thread has done its work, or on with `POINT` set."""
    clear = ""
    if cooperates:
        lanes = f"""
            {_thread(_A)} shr.u32 {_A}, {_A}, 5; mad.lo.u32 {_A}, {_A}, 4, {_B};
            st.shared.u32 [{_A} + {_PAUSED_LANES}], 0;
        """
        clear = f"""
            {_unless_set(Field.SLOTS, fresh)}
            {_scratch(_B)} st.shared.u64 [{_B}], 0; {lanes * in_warps}
            bar.sync 0;
        """
    return f"""
        {REFILL} ld.param.u32 {_LOOKS}, {field(Field.LOOKS)}; {NOT_RESUMING} {clear}
        {_number(_B, "%ctaid", "%nctaid")}
        {_read_order(fresh)}
        setp.eq.u32 {_P}, {_A}, {pausing.LEAVE}; @{_P} exit;
        sub.u32 {_A}, {_A}, {pausing.FIRST_SLOT};
        {_FIND_FRAME}
        {restore_shared} {"bar.sync 0;" * bool(restore_shared)}
        ld.global.u32 {POINT}, [{FRAME}]; st.global.u32 [{FRAME}], 0;
        setp.eq.u32 {_P}, {POINT}, 0; @{_P} bra {end};
    """


def choose(ways: Mapping[str, int]) -> str:
    """Go to the first label whose number is at least that of the thread's point."""
    *others, last = ways
    tests = (f"setp.le.u32 {_P}, {POINT}, {ways[each]}; @{_P} bra {each};" for each in others)
    return f"{''.join(tests)} bra {last};"


def if_resuming(label: str) -> str:
    return f"setp.ne.u32 {_P}, {POINT}, 0; @{_P} bra {label}; {NOT_RESUMING}"


ANNOUNCE = f"""
    {_scratch(_B)}
    add.u32 {_A}, {_A}, 1; st.volatile.shared.u32 [{_B} + {_SLOT}], {_A};
    {_thread(_A)}
    shr.u32 {_C}, {_A}, 5; mad.lo.u32 {_B}, {_C}, 4, {_B};
    and.b32 {_A}, {_A}, 31; shl.b32 {_A}, 1, {_A};
    red.shared.or.b32 [{_B} + {_PAUSED_LANES}], {_A};
    membar.cta;
"""
"""Tells the block that this thread has paused, in the slot whose number is in `_A`."""


def leave_last(save_shared: str) -> str:
    """Count the thread out. If it is the last, and some have paused, it saves the shared memory."""
    return f"""
        {_unless_set(Field.SLOTS, f"{K}gone")}
        membar.cta;
        {_scratch(_B)} atom.shared.add.u32 {_A}, [{_B} + {_LEFT}], 1;
        {_threads(_C)} sub.u32 {_C}, {_C}, 1;
        setp.ne.u32 {_P}, {_A}, {_C}; @{_P} bra {K}gone;
        membar.cta;
        ld.volatile.shared.u32 {_A}, [{_B} + {_SLOT}];
        setp.eq.u32 {_P}, {_A}, 0; @{_P} bra {K}gone;
        sub.u32 {_A}, {_A}, 1;
        {save_shared}
    {K}gone:
    """
