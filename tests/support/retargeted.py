"""Benches that run SPIR-V after its translation to CUDA C++: on a GPU, or on the host."""

import ctypes
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

from kernqd.compiler import retarget
from kernqd.compiler.ir import spirv, spirv_to_cuda
from kernqd.worker.devices.interface import LocalMemory
from tests.support.slices import Bench

_CHECKS = "-fsanitize=signed-integer-overflow,shift-exponent,alignment"
_GCC = ("g++", "-std=c++17", "-w", "-Wno-psabi", "-fPIC", _CHECKS)


def ptx_of(translation, names, device):
    """Do as the daemon does on the way to an NVIDIA GPU."""
    kernels = tuple(each for each in retarget.adapt(translation).kernels if each.name in names)
    code = spirv.isolate(translation.code, [each.symbol for each in kernels])
    return replace(translation, code=retarget.to_ptx(code, kernels, device), kernels=kernels)


class GpuBench(Bench):
    def load(self, translation, names, sliceable=True):
        return super().load(ptx_of(translation, names, self.info), names, sliceable)


class HostBench:
    """Builds whole programs with g++, which reports undefined behaviour on standard error."""

    def __init__(self, folders):
        if not shutil.which("g++"):
            pytest.skip("needs g++")
        self._folders = folders
        self._libraries = {}
        self._shim = shutil.copy(Path(__file__).with_name("host_cuda.h"), folders.mktemp("shim"))
        subprocess.run([*_GCC, "-x", "c++-header", self._shim], check=True)  # precompiles it

    def upload(self, array):
        return _HostMemory(array)

    def load(self, translation, names, sliceable):
        assert not sliceable
        if translation.code not in self._libraries:
            self._libraries[translation.code] = self._build(translation)
        library, order = self._libraries[translation.code], [k.name for k in translation.kernels]
        return None, *(_HostKernel(library[f"launch{order.index(name)}"]) for name in names)

    def _build(self, translation):
        folder = self._folders.mktemp("host")
        for name, text in {**spirv_to_cuda.runtime(), "ptx.cuh": ""}.items():
            (folder / name).write_text(text)
        launchers = "".join(
            f'extern "C" int launch{at}(Dim* sizes, void** arguments) '
            f"{{ return launch(kernq::{spirv_to_cuda.entry_name(at)}, sizes, arguments); }}\n"
            for at in range(len(translation.kernels))
        )
        text = spirv_to_cuda.translate(translation.code, translation.kernels)
        (folder / "k.cpp").write_text(text + launchers)
        command = [*_GCC, "-include", self._shim, "-shared", "k.cpp", "-o", "k.so"]
        subprocess.run(command, cwd=folder, check=True)
        return ctypes.CDLL(folder / "k.so")


class _HostMemory:
    def __init__(self, array):
        room = np.empty(array.nbytes + 128, np.uint8)
        self._bytes = room[-room.ctypes.data % 128 :][: array.nbytes]
        self._bytes[:] = np.frombuffer(array.tobytes(), np.uint8)
        self.address = self._bytes.ctypes.data

    def read(self, offset, into):
        into[:] = self._bytes[offset:]


class _HostKernel:
    def __init__(self, launcher):
        self._launcher = launcher

    def bind(self, arguments, grid):
        values, local_end = [], 0
        for value in arguments:
            if isinstance(value, LocalMemory):
                values.append(local_end.to_bytes(8, "little"))
                local_end += value.size + -value.size % 128
            else:
                is_memory = isinstance(value, _HostMemory)
                values.append(value.address.to_bytes(8, "little") if is_memory else value)

        def wait():
            sizes = (ctypes.c_uint * 6)(*grid.groups, *grid.local_size)
            assert self._launcher(sizes, (ctypes.c_char_p * len(values))(*values)), "deadlock"
            return np.empty(0)

        return SimpleNamespace(start=lambda *whole: SimpleNamespace(wait=wait))
