"""SYCL C++: a Fourier transform, with a class for complex numbers."""

import numpy as np
from common import KERNELS, connect

import kernq

time = np.arange(2048) / 2048
signal = np.sign(np.sin(2 * np.pi * 440 * time)).astype(np.float32)
spectrum = np.empty(len(signal) // 2 + 1, np.complex64)

with connect() as gpu:
    transform = gpu.compile(KERNELS / "fourier.cpp")["transform"]
    as_structs = spectrum.view([("re", "f4"), ("im", "f4")])
    transform.run(signal, len(signal), kernq.Out(as_structs), global_size=len(spectrum))

np.testing.assert_allclose(spectrum, np.fft.rfft(signal), atol=0.05)
print(f"The loudest tone is {abs(spectrum).argmax()} Hz. The result matches NumPy's.")
