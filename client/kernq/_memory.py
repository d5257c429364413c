"""Memory on the device, as steps refer to it."""

from __future__ import annotations

import functools
import math
import time
import weakref
from typing import Any, NoReturn, cast

import numpy as np

from kernq.errors import Error, Reason, invalid
from kernq.session.follower import warn_of_doubt
from kernq.session.host import describe, described_dtype, description_of
from kernq.session.pipeline import Resource
from kernq.session.session import Session, new_id
from kernq.v1 import job_pb2
from kernq.v1.buffer_pb2 import (
    CreateBufferRequest,
    FreeBufferRequest,
    KeepBufferRequest,
    KeptBuffer,
    OpenBufferRequest,
)


class Allocation:
    """What a buffer and its views share. It is freed when the last of them is dropped."""

    def __init__(
        self, session: Session, shape: tuple[int, ...], dtype: np.dtype[Any], resource: Resource
    ) -> None:
        self.session, self.client_id, self.id = session, session.link.ensure_open(), new_id()
        self.shape, self.dtype, self.resource = shape, dtype, resource
        self.dropper = weakref.finalize(self, session.link.discard, "drop_buffers", self.id)
        self.dropper.atexit = False
        self.device, self.address = "", 0  # The address is known only if it was asked for.
        self.kept: KeptBuffer | None = None

    @classmethod
    def create(
        cls,
        session: Session,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        request: CreateBufferRequest | None = None,
        resource: Resource | None = None,
    ) -> Allocation:
        """A program's variable comes with a `request` that names it, and the program's resource."""
        made = cls(session, shape, dtype, resource or Resource())
        create = request or CreateBufferRequest()
        create.client_id, create.buffer_id = made.client_id, made.id
        create.drop_buffers.extend(session.link.dropped_buffers())
        describe(create.layout, dtype, shape)
        created = session.call("CreateBuffer", create, made.client_id)
        made.device, made.address = created.device, created.address
        return made

    @classmethod
    def open(cls, session: Session, name: str) -> Allocation:
        """Return the one allocation that stands for a kept buffer in this session."""
        if (known := session.kept.get(name)) and known.dropper.alive:
            try:
                known._open(name, known.kept.key)
                return cast(Allocation, known)
            except Error as error:
                if error.details.get("missing") != "buffer":
                    raise
        opened = cls(session, (), np.dtype(np.uint8), Resource())
        opened.shape, opened.dtype = shape_and_type(opened._open(name))
        session.kept[name] = opened
        return opened

    def keep(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.check(self.session)
        self.resource.settle()
        request = KeepBufferRequest(
            client_id=self.client_id,
            buffer_id=self.id,
            name=name,
            description=description_of(dtype),
        )
        describe(request.layout, dtype, shape)
        self.kept = self.session.call("KeepBuffer", request, self.client_id)
        self.session.kept[name] = self

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def check(self, session: Session) -> None:
        if session is not self.session:
            raise Error(Reason.NOT_FOUND, "The buffer belongs to another client.")
        if not self.dropper.alive:
            raise Error(Reason.NOT_FOUND, "The buffer has been freed.")
        if session.link.ensure_open() == self.client_id:
            return
        if not self.kept:
            raise Error(
                Reason.BUFFER_LOST,
                "The buffer was lost with the connection to the daemon. Send the data again.",
            )
        self._open(self.kept.name, self.kept.key)

    def __reduce__(self) -> NoReturn:
        raise invalid(
            "A Buffer cannot be pickled or deep-copied: it is device memory of one client.\n"
            "Send buffer.read(), and call to_device on that in the other process. For a copy on "
            "the device, call buffer.copy()."
        )

    def free(self) -> None:
        self.resource.settle()
        if self.kept and self.dropper.alive:
            try:
                self.check(self.session)
            except Error as error:
                if error.details.get("missing") != "buffer":
                    raise
        if self.dropper.detach() and self.session.link.client_id == self.client_id:
            request = FreeBufferRequest(client_id=self.client_id, buffer_id=self.id)
            self.session.call("FreeBuffer", request, self.client_id)

    def _open(self, name: str, key: str = "") -> KeptBuffer:
        client_id = self.session.link.ensure_open()
        request = OpenBufferRequest(client_id=client_id, buffer_id=self.id, name=name, key=key)
        kept: KeptBuffer = self.session.call("OpenBuffer", request, client_id)
        if kept.state == "behind":
            saved = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(kept.saved))
            warn_of_doubt(
                f"The kept buffer {name!r} holds older contents: those that were saved at {saved}. "
                "Later changes were lost when its worker or the daemon ended. Repeat them."
            )
        self.kept, self.client_id, self.device = kept, client_id, kept.device
        return kept


def shape_and_type(kept: KeptBuffer) -> tuple[tuple[int, ...], np.dtype[Any]]:
    return tuple(kept.layout.shape), described_dtype(kept.layout, kept.description)


class DeviceArray:
    """Some bytes of an allocation, with a type and a shape."""

    def __init__(
        self, allocation: Allocation, shape: tuple[int, ...], dtype: np.dtype[Any], offset: int = 0
    ) -> None:
        self.shape, self.dtype = shape, dtype
        self._allocation, self._offset = allocation, offset

    @functools.cached_property
    def _region(self) -> bytes:
        """A serialised `Region`. Two that are equal stand for the same thing in every way."""
        allocation = self._allocation
        region = job_pb2.Region(buffer_id=allocation.id)
        if allocation.kept or self.shape != allocation.shape or self.dtype != allocation.dtype:
            region.offset = self._offset
            describe(region.layout, self.dtype, self.shape)
        return region.SerializeToString()
