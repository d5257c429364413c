"""A client's programs and buffers, by the ids that it gave them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from time import monotonic

from kernq.errors import Error, Reason
from kernqd.core.planning.request import Layout
from kernqd.daemon.jobs.buffers import Buffer
from kernqd.daemon.jobs.programs import Program
from kernqd.daemon.jobs.transfers import Transfers
from kernqd.daemon.state.results import StoredArray
from kernqd.daemon.users import User
from kernqd.daemon.workers.device import SharedDevice, Tenant
from kernqd.daemon.workers.supply import CONTEXTS


class Holdings:
    def __init__(self, user: User, devices: Sequence[SharedDevice], worker: str = "") -> None:
        """`worker` names the one that keeps them, if that is not the user's common one."""
        self.user, self.devices, self.tenant = user, devices, Tenant(user, worker)
        self.programs: dict[str, Program] = {}
        self.buffers: dict[str, Buffer] = {}
        self.offered: dict[str, Buffer | StoredArray] = {}
        """Its jobs' arrays, while it is to write or read them."""
        self.transfers = Transfers()
        self.credit = 0
        """How many more of its jobs have been promised a place."""
        self._home: SharedDevice | None = None

    def program(self, id: str) -> Program:
        if id not in self.programs:
            raise Error(Reason.NOT_FOUND, "There is no such program. Compile it with this client.")
        return self.programs[id]

    def buffer(self, id: str) -> Buffer:
        if id not in self.buffers:
            raise Error(
                Reason.NOT_FOUND,
                "There is no such buffer. It has been freed, or belongs to another client.",
            )
        return self.buffers[id]

    def layout_of(self, id: str) -> Layout:
        return self.buffer(id).layout

    def adopt(self, id: str, buffer: Buffer) -> None:
        """Take a kept buffer. New buffers go to its device, if it is the first."""
        self.drop_buffer(id)
        self._home = self._home if self.buffers else buffer.device
        self.buffers[id] = buffer

    def drop_program(self, id: str) -> None:
        if program := self.programs.pop(id, None):
            self._on_drop(program)
            program.let_go()

    def drop_buffer(self, id: str) -> None:
        if buffer := self.buffers.pop(id, None):
            self._on_drop(buffer)
            if buffer.kept:
                buffer.kept.close(self)
            else:
                buffer.drop()

    def reclaim(self, unused_seconds: float) -> None:
        now = monotonic()
        # No launch names all the buffers that it reaches by address, so those age together.
        addressed = (now if b.uses else b.touched for b in self.buffers.values() if b.addressed)
        together = max(addressed, default=now)
        for buffer in self.buffers.values():
            touched = together if buffer.addressed else buffer.touched
            if not (buffer.uses or buffer.kept) and now - touched > unused_seconds:
                buffer.drop(
                    Reason.BUFFER_LOST,
                    f"The buffer was freed, because nothing had used it for {unused_seconds:g} s "
                    "(buffer_seconds).\nSend the data again.",
                )

    def drop_all(self) -> None:
        self.transfers.end_all()
        for id in list(self.programs):
            self.drop_program(id)
        for id in list(self.buffers):
            self.drop_buffer(id)

    def home(self) -> SharedDevice:
        """The device for new buffers. They all go to one, so that a job can use them together."""
        if self._home is None or not self.buffers:
            able = [d for d in self.devices if all(p.runs_on(d) for p in self.programs.values())]
            self._home = _least_busy(able or self.devices)
        return self._home

    def place(self, programs: Collection[Program], buffers: Collection[Buffer]) -> SharedDevice:
        """Choose a job's device: the one with its buffers, or the least busy that can run it."""
        able = [d for d in self.devices if all(program.runs_on(d) for program in programs)]
        if not able:
            raise Error(
                Reason.UNSUPPORTED,
                "No one device runs all the programs of this job. Send them as separate jobs.",
            )
        homes = {buffer.device for buffer in buffers}
        if suitable := [device for device in able if homes <= {device}]:
            return _least_busy(suitable)
        raise Error(
            Reason.UNSUPPORTED,
            f"The job's buffers are on {_ids(homes)}, and its kernels run on {_ids(able)}.\n"
            f"Connect with device='{able[0].info.id}', so that both are in one place.",
        )

    def _on_drop(self, held: Buffer | Program) -> None:
        """Its id may be given to something else from now on."""


def _least_busy(devices: Sequence[SharedDevice]) -> SharedDevice:
    """A CPU is taken only where no GPU will do."""
    if len(devices) == 1:
        return devices[0]

    def load(device: SharedDevice) -> tuple[int, ...]:
        held = device.ledger.held.total() - device.ledger.held[CONTEXTS]
        return (bool(device.supply.trouble), not device.info.is_gpu, device.uses.total(), held)

    return min(devices, key=load)


def _ids(devices: Collection[SharedDevice]) -> str:
    return " and ".join(sorted(device.info.id for device in devices))
