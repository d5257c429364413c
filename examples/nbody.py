"""Gravity between many bodies: an array of structs, and a struct passed by value."""

import numpy as np
from common import connect, load

COUNT, STEPS, DT, SOFTENING = 500, 20, 0.01, 0.01

# With align=True NumPy pads as C does. kernq checks each size against the compiled struct.
Body = np.dtype([("position", "f4", 3), ("velocity", "f4", 3), ("mass", "f4")], align=True)
World = np.dtype([("dt", "f4"), ("softening", "f4"), ("count", "i4")], align=True)

random = np.random.default_rng(0)
bodies = np.zeros(COUNT, Body)
bodies["position"] = random.normal(size=(COUNT, 3))
bodies["mass"] = random.uniform(0, 2 / COUNT, COUNT)
position, velocity = bodies["position"].astype(float), np.zeros((COUNT, 3))
world = np.void((DT, SOFTENING, COUNT), World)

with connect() as gpu:
    program = load(gpu, "nbody.cl")
    tick = [program[name].step(bodies, world, global_size=COUNT) for name in ("kick", "drift")]
    gpu.run(tick * STEPS)

for _ in range(STEPS):
    gaps = position - position[:, None]
    pulls = bodies["mass"] * ((gaps**2).sum(axis=2) + SOFTENING) ** -1.5
    velocity += DT * np.einsum("ij,ijk->ik", pulls, gaps)
    position += DT * velocity
np.testing.assert_allclose(bodies["position"], position, atol=1e-5)
np.testing.assert_allclose(bodies["velocity"], velocity, atol=1e-5)
print(f"{COUNT} bodies took {STEPS} steps. The result matches NumPy's.")
