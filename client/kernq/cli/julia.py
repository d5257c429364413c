"""The demo's picture: a Julia set, on the device and again in NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

import kernq

WIDTH, HEIGHT = 1600, 896
_SAMPLES_A_LAUNCH = 128  # This keeps one work-group far below the watchdog.

_ROUNDS = 600
_C = np.array([-0.8, 0.156], np.float32)
_PIXEL = np.float32(1 / 512)
_STRIDES = (3242174889, 2447445414)  # Multiples of these spread evenly over a square.
_PHASES = (3.9, 3.3, 2.7)

# Orbits are chaotic, so each multiply-add is spelled out: every compiler must round alike.
_SOURCE = """
#ifdef __CUDACC__
#define __kernel extern "C" __global__
#define __global
#define get_global_id(d) \\
    (d ? blockIdx.y * blockDim.y + threadIdx.y : blockIdx.x * blockDim.x + threadIdx.x)
#endif

__kernel void julia(__global float *sums, unsigned first, unsigned stop) {
    int column = get_global_id(0), row = get_global_id(1);
    float red = 0, green = 0, blue = 0;
    for (unsigned sample = first; sample < stop; sample++) {
        float x = (column - WIDTH / 2 + (sample * STRIDE_X >> 20) / 4096.0f) * PIXEL;
        float y = (row - HEIGHT / 2 + (sample * STRIDE_Y >> 20) / 4096.0f) * PIXEL;
        float square = 0;
        int rounds = 0;
        for (; rounds < ROUNDS && square < 256; rounds++) {
            float next = fma(x, x, fma(-y, y, C_X));
            y = fma(x + x, y, C_Y);
            x = next;
            square = fma(x, x, y * y);
        }
        if (square >= 256) {
            float depth = sqrt(rounds + 4 - log2(log2(square)));
            float light = depth * depth / (depth * depth + 24);
            red += light * (0.6f + 0.55f * cos(0.45f * depth + PHASE_0));
            green += light * (0.6f + 0.55f * cos(0.45f * depth + PHASE_1));
            blue += light * (0.6f + 0.55f * cos(0.45f * depth + PHASE_2));
        }
    }
    __global float *sum = sums + 3 * (row * WIDTH + column);
    sum[0] += red, sum[1] += green, sum[2] += blue;
}
"""


class Julia:
    """It takes longer, and comes out smoother, with more samples in each pixel."""

    def __init__(self, gpu: kernq.Client, language: str) -> None:
        reals = {"C_X": _C[0], "C_Y": _C[1], "PIXEL": _PIXEL}
        reals |= {f"PHASE_{channel}": phase for channel, phase in enumerate(_PHASES)}
        defines: dict[str, object] = {name: f"{float(real)}f" for name, real in reals.items()}
        defines |= {"WIDTH": WIDTH, "HEIGHT": HEIGHT, "ROUNDS": _ROUNDS}
        defines |= {"STRIDE_X": f"{_STRIDES[0]}u", "STRIDE_Y": f"{_STRIDES[1]}u"}
        self._kernel = gpu.compile(_SOURCE, language=language, defines=defines)["julia"]
        self._gpu, self._sums = gpu, gpu.zeros((HEIGHT, WIDTH, 3), np.float32)
        self._samples = 1

    def samples_for(self, seconds: float) -> int:
        """Time ever larger trials, to see how many samples fill that long."""
        samples = 1
        while (took := self.render(samples).device_seconds) < min(seconds / 10, 0.2):
            samples *= 4
        return max(1, round(samples * seconds / took))

    def render(self, samples: int, progress: bool = False) -> kernq.Report:
        self._samples = samples
        self._sums.fill(0)
        steps = [
            self._kernel.step(
                self._sums,
                first,
                min(first + _SAMPLES_A_LAUNCH, samples),
                global_size=(WIDTH, HEIGHT),
            )
            for first in range(0, samples, _SAMPLES_A_LAUNCH)
        ]
        return self._gpu.run(steps, progress=progress)

    def picture(self) -> NDArray[np.float32]:
        return np.asarray(self._sums.read() / self._samples, np.float32)


def expected(column: int, row: int, samples: int) -> NDArray[np.float64]:
    """One pixel, by NumPy."""
    numbers = np.arange(samples, dtype=np.uint32)
    x, y = (
        (start + (numbers * np.uint32(stride) >> 20) / 4096).astype(np.float32) * _PIXEL
        for start, stride in zip((column - WIDTH // 2, row - HEIGHT // 2), _STRIDES, strict=True)
    )
    escapes = []
    for rounds in range(1, _ROUNDS + 1):
        x, y = _fma(x, x, _fma(-y, y, _C[0])), _fma(x + x, y, _C[1])
        square = _fma(x, x, y * y)
        out = square >= 256
        escapes.append(rounds + 4 - np.log2(np.log2(square[out], dtype=float)))
        x, y = x[~out], y[~out]
        if not len(x):
            break
    depth = np.sqrt(np.concatenate(escapes))[:, None]
    colours = depth**2 / (depth**2 + 24) * (0.6 + 0.55 * np.cos(0.45 * depth + _PHASES))
    mean: NDArray[np.float64] = colours.sum(axis=0) / samples
    return mean


def _fma(a: NDArray[np.float32], b: NDArray[np.float32], c: Any) -> NDArray[np.float32]:
    """A double holds the product exactly."""
    return np.asarray(a.astype(float) * b + c, np.float32)
