"""Breadth-first search: the graph stays on the device, and the host reads one flag a round."""

import itertools

import numpy as np
from common import connect, load

import kernq

NODES, EDGES = 200_000, 600_000

sources, targets = np.random.default_rng(0).integers(NODES, size=(2, EDGES), dtype=np.int32)
sources.sort()
starts = np.searchsorted(sources, np.arange(NODES + 1)).astype(np.int32)
unseen = np.full(NODES, -1, np.int32)
unseen[sources[0]] = 0

with connect() as gpu:
    expand = load(gpu, "bfs.cl")["expand"]
    graph = gpu.to_device(starts), gpu.to_device(targets)
    depths, grew = gpu.to_device(unseen), np.zeros(1, np.int32)
    for depth in itertools.count():
        # An Out array starts as zeros, so this one call clears the flag, launches, and reads it.
        expand.run(*graph, depths, depth, kernq.Out(grew), global_size=NODES)
        if not grew[0]:
            break
    found = depths.read()

expected = unseen.copy()
for level in range(depth + 1):
    reached = targets[expected[sources] == level]
    expected[reached[expected[reached] < 0]] = level + 1
np.testing.assert_array_equal(found, expected)
print(f"{(found >= 0).sum():,} nodes lie within {depth} edges. The result matches NumPy's.")
