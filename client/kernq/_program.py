"""Compiled programs and their kernels."""

from __future__ import annotations

import difflib
import functools
import operator
import threading
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from kernq._arguments import Size, shape_and_dtype, sizes
from kernq._buffer import Buffer
from kernq._instances import issue_warnings, python_instance
from kernq._job import Job, start_job, submit_job
from kernq._memory import Allocation
from kernq._mistakes import HOW_TO_LAUNCH, check_keywords, check_values
from kernq._records import Limits, Parameter, Report, from_message
from kernq._steps import Launch, captured, geometry, in_order
from kernq.errors import Error, Reason, cannot_run, invalid
from kernq.session.fields import dtype_of
from kernq.session.pipeline import Resource
from kernq.session.session import Session, new_id
from kernq.session.unpickling import Origin, Resolver
from kernq.v1 import program_pb2
from kernq.v1.buffer_pb2 import CreateBufferRequest
from kernq.wire.protocol import decode_error

GEOMETRY_WORDS = frozenset(
    {
        "global_size",
        "local_size",
        "global_offset",
        "split",
        "checked",
        "grid",
        "block",
        "shared_bytes",
    }
)
_PASSING = ("unknown", "value", "global", "local")
_NO_OFFSET: tuple[int, ...] = ()
_FIXED = frozenset({int, float, Buffer})  # Most arguments are, and need no second look.


class Program:
    """Made by `Client.compile`. `program[name]` is a `Kernel`, and iterating gives the names.

    Its pickle has the source and the daemon's address. It connects and compiles when first used.
    """

    def __init__(self, session: Session, request: program_pb2.CompileRequest) -> None:
        self._origin = Origin(session.address, session.device, session.key)
        self._request, request.program_id = request, new_id()
        self._resolver: Resolver | None = None  # which found its session, if it was unpickled
        self._join(session)
        self._describe(self._compile())

    def __getstate__(self) -> tuple[Origin, bytes, bytes]:
        self._check_movable()
        return self._origin, self._request.SerializeToString(), self._compiled.SerializeToString()

    def __setstate__(self, state: tuple[Origin, bytes, bytes]) -> None:
        self._origin, request, compiled = state
        self._request = program_pb2.CompileRequest.FromString(request)
        self._request.program_id, self._client_id, self._resolver = new_id(), "", None
        self._describe(program_pb2.Program.FromString(compiled))

    def _check_movable(self) -> None:
        if self._stateful:
            raise Error(
                Reason.UNSUPPORTED,
                "The program has global variables, whose values would be lost if it went to "
                "another process.\nPass them as arguments, or compile the source there.",
            )

    @functools.cached_property
    def _session(self) -> Session:
        """Only an unpickled program gets here. A process that just passes it on never connects."""
        return self._land(Resolver.current)

    def _land(self, resolver: Resolver) -> Session:
        with self._lock:
            if "_session" not in vars(self):
                self._resolver = resolver
                self._join(resolver.session(self._origin))
        return self._session

    def _join(self, session: Session) -> None:
        self._session, id = session, self._request.program_id
        weakref.finalize(self, session.link.discard, "drop_programs", id).atexit = False

    def _describe(self, compiled: program_pb2.Program) -> None:
        self._compiled, self._lock = compiled, threading.RLock()
        self._instances: dict[str, Program] = {}
        self.language: str = self._request.language
        self.cached: bool = compiled.cached
        """No compiler had to run."""
        self.log: str = compiled.log
        self.variables: dict[str, int] = dict(compiled.variables)
        """The sizes in bytes of the global variables that `variable` can give."""
        self._stateful = compiled.stateful
        self._resource = Resource() if compiled.stateful else None
        self._kernels = {
            kernel.name: (kernel, tuple(map(_parameter, kernel.parameters)))
            for kernel in compiled.kernels
        }

    def __getitem__(self, name: str) -> Kernel:
        if isinstance(name, str) and name in self._kernels:
            return Kernel(self, *self._kernels[name])
        if isinstance(name, str) and "<" in name and self.language in ("cuda", "sycl"):
            return self._instance(program_pb2.Instance(name=name))
        near = difflib.get_close_matches(str(name), self._kernels, n=1)
        raise invalid(
            f"The program has no kernel {name!r}. "
            + (f"Did you mean {near[0]!r}? " if near else "")
            + f"It has: {', '.join(self._kernels) or 'none'}.",
            kernels=list(self._kernels),
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self._kernels)

    if not TYPE_CHECKING:  # It only answers a habit from PyOpenCL.

        def __getattr__(self, name: str) -> NoReturn:
            cure = f" Write program[{name!r}]." if name in vars(self).get("_kernels", ()) else ""
            raise AttributeError(f"A Program has no attribute {name!r}.{cure}")

    def variable(self, name: str, dtype: DTypeLike, shape: Size | None = None) -> Buffer:
        """Return a `__constant__` or `__device__` variable as a buffer, flat by default."""
        if not isinstance(name, str) or name not in self.variables:
            known = ", ".join(self.variables) or "none"
            raise invalid(f"The program has no variable {name!r}. It has: {known}.")
        axes, element = shape_and_dtype(() if shape is None else shape, dtype, "The variable")
        if shape is None:
            axes = (self.variables[name] // element.itemsize,)
        request = CreateBufferRequest(program_id=self._id(), variable=name)
        allocation = Allocation.create(self._session, axes, element, request, self._resource)
        return Buffer(allocation, axes, element)

    def __repr__(self) -> str:
        return f"<Program in {self.language}: {', '.join(self._kernels)}>"

    def _compile(self) -> program_pb2.Program:
        request = program_pb2.CompileRequest()
        request.CopyFrom(self._request)
        request.client_id = self._session.link.ensure_open()
        response = self._session.call("Compile", request, request.client_id)
        if response.HasField("error"):
            raise decode_error(response.error)
        self._client_id = request.client_id
        compiled: program_pb2.Program = response.program
        return compiled

    def _id(self) -> str:
        """Compile again if the daemon has forgotten us."""
        if self._client_id != self._session.link.ensure_open():
            with self._lock:
                if self._client_id != self._session.link.client_id:
                    self._compile()
            if self._stateful:
                raise Error(
                    Reason.BUFFER_LOST,
                    "The program's global variables were lost with the connection to the daemon. "
                    "Set them again.",
                )
        return self._request.program_id

    def _instance(self, instance: program_pb2.Instance) -> Kernel:
        with self._lock:
            if instance.name not in self._instances:
                if self._stateful:
                    raise _late_instance(instance.name)
                request = program_pb2.CompileRequest()
                request.CopyFrom(self._request)
                del request.instances[:]
                request.instances.append(instance)
                program = Program(self._session, request)
                if program._stateful and self._instances:
                    raise _late_instance(instance.name)
                self._instances[instance.name] = program
                if self.language == "python":
                    self.log += issue_warnings(program.log)
            program = self._instances[instance.name]
        return Kernel(program, *program._kernels[instance.name])


class Kernel:
    def __init__(
        self, program: Program, described: program_pb2.Kernel, parameters: tuple[Parameter, ...]
    ) -> None:
        self.program, self.parameters, self._described = program, parameters, described
        self.name: str = described.name
        self.generic: bool = described.generic
        """It is a template, or a Python function whose types come from each launch."""
        self._program_id, self._resource = program._request.program_id, program._resource
        self._by_value = {n for n, each in enumerate(parameters) if each.passing == "value"}
        self._launchable = not (described.unsupported or self.generic)
        self._key = f"{self._program_id}/{self.name}"

    def dtype(self, parameter: str | int) -> np.dtype[Any]:
        """Return the dtype of a parameter's value, or of the elements that it points to.

        Give its name or its position. For a struct, that has the kernel's own fields and padding.
        """
        self._check_launchable()
        for position, each in enumerate(self._described.parameters):
            if parameter in (each.name, position):
                if not each.HasField("element"):
                    raise invalid(
                        f"The code of kernel '{self.name}' does not tell how parameter "
                        f"{parameter!r} is laid out. Write its dtype yourself."
                    )
                return dtype_of(each.element)
        raise invalid(f"{self!r} has no parameter {parameter!r}.")

    def step(
        self,
        /,
        *args: Any,
        global_size: Size | None = None,
        local_size: Size | None = None,
        split: bool = True,
        checked: bool = False,
        **named: Any,
    ) -> Launch:
        """Describe a launch, to go in the list for `Client.run` or `Client.submit`.

        Sizes are in the dimension order of the kernel's own language, and so is `global_offset`,
        the first global id. CUDA's `grid`, `block` and `shared_bytes` may be given instead of the
        sizes. Other keywords are arguments, by parameter name.
        """
        if not self._launchable:
            self._check_launchable()
        grid = block = None
        shared_bytes, first_id = 0, _NO_OFFSET
        if named:
            names = [parameter.name for parameter in self.parameters]
            grid, block, shared, offset = (
                None if word in names[len(args) :] else named.pop(word, None)
                for word in ("grid", "block", "shared_bytes", "global_offset")
            )
            if named:
                check_keywords(self.name, names, named)
                args = in_order(self.name, names, args, named)
            if shared is not None:
                shared_bytes = sum(sizes(shared, "shared_bytes", Reason.INVALID_LAUNCH))
            if offset is not None:
                first_id = sizes(offset, "global_offset", Reason.INVALID_LAUNCH)
        whole_range, group = geometry(global_size, local_size, grid, block)
        if not _FIXED.issuperset(map(type, args)):
            check_values(self.name, self.parameters, args)
            args = tuple([captured(value, n in self._by_value) for n, value in enumerate(args)])
        return Launch(
            self, args, whole_range, group, shared_bytes, bool(split), bool(checked), first_id
        )

    def run(
        self, /, *args: Any, time_limit: float | None = None, progress: bool = False, **more: Any
    ) -> Report:
        """Launch, wait, and fill the output arrays. It takes all that `step` does.

        `time_limit` is in seconds of device time, and `progress` draws a bar.
        """
        step = self.step(*args, **more)
        try:
            job = start_job(self.program._session, [step], time_limit, quiet=not progress)
            return job.result(progress=progress)
        except Error as error:
            if resolver := self.program._resolver:
                resolver.on_failure(error, self.program._origin)
            raise

    def submit(
        self, /, *args: Any, time_limit: float | None = None, detach: bool = False, **more: Any
    ) -> Job:
        """Like `run`, without the wait. A detached job outlives the client."""
        step = self.step(*args, **more)
        return submit_job(self.program._session, [step], time_limit, detach)

    def limits(self, /, *args: Any, global_size: Size = 1, **named: Any) -> Limits:
        """Build the kernel for its device, and tell how large its groups may be.

        A Python kernel needs example arguments, and a `global_size` if it has several dimensions.
        """
        if self.generic and self.program.language == "python":
            if not (args or named):
                raise invalid(
                    f"Python kernel '{self.name}' is built for the types of its arguments.\n"
                    f"Give examples: limits({', '.join(p.name for p in self.parameters)})."
                )
            step = self.step(*args, global_size=global_size, **named)
            return self.program._instance(python_instance(step)).limits()
        session = self.program._session
        request = program_pb2.DescribeKernelRequest(
            program_id=self.program._id(), client_id=session.link.ensure_open(), kernel=self.name
        )
        return from_message(Limits, session.call("DescribeKernel", request, request.client_id))

    def __repr__(self) -> str:
        declared = ", ".join(f"{p.type} {p.name}".strip() for p in self.parameters)
        return f"<Kernel {self.name}({declared})>"

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, (self.program, self.name)

    if not TYPE_CHECKING:  # These only answer the habits of other libraries.

        def __call__(self, *args: object, **named: object) -> NoReturn:
            raise TypeError(f"Kernel '{self.name}' cannot be called or indexed. {HOW_TO_LAUNCH}")

        __getitem__ = __call__

    def _check_launchable(self) -> None:
        """Refuse a kernel that no arguments would suit, before any are looked at."""
        if self._described.unsupported:
            raise cannot_run(self.name, self._described.unsupported)
        if self.generic and self.program.language != "python":
            raise invalid(
                f"Kernel {self.name!r} is generic. "
                f"Name an instance, such as program['{self.name}<float>']."
            )

    def _for(self, step: Launch, session: Session) -> Kernel:
        """Return the kernel that really runs this step."""
        if self.program._session is not session:
            message = f"Kernel '{self.name}' was compiled by another client. Compile it with this."
            raise Error(Reason.NOT_FOUND, message)
        if not (self.generic and self.program.language == "python"):
            self.program._id()
            return self
        return self.program._instance(python_instance(step))._for(step, session)


def _parameter(message: program_pb2.Parameter) -> Parameter:
    passing: Any = _PASSING[message.passing] if message.passing < len(_PASSING) else "unknown"
    return Parameter(
        name=message.name,
        type=message.type,
        passing=passing,
        writable=message.writable,
        size=message.size,
        dtype=message.dtype,
    )


def _late_instance(name: str) -> Error:
    return invalid(
        f"The program has global variables, which {name} could not share if it were built now.\n"
        f"Name it when you compile: compile(..., instances=[{name!r}])."
    )
