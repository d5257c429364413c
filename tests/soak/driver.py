"""Starts a daemon, sets the clients on it lap after lap, and audits what is left."""

import multiprocessing
import random
import shutil
import sys
import tempfile
import time
from collections import Counter, defaultdict
from dataclasses import asdict
from pathlib import Path

from kernqd.daemon.state.accounts import Accounts, new_account
from tests.soak import crowd, gauges, restarts
from tests.soak.session import Tally
from tests.support.daemon import Daemon

_SHOWN_FAULTS = 10
# After these a client cannot know how, or whether, the daemon ended the job.
_UNSURE = (None, "UNAVAILABLE", "CANCELLED")


def soak(plan, **settings):
    """Return the figures. The soak has passed if their list "faults" is empty."""
    folder = Path(tempfile.mkdtemp(prefix="kq-soak-"))
    (folder / "tmp").mkdir()
    own = {
        "cache_dir": folder / "cache",
        "devices": f"{plan.backend}:0",
        "metrics_listen": "127.0.0.1:0",
        "device_memory": plan.quota,
        "max_allocation": "2MiB",
        "idle_seconds": 600,
        "result_seconds": 600,
        "watchdog_seconds": 60,  # The host is overloaded on purpose.
    }
    daemon = Daemon(folder, {"TMPDIR": str(folder / "tmp")}, **own | settings)
    tokens = _add_users(daemon, plan.users)
    tally, rests, worked, earlier = Tally(), [], 0.0, None
    device = {"before": gauges.device_mib(plan)}
    try:
        daemon.start()
        device["ready"] = gauges.device_mib(plan)
        for lap in range(1, plan.laps + 1):
            jobs = plan.jobs * lap // plan.laps - tally.checked.total()
            began = time.monotonic()
            _lap(plan, lap, daemon, tokens, jobs, tally)
            worked += time.monotonic() - began
            if not daemon.alive:
                tally.faults.append(f"The daemon died: {daemon.log()[-2000:]}")
            if tally.faults:
                break
            rests.append(gauges.rest(daemon, plan, tally.faults))
            print(f"lap {lap}: {tally.checked.total()} jobs, {rests[-1]}", file=sys.stderr)
        if plan.restarts and not tally.faults:
            earlier = daemon.events("job ended", "worker died")  # A start begins a new log.
            tally.add(restarts.lap(plan, daemon, tokens))
            gauges.rest(daemon, plan, tally.faults)
    finally:
        try:
            daemon.stop()
        except AssertionError as error:
            tally.faults.append(f"The daemon did not stop cleanly, or logged a bug: {error}")
    gauges.settled(lambda: gauges.device_mib(plan) <= device["before"] + gauges.DEVICE_SLACK_MIB)
    device["after"] = gauges.device_mib(plan)

    events = earlier or daemon.events("job ended", "worker died")
    ends = [event for event in events if event["event"] == "job ended"]
    faults = [*tally.faults, *audit_ends(tally.outcomes, tally.unnamed, ends)]
    faults += [*audit_levels(rests), *audit_device(rests, device)]
    deaths = {event["how"] for event in events if event["event"] == "worker died"}
    faults += [f"A worker died by itself: {how}" for how in deaths if "SIGKILL" not in how]
    if faults:
        print(f"The daemon's log and state are kept in {folder}.", file=sys.stderr)
    else:
        shutil.rmtree(folder)
    return {
        "plan": {name: value for name, value in asdict(plan).items() if value != float("inf")},
        "device": next(iter(daemon.ready["devices"].values())),
        "seconds": round(worked, 1),
        "submitted": len(tally.outcomes) + tally.unnamed.total(),
        "checked": tally.checked.total(),
        "checked_by_kind": dict(tally.checked.most_common()),
        "ended": dict(Counter(end["result"] for end in ends).most_common()),
        "mishaps": dict(tally.mishaps),
        "at_rest": {name: [rest[name] for rest in rests] for name in rests[0]} if rests else {},
        "device_mib": device if plan.watches_card else None,
        "faults": faults[:_SHOWN_FAULTS],
    }


def audit_ends(outcomes, unnamed, ends):
    """Each job has ended once in the daemon's log, and as its client was told.

    Jobs whose ids no client knows can only be counted.
    """
    logged = defaultdict(list)
    for end in ends:
        logged[end["job"]].append(end["result"])
    for id, results in logged.items():
        if len(results) > 1 or "INTERNAL" in results:
            yield f"Job {id} ended with {results}."
    for id, told in outcomes.items():
        results = logged.pop(id, [])
        if (not results and told not in _UNSURE) or (told == "ok" and results != ["ok"]):
            yield f"Job {id} ended with {results}. Its client heard {told}."
    others = Counter(results[0] for results in logged.values())
    if others.total() > unnamed.total() or others["ok"] < unnamed["ok"]:
        yield f"The jobs without ids ended with {others}. Their clients heard {unnamed}."


def audit_levels(rests):
    """Nothing has grown since warm-up."""
    if len(rests) > 1:
        for name, slack in gauges.SLACK.items():
            levels = [rest[name] for rest in rests]
            if levels[-1] > max(levels[:-1][:2]) + slack:
                yield f"The daemon's {name} grew: {levels}."


def audit_device(rests, device):
    """Its memory is back where it began: with the daemon at rest, and with the daemon gone."""
    last = rests[-1].get("device_mib", 0) if rests else 0
    if max(last - device["ready"], device["after"] - device["before"]) > gauges.DEVICE_SLACK_MIB:
        yield f"Device memory is not back: {device}, and {last} at the last rest."


def _add_users(daemon, count):
    with Accounts(daemon.state).edit() as accounts:
        for number in range(count):
            accounts[f"user{number}"] = new_account(f"user{number}", None, accounts)
        return [account.new_token() for account in accounts.values()]


def _lap(plan, lap, daemon, tokens, jobs, tally):
    context = multiprocessing.get_context("spawn")
    checked, over = context.Value("q"), context.Event()
    crowds = {}
    for first in range(min(plan.processes, plan.clients)):
        near, far = context.Pipe(duplex=False)
        numbers, addresses = range(first, plan.clients, plan.processes), daemon.ready["listen"]
        arguments = (plan, lap, numbers, addresses, tokens, checked, over, far)
        crowds[near] = context.Process(target=crowd.run, args=arguments, daemon=True)
        crowds[near].start()
        far.close()

    dice, began = random.Random(f"{plan.seed} {lap}"), time.monotonic()
    next_kill, moved, count = began, began, 0
    while not over.wait(0.05) and daemon.alive:
        now = time.monotonic()
        if checked.value != count:
            moved, count = now, checked.value
        stuck = now - moved > plan.hang_seconds
        if stuck:
            tally.faults.append(f"No job has succeeded for {plan.hang_seconds:g} s.")
        if stuck or count >= jobs or now - began > plan.seconds / plan.laps:
            break
        if count and now >= next_kill:
            kind, module = dice.choice([("workers", "worker"), ("compilers", "compiler")])
            if victims := daemon.children(module):
                gauges.kill(dice.choice(victims))
                tally.mishaps[f"{kind} killed"] += 1
            next_kill = now + dice.expovariate(1 / plan.kill_seconds)
    over.set()

    deadline = time.monotonic() + 2 * plan.hang_seconds
    for pipe, process in crowds.items():
        try:
            if not pipe.poll(max(0, deadline - time.monotonic())):
                raise EOFError
            tally.add(pipe.recv())
            process.join(10)
        except EOFError:
            tally.faults.append(f"A process of clients hung or died (status {process.exitcode}).")
        process.kill()
        process.join()
