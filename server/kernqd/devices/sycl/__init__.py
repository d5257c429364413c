"""The SYCL back end, through dpctl: Intel GPUs and x86-64 CPUs. See `devices.interface.Backend`."""

from kernqd.devices.sycl.building import assemble
from kernqd.devices.sycl.device import open_device
from kernqd.devices.sycl.discovery import discover

__all__ = ["assemble", "discover", "open_device"]
