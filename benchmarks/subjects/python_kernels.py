"""A Python kernel through kernq, beside numba-dpex itself in the toolchain's environment."""

import sys
from functools import partial

from benchmarks.harness.processes import script, seconds_to_first_line
from benchmarks.harness.timing import interleave
from kernqd import toolchains

_KERNEL = """
def logistic(item, x, out, rounds):
    i = item.get_id(0)
    value = x[i]
    for _ in range(rounds):
        value = np.float32(2.5) * value * (np.float32(1) - value)
    out[i] = value
"""
# It answers its first line after a small launch, and each later one after a large launch.
_SCRIPT = """
import sys, time
import numpy as np
{}
for number, _ in enumerate(sys.stdin):
    out, seconds = run(np.linspace(0.1, 0.9, 1 << 20 if number else 1024, dtype=np.float32), 500)
    assert np.allclose(out, 0.6, atol=1e-5)
    print(seconds, flush=True)
"""
_KERNQ = f"""
import kernq
source = {"import numpy as np" + _KERNEL!r}
client = kernq.connect(sys.argv[1])
kernel = client.compile(source, language="python")["logistic"]
def run(x, rounds):
    x, out = client.to_device(x), client.to_device(np.zeros_like(x))
    report = kernel.run(x, out, rounds, global_size=len(x))
    return out.read(), report.device_seconds
"""
_DPEX = f"""
import dpnp, numba_dpex
{_KERNEL}
kernel = numba_dpex.kernel(logistic)
def run(x, rounds):
    x, out = dpnp.asarray(x), dpnp.asarray(np.zeros_like(x))
    start = time.perf_counter()
    numba_dpex.call_kernel(kernel, numba_dpex.Range(len(x)), x, out, rounds)
    seconds = time.perf_counter() - start
    return dpnp.asnumpy(out), seconds
"""
_FIRST, _DEVICE = "A Python kernel's first result", "A Python kernel, device time"


def measure(bench):
    folder = toolchains.default_folder()
    root = toolchains.locate("python", folder)
    if bench.backend != "sycl" or not root:
        why = "it needs a SYCL device, and `kernqd toolchain install python`"
        bench.record(_FIRST, "ms", None, "numba-dpex", note=why)
        return
    variables = toolchains.environment(root) | {"OCL_ICD_FILENAMES": f"{root}/lib/libintelocl.so"}
    del variables["OCL_ICD_VENDORS"]
    theirs = [toolchains.interpreter(root), "-Wignore", "-c", _SCRIPT.format(_DPEX)], variables
    with bench.daemon(toolchain_dir=folder) as daemon:
        ours = [sys.executable, "-c", _SCRIPT.format(_KERNQ), daemon.address], None
        with script(*ours) as ask_ours, script(*theirs) as ask_theirs:
            contenders = {"ours": lambda: float(ask_ours()), "theirs": lambda: float(ask_theirs())}
            times = interleave(contenders, bench.pick(sycl=15, cuda=0, quick=2), warm=2)
        bench.record(_DEVICE, "ms", times["ours"], "numba-dpex", times["theirs"], at_most=1.05)
        contenders = {
            "ours": partial(seconds_to_first_line, *ours),
            "theirs": partial(seconds_to_first_line, *theirs),
        }
        times = interleave(contenders, bench.pick(sycl=7, cuda=0, quick=1))
        bench.record(_FIRST, "ms", times["ours"], "numba-dpex", times["theirs"], at_most=0.1)
