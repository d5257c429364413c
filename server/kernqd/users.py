"""Who is asking, and what they may use."""

from __future__ import annotations

from dataclasses import dataclass

from kernqd.settings import Settings


@dataclass(frozen=True, slots=True)
class Quotas:
    weight: float
    job_seconds: float
    device_memory: int | None
    max_queued_jobs: int


@dataclass(eq=False, slots=True)
class User:
    name: str
    quotas: Quotas
    unfinished_jobs: int = 0


def sole_user(settings: Settings) -> User:
    quotas = Quotas(1.0, settings.job_seconds, settings.device_memory, settings.max_queued_jobs)
    return User("owner", quotas)
