"""What can be known of virtual addresses without a device: layouts, analysis and refusals."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernq.errors import Error, Reason
from kernqd.compiler.ir import UntranslatableError, formats, ptx
from kernqd.compiler.ir.origins import OUTSIDE, Origins, Reach
from kernqd.protocol import addresses
from kernqd.worker.devices.split import SplitMemory, part_size
from kernqd.worker.devices.virtual import Permission

SEEDED = settings(derandomize=True, database=None, deadline=None)


@SEEDED
@given(
    st.integers(0, addresses.MAX_BUFFERS - 1),
    st.integers(-addresses.BIAS, addresses.MAX_BUFFER_BYTES - 1),
)
def test_a_pointer_keeps_its_buffer_and_is_no_real_address(number, offset):
    pointer = addresses.pointer(number) + offset
    assert addresses.locate(pointer) == (number, offset)
    assert 1 << 57 <= pointer < 1 << 59
    assert (pointer - offset) % 4096 == 0


@pytest.mark.parametrize(("limit", "size"), [(1, 128), (256, 256), (1000, 512), (3 << 30, 2 << 30)])
def test_parts_are_powers_of_two(limit, size):
    assert part_size(limit) == size


def test_only_what_can_be_read_can_be_written():
    with pytest.raises(ValueError, match="make no window"):
        Permission(range(10, 20), range(5, 15))


def test_split_memory_gives_back_what_it_got_when_the_device_is_full():
    live = set()

    class Part:
        def free(self):
            live.remove(self)

    class SmallDevice:
        def allocate(self, size):
            if len(live) == 3:
                raise Error(Reason.MEMORY_LIMIT, "full")
            live.add(part := Part())
            return part

    with pytest.raises(Error, match="full"):
        SplitMemory(SmallDevice(), 1024, 256)
    assert not live


@SEEDED
@given(st.permutations(range(7)))
def test_origins_follow_memory_whatever_the_order_of_facts(order):
    origins = Origins()
    facts = [
        lambda: origins.point("buffer", OUTSIDE),
        lambda: origins.point("array", "ARRAY"),
        lambda: origins.point("slot", "SLOT"),
        lambda: origins.store("slot", "array"),
        lambda: origins.load("reloaded", "slot"),
        lambda: origins.load("row", "buffer"),
        lambda: origins.derive("either", ["row", "reloaded"]),
    ]
    for index in order:
        facts[index]()
    found = [origins.reach(name) for name in ("reloaded", "row", "either", "null")]
    assert found == [Reach.OWN, Reach.BUFFERS, Reach.EITHER, Reach.BUFFERS]


def test_a_format_is_read_as_far_as_its_last_string():
    arguments = formats.arguments_of(b"%%s %*d %hhx %lld %.2f %-8.3s %s %d\0%s")
    assert [each.size for each in arguments] == [4, 4, 4, 8, 8, 8, 8]
    assert [each.precision for each in arguments if each.is_string] == [3, None]


@pytest.mark.parametrize("texts", [[None], [b"%s", b"%d %s"], [b"%.*s"], [b"%n %s"], []])
def test_a_doubtful_format_is_refused(texts):
    with pytest.raises(UntranslatableError, match="printf"):
        formats.common_arguments(texts)


def kernel(body, before="", bits=64):
    return f""".version 8.0 .target sm_90 .address_size {bits} {before}
        .entry k(.param .u64 p) {{ .reg .b64 a; .reg .b32 r<9>; ld.param.u64 a, [p]; {body} }}
    """.encode()


@pytest.mark.parametrize(
    ("code", "named"),
    [
        (kernel("wmma.store.d.sync.aligned.row.m8n8k32.s32 [a], {r0, r1};"), "wmma.store"),
        (kernel("cp.async.bulk.global.shared::cta.bulk_group [a], [r0], 16;"), "cp.async.bulk"),
        (kernel("call f, (a);", ".extern .func f(.param .b64 x);"), "the function f"),
        (kernel(".reg .b64 __virtual_at;"), "reserved prefix"),
        (kernel("", bits=32), "32 bits"),
    ],
    ids=["matrix", "bulk", "external", "reserved", "narrow"],
)
def test_ptx_that_cannot_be_translated_is_refused_by_name(code, named):
    with pytest.raises(UntranslatableError, match=named):
        ptx.make_virtual(code)


def test_the_program_s_own_variables_are_left_alone():
    code = kernel("mov.u64 a, v; st.global.u32 [v + 4], 1;", ".global .u32 v[2];")
    assert b"st.global.u32 [ v + 4 ], 1;" in ptx.make_virtual(code)
