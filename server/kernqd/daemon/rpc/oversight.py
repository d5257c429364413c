"""The calls that list, count and cancel jobs."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import asdict

from kernq.errors import Error, Reason
from kernq.v1 import status_pb2
from kernqd.daemon.jobs.registry import Jobs
from kernqd.daemon.rpc import encode
from kernqd.daemon.rpc.gate import Gate
from kernqd.daemon.rpc.status import Context
from kernqd.daemon.state.database import DAY, UsageRecord
from kernqd.daemon.users import User
from kernqd.daemon.workers.device import SharedDevice

_MAX_LISTED = 10_000


class Oversight:
    def __init__(self, gate: Gate, devices: Sequence[SharedDevice], jobs: Jobs) -> None:
        self._gate, self._devices, self._jobs = gate, devices, jobs

    async def ListJobs(
        self, request: status_pb2.ListJobsRequest, context: Context
    ) -> status_pb2.ListJobsResponse:
        response = status_pb2.ListJobsResponse()
        async with self._gate.call(context) as user:
            whose = _whose(user, request.all_users)
            records = await self._jobs.listing(whose, min(request.ended, _MAX_LISTED))
            response.jobs.extend(map(encode.job_info, records))
        return response

    async def GetUsage(
        self, request: status_pb2.GetUsageRequest, context: Context
    ) -> status_pb2.GetUsageResponse:
        response = status_pb2.GetUsageResponse()
        async with self._gate.call(context) as user:
            whose = _whose(user, request.all_users)
            since = time.time() - (request.days - 1) * DAY if request.days else 0
            running = self._jobs.unrecorded_seconds()  # first, so that no job is counted twice
            past = {u.user_key: u for u in await self._jobs.history.ask(lambda db: db.usage(since))}
            known = self._gate.users.known
            for key in [whose.key] if whose else sorted(known.keys() | past.keys()):
                usage = self._usage(past.get(key, UsageRecord(key, "")), known.get(key))
                usage.device_seconds += running.get(key, 0)
                response.users.append(usage)
        return response

    async def CancelJob(
        self, request: status_pb2.CancelJobRequest, context: Context
    ) -> status_pb2.CancelJobResponse:
        async with self._gate.call(context) as user:
            await self._jobs.cancel(user, request.job_id)
        return status_pb2.CancelJobResponse()

    async def DeleteResult(
        self, request: status_pb2.DeleteResultRequest, context: Context
    ) -> status_pb2.DeleteResultResponse:
        async with self._gate.call(context) as user:
            await self._jobs.delete_result(user, request.job_id)
        return status_pb2.DeleteResultResponse()

    def _usage(self, past: UsageRecord, user: User | None) -> status_pb2.Usage:
        usage = status_pb2.Usage(
            user=user.name if user else past.user,
            jobs=past.jobs,
            failed_jobs=past.failed_jobs,
            device_seconds=past.device_seconds,
            device_memory=sum(device.ledger.held[past.user_key] for device in self._devices),
            swap_memory=sum(device.ledger.on_host[past.user_key] for device in self._devices),
            result_bytes=self._jobs.stores.space.used(past.user_key),
        )
        if user:
            usage.admin, usage.unfinished_jobs = user.admin, user.unfinished_jobs
            usage.quotas.update({k: v for k, v in asdict(user.quotas).items() if v is not None})
        return usage


def _whose(user: User, all_users: bool) -> User | None:
    if all_users and not user.admin:
        raise Error(Reason.UNAUTHENTICATED, "Only an admin may see other users' jobs and usage.")
    return None if all_users else user
