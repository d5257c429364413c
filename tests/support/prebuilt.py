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
from tests.support.nvrtc import H100

FOLDER = Path(__file__).parents[2] / ".prebuilt"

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
