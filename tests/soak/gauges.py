"""What the daemon holds while nobody is using it."""

import contextlib
import os
import subprocess
import time
import urllib.request
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

MIB = 1 << 20

# How far each may rise above its level after warm-up. Allocators keep some of what is freed.
SLACK = {"memory_mib": 24, "shared_mib": 0, "descriptors": 2, "threads": 8, "scratch_folders": 0}
DEVICE_SLACK_MIB = 32

_HELD = ("held_bytes", "unfinished_jobs", "device_memory_bytes", "result_bytes")
_SETTLE_SECONDS = 40


def device_mib(backend):
    """All that is in use on the host's NVIDIA cards, so nothing else may be using them."""
    if backend != "cuda":
        return 0
    command = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(command, text=True, timeout=60).split()))


def settled(condition, for_seconds=0.0):
    """Return whether it comes true, and stays so for a while."""
    deadline, since = time.monotonic() + _SETTLE_SECONDS, None
    while (now := time.monotonic()) < deadline:
        since = (since or now) if condition() else None
        if since and now - since >= for_seconds:
            return True
        time.sleep(0.1)
    return False


def kill(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        process.kill()


def rest(daemon, backend, faults):
    """Let the daemon give up what it keeps for a time, and measure what is left."""
    # Workers must stay until this is known: a worker's end gives back all its user's memory.
    if not settled(lambda: not _held(daemon, _HELD[:-1])):
        faults.append(f"Quotas did not return to zero: {_held(daemon, _HELD[:-1])}")
    usual = {name: daemon.settings[name] for name in ("idle_seconds", "result_seconds")}
    daemon.reload(**dict.fromkeys(usual, 0.01))
    for compiler in daemon.children("compiling"):
        kill(compiler)
    if not settled(lambda: len(daemon.children("workers")) <= 1 and not _held(daemon, _HELD), 1):
        workers = len(daemon.children("workers"))
        faults.append(f"{workers} workers are left, and {_held(daemon, _HELD)}")
    with daemon.connect() as admin:
        for user in admin.usage(all_users=True):
            if user.unfinished_jobs or user.device_memory or user.result_bytes:
                faults.append(f"A user still holds something: {user}")
    daemon.reload(**usual)
    return _measure(daemon) | {"device_mib": device_mib(backend)}


def _held(daemon, names):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{daemon.ready['metrics']}/metrics", timeout=30) as page:
        families = text_string_to_metric_families(page.read().decode())
    return {
        f"{sample.name} of {sample.labels['user']}": sample.value
        for family in families
        for sample in family.samples
        if sample.name.removeprefix("kernq_") in names and sample.value
    }


def _measure(daemon):
    """Children come and go, so their share is left out: a spare may or may not stand ready."""
    process, folder = psutil.Process(daemon.pid), Path("/proc", str(daemon.pid))
    shared = {}
    for descriptor in (folder / "fd").iterdir():
        with contextlib.suppress(OSError):
            if os.fspath(descriptor.readlink()).startswith(("/memfd:", "/dev/shm/")):
                shared[descriptor.stat().st_ino] = descriptor.stat().st_size
    for line in (folder / "maps").read_text().splitlines():
        span, _, _, _, inode, *name = line.split()
        if name and name[0].startswith(("/memfd:", "/dev/shm/")):
            low, high = (int(end, 16) for end in span.split("-"))
            shared.setdefault(int(inode), high - low)
    return {
        "memory_mib": round(process.memory_info().rss / MIB, 1),
        "shared_mib": round(sum(shared.values()) / MIB, 1),
        "descriptors": process.num_fds(),
        "threads": process.num_threads(),
        "scratch_folders": len(list((daemon.folder / "tmp").iterdir())),
        "children": len(process.children()),
    }
