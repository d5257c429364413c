"""Runs a small kernel on a device, by the same way that a user's job takes."""

from __future__ import annotations

import asyncio
import struct

from kernq.errors import Error, Reason
from kernqd.core.planning.request import Array, LaunchRequest, Layout, Region, Request, Script
from kernqd.daemon.compiling.compiler import Compiler
from kernqd.daemon.jobs.batch import Batch, Numbering
from kernqd.daemon.jobs.holdings import Holdings
from kernqd.daemon.jobs.job import Job
from kernqd.daemon.jobs.programs import Program
from kernqd.daemon.jobs.runner import Runner
from kernqd.daemon.jobs.script import CheckedScript
from kernqd.daemon.jobs.script_cache import Prepared
from kernqd.daemon.users import DAEMON, User
from kernqd.daemon.workers.device import SharedDevice
from kernqd.protocol.hardware import Form
from kernqd.protocol.source import Source
from kernqd.settings import Quotas, Settings

_SOURCES = {
    Form.SPIRV: Source(
        "opencl", b"kernel void test(global int *out) { out[get_global_id(0)] = get_global_id(0); }"
    ),
    Form.PTX: Source(
        "cuda",
        b"__global__ void test(int *out) { int i = blockIdx.x * 8 + threadIdx.x; out[i] = i; }",
    ),
}
_ITEMS = 64


async def self_test(device: SharedDevice, compiler: Compiler, settings: Settings) -> None:
    """Raise `UNAVAILABLE` unless the result is right. The worker then serves as the spare."""
    user = User(DAEMON, "kernqd", Quotas())
    holdings = Holdings(user, [device])
    layout = Layout("i", 4, (_ITEMS,))
    launch = LaunchRequest("test", "test", (Region(0, layout),), (_ITEMS,), (8,))
    script = Script((launch,), (Array(layout, False, True, True),), ())
    job = Job("test", user, lambda job: ended.set() if job.ended else None)
    ended = asyncio.Event()
    try:
        source = _SOURCES[device.info.form]
        holdings.programs["test"] = await Program.compile(compiler, user, source, [device])
        checked = CheckedScript(script, holdings)
        await checked.check()
        batch = Batch(Prepared(checked), Request([0]), None, Numbering(0, 1))
        Runner(job, holdings, batch, None, settings).submit(batch, last=True)
        await ended.wait()
        if isinstance(job.outcome, Error):
            raise job.outcome
        if not job.outcome or job.outcome.arrays != {0: struct.pack(f"<{_ITEMS}i", *range(_ITEMS))}:
            raise Error(Reason.KERNEL_FAULT, "The result was wrong.")
    except Error as error:
        message = f"{device.info.name} could not run a test kernel.\n{error}"
        raise Error(Reason.UNAVAILABLE, message) from None
    finally:
        holdings.drop_all()
        device.hand_back(user)
