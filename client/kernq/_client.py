"""A connection to a daemon."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Self, TypeVar, cast

from numpy.typing import ArrayLike, DTypeLike

from kernq._arguments import Size
from kernq._buffer import Buffer, list_kept, open_kept, to_device, zeros
from kernq._job import Job, start_job, submit_job
from kernq._program import Program
from kernq._queue import Queue
from kernq._records import BufferInfo, Device, JobInfo, Report, Usage, from_message
from kernq._sources import Folder, Source, compile_request
from kernq._steps import Step
from kernq._sweep import sweep
from kernq.errors import invalid
from kernq.session.config import Pem, Target, find_target
from kernq.session.delivery import Delivery
from kernq.session.follower import JobFollower, SentBatch
from kernq.session.session import Session
from kernq.v1 import device_pb2, program_pb2, status_pb2
from kernq.v1.service_pb2 import ClientMessage
from kernq.wire.protocol import check_request_size

Request = TypeVar("Request")


def connect(
    address: str | None = None,
    *,
    token: str | None = None,
    device: str | None = None,
    shared_memory: bool = True,
    certificate: Pem | None = None,
    client_certificate: Pem | None = None,
) -> Client:
    """Connect to a daemon at `HOST:PORT` or `unix:PATH`, or by the name of a saved login.

    What is left out comes from KERNQ_ADDRESS, KERNQ_TOKEN, KERNQ_CERTIFICATE and
    KERNQ_CLIENT_CERTIFICATE, then from `kernq login`, and last the local socket is tried.
    `device` is an id ("cuda:1") or a back end ("cuda"). `shared_memory=False` keeps all data on
    gRPC, even on one host.
    """
    target = find_target(address, token, certificate, client_certificate)
    return Client(target, device, shared_memory)


class Client:
    """Made by `connect` or `local`. Any number of threads may use it at once."""

    def __init__(
        self,
        target: Target,
        device: str | None,
        shared_memory: bool,
        on_close: Callable[[], None] = lambda: None,
        before_compile: Callable[[str], None] = lambda language: None,
    ) -> None:
        self.address = target.address
        self._session = Session(target, str(device or ""), shared_memory, on_close)
        self._link, self._call = self._session.link, self._session.call
        self._before_compile = before_compile

    def compile(
        self,
        source: Source,
        *,
        language: str | None = None,
        defines: Mapping[str, object] | None = None,
        headers: Mapping[str, str] | None = None,
        include: Iterable[Folder] = (),
        options: Iterable[str] | None = None,
        instances: Iterable[str] = (),
        checked: bool = False,
    ) -> Program:
        """Compile text, bytes, a Python function, or a file with all that it includes.

        A file's extension gives its language. `instances` names forms of C++ templates to build
        at once, and `checked` checks every launch: only programs with global variables need them.
        """
        request = compile_request(source, language, defines, headers, options, include)
        request.checked = bool(checked)
        if isinstance(instances, str) or not isinstance(instances, Iterable):
            instances = [instances]
        request.instances.extend(_request(program_pb2.Instance, name=name) for name in instances)
        check_request_size(request.ByteSize(), "The source, with its headers,")
        self._before_compile(request.language)
        return Program(self._session, request)

    def zeros(self, shape: Size, dtype: DTypeLike) -> Buffer:
        return zeros(self._session, shape, dtype)

    def to_device(self, array: ArrayLike) -> Buffer:
        return to_device(self._session, array)

    def buffer(self, name: str) -> Buffer:
        """Open one of your kept buffers. If its latest changes were lost, a warning says so."""
        return open_kept(self._session, name)

    def buffers(self) -> list[BufferInfo]:
        """List your kept buffers, by name."""
        return list_kept(self._session)

    def run(
        self, steps: Iterable[Step], *, time_limit: float | None = None, progress: bool = False
    ) -> Report:
        """Run the steps in order, as one job. They are all checked before the first runs."""
        job = start_job(self._session, steps, time_limit, quiet=not progress)
        return job.result(progress=progress)

    def submit(
        self, steps: Iterable[Step], *, time_limit: float | None = None, detach: bool = False
    ) -> Job:
        """Like `run`, but return once the job is queued.

        An input may then be changed, unless it is tiled or will be written back.
        """
        return submit_job(self._session, steps, time_limit, detach)

    def map(
        self,
        jobs: Iterable[Step | Iterable[Step]],
        *,
        time_limit: float | None = None,
        progress: bool = False,
    ) -> Generator[Report, None, None]:
        """Run each step, or list of steps, as a job, and yield the reports in order.

        Jobs are taken from `jobs` while you iterate, a few ahead. A job's error is raised in its
        turn. That cancels the unfinished jobs, and so does closing the iterator. `time_limit` is
        for each job.
        """
        return sweep(self._session, jobs, time_limit, progress)

    def queue(self, *, time_limit: float | None = None) -> Queue:
        """Open a queue, whose commands run in order without a round trip for each.

        `time_limit` is in seconds of device time, for all of them together.
        """
        self._link.ensure_open()
        return Queue(self._session, time_limit)

    def job(self, id: str) -> Job:
        """Find one of your jobs, running or past. If detached, its report has its `arrays`."""
        delivery = Delivery(self._session.mover, detached=True)
        follower = JobFollower(self._link, id, SentBatch(None, delivery))
        watch = ClientMessage(watch=[_job_id(id)])
        known = self._link.follow(id, follower, watch, self._link.ensure_open())
        job = Job(cast(JobFollower, known), "job", self._session)
        job._await_first_event()
        return job

    def jobs(self, *, ended: int = 20, all_users: bool = False) -> list[JobInfo]:
        """List the unfinished jobs, and then the latest that have ended."""
        request = _request(status_pb2.ListJobsRequest, all_users=all_users, ended=ended)
        return [from_message(JobInfo, job) for job in self._call("ListJobs", request).jobs]

    def cancel(self, id: str) -> None:
        """Cancel one of your jobs, whoever submitted it. An admin may cancel anyone's."""
        self._call("CancelJob", status_pb2.CancelJobRequest(job_id=_job_id(id)))

    def delete_result(self, id: str) -> None:
        """Give up a detached job's arrays before they expire."""
        self._call("DeleteResult", status_pb2.DeleteResultRequest(job_id=_job_id(id)))

    def usage(self, *, days: int = 30, all_users: bool = False) -> list[Usage]:
        request = _request(status_pb2.GetUsageRequest, all_users=all_users, days=days)
        return [from_message(Usage, user) for user in self._call("GetUsage", request).users]

    def devices(self) -> list[Device]:
        """List the devices that this client may use, GPUs first."""
        devices = self._call("ListDevices", device_pb2.ListDevicesRequest()).devices
        usable = {device.id for device in self._link.welcome.devices}
        return [from_message(Device, device) for device in devices if device.id in usable]

    def close(self) -> None:
        """Free the buffers that are not kept, and cancel the jobs that are not detached."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        names = ", ".join(device.name for device in self._link.welcome.devices)
        return f"<Client of {self.address}: {'closed' if self._link.closed else names}>"


def _request(kind: Callable[..., Request], **fields: object) -> Request:
    try:
        return kind(**fields)
    except (TypeError, ValueError) as error:
        given = ", ".join(f"{name}={value!r}" for name, value in fields.items())
        raise invalid(f"{given} cannot be used: {error}.") from None


def _job_id(id: object) -> str:
    if not isinstance(id, str) or not id.isascii():
        raise invalid(f"{id!r} is no job's id. Give the text that is in job.id.")
    return id
