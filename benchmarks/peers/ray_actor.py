"""A Ray actor that keeps a PyOpenCL context, a kernel and a buffer warm."""

import os
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import ray

from benchmarks.harness.kernels import GROUP, SMALL, source
from kernqd import intel_runtime

_QUIET = {"namespace": "benchmarks", "log_to_driver": False, "logging_level": "ERROR"}


class Adder:
    def __init__(self):
        os.environ["OCL_ICD_VENDORS"] = str(intel_runtime.library("libintelocl.so"))
        import pyopencl as cl

        context = cl.create_some_context(interactive=False)
        self._cl, self._queue = cl, cl.CommandQueue(context)
        self._buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE, 4 * SMALL)
        self._kernel = cl.Program(context, source("sycl")).build().add
        self._kernel.set_scalar_arg_dtypes([None, np.int32])

    def add(self, data):
        out = np.empty_like(data)
        sent = self._cl.enqueue_copy(self._queue, self._buffer, data, is_blocking=False)
        self._kernel(self._queue, (SMALL,), (GROUP,), self._buffer, 1, wait_for=[sent])
        self._cl.enqueue_copy(self._queue, out, self._buffer)
        return out


@contextmanager
def cluster(folder):
    """Start Ray and the actor, and give the address. `folder` must be this process's HOME."""
    # Without this file Ray asks the clouds' metadata servers where it is, even with statistics off.
    Path(folder, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    context = ray.init(
        "local", include_dashboard=False, object_store_memory=200 << 20, _temp_dir=folder, **_QUIET
    )
    try:
        actor = ray.remote(Adder).options(name="adder").remote()
        ray.get(actor.add.remote(np.zeros(SMALL, np.int32)))
        yield context.address_info["gcs_address"]
    finally:
        ray.shutdown()


def submitter(address):
    """Return a function that starts a job, and gives a function that waits for its result."""
    if not ray.is_initialized():
        ray.init(address, **_QUIET)
    actor = ray.get_actor("adder")

    def submit(data):
        reference = actor.add.remote(data)
        return lambda: ray.get(reference)

    return submit
