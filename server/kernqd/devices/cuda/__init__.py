"""NVIDIA GPUs, through the CUDA driver. This imports even where NVIDIA's packages are missing."""

from __future__ import annotations

from kernq.errors import Error, Reason
from kernqd.devices.interface import Device
from kernqd.hardware import DeviceInfo


def discover() -> list[DeviceInfo]:
    try:
        from kernqd.devices.cuda import device
    except ImportError as error:
        message = f"NVIDIA's Python packages are missing ({error}). Install kernq[cuda]."
        raise Error(Reason.UNAVAILABLE, message) from error
    return device.discover()


def assemble(device: DeviceInfo, code: bytes, original: bytes) -> bytes:
    from kernqd.devices.cuda import assembler

    return assembler.assemble(device, code, original)


def open_device(device: DeviceInfo) -> Device:
    from kernqd.devices.cuda.device import CudaDevice

    return CudaDevice(device)
