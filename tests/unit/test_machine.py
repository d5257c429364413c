"""The job machine, in a small world with a virtual clock, against every order of events."""

import random
import weakref

import pytest

from kernq.errors import Error, Reason
from kernqd.core import machine as m
from kernqd.core.machine import Action, JobMachine, State

WATCHDOG = 5.0


def new_machine(time_limit=100.0):
    return JobMachine(time_limit, WATCHDOG, lambda charged: Error(Reason.TIME_LIMIT, "late"))


def cancel(abandoned=False):
    return m.Stop(Error(Reason.CANCELLED, "cancelled"), abandoned)


class World:
    """A scheduler, a worker and a client, which assert that each action makes sense to them."""

    def __init__(self, rng):
        self.rng, self.time_limit = rng, rng.choice([0.5, 3.0, 1e9])
        self.machine = new_machine(self.time_limit)
        # Each batch is a list of runs, and each run a number of slices.
        self.unsent = [
            [rng.randint(1, 4) for _ in range(rng.choice([0, 1, 1, 1, 3]))]
            for _ in range(rng.randint(1, 4))
        ]
        self.total, self.batches = len(self.unsent), []
        self.staging = self.storing = self.ticket = self.on_device = self.in_worker = False
        self.pausing = self.hung = self.killed = self.abandoned = self.broke = False
        self.charged, self.acknowledged, self.slices_after_stop = 0.0, 0, 0
        self.saving = self.unsaved = self.suspending = False
        self.stopped, self.end, self.all_done = False, None, False

    def tell(self, event):
        for action in self.machine.handle(event):
            assert self.end is None, "an action after the end"
            getattr(self, action.name.lower())()

    def stage(self):
        assert self.batches
        assert not (self.ticket)
        assert not (self.in_worker)
        self.staging = True

    def request_turn(self):
        assert not any([self.ticket, self.saving, self.suspending])
        self.ticket = True

    def start(self):
        assert self.ticket
        assert not (self.in_worker)
        assert not (self.stopped)
        assert self.charged < self.time_limit
        self.in_worker = self.on_device = True

    def resume(self):
        assert self.ticket
        assert self.in_worker
        assert not (self.on_device)
        assert not (self.stopped)
        self.on_device = True

    def pause(self):
        assert self.on_device
        assert not self.pausing
        self.pausing = True

    def kill(self):
        assert self.hung, "a healthy worker was killed"
        assert self.on_device
        assert not self.killed
        self.killed = True

    def leave_turn(self):
        assert self.ticket
        assert not self.on_device, "the device was left with work on it"
        self.ticket = self.pausing = False

    def drop(self):
        assert not self.on_device
        self.in_worker = False

    def save(self):
        assert self.in_worker
        assert not any([self.on_device, self.ticket, self.saving])
        self.saving = True

    def suspend(self):
        assert self.suspending
        assert not any([self.on_device, self.ticket, self.saving])
        assert not (self.in_worker and self.unsaved), "progress was left behind"
        self.end = "suspended"

    def proceed(self):
        self.batches[0].pop(0)
        self.staging, self.storing = bool(self.batches[0]), not self.batches[0]

    def acknowledge(self):
        assert self.batches.pop(0) == []
        self.acknowledged += 1

    def succeed(self):
        assert self.batches == [[]]
        assert not self.unsent
        self.end = "ok"

    def fail(self):
        self.end = self.machine.error.reason

    def step(self):
        rng = self.rng
        if rng.random() < 0.04:
            abandoned = rng.random() < 0.3
            self.stopped, self.abandoned = True, self.abandoned or abandoned
            self.tell(cancel(abandoned))
        elif rng.random() < 0.1:
            last = self.total == 1 and not self.unsent and rng.random() < 0.3
            self.suspending |= last
            self.tell(m.Save(last))
        elif self.saving:
            self.saving = self.unsaved = False
            self.in_worker = rng.random() < 0.9
            self.tell(m.Saved() if self.in_worker else m.Unharmed())
        elif self.unsent and rng.random() < 0.4:
            self.batches.append(self.unsent.pop(0))
            self.tell(m.Submitted(last=not self.unsent))
        elif self.on_device:
            self.work()
        elif self.ticket:
            self.tell(rng.choice([m.Granted(self.charged)] * 3 + [m.Recalled(), m.Tick(1e9)]))
        elif self.storing or (self.staging and not self.batches[0]):
            self.staging = self.storing = False
            self.tell(m.Stored())
        elif self.staging:
            self.staging = False
            self.tell(m.Unharmed() if rng.random() < 0.1 else m.Staged(len(self.batches[0]) == 1))

    def work(self):
        chance, run = self.rng.random(), self.batches[0]
        self.hung |= chance < 0.02
        if self.killed or chance > 0.98:
            self.on_device, self.broke = False, True
            self.tell(m.Failed(Error(Reason.WATCHDOG if self.killed else Reason.KERNEL_FAULT, "")))
        elif self.hung:
            self.charged += max(self.machine.patience(self.charged), 0.001)
            self.tell(m.Tick(self.charged))
        elif chance < 0.2:
            self.tell(m.Recalled())
        else:
            self.charged += self.rng.random()
            self.tell(m.Tick(self.charged))
            self.slices_after_stop += self.stopped
            run[0], self.unsaved = run[0] - 1, True
            if run[0] and not self.pausing:
                self.tell(m.Beat(self.charged))
                return
            self.on_device, self.in_worker = False, bool(run[0])
            self.all_done = run == [0] and len(self.batches) == 1 and not self.unsent
            self.tell(m.Paused() if run[0] else m.Finished())


@pytest.mark.parametrize("seed", range(10))
def test_every_job_ends_once_and_leaves_nothing_behind(seed):
    rng, ends = random.Random(seed), set()
    for _ in range(500):
        world = World(rng)
        for _ in range(2000):
            if world.end:
                break
            world.step()
        ends.add(world.end)
        if world.end == "suspended":
            continue
        assert world.machine.state is State.ENDED
        assert not (world.ticket)
        assert not (world.in_worker)
        assert not (world.on_device)
        assert world.slices_after_stop <= 1
        if world.all_done and not world.abandoned:
            assert world.end == "ok", "a job that did all its work was called failed"
        if not (world.stopped or world.broke or world.charged >= world.time_limit):
            assert (world.end, world.acknowledged) == ("ok", world.total - 1)
        for stale in (cancel(), m.Submitted(True), m.Granted(0), m.Finished(), m.Stored()):
            world.tell(stale)
    assert ends == {"ok", "suspended", "CANCELLED", "TIME_LIMIT", "WATCHDOG", "KERNEL_FAULT"}


def running():
    machine = new_machine()
    for event in (m.Submitted(last=True), m.Staged(final=True), m.Granted(0.0)):
        machine.handle(event)
    return machine


def test_beats_put_off_the_watchdog_but_not_for_ever_once_it_is_asked_to_pause():
    machine = running()
    for second in range(1, 20):
        assert machine.handle(m.Beat(second)) + machine.handle(m.Tick(second)) == ()
    assert machine.handle(m.Recalled()) == (Action.PAUSE,)
    actions = [machine.handle(m.Beat(s)) + machine.handle(m.Tick(s)) for s in range(20, 40)]
    assert actions.count((Action.KILL,)) == 1


def test_a_cancel_that_needed_the_watchdog_is_still_a_cancel():
    machine = running()
    machine.handle(cancel())
    assert machine.handle(m.Tick(WATCHDOG)) == (Action.KILL,)
    assert machine.handle(m.Failed(Error(Reason.WATCHDOG, "")))[-1] is Action.FAIL
    assert machine.error.reason == "CANCELLED"
    assert "buffers on this device are lost" in machine.error.message


@pytest.mark.parametrize("end", [m.Stored(), cancel()])
def test_a_machine_that_has_ended_does_not_keep_its_driver_alive(end):
    def out_of_time(charged):
        return Error(Reason.TIME_LIMIT, "late")

    machine, driver = JobMachine(1.0, WATCHDOG, out_of_time), weakref.ref(out_of_time)
    del out_of_time
    machine.handle(m.Submitted(last=True))
    assert driver()
    machine.handle(end)
    assert (machine.state, driver()) == (State.ENDED, None)
