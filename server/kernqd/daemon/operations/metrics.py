"""Prometheus metrics. Nothing is counted for them unless `metrics_listen` is set."""

from __future__ import annotations

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    start_http_server,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from kernq.errors import Error
from kernqd.daemon import logs
from kernqd.daemon.compiling.compiler import Compiler
from kernqd.daemon.jobs.job import Job
from kernqd.daemon.jobs.registry import Jobs
from kernqd.daemon.users import Users
from kernqd.daemon.workers.device import SharedDevice
from kernqd.protocol.work import SLICE_BOUNDS
from kernqd.settings import SettingsError

_WAIT_BOUNDS = (0.001, 0.005, 0.025, 0.1, 0.5, 2, 10, 60, 600)


class Metrics(Collector):
    def __init__(
        self,
        address: str,
        users: Users,
        devices: Sequence[SharedDevice],
        compiler: Compiler,
        jobs: Jobs,
    ) -> None:
        self._users, self._devices, self._compiler, self._jobs = users, devices, compiler, jobs
        self._loop = asyncio.get_running_loop()
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._ended = Counter(
            "kernq_jobs",
            "Jobs that have ended, as ok or by reason.",
            ["user", "result"],
            registry=registry,
        )
        self._waits = Histogram(
            "kernq_queue_wait_seconds",
            "From a job's acceptance to its first slice.",
            ["device"],
            buckets=_WAIT_BOUNDS,
            registry=registry,
        )
        self._seconds: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._slices = {device.info.id: [0] * len(SLICE_BOUNDS) for device in devices}
        self._slice_seconds: defaultdict[str, float] = defaultdict(float)
        registry.register(self)
        host, _, port = address.rpartition(":")
        try:
            self._server, _ = start_http_server(
                int(port), host.strip("[]") or "127.0.0.1", registry
            )
        except (OSError, ValueError, OverflowError) as error:
            raise SettingsError(
                f"The setting metrics_listen cannot be {address!r}: {error}."
            ) from None
        self.address = f"{host}:{self._server.server_port}"
        jobs.on_end.append(self._count)

    async def close(self) -> None:
        await asyncio.to_thread(self._server.shutdown)
        self._server.server_close()

    def describe(self) -> Iterable[Metric]:
        return ()

    def collect(self) -> Iterable[Metric]:
        """This runs on the HTTP server's thread, and the figures belong to the loop."""
        return asyncio.run_coroutine_threadsafe(self._snapshot(), self._loop).result(timeout=10)

    def _count(self, job: Job) -> None:
        outcome = job.outcome
        self._ended.labels(
            job.user.name, outcome.reason if isinstance(outcome, Error) else "ok"
        ).inc()
        if job.meter.began:
            self._seconds[job.user.name, job.device] += job.device_seconds
            self._slice_seconds[job.device] += job.meter.device_seconds
            for bound, count in enumerate(job.meter.slices):
                self._slices[job.device][bound] += count
        if outcome and not isinstance(outcome, Error):
            self._waits.labels(job.device).observe(outcome.report.queue_seconds)

    async def _snapshot(self) -> list[Metric]:
        families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}

        def add(name: str, help: str, value: float, **labels: str) -> None:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = families.setdefault(name, kind(f"kernq_{name}", help, labels=list(labels)))
            family.add_metric(list(labels.values()), value)

        seconds = self._seconds.copy()
        for job in self._jobs.unfinished.values():
            seconds[job.user.name, job.device] += job.device_seconds
        for (name, id), value in seconds.items():
            add("device_seconds_total", "Device time charged.", value, user=name, device=id)
        for user in self._users.present():
            add("unfinished_jobs", "Jobs that wait or run.", user.unfinished_jobs, user=user.name)
            add("held_bytes", "The daemon's memory that is held.", user.held_bytes, user=user.name)
            add(
                "result_bytes",
                "Detached jobs' arrays and printed text.",
                self._jobs.stores.space.used(user.key),
                user=user.name,
            )
            add("swapped_bytes", "Buffers in host memory.", user.swapped.total(), user=user.name)
            for device in self._devices:
                held = device.ledger.held[user.key]
                add(
                    "device_memory_bytes",
                    "Memory held.",
                    held,
                    user=user.name,
                    device=device.info.id,
                )
        for (stage, result), count in self._compiler.lookups.items():
            add(
                "cache_lookups_total",
                "Looks into the cache on disk.",
                count,
                stage=stage,
                result=result,
            )
        add("history_failing", "1 if the history cannot be written.", self._jobs.history.failing)
        add("log_lines_dropped_total", "Lines that nobody took.", logs.standard_error.dropped)
        slices = HistogramMetricFamily("kernq_slice_seconds", "Slice lengths.", labels=["device"])
        for device in self._devices:
            id, supply = device.info.id, device.supply
            add("device_healthy", "1 if workers can start.", not supply.trouble, device=id)
            add("device_capacity_bytes", "Memory to share.", device.ledger.capacity, device=id)
            add("worker_deaths_total", "Workers that crashed or hung.", supply.deaths, device=id)
            counts = itertools.accumulate(self._slices[id])
            buckets = list(zip(map(floatToGoString, SLICE_BOUNDS), counts, strict=True))
            slices.add_metric([id], buckets, self._slice_seconds[id])
        return [*families.values(), slices]
