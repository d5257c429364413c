"""The scheduler, against simulated users on a simulated clock."""

import itertools
import math
from collections import Counter
from dataclasses import dataclass, field

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kernqd.core.scheduling.fair import FairShare, Ticket
from kernqd.core.scheduling.rate import TokenBucket
from kernqd.core.scheduling.slots import FairSlots

SLICE, TICK = 0.02, 0.002


@dataclass
class Person:
    """Keeps `jobs` jobs of `length` seconds in the queue, and waits `pause` before each new one."""

    weight: float
    jobs: int
    length: float
    pause: float = 0.0
    hangs: bool = False
    work: float = 0.0
    waits: list = field(default_factory=list)
    longest_gap: float = 0.0


def simulate(people, seconds):
    """Overlapping jobs share the device evenly, and a recalled one stops at the end of a slice."""
    schedule, tickets, running, served = FairShare(SLICE), [], {}, Counter()
    due = [(0.0, name) for name, person in people.items() for _ in range(person.jobs)]
    done, born, busy = Counter(), {}, 0.0
    for now in itertools.takewhile(lambda t: t < seconds, itertools.count(0, TICK)):
        for entry in [entry for entry in due if entry[0] <= now]:
            due.remove(entry)
            tickets.append(ticket := Ticket(entry[1]))
            born[ticket] = now
            schedule.enqueue(ticket, people[ticket.user].weight, now)
        running |= dict.fromkeys(schedule.decide(now).grant, 0.0)
        assert len({ticket.user for ticket in running}) == len(running)
        busy += TICK * bool(running)
        share = TICK / max(1, len(running))
        for ticket in list(running):
            person = people[ticket.user]
            person.work += share
            person.longest_gap = max(person.longest_gap, now - served[ticket.user])
            served[ticket.user] = now
            done[ticket] += share
            running[ticket] += share
            finished = done[ticket] >= person.length - 1e-9
            at_seam = running[ticket] >= SLICE and not person.hangs
            if at_seam:
                running[ticket] = 0.0
            if finished or (at_seam and ticket.recalled is not None):
                del running[ticket]
                schedule.leave(ticket, now + TICK)
                if finished:
                    person.waits.append(now + TICK - born[ticket])
                    due.append((now + person.pause, ticket.user))
                else:
                    schedule.enqueue(ticket, person.weight, now + TICK)
    schedule.advance(now + TICK)
    assert sum(ticket.charged for ticket in tickets) == pytest.approx(busy, rel=1e-6)
    return busy


busy_people = st.builds(
    Person,
    weight=st.sampled_from([1, 2, 3, 5]),
    jobs=st.sampled_from([1, 3, 30]),
    length=st.sampled_from([0.004, 0.03, 0.5, math.inf]),
)


@settings(max_examples=30)
@given(st.lists(busy_people, min_size=1, max_size=4))
@example([Person(5, 1, 0.004), Person(1, 1, 0.004), Person(5, 1, 0.004)])
@example([Person(3, 30, 0.012), Person(2, 30, 0.03), Person(5, 3, 0.03), Person(3, 1, 0.012)])
@example([Person(2, 1, 0.004), Person(3, 1, math.inf), Person(1, 3, 0.03), Person(2, 3, 0.012)])
def test_busy_users_get_their_weights_and_nobody_starves(crowd):
    busy = simulate(dict(zip("abcd", crowd, strict=False)), seconds=16)
    weights = sum(person.weight for person in crowd)
    assert busy > 0.98 * 16
    for person in crowd:
        assert person.work / busy == pytest.approx(person.weight / weights, abs=0.03)
        # Each of the others may arrive with eight slices' credit, as the lightest user counts them.
        credits = 8 * SLICE * (weights - person.weight) / min(each.weight for each in crowd)
        assert person.longest_gap < 0.25 * weights / person.weight + credits


def test_short_jobs_that_keep_overlapping_do_not_shut_out_a_paused_one():
    crowd = [Person(1, 1, 0.03), Person(2, 1, 0.004), Person(2, 1, 0.03), Person(2, 30, 0.03)]
    simulate(dict(zip("abcd", crowd, strict=True)), seconds=4)
    assert max(person.longest_gap for person in crowd) < 0.5


@pytest.mark.parametrize("hangs", [False, True])
def test_a_short_job_does_not_wait_behind_long_or_hung_ones(hangs):
    people = {"long": Person(1, 20, math.inf, hangs=hangs), "short": Person(1, 1, TICK, pause=0.05)}
    simulate(people, seconds=3)
    assert len(people["short"].waits) > 40
    assert max(people["short"].waits) <= 2 * TICK + 1e-9


def test_time_not_used_cannot_be_saved_up():
    people = {"steady": Person(1, 1, math.inf), "bursty": Person(1, 1, 1.0, pause=5)}
    simulate(people, seconds=9)
    assert people["bursty"].waits[1] > 1.7


@given(st.integers(1, 4), st.lists(st.tuples(st.sampled_from("abc"), st.booleans()), max_size=60))
def test_compile_slots_add_up_and_go_to_whoever_holds_fewest(count, moves):
    slots, holding, waiting = FairSlots(count), [], []
    for number, (user, arrives) in enumerate(moves):
        if arrives:
            waiting.append((user, number))
            slots.add(user, (user, number))
        elif leaver := next((w for w in holding + waiting if w[0] == user), None):
            (holding if leaver in holding else waiting).remove(leaver)
            slots.remove(user, leaver)
        for granted in slots.grant():
            held = Counter(name for name, _ in holding)
            assert held[granted[0]] == min(held[name] for name, _ in waiting)
            waiting.remove(granted)
            holding.append(granted)
        held = Counter(name for name, _ in holding)
        assert +slots.held == held
        assert max(held.values(), default=0) <= max(1, count - 1)
        assert len(holding) == count or all(held[name] == max(1, count - 1) for name, _ in waiting)


def test_the_token_bucket_allows_a_burst_and_then_the_rate():
    bucket = TokenBucket()
    assert sum(bucket.take(10, 100 + tick / 1000) for tick in range(3000)) == 10 + 29


@pytest.mark.parametrize(
    ("used", "charged"),
    [(0.008, 0.008), (0.006, 0.007), (0.001, 0.01), (math.nan, 0.01), (9, 0.01)],
)
def test_only_a_little_of_a_turn_is_forgiven_whatever_the_worker_says(used, charged):
    schedule, ticket = FairShare(SLICE), Ticket("a")
    schedule.enqueue(ticket, 1, 0)
    schedule.decide(0)
    schedule.leave(ticket, 0.01, used)
    assert ticket.charged == pytest.approx(charged)
