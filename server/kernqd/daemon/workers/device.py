"""One device as the daemon shares it out: its workers, its memory and its time."""

from __future__ import annotations

import asyncio
import contextlib
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple

from kernq.errors import Error
from kernqd.core.scheduling.claims import BufferClaim, Claim
from kernqd.daemon.children.confiner import Confiner
from kernqd.daemon.users import User
from kernqd.daemon.workers import host
from kernqd.daemon.workers.allowance import Allowance
from kernqd.daemon.workers.modules import Modules
from kernqd.daemon.workers.supply import WorkerSupply
from kernqd.daemon.workers.turns import Turns
from kernqd.daemon.workers.worker import Worker
from kernqd.protocol.compiling import Found
from kernqd.protocol.work import Open
from kernqd.settings import Settings

_PROGRESS_SECONDS = 0.09
_USABLE_SHARE = 0.97  # The rest is for the driver's own needs.
_CAP_STEP = 64 << 20
_LEAST_MOVED = 1 << 20

DETACHED = "/detached"
"""The name of the worker for a user's detached jobs. No client can give it."""


class Tenant(NamedTuple):
    """Whom a worker serves: those of a user's clients that give this name, or that give none."""

    user: User
    name: str = ""


@dataclass(eq=False)
class Lease:
    """A tenant's worker on a device, with the modules that it has loaded."""

    tenant: Tenant
    worker: Worker
    modules: Modules
    used: float = field(default_factory=monotonic)
    memory_cap: int = 0


class SharedDevice:
    def __init__(self, found: Found, settings: Settings, confiner: Confiner) -> None:
        self.found, self.info = found, found.info
        self.max_allocation = min(
            settings.max_allocation or self.info.max_allocation, self.info.max_allocation
        )
        self.beat_seconds = min(_PROGRESS_SECONDS, settings.watchdog_seconds / 10)
        self.turns = Turns(settings.slice_seconds)
        self.memory = Allowance(int(self.info.memory * _USABLE_SHARE), self, self._on_change)
        self.ledger = self.memory.ledger
        config = Open(self.info, settings.slice_seconds, self.beat_seconds, self.max_allocation)
        self.supply = WorkerSupply(
            config,
            self.memory,
            lambda: Worker(config, confiner.worker(self.info.backend), self._patience),
        )
        self.uses: Counter[Tenant] = Counter()
        """Each tenant's jobs here, and buffers in the making."""
        self._settings = settings
        self._in_host_memory = self.info.integrated or not self.info.is_gpu
        self._users: dict[str, User] = {}
        self._leases: dict[Tenant, Lease] = {}
        self._leasing: dict[Tenant, asyncio.Task[Error | None]] = {}

    def hold(self, tenant: Tenant) -> None:
        """Keep the tenant's worker from being taken for idle, until `let_go`."""
        self.uses[tenant] += 1

    def let_go(self, tenant: Tenant) -> None:
        self.uses[tenant] -= 1
        if lease := self._leases.get(tenant):
            lease.used = monotonic()

    @contextlib.contextmanager
    def in_use(self, tenant: Tenant) -> Iterator[None]:
        self.hold(tenant)
        try:
            yield
        finally:
            self.let_go(tenant)

    @property
    def watchdog_seconds(self) -> float:
        return self._settings.watchdog_seconds

    def living_lease(self, tenant: Tenant) -> Lease | None:
        lease = self._leases.get(tenant)
        return lease if lease and lease.worker.alive else None

    async def lease(self, tenant: Tenant) -> Lease:
        """Return the tenant's living worker, starting one if there is none. Hold it first."""
        while not (lease := self.living_lease(tenant)):
            if tenant not in self._leasing:
                self._leasing[tenant] = asyncio.create_task(self._new_lease(tenant))
            if error := await asyncio.shield(self._leasing[tenant]):
                raise Error(error.reason, error.message, **error.details)
        self._users[tenant.user.key] = tenant.user
        self.cap_host_memory(tenant.user.key)
        return lease

    def apart(self, tenant: Tenant, size: int) -> Tenant:
        """Choose a detached job's worker: one that no client can crash, if there is room for it."""
        own = Tenant(tenant.user, DETACHED)
        size += 0 if own in self._leases else self.supply.context_bytes
        return own if size <= self.ledger.room(tenant.user.key, self.ledger.capacity) else tenant

    def quota(self, user: User) -> int:
        return user.quotas.device_memory or self.ledger.capacity

    def admit(self, claim: Claim) -> Claim:
        """Return the claim, or raise `MEMORY_LIMIT` if no wait would make it fit."""
        ledger = self.ledger
        if (wanted := ledger.wanted(claim)) > ledger.room(claim.user, claim.quota):
            if claim.size <= min(claim.quota, ledger.capacity):
                self._make_room(wanted, claim.user)
            if refusal := ledger.refusal(claim):
                raise refusal
        return claim

    def buffer_claim(self, tenant: Tenant, size: int) -> Claim:
        """Make and admit the claim of a new buffer."""
        user = tenant.user
        if size < _LEAST_MOVED:
            return self.admit(Claim(user.key, size, self.quota(user), lasting=True))
        grain = self.info.grain(size, self.max_allocation)
        claim = BufferClaim(user.key, size, self.quota(user), lasting=True, space=tenant)
        claim.grain, claim.keeps_address = grain or size, bool(grain)
        return self.admit(claim)

    def swap_room(self, user: str) -> int:
        most, held = self._users[user].quotas.swap_memory, self._users[user].swapped.total()
        return self.ledger.capacity if most is None else max(0, most - held)

    def spare(self) -> int:
        """Where the device's memory is the host's, the part that is still free will need room."""
        return max(0, host.spare_bytes() - self.ledger.free * self._in_host_memory)

    def must_split(self, size: int) -> bool:
        """Tell whether kernels can reach so large an array only by virtual addresses."""
        return size > self.max_allocation and not self.info.can_join(self.max_allocation)

    def hand_back(self, user: User) -> None:
        """Let a worker that has run only the daemon's own code serve someone else."""
        if lease := self._leases.pop(Tenant(user), None):
            self.supply.adopt(lease.worker)

    def tenants(self) -> set[Tenant]:
        """Return those that have a worker here, or will have."""
        return {*self._leases, *self._leasing, *+self.uses}

    def retire_idle(self, for_seconds: float, connected: Collection[Tenant]) -> None:
        """A named worker does not wait for so long once its last client has gone."""
        self.uses = +self.uses
        for lease in self._idle_leases():
            deserted = lease.tenant.name and lease.tenant not in connected
            if deserted or monotonic() - lease.used >= for_seconds:
                self.supply.retire(lease.worker)

    async def close(self) -> None:
        for task in self._leasing.values():
            task.cancel()
        await self.supply.close()

    def _patience(self) -> float:
        """A copy may have to wait for a kernel, which the watchdog then ends first."""
        return self._settings.stall_seconds + 2 * self._settings.watchdog_seconds

    def _idle_leases(self) -> list[Lease]:
        idle = [
            lease
            for tenant, lease in self._leases.items()
            if not (self.uses[tenant] or lease.worker.memory.live or lease.modules.pinned)
        ]
        return sorted(idle, key=lambda lease: lease.used)

    def _make_room(self, size: int, user: str) -> None:
        """End idle workers, if it is their contexts that keep `size` bytes from fitting."""

        def short() -> bool:
            return self.ledger.room(user, self.ledger.capacity) < size

        for lease in self._idle_leases():
            if short() and (lease.tenant.user.key != user or lease.tenant.name == DETACHED):
                self.supply.retire(lease.worker)
        if short() and any(tenant.user.key == user for tenant in self._leases):
            self.supply.drop_spare()

    async def _new_lease(self, tenant: Tenant) -> Error | None:
        try:
            if old := self._leases.get(tenant):
                await asyncio.shield(old.worker.child.ended)  # Its memory is back only then.
            self._make_room(self.supply.context_bytes, tenant.user.key)
            worker = await self.supply.take()
            if isinstance(worker, Error):
                return worker
            load_seconds = max(self._settings.compile_seconds, 30)
            modules = Modules(worker, lambda: self.turns.aside(tenant.user.key), load_seconds)
            lease = self._leases[tenant] = Lease(tenant, worker, modules)
            worker.when_dead(lambda: self._vacate(lease))
            return None
        finally:
            del self._leasing[tenant]

    def _vacate(self, lease: Lease) -> None:
        if self._leases.get(lease.tenant) is lease:
            del self._leases[lease.tenant]

    def _on_change(self, key: str) -> None:
        if user := self._users.get(key):
            user.swapped[self.info.id] = self.ledger.on_host[key]
            self.cap_host_memory(key)

    def cap_host_memory(self, user: str) -> None:
        """Arrays, buffers and snapshots that are in host memory come on top of `host_memory`."""
        held = self.ledger.on_host[user] + self.ledger.held[user] * self._in_host_memory
        for tenant, lease in self._leases.items():
            if tenant.user.key != user:
                continue
            steps = (held + tenant.user.snapshot_bytes) // _CAP_STEP + 1
            cap = tenant.user.quotas.host_memory + steps * _CAP_STEP
            if cap != lease.memory_cap:
                lease.memory_cap = cap
                lease.worker.child.set_memory_cap(cap)
