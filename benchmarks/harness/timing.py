"""Taking turns, and sizing work to the device."""

import time
from collections.abc import Callable, Mapping

_MOST_GROWTH = 30


def timed(call: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def interleave(
    contenders: Mapping[str, Callable[[], float]], rounds: int, burst: int = 1, warm: int = 0
) -> dict[str, list[float]]:
    """Take `burst` samples of each in turn. The order flips, so that drift favours nobody."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for name in [*contenders] * warm:
        contenders[name]()
    for turn in range(rounds):
        for name in [*contenders][:: -1 if turn % 2 else 1]:
            samples[name] += [contenders[name]() for _ in range(burst)]
    return samples


def calibrate(
    seconds_at: Callable[[int], float], unit: int, seconds: float, power: float = 1
) -> int:
    """Find a multiple of `unit` that takes `seconds` or a bit more. Time goes as size ** power."""
    size = unit
    seconds_at(size)  # This one builds the kernel.
    while (taken := seconds_at(size)) < seconds:
        growth = min(1.15 * seconds / taken, _MOST_GROWTH) ** (1 / power)
        size = max(round(size * growth / unit) * unit, size + unit)
    return size


def sleep_until(moment: float) -> None:
    """The monotonic clock is the same in every process, so they can agree on a moment."""
    time.sleep(max(moment - time.monotonic(), 0))
