"""Confines this process, and only then imports and runs the child's module."""

from __future__ import annotations

import runpy
import sys

from msgspec import json

from kernqd.sandbox.confinement import Confinement
from kernqd.sandbox.entry import enter


def main() -> None:
    confinement, cgroup, module = sys.argv[1:4]
    del sys.argv[1:4]
    try:
        enter(json.decode(confinement, type=Confinement), cgroup)
    except OSError as error:
        sys.exit(f"The sandbox cannot be entered: {error}")
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
