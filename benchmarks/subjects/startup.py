"""From starting a Python process to its first checked result, with every cache warm."""

import sys
from functools import partial

from benchmarks.harness.kernels import LANGUAGES, source
from benchmarks.harness.processes import seconds_to_first_line
from benchmarks.harness.timing import interleave
from kernqd import intel_runtime

_KERNEL = "KERNEL add(GLOBAL int *data, int amount) { data[get_global_id(0)] += amount; }"
_SCRIPT = """
import sys
import numpy as np
data = np.arange(1024, dtype=np.int32)
{}
assert (data == np.arange(1, 1025)).all()
print(flush=True)
input()
"""
_KERNQ = """
import kernq
program = kernq.connect(sys.argv[2]).compile(sys.argv[1], language=sys.argv[3])
program["add"].run(data, 1, global_size=1024)
"""
_DIRECT = """
from benchmarks.peers.direct import RUNTIMES
device = RUNTIMES[sys.argv[2]](sys.argv[1])
memory = device.put(data)
device.launcher("add", (1024,), (256,))(memory, 1)
data = device.get(memory, np.int32)
"""


def measure(bench):
    def new_process(body, *arguments):
        command = [sys.executable, "-c", _SCRIPT.format(body), source(bench.backend, _KERNEL)]
        return partial(seconds_to_first_line, [*command, *arguments])

    with bench.daemon() as daemon:
        intel_runtime.register_cpu_driver()
        contenders = {
            "kernq": new_process(_KERNQ, daemon.address, LANGUAGES[bench.backend]),
            "direct": new_process(_DIRECT, bench.backend),
            "floor": new_process("data += 1"),
        }
        times = interleave(contenders, bench.pick(sycl=9, cuda=3, quick=1), warm=1)
    ours = "A new process to its first result", "ms", times["kernq"]
    bench.record(*ours, f"a new process on {bench.runtime}", times["direct"], at_most=0.3)
    bench.record(*ours, "a new process that only imports NumPy", times["floor"])
