import random

import numpy as np
import pytest

from kernqd.core.scheduling.forecast import Forecast


def readings(limit, fraction_at, seed=0):
    """Each time until the job ends or is stopped, with what was foreseen then."""
    forecast, seconds, rng = Forecast(limit), 0.0, random.Random(seed)
    while (seconds := seconds + rng.uniform(0.05, 0.15)) < limit and fraction_at(seconds) < 1:
        yield seconds, forecast.overrun(seconds, fraction_at(seconds))


@pytest.mark.parametrize("seed", range(40))
def test_a_steady_job_is_warned_early_and_only_if_it_overruns(seed):
    rng = random.Random(seed)
    limit, share = 10 ** rng.uniform(0.5, 3), rng.choice([0.3, 0.9, 0.99, 1.2, 3, 1000])
    warned = [r for r in readings(limit, lambda t: t / (share * limit), seed) if r[1]]
    if share < 1:
        assert not warned
    else:
        assert warned[0][0] < min(2, limit / 10) + 0.15
        np.testing.assert_allclose([needed for _, needed in warned], share * limit)


def test_a_narrow_miss_is_told_before_the_end():
    assert next(t for t, needed in readings(100, lambda t: t / 103) if needed) < 80


def test_a_slow_start_is_not_held_against_a_job():
    assert not any(needed for _, needed in readings(60, lambda t: max(t - 0.5, t / 100) / 55))


def test_the_forecast_is_withdrawn_when_the_job_speeds_up():
    seen = dict(readings(100, lambda t: max(t / 1000, (t - 10) / 70)))
    assert any(needed for t, needed in seen.items() if t < 10)
    assert not any(needed for t, needed in seen.items() if t > 45)
