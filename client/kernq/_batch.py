"""Gathers steps into the request that asks for them: all of a job's, or some of a queue's."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from kernq._arguments import Directed, Out, as_array, converted, is_array_like
from kernq._arrays import Arrays
from kernq._memory import DeviceArray
from kernq._records import Parameter
from kernq._script import (
    Argument,
    CopyForm,
    FillForm,
    Form,
    LaunchForm,
    Memory,
    OneRegion,
    Table,
    encode,
)
from kernq._steps import Copy, Encoded, Fill, Launch, Step
from kernq._templates import MISFIT, Packer, by_value, key_of, template_for, typed
from kernq._transport import load
from kernq.errors import invalid
from kernq.session.follower import SentBatch
from kernq.session.host import HostArray
from kernq.session.pipeline import Resource
from kernq.session.session import Session
from kernq.v1 import job_pb2
from kernq.wire.protocol import check_request_size

_MAX_VALUE_BYTES = 32 << 10
_ROW_BYTES = 48
_EXTRA = Parameter(name="", type="", passing="unknown", writable=False, size=0, dtype="")


class Batch:
    def __init__(self, session: Session, takes_arrays: bool = True) -> None:
        self.client_id = session.link.ensure_open()
        self.calls: list[tuple[int, bytes]] = []
        """Each step as the index of its form, and its scalars."""
        self.resources: set[Resource] = set()
        self.arrays = Arrays()
        self.size = 0
        """About how many bytes a queue's commands take, beyond the few that each one does."""
        self._session, self._takes_arrays = session, takes_arrays
        self._forms: dict[Form, int] = {}
        self._prepared: dict[object, tuple[int, Packer]] = {}
        self._keep_alive: list[object] = [session]

    def add(self, step: Step | Encoded) -> tuple[int, Packer] | None:
        """Add a step. If like launches can be added to `calls` directly, return how."""
        if not isinstance(step, Launch):
            if isinstance(step, Encoded):
                self._append(step.form, step.scalars)
                self.size += step.size
                return None
            self.arrays.begin_step(len(self.calls), ())
            self._append(self._move(step), b"")
            return None
        key = key_of(step, step.kernel._key)
        if prepared := self._prepared.get(key):
            try:
                self.calls.append((prepared[0], prepared[1](step.arguments)))
                return prepared
            except MISFIT:
                pass
        return self._launch(step, key)

    def add_write(self, buffer: DeviceArray, source: HostArray) -> None:
        target, self.size = self._buffer(buffer), self.size + source.size
        self._append(CopyForm(self.arrays.on_host(source, upload=True), target), b"")

    def add_read(self, buffer: DeviceArray, into: HostArray) -> None:
        source, self.size = self._buffer(buffer), self.size + into.size
        self._append(CopyForm(source, self.arrays.on_host(into, upload=False)), b"")

    def finish(self, request: job_pb2.JobRequest) -> SentBatch:
        """Fill in the request. The caller sends it, or closes its delivery."""
        session = self._session
        arrays = self.arrays.finish(several_steps=len(self.calls) > 1)
        delivery, forms, places = load(arrays, session, self.client_id, request.detach)
        try:
            request.script = script = encode(tuple(self._forms), forms, places)
            size = len(script) + delivery.enclose(request)
            if self.calls:
                order, scalars = zip(*self.calls, strict=True)
                request.order.extend(order)
                request.scalars = packed = b"".join(scalars)
                check_request_size(size + len(packed) + 3 * len(order), "The list of steps")
        except BaseException:
            delivery.close(quiet=True)
            raise
        return SentBatch(request, delivery, self._keep_alive, size)

    def _append(self, form: Form, scalars: bytes) -> int:
        index = self._forms.setdefault(form, len(self._forms))
        self.calls.append((index, scalars))
        return index

    def _launch(self, step: Launch, key: object) -> tuple[int, Packer] | None:
        kernel = step.kernel._for(step, self._session)
        template, scalars = template_for(step, kernel, key if kernel is step.kernel else None)
        for value in step.arguments:
            if isinstance(value, DeviceArray):
                self._buffer(value)
        self._keep_alive.append(kernel)
        if kernel._resource:
            self.resources.add(kernel._resource)
        if not template.others:
            index = self._append(LaunchForm(template.head, template.arguments), scalars)
            prepared = self._prepared[key] = (index, template.pack)
            return prepared
        self.arrays.begin_step(len(self.calls), step.arguments)
        arguments, parameters = list(template.arguments), kernel.parameters
        for position in template.others:
            # The daemon refuses a wrong count, with the kernel's declaration.
            parameter = parameters[position] if position < len(parameters) else _EXTRA
            name = parameter.name or str(position)
            subject = f"Argument '{name}' of kernel '{step.kernel.name}'"
            arguments[position] = self._argument(step.arguments[position], parameter, name, subject)
        self._append(LaunchForm(template.head, tuple(arguments), self.arrays.to_clear()), scalars)
        return None

    def _move(self, step: Fill | Copy) -> Form:
        if isinstance(step, Fill):
            target, dtype = self._target(step.target, "target")
            value = converted(step.value, dtype, "The value to fill with")
            if value.size != 1:
                raise invalid(f"The value to fill with has {value.size} elements. Give one.")
            return FillForm(target, value.tobytes())
        if not isinstance(step, Copy):
            raise invalid(
                f"A {type(step).__name__} is no step. Use kernel.step(), kernq.Fill or kernq.Copy."
            )
        source, given = self._memory(step.source, "source", "The source", False)
        target, dtype = self._target(step.to, "to")
        if given != dtype:
            raise invalid(f"A copy cannot convert {given} to {dtype}. Use a kernel for that.")
        return CopyForm(source, target)

    def _argument(self, value: Any, parameter: Parameter, name: str, subject: str) -> Argument:
        inner = value.array if isinstance(value, Directed) else value
        if not isinstance(inner, np.ndarray | DeviceArray):
            if (plain := by_value(value, parameter, subject)) is not None:
                return plain
            if isinstance(inner, list | tuple):
                return self._table(value, name, subject)
            if not is_array_like(inner):
                raise invalid(
                    f"{subject} got a {type(inner).__name__}.\n"
                    "Pass a number, a NumPy array or scalar, a Buffer, or kernq.Local.",
                    argument=name,
                )
        small = parameter.passing == "value" and not isinstance(inner, DeviceArray)
        if small and (array := as_array(inner, subject)[0]).nbytes <= _MAX_VALUE_BYTES:
            self.size += array.nbytes
            return typed(array, subject)
        return OneRegion(self._memory(value, name, subject, parameter.writable)[0])

    def _table(self, value: Any, name: str, subject: str) -> Table:
        directed, place_new = isinstance(value, Directed), self.arrays.place_new_row
        plain = self._takes_arrays and not directed
        rows: list[Memory] = []
        for number, row in enumerate(value.array if directed else value):
            if plain and (placed := place_new(row, f"{name}[{number}]")) is not None:
                rows.append(placed)
                continue
            inner = row.array if isinstance(row, Directed) else row
            if not is_array_like(inner):
                raise invalid(
                    f"{subject} got a list that holds a {type(inner).__name__}, and a list stands "
                    "for a table of pointers to arrays.\nFor data, pass np.array(list, dtype).",
                    argument=name,
                )
            if directed and row is inner:
                row = replace(value, array=row)
            rows.append(
                self._memory(row, f"{name}[{number}]", f"{subject}, row {number},", True)[0]
            )
        self.size += _ROW_BYTES * len(rows)
        return Table(tuple(rows))

    def _target(self, value: Any, name: str) -> tuple[Memory, np.dtype[Any]]:
        """A fill or a copy writes all of an array, so what it held need not be sent."""
        target = value if isinstance(value, DeviceArray | Directed) else Out(value)
        return self._memory(target, name, "The target", True)

    def _memory(
        self, value: Any, name: str, subject: str, may_write: bool
    ) -> tuple[Memory, np.dtype[Any]]:
        inner = value.array if isinstance(value, Directed) else value
        if isinstance(inner, DeviceArray):
            if inner is not value and (value.tiled or not value.sent):
                raise invalid(
                    f"{subject} is a Buffer, which stays on the device: pass it as it is. "
                    "To start from zeros, call its fill(0).",
                    argument=name,
                )
            return self._buffer(inner), inner.dtype
        if not self._takes_arrays:
            raise invalid(
                f"{subject} is an array on the host, and a queue takes only buffers.\n"
                "Make one with to_device(array), and get results with queue.read(buffer).",
                argument=name,
            )
        array = self.arrays.place(value, name, subject, may_write)
        return array.number, array.host.dtype

    def _buffer(self, buffer: DeviceArray) -> bytes:
        allocation = buffer._allocation
        allocation.check(self._session)
        self.resources.add(allocation.resource)
        self._keep_alive.append(allocation)
        return buffer._region
