import math
import random
from collections import deque

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernqd.core.scheduling.numbering import GroupNumbering
from kernqd.core.scheduling.resuming import Outcome, PausingSlicer
from kernqd.core.scheduling.slices import GROWTH, Slicer, WaveLimit
from kernqd.protocol.pausing import FIRST_SLOT, FRESH, LEAVE

ANY_BOX = (1 << 31, 1 << 31, 1 << 31)


@given(
    groups=st.tuples(st.integers(1, 40), st.integers(1, 12), st.integers(1, 6)),
    wave=st.integers(1, 50),
    target=st.sampled_from([1e-9, 0.002, 0.02]),
    max_box=st.sampled_from([ANY_BOX, (16, 3, 2)]),
    max_size=st.sampled_from([64, 1 << 20]),
    polls=st.booleans(),
    part=st.booleans(),
    wave_limit=st.sampled_from([None, WaveLimit(3, 0.1, True), WaveLimit(2, 0.01, False)]),
    seed=st.integers(),
)
def test_every_group_runs_exactly_once(
    groups, wave, target, max_box, max_size, polls, part, wave_limit, seed
):
    chance, total = random.Random(seed), math.prod(groups)
    span = tuple(sorted(chance.sample(range(total + 1), 2))) if part else (0, total)
    slicer = Slicer(
        groups,
        wave=wave,
        target=target,
        max_box=max_box,
        max_size=max_size,
        polls=polls,
        span=span if part else None,
        wave_limit=wave_limit,
    )
    runs, flight = np.zeros(groups[::-1], int), deque()
    while slicer.done < slicer.total:
        while len(flight) < 2 and slicer.has_next(len(flight)):
            flight.append(slicer.take())
        piece = flight.popleft()
        assert piece.size <= max_size
        assert all(0 < n <= most for n, most in zip(piece.groups, max_box, strict=True))
        ran = np.ones(piece.size, int)
        if piece.budget is not None and chance.random() < 0.4:
            ran[chance.sample(range(1, piece.size), chance.randrange(piece.size))] = 0
        box = tuple(slice(at, at + n) for at, n in zip(piece.origin, piece.groups, strict=True))
        runs[box[::-1]] += ran.reshape(piece.groups[::-1])
        skipped = [(int(n), int(n) + 1) for n in np.flatnonzero(ran == 0)]
        slicer.finish(piece, 10 ** chance.uniform(-6, 0), skipped)
    numbers = np.arange(total)
    np.testing.assert_array_equal(runs.ravel(), (span[0] <= numbers) & (numbers < span[1]))


def test_slices_grow_by_a_bounded_factor_to_whole_waves_of_the_target_length():
    slicer = Slicer((10**8, 1, 1), wave=1056, target=0.02, max_box=ANY_BOX, max_size=1 << 30)
    sizes = []
    for _ in range(12):
        sizes.append((piece := slicer.take()).size)
        slicer.finish(piece, piece.size * 1e-8, [])
    assert all(size % 1056 == 0 for size in sizes)
    assert (np.divide(sizes[1:], sizes[:-1]) <= GROWTH).all()
    assert 0.019 < sizes[-1] * 1e-8 <= 0.02


def test_a_launch_known_to_be_short_goes_in_one_piece_that_can_be_ended_early():
    slicer = Slicer((10**5, 1, 1), wave=8, target=0.02, max_box=ANY_BOX, max_size=1 << 20, rate=1e8)
    piece = slicer.take()
    assert (piece.size, piece.budget) == (10**5, 0.04)


def test_groups_that_poll_come_at_least_a_wave_at_a_time():
    slicer = Slicer((1000, 1, 1), wave=100, target=1e-9, max_box=ANY_BOX, max_size=999, polls=True)
    assert slicer.take().size == 100


def test_a_wave_that_would_meet_the_watchdog_is_thinned():
    def sizes(seconds_a_group):
        options = {"wave": 1056, "target": 0.02, "max_box": ANY_BOX, "max_size": 1 << 20}
        slicer = Slicer((4096, 1, 1), rate=1e9, wave_limit=WaveLimit(132, 0.25, True), **options)
        while slicer.has_next(0):
            yield (piece := slicer.take()).size
            slicer.finish(piece, piece.size * seconds_a_group, [])

    assert list(sizes(1e-8)) == [132, 4096 - 132]
    assert max(sizes(1e-3)) == 132
    assert max(sizes(0.4e-3)) == 4 * 132
    assert max(sizes(0.2e-3)) >= 1056


def test_long_waves_overlap_unless_a_cancel_would_wait_too_long():
    def queued_ahead(seconds_a_wave):
        options = {"wave": 1056, "target": 0.02, "max_box": ANY_BOX, "max_size": 1 << 20}
        wave_limit, rate = WaveLimit(132, 2.0, False), 1056 / seconds_a_wave
        slicer = Slicer((9000, 1, 1), rate=rate, wave_limit=wave_limit, **options)
        slicer.finish(slicer.take(), seconds_a_wave, [])
        return slicer.has_next(in_flight=1)

    assert queued_ahead(0.2)
    assert not queued_ahead(1.0)


@given(wave=st.integers(6, 600), seconds=st.floats(1e-6, 0.03), stale_rate=st.floats(0, 1e9))
def test_slices_that_cannot_be_ended_early_are_never_a_guess(wave, seconds, stale_rate):
    """A wave takes `seconds`, whatever the kernel took with other arguments."""
    slicer = Slicer(
        (200 * wave, 1, 1),
        wave=wave,
        target=0.02,
        max_box=ANY_BOX,
        max_size=1 << 20,
        rate=stale_rate,
        wave_limit=WaveLimit(6, 2.0, probe=True),
        stoppable=False,
    )
    while slicer.done < slicer.total:
        piece = slicer.take()
        took = math.ceil(piece.size / wave) * seconds
        assert (piece.budget, took <= 0.06) == (None, True)
        slicer.finish(piece, took, [])


@given(
    groups=st.tuples(st.integers(1, 30), st.integers(1, 8), st.integers(1, 4)),
    wave=st.integers(1, 20),
    target=st.sampled_from([1e-9, 0.02]),
    max_box=st.sampled_from([ANY_BOX, (16, 3, 2)]),
    max_size=st.sampled_from([24, 1 << 20]),
    polls=st.booleans(),
    stoppable=st.booleans(),
    is_ptx=st.booleans(),
    part=st.booleans(),
    seed=st.integers(),
)
def test_every_group_begins_once_and_goes_on_from_its_own_slot(
    groups, wave, target, max_box, max_size, polls, stoppable, is_ptx, part, seed
):
    chance, total = random.Random(seed), math.prod(groups)
    span = tuple(sorted(chance.sample(range(total + 1), 2))) if part else (0, total)
    slots = wave + 1 + chance.randrange(wave + 2)
    options = {"wave": wave, "target": target, "max_box": max_box, "max_size": max_size}
    options |= {"chains": is_ptx}
    options |= {"span": span if part else None}
    slicer = PausingSlicer(groups, slots=slots, polls=polls, stoppable=stoppable, **options)
    if not (part or polls) and chance.random() < 0.7:
        top, width = chance.randrange(groups[1] * groups[2]), chance.randint(1, groups[0])
        slicer.numbering = GroupNumbering(groups, top, width)
    numbers = np.arange(total).reshape(groups[::-1])
    lengths = chance.choice([[1, 1, 2, 9], [7, 12]])
    left = [chance.choice(lengths) for _ in range(total)]
    begun, ended, saved, flight = [], [], {}, []
    while slicer.done < slicer.total or flight:
        assert flight or slicer.has_next(0)
        # Plain slices in flight share their owners, which this device does not imitate.
        while len(flight) < 2 and all(p.orders is not None for p, _ in flight):
            if not slicer.has_next(len(flight)):
                break
            flight.append((slicer.take(), np.flatnonzero(slicer.held < 0).tolist()))
            assert flight[-1][0].orders is not None or len(flight) == 1
        if len(flight) == 2 and flight[1][0].is_apart:
            named = [{*_inside(numbers, p)[p.orders != LEAVE]} for p, _ in flight]
            assert named[0].isdisjoint(named[1])
        piece, free = flight.pop(0)
        assert all(0 < n <= most for n, most in zip(piece.groups, max_box, strict=True))
        inside = _inside(numbers, piece).tolist()
        assert len(inside) == piece.size
        skipped, paused, claimed = [], [], np.full(slots, -1)
        late = chance.choice([0, 0.5, 1]) if piece.budget else 0
        for n, group in enumerate(inside):
            order = FRESH if piece.orders is None else piece.orders[n]
            if n and chance.random() < late:
                skipped.append(n)
            elif order != LEAVE:
                if order == FRESH:
                    begun.append(group)
                else:
                    assert saved[order - FIRST_SLOT] == group
                    if not left[group]:
                        assert is_ptx
                        continue
                left[group] = left[group] - 1 if order != FRESH or free else 0
                if not left[group]:
                    ended.append(group)
                    continue
                if order == FRESH:
                    slot = free.pop(chance.randrange(len(free)))
                    assert slot not in saved or not left[saved[slot]]
                    claimed[slot], saved[slot] = n, group
                paused.append(n)
        outcome = Outcome(np.array(skipped, int), np.array(paused, int), claimed)
        if slicer.may_repeat(piece, outcome.skipped, outcome.paused) and chance.random() < 0.8:
            slicer.repeat(target)
            flight.append((piece, free))
        else:
            slicer.settle(piece, 10 ** chance.uniform(-6, 0), outcome)
    assert slicer.done == slicer.total
    assert sorted(begun) == sorted(ended) == list(range(*span))


def _inside(numbers, piece):
    box = tuple(slice(at, at + n) for at, n in zip(piece.origin, piece.groups, strict=True))
    return numbers[box[::-1]].ravel()


@given(
    groups=st.tuples(st.integers(40, 300), st.integers(20, 90), st.integers(1, 3)),
    size=st.integers(32, 300),
    seed=st.integers(),
)
def test_slices_of_a_few_rows_turn_square_once_the_speed_is_known(groups, size, seed):
    options = {"wave": 2, "target": 0.02, "max_box": ANY_BOX, "max_size": 2 * size}
    slicer, chance = Slicer(groups, **options), random.Random(seed)
    runs, shapes = np.zeros(math.prod(groups), int), []
    numbers = np.arange(runs.size).reshape(groups[::-1])
    while slicer.has_next(0):
        shapes.append((piece := slicer.take()).groups[:2])
        ran = chance.randint(1, piece.size) if chance.random() < 0.05 else piece.size
        runs[_inside(numbers, piece)[:ran]] += 1
        slicer.finish(piece, 0.02 * ran / size, [(ran, piece.size)] * (ran < piece.size))
    assert (runs == 1).all()
    if groups[1] >= 3 * math.isqrt(size) + 2 * size // groups[0]:
        width, height = np.median(shapes[1:], axis=0)
        assert width <= 2 * math.isqrt(size) + 1
        assert height > 1


@pytest.mark.parametrize("keeps_order", [{"polls": True}, {"span": (0, 9000)}])
def test_tiles_and_groups_that_poll_go_by_whole_rows(keeps_order):
    options = {"wave": 2, "target": 0.02, "max_box": ANY_BOX, "max_size": 999, "rate": 10_000}
    assert Slicer((100, 90, 1), **options).take().groups == (15, 13, 1)
    assert Slicer((100, 90, 1), **options, **keeps_order).take().groups == (100, 2, 1)


def test_a_slice_is_repeated_only_while_no_group_begins_or_ends():
    options = {"wave": 2, "target": 0.02, "max_box": ANY_BOX, "max_size": 99}
    slicer = PausingSlicer((3, 1, 1), slots=3, **options)
    slicer.settle(slicer.take(), 0.02, Outcome(np.array([2]), np.arange(2), np.array([0, 1, -1])))
    piece = slicer.take()

    def repeats(skipped, paused):
        return slicer.may_repeat(piece, np.array(skipped, int), np.array(paused, int))

    assert repeats(skipped=[2], paused=[0, 1])
    assert repeats(skipped=[1, 2], paused=[0])
    assert not repeats(skipped=[2], paused=[0])
    assert not repeats(skipped=[], paused=[0, 1])
    assert not repeats(skipped=[], paused=[0, 1, 2])


def test_a_slice_is_not_repeated_while_other_paused_groups_wait():
    options = {"wave": 2, "target": 0.02, "max_box": (4, 1, 1), "max_size": 99}
    slicer, first = PausingSlicer((9, 1, 1), slots=6, **options), np.array([0])
    slicer.settle(slicer.take(), 0.02, Outcome(np.arange(1, 4), first, np.array([0, *[-1] * 5])))
    slicer.todo = []
    slicer.hold([0, 8], 0.02)
    for _ in range(2):
        piece = slicer.take()
        assert piece.budget == 0.02
        assert not slicer.may_repeat(piece, first[:0], first)
        slicer.settle(piece, 0.02, Outcome(first[:0], first, np.full(6, -1)))


def test_paused_groups_from_different_bands_go_on_together():
    options = {"wave": 8, "target": 0.02, "max_box": ANY_BOX, "max_size": 999}
    slicer, heavy = PausingSlicer((80, 40, 1), slots=18, **options), [*range(400, 480, 10)]
    slicer.numbering, slicer.todo = GroupNumbering((80, 40, 1), 0, 10), []
    slicer.hold(heavy, 1.0)
    piece = slicer.take()
    assert (piece.first + np.flatnonzero(piece.orders >= FIRST_SLOT)).tolist() == heavy


def test_a_paused_group_that_others_wait_for_is_not_kept_from_the_device():
    """The device runs two groups at once, lowest first, and the last holds a lock."""
    options = {"wave": 2, "target": 0.02, "max_box": ANY_BOX, "max_size": 99}
    slicer = PausingSlicer((4, 1, 1), slots=4, polls=True, **options)
    slicer.todo.clear()
    slicer.hold([0, 1, 2, 3], 0.0)
    ran = []
    for _ in range(4):
        wanted = np.flatnonzero((piece := slicer.take()).orders != LEAVE)
        ran += (piece.first + wanted[:2]).tolist()
        slicer.settle(piece, 0.02, Outcome(wanted[2:], wanted[:2], np.full(4, -1)))
    assert set(ran) == {0, 1, 2, 3}


def test_without_a_clock_fuel_is_tuned_to_the_target():
    options = {"wave": 8, "target": 0.02, "max_box": ANY_BOX, "max_size": 99}
    slicer = PausingSlicer((8, 1, 1), slots=8, stoppable=False, **options)
    lengths, everyone = [], np.arange(8)
    for number in range(12):
        lengths.append((piece := slicer.take()).fuel * 3e-9)
        claimed = np.full(8, -1) if number else everyone
        slicer.settle(piece, lengths[-1], Outcome(everyone[:0], everyone, claimed))
    assert max(lengths) <= 0.02 < 1.01 * lengths[-1]


@pytest.mark.parametrize("ended", [0, 21])
def test_the_halves_of_a_crowded_last_wave_get_equal_work_and_are_paced_to_the_target(ended):
    options = {"wave": 8, "target": 0.02, "max_box": ANY_BOX, "max_size": 99}
    slicer = PausingSlicer((ended + 8, 1, 1), slots=8, chains=True, **options)
    slicer.todo, slicer.done = [], ended
    slicer.hold(list(range(ended, ended + 8)), 0.0)
    running, half, work = slicer.take(), np.arange(4), {ended: 0, ended + 4: 0}
    for _ in range(40):
        assert slicer.has_next(1)
        waiting, seconds = slicer.take(), min(running.looks * 0.5e-3, running.budget)
        assert waiting.is_apart
        slicer.settle(running, seconds, Outcome(half[:0], half, np.full(8, -1)))
        work[running.first] += running.looks
        running = waiting
    assert running.looks == 20
    assert work[ended] == work[ended + 4]


@pytest.mark.parametrize(
    ("groups", "rate", "budget"), [(4, 0, 0.02), (4, 1e9, 0.02), (500, 9, 0.02), (9000, 1e5, 0.04)]
)
def test_a_first_slice_of_long_groups_pauses_on_time(groups, rate, budget):
    options = {"wave": 2, "target": 0.02, "max_box": ANY_BOX, "max_size": 1 << 16}
    assert PausingSlicer((groups, 1, 1), slots=6, rate=rate, **options).take().budget == budget


@pytest.mark.parametrize("ran", [1, 0.5])
def test_a_slice_that_ends_on_the_heels_of_another_does_not_swell_the_next(ran):
    """On the CPU the first of two slices is charged with both. Here it is a row's odd end."""
    options = {"wave": 2, "target": 0.02, "max_box": ANY_BOX, "max_size": 1 << 16}
    slicer = Slicer((1040, 99, 1), rate=50_000, span=(0, 99_000), **options)
    slicer.finish(slicer.take(), 0.02, [])
    odd, full = slicer.take(), slicer.take()
    assert (odd.size, full.size) == (40, 1000)
    slicer.finish(odd, (40 + 1000 * ran) / 50_001 * 0.95, [])
    slicer.finish(full, 1e-5, [(500, 1000)] if ran < 1 else [])
    assert slicer.rate == pytest.approx(50_000, rel=0.1)


def test_the_scraps_of_a_cut_go_together():
    options = {"wave": 2, "target": 0.02, "max_box": ANY_BOX, "max_size": 1 << 16}
    slicer, nothing = PausingSlicer((64, 64, 1), slots=6, **options), np.empty(0, int)
    right_halves = np.flatnonzero(np.arange(4096) % 64 >= 32)
    slicer.settle(slicer.take(), 0.01, Outcome(right_halves, nothing, nothing))
    assert slicer.has_next(0)
    assert not slicer.has_next(1)
    piece = slicer.take()
    assert np.array_equal(piece.first + np.flatnonzero(piece.orders == FRESH), right_halves)
