"""What the examples share."""

from pathlib import Path

import kernq

KERNELS = Path(__file__).with_name("kernels")


def connect() -> kernq.Client:
    """Use the running daemon if there is one, and else a private one."""
    try:
        return kernq.connect()
    except kernq.Error as error:
        if error.reason != "UNAVAILABLE":
            raise
        print(f"{error.message.splitlines()[0]} Starting a private one.")
    return kernq.local()


def load(gpu: kernq.Client, name: str, **defines: object) -> kernq.Program:
    """Compile a file of OpenCL C. With portable.h it is CUDA C++ too, for a GPU that takes that."""
    language = "cuda" if "cuda" in gpu.devices()[0].languages else "opencl"
    return gpu.compile(KERNELS / name, language=language, defines=defines)
