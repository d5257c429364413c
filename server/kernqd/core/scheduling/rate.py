"""Bounds how often something happens."""

from __future__ import annotations

import math


class TokenBucket:
    """It fills at the given rate, and holds one second's worth."""

    def __init__(self) -> None:
        self.tokens, self._then = math.inf, 0.0

    def take(self, rate: float, now: float) -> bool:
        self.tokens = min(max(rate, 1.0), self.tokens + (now - self._then) * rate)
        self._then = now
        if self.tokens < 1:
            return False
        self.tokens -= 1
        return True
