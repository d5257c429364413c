"""Kept buffers by their users and names, and the upkeep of every buffer that is on disk."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from functools import partial

from kernq.errors import Error, Reason, invalid
from kernqd.daemon import limits
from kernqd.daemon.jobs.backing import Backing
from kernqd.daemon.jobs.buffers import Buffer
from kernqd.daemon.jobs.holdings import Holdings
from kernqd.daemon.state.buffers import Label
from kernqd.daemon.state.stores import Stores
from kernqd.daemon.users import User
from kernqd.daemon.workers.device import SharedDevice, Tenant
from kernqd.settings import Settings

_LINGER_SECONDS = 2.0  # on the device after its last client, in case the next is on its way


class KeptBuffers:
    def __init__(self, stores: Stores, settings: Settings) -> None:
        self._stores, self._settings = stores, settings
        self._by_key: dict[tuple[str, str], Backing] = {}
        self._by_name: dict[tuple[str, str], Backing] = {}
        self._chores: dict[Backing, asyncio.Task[None]] = {}

    def take_up(
        self, find_user: Callable[[str], User | None], devices: Sequence[SharedDevice]
    ) -> None:
        """Learn of those that the last daemon left. Each comes to a device at its first use."""
        by_id = {device.info.id: device for device in devices}
        for files in self._stores.left_buffers:
            described = files.data.head if files.data else files.label
            if not described:
                files.delete()
            elif user := find_user(files.user):
                device = by_id.get(files.data.head.device if files.data else "", devices[0])
                buffer = Buffer(device, None, 0, described.layout)
                backing = self._add(Backing(buffer, Tenant(user), files, self._stores.space))
                if files.label:
                    self._by_name[user.key, files.label.name] = backing

    def drop_nameless(self) -> None:
        """Those that were left for detached jobs go with the last job that holds them now."""
        for backing in list(self._by_key.values()):
            if not backing.label:
                backing.buffer.drop()

    def by_key(self, user: User, key: str) -> Backing | None:
        return self._by_key.get((user.key, key))

    def backing_of(self, buffer: Buffer, tenant: Tenant) -> Backing:
        """Return the buffer's backing, which is made if need be. Nothing is saved yet."""
        if buffer.backing:
            return buffer.backing
        files = self._stores.buffers.new(tenant.user.key)
        return self._add(Backing(buffer, tenant, files, self._stores.space))

    async def listing(self, user: User) -> list[Backing]:
        await self._stores.ensure_ours()
        return [self._by_name[name] for name in sorted(self._by_name) if name[0] == user.key]

    async def keep(self, client: Holdings, id: str, label: Label) -> Backing:
        """Return once the buffer is on the disk under its name."""
        count = len(await self.listing(client.user))
        buffer, name = client.buffer(id), (client.user.key, label.name)
        _check_common_worker(client)
        buffer.check_alive()
        if buffer.is_variable or buffer.addressed or label.layout.size != buffer.layout.size:
            raise invalid(
                "A range of rows, or a program's variable, cannot be kept.\n"
                "Keep a copy of it: buffer.copy().keep(name)."
            )
        if (other := self._by_name.get(name)) and other is not buffer.backing:
            raise invalid(
                f"You already keep a buffer named {label.name!r}.\nChoose another name, or free "
                f"that one first: buffer({label.name!r}).free().",
                name=label.name,
            )
        backing = self.backing_of(buffer, client.tenant)
        if other:
            return backing
        if backing.label:
            raise invalid(
                f"The buffer is already kept as {backing.label.name!r}.\n"
                f"Keep a copy of it: buffer.copy().keep({label.name!r})."
            )
        try:
            limits.KEPT_BUFFERS.check(count + 1)
            self._by_name[name], backing.clients[client] = backing, 1
            await backing.name(label)
        except BaseException:
            self._by_name.pop(name, None)
            if client.buffers.get(id) is not buffer:
                buffer.drop()
            backing.end_if_unneeded()
            raise
        return backing

    async def open(self, client: Holdings, id: str, name: str, key: str) -> Backing:
        """Give the client the buffer under this id. With a `key`, no other of that name will do."""
        await self._stores.ensure_ours()
        _check_common_worker(client)
        if backing := self._by_name.get((client.user.key, name)):
            await backing.reopen()
        if not backing or not backing.label or key not in ("", backing.files.key):
            raise Error(
                Reason.NOT_FOUND,
                f"The kept buffer {name!r} has been freed."
                if key
                else f"You keep no buffer named {name!r}. See kernq buffers.",
                missing="buffer",
            )
        if (device := backing.buffer.device) not in client.devices:
            raise Error(
                Reason.UNSUPPORTED,
                f"The kept buffer {name!r} is on {device.info.id}, which this client does not "
                f"use.\nConnect with device='{device.info.id}'.",
            )
        backing.clients[client] += 1
        client.adopt(id, backing.buffer)
        return backing

    async def free(self, client: Holdings, id: str) -> None:
        """Free a buffer of the client's, whether it is kept or not."""
        backing = buffer.kept if (buffer := client.buffers.get(id)) else None
        if backing and (label := backing.label):
            await backing.forget_name()
            if self._by_name.get(name := (client.user.key, label.name)) is backing:
                del self._by_name[name]
            backing.buffer.drop()
            backing.end_if_unneeded()
        client.drop_buffer(id)

    def keep_up(self) -> None:
        """Save those that are due, and take those that nobody uses off their devices."""
        now, settings = time.monotonic(), self._settings
        for backing in self._by_name.values():
            patience = settings.buffer_seconds if backing.clients else _LINGER_SECONDS
            if backing in self._chores or not backing.resident:
                continue
            overdue = backing.is_due(backing.changed_at, settings.checkpoint_seconds)
            if overdue or backing.is_due(backing.buffer.touched):
                self._start(backing, backing.try_to_save(wait=overdue))
            elif not backing.buffer.uses and now - backing.buffer.touched > patience:
                self._start(backing, backing.evict())

    async def save_all(self) -> None:
        """The daemon is stopping, and no job will run again."""
        changed = [b for b in self._by_key.values() if b.resident and not (b.current or b.behind)]
        await asyncio.gather(*(backing.save() for backing in changed), return_exceptions=True)

    def _add(self, backing: Backing) -> Backing:
        self._by_key[key := (backing.files.user, backing.files.key)] = backing
        backing.on_end = partial(self._by_key.pop, key, None)
        return backing

    def _start(self, backing: Backing, chore: Coroutine[None, None, None]) -> None:
        task = self._chores[backing] = asyncio.create_task(chore)
        task.add_done_callback(lambda _: self._chores.pop(backing))


def _check_common_worker(client: Holdings) -> None:
    if client.tenant.name:
        raise Error(Reason.UNSUPPORTED, "A client with a worker of its own has no kept buffers.")
