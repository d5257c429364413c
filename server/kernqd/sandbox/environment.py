"""A child's environment: what its runtimes need, and none of the daemon's secrets."""

from __future__ import annotations

import os
from importlib.util import find_spec
from pathlib import Path

from kernqd import toolchains

_INHERITED = (
    *("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME", "CONDA_PREFIX"),
    *("CUDA_", "NVIDIA_", "OCL_", "CL_CONFIG_", "ONEAPI_", "SYCL_", "UR_", "ZE_", "ZES_"),
)


def own_packages() -> list[Path]:
    """Return the folders of `kernq` and `kernqd`, without importing the client."""
    specs = map(find_spec, ("kernq", "kernqd"))
    return [Path(spec.origin).parent for spec in specs if spec and spec.origin]


def environment(scratch: Path) -> dict[str, str]:
    kept = {key: value for key, value in os.environ.items() if key.startswith(_INHERITED)}
    # Run from a checkout, the packages are found only through the daemon's own path.
    roots = [folder.parent for folder in own_packages()]
    roots = [root for root in roots if root.name not in ("site-packages", "dist-packages")]
    roots += [Path(entry) for entry in kept.get("PYTHONPATH", "").split(os.pathsep) if entry]
    return kept | {
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(str(root.absolute()) for root in roots)),
        "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local")),
        toolchains.VARIABLE: str(toolchains.default_folder().absolute()),
        "PYTHONUTF8": "1",
        "HOME": str(scratch),
        "TMPDIR": str(scratch),
        "OPENBLAS_NUM_THREADS": "1",
        "CUDA_CACHE_DISABLE": "1",
    }
