"""Run with the released client: leaves jobs of each kind on a daemon, and prints their ids."""

import contextlib
import json
import sys

import numpy as np

import kernq
from tests.support import portable

SAY = r"""KERNEL say(GLOBAL int *data) { printf("%d\n", data[0]); }"""

with kernq.connect(sys.argv[1], token=sys.argv[2]) as gpu:
    add, data = portable.compile(gpu)["add"], np.arange(1000, dtype=np.int32)
    steps = [
        add.step(data, 5, global_size=1000),
        portable.compile(gpu, SAY)["say"].step(data, global_size=1),
    ]
    jobs = {
        "finished": gpu.submit(steps, detach=True),
        "failed": add.submit(data.copy(), 1, global_size=1001, checked=True, detach=True),
    }
    for job in jobs.values():
        with contextlib.suppress(kernq.Error):
            job.result()
    jobs["interrupted"] = portable.long_job(gpu, detach=True)
    print(json.dumps({state: job.id for state, job in jobs.items()}))
