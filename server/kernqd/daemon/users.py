"""Who is asking, and what they may use."""

from __future__ import annotations

import contextlib
import hmac
import math
import os
import pwd
import re
import secrets
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple

import structlog

from kernq.errors import Error, Reason
from kernqd.core.scheduling.rate import TokenBucket
from kernqd.daemon import limits
from kernqd.daemon.state.accounts import Account, Accounts, token_hash, uid_key
from kernqd.settings import Quotas, Settings, SettingsError

DAEMON = "_daemon"
"""The key under which the daemon runs its own test kernel."""

_ANONYMOUS = "anonymous"
_LOCAL_PREFIX = "local."
_LOCAL_KEY = re.compile(r"uid-(\d+)(-local)?")
_RETRY_SECONDS = 1.0
_LEAST_CREDIT, _MOST_CREDIT = 4, 16

log = structlog.get_logger()


@dataclass(eq=False, slots=True)
class User:
    key: str  # never changes, and is safe as a folder's name
    name: str
    quotas: Quotas
    admin: bool = False
    unfinished_jobs: int = 0
    held_bytes: int = 0
    swapped: Counter[str] = field(default_factory=Counter)  # bytes in host memory, by device
    snapshot_bytes: int = 0
    clients: int = 0
    calls: int = 0
    _requests: TokenBucket = field(default_factory=TokenBucket)

    @contextlib.contextmanager
    def holding(self, size: int) -> Iterator[None]:
        limits.HELD_BYTES.check(self.held_bytes + size)
        self.held_bytes += size
        try:
            yield
        finally:
            self.held_bytes -= size

    def credit(self) -> int:
        """Count the places that one client can be promised: its part of half of those left."""
        left = min(self.quotas.max_queued_jobs - self.unfinished_jobs, self._requests.tokens)
        credit = int(left) // (2 * max(1, self.clients))
        ample = credit >= _LEAST_CREDIT and 2 * self.held_bytes < limits.HELD_BYTES.most
        return min(credit, _MOST_CREDIT) if ample else 0

    def count_request(self, promised: bool = False) -> None:
        rate = self.quotas.request_rate
        if not self._requests.take(rate, monotonic()) and not promised:
            raise Error(
                Reason.QUEUE_FULL,
                f"You are making more than {rate:g} requests a second, which is all that "
                "request_rate allows.\nSlow down, or send many launches as the steps of one job.",
                limit=rate,
            )


class Credential(NamedTuple):
    token: str
    on_unix_socket: bool

    def __repr__(self) -> str:
        return "Credential(...)"


class Users:
    """Follows the accounts on disk, so that a change counts from the next request."""

    def __init__(self, settings: Settings) -> None:
        self.known: dict[str, User] = {}
        self.on_change: Callable[[set[str]], None] = lambda removed_keys: None
        self._settings, self._file = settings, Accounts(settings.state_dir)
        self._secret = secrets.token_bytes(32)
        self._accounts: dict[str, Account] = {}
        self._by_token: dict[str, User] = {}
        self._by_uid: dict[int, User] = {}
        self._stamp, self._retry_at = self._file.stamp(), math.inf
        self._ever_had_accounts = self._stamp is not None
        self._adopt(self._file.load())

    def refresh(self, settings_changed: bool = False) -> None:
        stamp = self._file.stamp()
        if stamp == self._stamp and not settings_changed and monotonic() < self._retry_at:
            return
        self._stamp, self._retry_at = stamp, math.inf
        self._ever_had_accounts |= stamp is not None
        before = {account.key for account in self._accounts.values()}
        try:
            self._adopt(self._file.load())
        except SettingsError as error:
            log.error("users not reloaded", why=str(error))
            self._retry_at = monotonic() + _RETRY_SECONDS  # It may have taken a token away.
        self.on_change(before - {account.key for account in self._accounts.values()})

    def present(self) -> list[User]:
        """Those who have been seen, but for any whose name has since passed to another."""
        return list({user.name: user for user in self.known.values()}.values())

    def find(self, key: str) -> User | None:
        """Return the owner of something that is stored, unless their account has been removed."""
        if key in self.known:
            return self.known[key]
        if uid := _LOCAL_KEY.fullmatch(key):
            return self._user(key, _local_name(int(uid[1])), admin=False)
        return self._user(key, key, admin=False) if key == _ANONYMOUS else None

    def identify(self, credential: Credential) -> User:
        token = credential.token
        if token.startswith(_LOCAL_PREFIX) and credential.on_unix_socket:
            uid = token.split(".")[1][:10]
            if uid.isdecimal() and hmac.compare_digest(
                token.encode(), self.local_token(int(uid)).encode()
            ):
                return self._local(int(uid))
        elif token:
            if user := self._by_token.get(token_hash(token)):
                return user
        elif self._anyone_may_enter():
            return self._user(_ANONYMOUS, _ANONYMOUS, admin=False)
        raise Error(
            Reason.UNAUTHENTICATED,
            ("The token is not valid here." if token else "This daemon needs a token.")
            + "\nAsk the admin for one (kernqd user add NAME), and store it with kernq login.",
        )

    def local_token(self, uid: int) -> str:
        """What a Unix user shows on the daemon's socket, until it restarts."""
        return f"{_LOCAL_PREFIX}{uid}.{hmac.new(self._secret, b'%d' % uid, 'sha256').hexdigest()}"

    def _anyone_may_enter(self) -> bool:
        settings = self._settings
        guarded = self._ever_had_accounts or settings.tls_certificate
        return not guarded and settings.local_users == "any"

    def _local(self, uid: int) -> User:
        if user := self._by_uid.get(uid):
            return user
        admin = uid in (0, os.getuid())
        taken = any(account.key == uid_key(uid) for account in self._accounts.values())
        if self._settings.local_users != "any" and not admin:
            raise Error(
                Reason.UNAUTHENTICATED,
                f"This daemon takes only listed users, and uid {uid} is none.\n"
                f"Ask the admin to run: kernqd user add NAME --uid {uid}",
            )
        # An account that once had this uid keeps what it stored.
        user = self._by_uid[uid] = self._user(
            uid_key(uid) + "-local" * taken, _local_name(uid), admin
        )
        return user

    def _user(self, key: str, name: str, admin: bool) -> User:
        if key not in self.known:
            self.known[key] = User(key, name, self._settings.quotas({}))
        user = self.known[key]
        user.name, user.admin = name, admin
        return user

    def _adopt(self, accounts: dict[str, Account]) -> None:
        quotas = {a.key: self._settings.quotas(a.quotas) for a in accounts.values()}
        self._accounts, self._by_token, self._by_uid = accounts, {}, {}
        for name, account in accounts.items():
            user = self._by_token[account.token_sha256] = self._user(
                account.key, name, account.admin
            )
            if account.uid is not None:
                self._by_uid[account.uid] = user
        for key, user in self.known.items():
            user.quotas = quotas.get(key) or self._settings.quotas({})


def _local_name(uid: int) -> str:
    try:
        return f"{pwd.getpwuid(uid).pw_name}@local"
    except KeyError:
        return f"{uid}@local"
