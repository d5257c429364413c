"""Heat spreading through a plate: a stencil on two buffers that swap roles at each step."""

import numpy as np
from common import connect, load

HEIGHT, WIDTH, STEPS, RATE = 300, 500, 400, 0.2

plate = np.zeros((HEIGHT, WIDTH), np.float32)
plate[0, :] = plate[120:180, 100:160] = 100

with connect() as gpu:
    diffuse = load(gpu, "heat.cl")["diffuse"]
    now, later = gpu.to_device(plate), gpu.to_device(plate)
    steps = []
    for _ in range(STEPS):
        steps.append(diffuse.step(now, later, WIDTH, RATE, global_size=(WIDTH - 2, HEIGHT - 2)))
        now, later = later, now
    report = gpu.run(steps)
    result = now.read()

for _ in range(STEPS):
    around = plate[1:-1, :-2] + plate[1:-1, 2:] + plate[:-2, 1:-1] + plate[2:, 1:-1]
    plate[1:-1, 1:-1] += RATE * (around - 4 * plate[1:-1, 1:-1])
np.testing.assert_allclose(result, plate, atol=1e-3)
print(f"{STEPS} steps took {report.device_seconds:.2f} s. The result matches NumPy's.")
