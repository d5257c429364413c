"""What a client, and every program, buffer and queue that it has made, have in common."""

from __future__ import annotations

import itertools
import os
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from kernq.errors import invalid
from kernq.session.config import Target
from kernq.session.link import Link, check_not_forked
from kernq.session.pipeline import Sender
from kernq.session.transfer import Mover
from kernq.session.updates import Extent, Updates

_numbers = itertools.count()

sessions: weakref.WeakValueDictionary[bytes, Session] = weakref.WeakValueDictionary()
"""Those of this process by their keys, the oldest first."""


def new_id() -> str:
    """An id for a program or a buffer. No two in a process are alike, whatever their clients."""
    return str(next(_numbers))


class Session:
    """The connection stays open until `close`, or for as long as anything refers to this."""

    def __init__(
        self,
        target: Target,
        device: str,
        shared_memory: bool,
        on_close: Callable[[], None],
        worker: str = "",
    ) -> None:
        """`worker` names one apart from the user's common one: see `Hello` in the protocol."""
        self.link = Link(target, device, shared_memory, worker)
        self.mover = Mover(self.link, shared_memory)
        self.sender = Sender()
        self.updates: dict[Updates, Extent] = {}
        self.kept: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        """The allocation of each kept buffer that is open, so that its uses have one order."""
        self.close = weakref.finalize(self, _close, self.link, self.sender, on_close)
        self.address, self.device, self.key = target.address, device, os.urandom(8)
        sessions[self.key] = self

    def __reduce__(self) -> NoReturn:
        raise invalid(
            "A Client cannot be pickled: it is a connection, and may hold your token.\n"
            "Send its kernels, which can be, or call kernq.connect(address) in the other process."
        )

    def call(self, method: str, request: Any, client_id: str = "") -> Any:
        channel = self.link.channel
        check_not_forked()
        for reference in sessions.valuerefs():  # One client may ask about another's jobs.
            if (session := reference()) and session.address == self.address:
                session.link.credit.settle()
        return self.link.call(
            client_id or self.link.ensure_open(),
            lambda: getattr(channel.stub, method)(request, metadata=channel.metadata),
        )


def _close(link: Link, sender: Sender, on_close: Callable[[], None]) -> None:
    try:
        sender.close()
        link.close()
    finally:
        on_close()
