"""The entry point, which works even where only the client's needs are installed."""

from __future__ import annotations

import os
import sys


def main() -> None:
    # The daemon never forks without an exec, and gRPC's own chatter is not in the log's format.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        from kernqd.cli import run
    except ModuleNotFoundError as error:
        sys.exit(
            f"The daemon needs {error.name}, which is not installed. Install a back end: "
            "pip install 'kernq[cuda]' for NVIDIA GPUs, or 'kernq[sycl]' for Intel GPUs and CPUs."
        )
    sys.exit(run(sys.argv[1:]))


if __name__ == "__main__":
    main()
