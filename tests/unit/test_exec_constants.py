"""The numbers that `kernq exec` knows, beside Khronos's headers, which Intel's runtime brings."""

import re
import sys
from pathlib import Path

import pytest

from kernq.exec import codes, constants

PREFIXES = {
    codes.Code: "",
    constants.Command: "COMMAND_",
    constants.PlatformInfo: "PLATFORM_",
    constants.DeviceInfo: "DEVICE_",
    constants.ContextInfo: "CONTEXT_",
    constants.QueueInfo: "QUEUE_",
    constants.MemInfo: "MEM_",
    constants.ProgramInfo: "PROGRAM_",
    constants.KernelInfo: "KERNEL_",
    constants.EventInfo: "EVENT_",
    constants.ProfilingInfo: "PROFILING_COMMAND_",
    constants.BufferCreateType: "BUFFER_CREATE_TYPE_",
}


@pytest.mark.parametrize("kind", PREFIXES, ids=lambda kind: kind.__name__)
def test_each_has_the_headers_value(kind):
    pytest.importorskip("dpctl")
    text = "".join(
        Path(sys.prefix, "include/CL", name).read_text() for name in ("cl.h", "cl_ext.h")
    )
    defined = dict(re.findall(r"#define CL_(\w+) +(-\d+|0x\w+)", text))
    defined["DEVICE_DRIVER_VERSION"] = defined["DRIVER_VERSION"]
    for member in kind:
        if not member.name.endswith("GLOBAL_VARIABLE_INTEL"):  # Its extension is in no header.
            assert member == int(defined[PREFIXES[kind] + member.name], 0), member.name
