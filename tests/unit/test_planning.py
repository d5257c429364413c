"""Geometry and tiles, on devices with limits that none here has."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from msgspec.structs import replace

from kernq.errors import Error
from kernq.wire.rows import grain_of, map_rows
from kernqd.core.planning.geometry import Planner, check_features
from kernqd.core.planning.request import Array, LaunchPart, LaunchRequest, Layout
from kernqd.core.planning.tiles import Tiling
from kernqd.protocol.hardware import DeviceInfo, Form, KernelLimits
from kernqd.protocol.plan import Geometry
from kernqd.protocol.signature import Signature

CARD = DeviceInfo(
    backend="sycl",
    index=0,
    name="Small Card",
    is_gpu=True,
    form=Form.SPIRV,
    architecture="",
    driver="1",
    memory=8 << 30,
    max_allocation=1 << 30,
    compute_units=32,
    max_group=1024,
    max_local_size=(1024, 1024, 64),
    local_memory=1 << 16,
    max_groups=(1 << 31, 65535, 65535),
    max_box=(1 << 31, 65535, 65535),
    max_slice_items=1 << 31,
    fp64=False,
    fp16=True,
)
KERNEL = Signature("trace", "trace", ())
sizes = st.lists(st.integers(1, 20_000), min_size=1, max_size=3).map(tuple)


def plan(global_size, local_size=(), kernel=KERNEL, most=1024, **options):
    limits = KernelLimits(most, 32, 0, registers=72)
    return Planner(kernel, limits, CARD).plan(
        LaunchRequest("p", "trace", (), global_size, local_size, **options)
    )[0]


@given(sizes, st.sampled_from([1, 96, 896, 1024]), st.booleans(), st.booleans())
def test_a_chosen_group_fits_and_covers_the_range(global_size, most, uses_groups, slowest_first):
    kernel = replace(KERNEL, uses_groups=uses_groups, slowest_first=slowest_first)
    shape = plan(global_size, kernel=kernel, most=most)
    assert shape.global_size[: len(global_size)] == global_size[:: -1 if slowest_first else 1]
    assert math.prod(shape.local_size) <= most
    for items, width, groups, widest in zip(
        shape.global_size, shape.local_size, shape.groups, CARD.max_local_size, strict=True
    ):
        assert width <= widest
        assert 0 <= groups * width - items < (1 if uses_groups else width)


@given(st.integers(1, 10**6), st.integers(0, 10**6), st.booleans())
def test_for_cuda_a_chosen_block_divides_the_offset(items, first, uses_groups):
    kernel = replace(KERNEL, uses_groups=uses_groups, has_global_ids=False)
    shape = plan((items,), kernel=kernel, global_offset=(first,))
    width = shape.local_size[0]
    assert (shape.block_offset[0] * width, shape.global_offset) == (first, (0, 0, 0))
    assert 0 <= shape.groups[0] * width - items < (1 if uses_groups else width)


@pytest.mark.parametrize(
    ("offset", "unsplittable", "cause"),
    [
        ((0, 6), "", "nearest offsets that are: 4 and 8"),
        ((0, 4 * 65534), "", "after the 65,534 of global_offset"),
        ((4, 0), "it uses clusters", "cannot take a global_offset, because it uses clusters"),
    ],
)
def test_offsets_that_cuda_cannot_have(offset, unsplittable, cause):
    kernel = replace(KERNEL, has_global_ids=False, unsplittable=unsplittable)
    with pytest.raises(Error, match=cause):
        plan((8, 8), (4, 4), kernel, global_offset=offset)


def test_a_range_beyond_what_the_compiler_assumed_gets_a_note():
    planner = Planner(replace(KERNEL, assumes_int_ids=True), KernelLimits(1024, 32, 0), CARD)
    assert not planner.plan(LaunchRequest("p", "trace", (), (1 << 16, 1 << 15)))[1]
    assert "below 2^31" in planner.plan(LaunchRequest("p", "trace", (), (1 << 16, 1 << 16)))[1][0]


@given(st.integers(1, 10**6), st.integers(2, 1024))
def test_the_sizes_that_a_refusal_names_are_legal(items, width):
    assume(items % width)
    with pytest.raises(Error) as refused:
        plan((items,), (width,))
    details = refused.value.details
    assert all(
        abs(plan((n,), (width,)).global_size[0] - items) < width for n in details["global_sizes"]
    )
    assert all(plan((items,), (n,)).groups[0] * n == items for n in details["local_sizes"])
    assert details["global_sizes"]
    assert details["local_sizes"]


def test_registers_bound_a_group():
    with pytest.raises(
        Error, match=r"72 registers per work-item, so at most 896 fit.*\nUse local_size=896"
    ):
        plan((4096,), (1024,), most=896)


def test_fp64_on_a_device_without_it_names_the_kernel():
    with pytest.raises(
        Error, match="UNSUPPORTED: Kernel 'trace' uses fp64, which Small Card lacks"
    ):
        check_features(replace(KERNEL, needs_fp64=True), CARD)


def test_a_whole_launch_must_fit_one_piece():
    assert plan((1 << 33,)).groups[0] > 1 << 22
    with pytest.raises(Error, match="must run whole"):
        plan((1 << 33,), whole=True)


@given(
    layers=st.integers(1, 60),
    width=st.sampled_from([1, 3, 8]),
    ratios=st.lists(st.sampled_from([1, 2, 5, -2, -3, 0]), min_size=1, max_size=3),
    halo=st.integers(0, 4),
    room=st.integers(500, 30_000),
)
def test_tiles_cover_every_group_and_row_once_within_their_room(layers, width, ratios, halo, room):
    """A ratio is rows to an item, items to a row if negative, or zero for a rounded-up range."""
    items = layers * width
    assume(all(items % ratio == 0 for ratio in ratios if ratio < 0))
    counts = [items * r if r > 0 else items // -r if r else items - width + 1 for r in ratios]
    arrays = {
        slot: Array(Layout("f", 4, (rows, 7)), True, True, False, halo=halo)
        for slot, rows in enumerate(counts)
    }
    geometry = Geometry((10, items, 1), (2, width, 1), (5, layers, 1), 2, 0, False)
    try:
        tiling = Tiling(geometry, arrays, room)
    except Error as error:
        assert error.details["needed"] > room  # noqa: PT017
        return
    assert 0 < tiling.sets * sum(tiling.rooms.values()) == tiling.size <= room
    tiles = [tiling.tile(number) for number in range(tiling.count)]
    np.testing.assert_array_equal(
        np.concatenate([np.arange(*tile.groups) for tile in tiles]), np.arange(5 * layers)
    )
    for slot, rows in enumerate(counts):
        residents = [tile.residents[slot] for tile in tiles]
        np.testing.assert_array_equal(
            np.concatenate([np.arange(*r.writable) for r in residents]), np.arange(28 * rows)
        )
        for resident in residents:
            (low, high), (first, stop) = resident.readable, resident.writable
            assert (low, high) == (max(0, first - 28 * halo), min(28 * rows, stop + 28 * halo))
            assert high - low + low % 128 <= tiling.rooms[slot]


@pytest.mark.parametrize(("rows", "each"), [(30_002, 2), (29_953, 2), (45_000, 3)])
def test_several_rows_to_an_item_of_a_rounded_range(rows, each):
    geometry = Geometry((235 * 64, 1, 1), (64, 1, 1), (235, 1, 1), 1, 0, False)
    tiling = Tiling(geometry, {0: Array(Layout("u", 1, (rows,)), True, True, False)}, 5000)
    for tile in map(tiling.tile, range(tiling.count)):
        assert tile.residents[0].writable == tuple(min(rows, 64 * each * g) for g in tile.groups)
    with pytest.raises(Error, match="do not map evenly"):
        Tiling(geometry, {0: Array(Layout("u", 1, (29_952,)), True, True, False)}, 5000)


@given(
    layers=st.integers(2, 60),
    cut_for=st.sampled_from([1, 3, 64, 96, 1024]),
    short=st.integers(0, 1023),
    uses_groups=st.booleans(),
    cuts=st.sets(st.integers(1, 59), max_size=4),
)
def test_parts_that_were_cut_for_another_device_cover_every_row_once(
    layers, cut_for, short, uses_groups, cuts
):
    items = layers * cut_for
    rows, kernel = items - short % cut_for, replace(KERNEL, uses_groups=uses_groups)
    arrays = {0: Array(Layout("u", 1, (rows,)), True, True, False)}
    row_map = map_rows("", rows, items, cut_for)
    grain = grain_of([row_map], cut_for)
    bounds = [0, *sorted(n * grain for n in cuts if n * grain < items), items]
    written = []
    for start, stop in itertools.pairwise(bounds):
        part = LaunchPart(start, stop, (cut_for,))
        geometry = plan((items,), kernel=kernel, part=part)
        assert geometry.local_size[0] == cut_for or not uses_groups
        tiling = Tiling(geometry, arrays, 9000, part, cut_for)
        spans = [tiling.tile(number).residents[0].writable for number in range(tiling.count)]
        assert (spans[0][0], spans[-1][1]) == row_map.with_halo(start, stop, 0)
        written += [np.arange(*span) for span in spans]
    np.testing.assert_array_equal(np.concatenate(written), np.arange(rows))


@pytest.mark.parametrize(("start", "stop"), [(3, 64), (0, 65), (128, 64), (0, 1024)])
def test_a_part_must_lie_in_its_launch_and_end_with_a_group(start, stop):
    geometry = Geometry((640, 1, 1), (64, 1, 1), (10, 1, 1), 1, 0, False)
    arrays = {0: Array(Layout("u", 1, (640,)), True, True, False)}
    with pytest.raises(Error, match="malformed"):
        Tiling(geometry, arrays, 5000, LaunchPart(start, stop, (64,)), 64)
