"""The policy for moving buffers, in a simulation with a virtual clock."""

import heapq
import itertools
import random
from collections import Counter

import pytest

from kernq.errors import Error, Reason
from kernqd.core.scheduling.claims import STEP_BYTES, BufferClaim, Claim
from kernqd.core.scheduling.memory import MemoryLedger, size_on_device
from kernqd.core.scheduling.swapping import HEADROOM_SHARE, LEAST_TENURE, TENURE_FACTOR, Swapper

GIB, GRAIN = 1 << 30, 64 << 20
CAPACITY, RATE, SECONDS = 20 * GIB, 4 * GIB, 600


class Ledger(MemoryLedger):
    def break_deadlock(self):
        assert self.passing or not self.waiting, "the policy has no plan for a claim that can fit"
        return super().break_deadlock()


class World:
    """Carries out the decisions, and checks the accounts after each."""

    def __init__(self, swap_memory=CAPACITY, host_memory=10 * CAPACITY, fails=lambda: False):
        self.swap_memory, self.host_memory, self.fails = swap_memory, host_memory, fails
        self.ledger = Ledger(CAPACITY, self)
        self.swapper = Swapper(self.ledger, self)
        self.now = self.moving_seconds = 0.0
        self.granted, self.callbacks, self.used, self.refused = [], {}, {}, []
        self.moved = self.most_on_host = self.most_held = 0
        self._agenda, self._order, self._again = [], itertools.count(), None

    def swap_room(self, user):
        return self.swap_memory - self.ledger.on_host[user]

    def spare(self):
        return self.host_memory - self.ledger.on_host.total()

    def later(self, seconds, action):
        heapq.heappush(self._agenda, (self.now + seconds, next(self._order), action))

    def run(self, until=float("inf")):
        while self._agenda and self._agenda[0][0] <= until:
            self.now, _, action = heapq.heappop(self._agenda)
            action()
        return self

    def buffer(self, user, size, grain=GRAIN, then=lambda: None, **traits):
        traits = {"keeps_address": bool(grain), "space": user} | traits
        claim = BufferClaim(user, size, CAPACITY, True, grain=grain or size, **traits)

        def made():
            self.used[claim], claim.last_used = self.now, lambda: self.used[claim]
            self.decide()
            then()

        self.ask(claim, lambda: self.later(0.01, made))
        return claim

    def job(self, user, needs, seconds, size=0, follows=False, then=lambda: None):
        claim = Claim(user, size, CAPACITY, False, tuple(needs), user if follows else None)

        def end():
            self.used |= dict.fromkeys(needs, self.now)
            self.give_back(claim)
            then()

        if self.ledger.take(claim):
            self.granted.append(claim)
            self.later(seconds, end)
        else:
            self.ask(claim, lambda: self.later(seconds, end))
        return claim

    def loop(self, user, needs, seconds, pause, ends, **job):
        def again():
            ends.append(self.now)
            self.later(pause, lambda: self.loop(user, needs, seconds, pause, ends, **job))

        self.job(user, needs, seconds, then=again, **job)

    def ask(self, claim, on_grant):
        self.callbacks[claim] = on_grant
        self.ledger.add(claim)
        self.decide()

    def give_back(self, claim):
        if claim in self.granted:
            self.granted.remove(claim)
        self.callbacks.pop(claim, None)
        self.ledger.remove(claim)
        self.swapper.note_activity(claim.user, self.now)
        self.decide()

    def decide(self, settled=()):
        decision = self.swapper.decide(self.now)
        for claim, refusal in [*settled, *decision.settled]:
            callback = self.callbacks.pop(claim)
            if refusal:
                self.refused.append((claim, refusal))
            else:
                self.granted.append(claim)
                callback()
        for move in decision.moves:
            assert move.gain > 0 or (move.buffer.movable and move.buffer.last_used)
            assert move.on_device == move.buffer.size or not move.on_device % move.buffer.grain
            self.moved += abs(move.gain)
            self.later(abs(move.gain) / RATE, lambda move=move: self._end(move))
        if decision.again not in (None, self._again):
            assert decision.again > self.now
            self._again = decision.again
            heapq.heappush(self._agenda, (decision.again, next(self._order), self.decide))
        self._check()

    def _end(self, move):
        error = Error(Reason.MEMORY_LIMIT, "The driver refused.") if self.fails() else None
        self.decide(self.ledger.end_move(move, error))

    def _check(self):
        ledger, held, on_host, owned = self.ledger, Counter(), Counter(), Counter()
        for claim in self.granted:
            held[claim.user] += size_on_device(claim)
            on_host[claim.user] += getattr(claim, "on_host", 0)
            owned[claim.user] += claim.size
            assert not ledger.away(claim), "a running job's memory has moved"
        assert (+ledger.held, +ledger.on_host) == (+held, +on_host)
        assert max(held.total(), *owned.values(), 0) <= CAPACITY
        assert max(on_host.values(), default=0) <= self.swap_memory
        self.most_held = max(self.most_held, held.total())
        self.most_on_host = max(self.most_on_host, on_host.total())


@pytest.mark.parametrize("seed", range(100))
def test_whatever_users_do_every_claim_is_settled_and_the_accounts_return_to_zero(seed):
    rng = random.Random(seed)
    world = World(
        rng.choice([0, 3 * GIB, CAPACITY, CAPACITY]),
        rng.choice([6 * GIB, 100 * GIB]),
        lambda: seed % 3 == 0 and rng.random() < 0.02,
    )
    buffers, jobs = [], []

    def size():
        return rng.randrange(1, rng.choice([GIB // 64, 2 * GIB, 12 * GIB]))

    def free(buffer):
        if any(buffer in job.needs for job in jobs if job in [*world.granted, *world.callbacks]):
            world.later(0.5, lambda: free(buffer))
        else:
            world.give_back(buffer)

    def act():
        user = rng.choice("abc")
        own = [b for b in buffers if b.user == user and b.last_used and b.lasting]
        match rng.randrange(10):
            case 0 | 1 | 2:
                grain, exposed = rng.choice([0, GRAIN, GRAIN]), rng.random() < 0.3
                buffers.append(world.buffer(user, size(), grain, exposed=exposed))
            case 3 if own:
                world.ledger.fade(buffer := rng.choice(own))
                free(buffer)
            case 4 if world.ledger.waiting:
                world.give_back(rng.choice(world.ledger.waiting))
            case _:
                needs = rng.sample(own, rng.randint(0, len(own)))
                seconds, arrays = rng.choice([0.01, 0.01, 1, 10]), rng.choice([0, 100, size()])
                jobs.append(world.job(user, needs, seconds, arrays, rng.random() < 0.3))

    for _ in range(80):
        world.later(rng.uniform(0, 60), act)
    world.run(until=10_000)
    assert not any([world.callbacks, world.ledger.moves, world.ledger.passing])
    for buffer in buffers:
        world.give_back(buffer)
    assert not world.ledger.held + world.ledger.on_host


def two_users(world, grain=GRAIN):
    ada = world.buffer("ada", 14 * GIB, grain)
    world.run()
    return ada, world.buffer("bo", 14 * GIB, grain)


@pytest.mark.parametrize("seed", range(6))
def test_busy_users_take_turns_and_spend_little_of_the_time_moving(seed):
    rng, world, users = random.Random(seed), World(), "abc"[: 2 + seed % 2]
    grain, seconds, pause = rng.choice([0, GRAIN]), rng.choice([0.2, 1]), rng.choice([0, 0.02])
    size, threads = rng.choice([0, GIB]), rng.choice([1, 2])
    ends, buffers = {user: [] for user in users}, {}
    for user in users:
        buffers[user] = world.buffer(user, 14 * GIB, grain)
        world.run()
    for user, thread in itertools.product(users, range(threads)):
        world.loop(user, [buffers[user]], seconds * (1 + thread / 3), pause, ends[user], size=size)
    world.run(until=(start := world.now) + SECONDS)
    assert not world.refused
    assert world.moved / RATE < SECONDS * 2.2 / TENURE_FACTOR
    counts = [len(times) for times in ends.values()]
    assert sum(counts) * (seconds + pause) > 0.75 * SECONDS
    assert min(counts) > 0.6 * max(counts)
    longest = (len(users) - 1) * ((TENURE_FACTOR + 2) * 28 * GIB / RATE + LEAST_TENURE) + 5
    for times in ends.values():
        assert max(b - a for a, b in itertools.pairwise([start, *times, world.now])) < longest


def test_only_what_is_lacking_moves_and_the_host_never_holds_both_users():
    world, lacking = World(host_memory=10 * GIB), 8 * GIB + HEADROOM_SHARE * CAPACITY
    ada, bo = two_users(world)
    world.run()
    assert (ada.on_host, bo.pushed_out) == (lacking, lacking)
    world.most_held, job = 0, world.job("ada", [ada], 1)
    world.run()
    assert (ada.on_host, bo.on_host, job.brought_back) == (0, lacking, lacking)
    assert world.most_on_host <= lacking + 3 * STEP_BYTES
    assert world.most_held == CAPACITY * (1 - HEADROOM_SHARE)


def test_the_least_recently_used_goes_first_and_a_running_job_keeps_what_it_can_reach():
    world = World()
    reachable, old, new, named = (world.buffer("ada", 4 * GIB, exposed=not n) for n in range(4))
    world.run()
    world.job("ada", [new], 1)
    world.run()
    world.job("ada", [named], 3600, follows=True)
    first = world.buffer("bo", 8 * GIB)
    world.run(until=10)
    assert first in world.granted
    assert [b.on_host / GIB for b in (reachable, old, new, named)] == [0, 4, 1.25, 0]
    second, ends = world.buffer("bo", 8 * GIB), []
    world.loop("ada", [reachable], 1, 0, ends)
    world.run(until=3000)
    assert second not in world.granted
    assert len(ends) > 2900  # A claim that must wait anyway holds up no job.
    assert new.on_device
    world.run(until=3610)
    assert second in world.granted


@pytest.mark.parametrize("lack", [{"swap_memory": 7 * GIB}, {"host_memory": 7 * GIB}])
def test_what_the_host_cannot_take_is_refused_before_anything_moves(lack):
    two_users(world := World(**lack))
    ((_, error),) = world.run().refused
    assert "swap_memory" in error.message
    assert (error.details["limit"], world.moved) == (13 * GIB, 0)


def test_an_exposed_buffer_that_would_lose_its_address_stays_put():
    world = World()
    world.buffer("ada", 14 * GIB, grain=0, exposed=True)
    world.run().buffer("bo", 14 * GIB)
    ((_, error),) = world.run().refused
    assert "others hold 14 GiB" in error.message
    assert "swap_memory" not in error.message
