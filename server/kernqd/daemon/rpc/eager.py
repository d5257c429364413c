"""Starts a coroutine at once, as the eager tasks of Python 3.12 do."""

from __future__ import annotations

import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from functools import partial
from typing import Any


def begin(coroutine: Coroutine[Any, Any, None]) -> Awaitable[None] | None:
    """Run it until it first waits. If it does, return the rest, which a task must then await."""
    steps = coroutine.__await__()
    for waited in steps:
        return _rest(waited, steps)
    return None


@types.coroutine
def _rest(waited: object, steps: Generator[Any, None, None]) -> Generator[Any, None, None]:
    while True:
        try:
            yield waited
            resume: Callable[[], object] = steps.__next__
        except BaseException as error:
            resume = partial(steps.throw, error)
        try:
            waited = resume()
        except StopIteration:
            return
