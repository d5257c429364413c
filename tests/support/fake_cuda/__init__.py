"""An imitation of NVIDIA's driver, so that the CUDA back end's host code runs without a GPU.

A daemon that has `environment()` is the real one in all else: it compiles with NVRTC, rewrites,
assembles, and starts sandboxed workers. But their calls to the driver end in `driver.py`, and in
place of the machine code they run the Python twins in `kernels.py`. Those know no virtual
addresses, so launches cannot be checked or tiled.
"""

import json
import os
from pathlib import Path

OVERRIDES = "CUDA_FAKE_ATTRIBUTES"  # Children inherit the variables that start with CUDA_.

UNITS = 4
BLOCKS_A_UNIT = 4
REFUSED = 0x0BADF00D  # A launch that has this as an int argument finds the GPU out of memory.
WAVE = UNITS * BLOCKS_A_UNIT
PAGE_BYTES = 1 << 16
TOTAL_BYTES = 16 << 30
FREE_BYTES = 64 << 20
"""Another process has the rest, so the driver can refuse what the daemon has admitted."""


def environment(**attributes):
    """Return a daemon's variables. The keywords change attributes of the device."""
    here = Path(__file__).parent
    root = here.parents[2]
    paths = [here / "site", root, root / "client", root / "server", os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
        OVERRIDES: json.dumps(attributes),
    }
