"""One checked job on whichever daemon `connect` finds."""

import numpy as np

import kernq

SOURCE = "kernel void twice(global int *data) { data[get_global_id(0)] *= 2; }"

data = np.arange(1 << 20, dtype=np.int32)
with kernq.connect() as gpu:
    print(gpu.compile(SOURCE, language="opencl")["twice"].run(data, global_size=len(data)))
assert (data == 2 * np.arange(len(data))).all()
