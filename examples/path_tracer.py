"""A path tracer: one long launch, which kernq cuts into slices. It saves spheres.png.

Its one argument is the number of rays for each pixel.
"""

import sys
from pathlib import Path

import numpy as np
from common import connect, load

import kernq
from kernq.cli.png import png

WIDTH, HEIGHT, BOUNCES = 800, 450, 6
SAMPLES = int(sys.argv[1]) if sys.argv[1:] else 64

SPHERES = np.array(
    [
        ((0, -100, 0), 100, (0.6, 0.6, 0.6), 0),
        ((0, 0.9, -0.6), 0.9, (0.9, 0.9, 0.9), 1),
        ((-1.7, 0.58, 0.2), 0.6, (0.8, 0.15, 0.1), 0),
        ((1.6, 0.58, 0.3), 0.6, (0.9, 0.65, 0.2), 0.9),
        ((-0.55, 0.29, 1.3), 0.3, (0.1, 0.3, 0.8), 0),
        ((0.55, 0.19, 1.6), 0.2, (0.1, 0.6, 0.3), 0.7),
    ],
    [("centre", "f4", 3), ("radius", "f4"), ("colour", "f4", 3), ("gloss", "f4")],
)


def unit(vector):
    return vector / np.linalg.norm(vector)


def uniforms(state):
    while True:
        state = ((state ^ state >> 15) * 0x2C1B3C6D + 0x9E3779B9) % 2**32
        yield (state >> 8) / 2**24


def light(x, y, sample):
    """Follow one of the kernel's rays, with the same random numbers."""
    random = uniforms(((y * WIDTH + x) * SAMPLES + sample) * 0x9E3779B9 % 2**32)
    way = unit([x + next(random) - WIDTH / 2, 0.36 * HEIGHT - y - next(random), -1.5 * HEIGHT])
    point, tint = np.array([0, 1.2, 5]), np.ones(3)
    for _ in range(BOUNCES):
        gaps = SPHERES["centre"] - point
        square = (gaps @ way) ** 2 - (gaps**2).sum(axis=1) + SPHERES["radius"] ** 2
        reach = gaps @ way - np.sqrt(square.clip(0))
        reach[(square < 0) | (reach <= 0.001)] = np.inf
        if reach.min() == np.inf:
            return tint * ([1, 0.9, 0.8] - way[1] * np.array([0.8, 0.5, -0.2]))
        hit, point = SPHERES[reach.argmin()], point + reach.min() * way
        normal = unit(point - hit["centre"])
        z, turn = 2 * next(random) - 1, np.exp(2j * np.pi * next(random))
        scattered = normal + np.array([turn.real, turn.imag, 0]) * np.sqrt(1 - z * z) + [0, 0, z]
        mirrored = way - 2 * (way @ normal) * normal
        way = unit(hit["gloss"] * mirrored + (1 - hit["gloss"]) * scattered)
        tint *= hit["colour"]
    return np.zeros(3)


image = np.empty((HEIGHT, WIDTH, 3), np.float32)
with connect() as gpu:
    trace = load(gpu, "path_tracer.cl", BOUNCES=BOUNCES)["trace"]
    report = trace.run(
        SPHERES, len(SPHERES), SAMPLES, kernq.Out(image), global_size=(WIDTH, HEIGHT), progress=True
    )
Path("spheres.png").write_bytes(png(np.sqrt(image)))

pixels = np.random.default_rng(0).integers((WIDTH, HEIGHT), size=(40, 2)).tolist()
errors = [
    abs(image[y, x] - np.mean([light(x, y, sample) for sample in range(SAMPLES)], axis=0)).max()
    for x, y in pixels
]
# Rounding can send a grazing ray the other way, so a few pixels may differ.
np.testing.assert_array_less(np.percentile(errors, 90), 0.005)
print(f"spheres.png took {report.slices} slices. A sample of the result matches NumPy's.")
