"""Carries what needs Intel's compilers to a GPU machine that has none, in the folder .prebuilt.

Run the tests with PREBUILD=1 where the compilers are, copy the folder, and run them by the GPU.
"""

import hashlib
import os
from pathlib import Path

import msgspec
import pytest

from kernq.errors import Error
from kernqd.compiling.languages import language_named
from kernqd.compiling.source import Source, Translation
from kernqd.hardware import DeviceInfo
from kernqd.ir import Form

FOLDER = Path(__file__).parents[2] / ".prebuilt"

H100 = DeviceInfo(
    backend="cuda",
    index=0,
    name="NVIDIA H100",
    is_gpu=True,
    form=Form.PTX,
    architecture="sm_90",
    driver="CUDA 13.0",
    memory=80 << 30,
    max_allocation=80 << 30,
    compute_units=132,
    max_group=1024,
    max_local_size=(1024, 1024, 64),
    local_memory=232448,
    max_groups=(2**31 - 1, 65535, 65535),
    max_piece=(2**31 - 1, 65535, 65535),
    max_piece_items=1 << 62,
    fp64=True,
    fp16=True,
)

_made_in_this_run = set()


def only_when_prebuilding():
    if not os.environ.get("PREBUILD"):
        pytest.skip("slow to compile: set PREBUILD=1")


def prebuilt(key, kind, check, make):
    """Return `make()` and store it. If `check()` raises `Error`, return what was stored."""
    path = FOLDER / hashlib.sha256(msgspec.msgpack.encode(key)).hexdigest()[:32]
    if path not in _made_in_this_run:
        try:
            check()
        except Error as error:
            if not path.exists():
                pytest.skip(f"not in {FOLDER.name}, and it cannot be made here: {error.message}")
        else:
            FOLDER.mkdir(exist_ok=True)
            made = make()
            path.write_bytes(msgspec.msgpack.encode(made))
            _made_in_this_run.add(path)
            return made
    return msgspec.msgpack.decode(path.read_bytes(), type=kind)


def spirv_of(language, text, **extras):
    """Compile for an NVIDIA GPU, as far as SPIR-V. The extras are those of a `Source`."""
    source, front_end = Source(language, text.encode(), **extras), language_named(language)
    return prebuilt(
        source,
        Translation,
        lambda: front_end.version(H100),
        lambda: front_end.translate(source, H100),
    )
