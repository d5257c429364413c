"""What a soak is asked to do."""

import math
from dataclasses import dataclass, field


def _option(default, help):
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True)
class Plan:
    jobs: int = _option(50_000, "stop once this many results have been checked")
    seconds: float = _option(math.inf, "or once the clients have worked for this long")
    clients: int = _option(32, "half use the Unix socket, and half a relay to a loopback port")
    users: int = _option(8, "the clients are dealt out among these")
    processes: int = _option(4, "the clients are threads in these")
    backend: str = _option("sycl", "sycl or cuda")
    seed: int = _option(0, "it fixes each client's choices, but not how they interleave")
    laps: int = _option(5, "the daemon is measured at rest after each; the first two are warm-up")
    restarts: int = _option(6, "of the daemon, in a last lap, by SIGKILL and SIGTERM in turn")
    kill_seconds: float = _option(3.0, "mean time between kills of a worker or a compiler")
    drop_seconds: float = _option(4.0, "mean time between drops of each relay's connection")
    outages: float = _option(0.03, "the share of drops that last too long to be mended")
    hang_seconds: float = _option(120.0, "a round that takes longer has hung")
    own_card: int = _option(1, "0 if other programs use the card, so its memory cannot be audited")

    @property
    def watches_card(self):
        return self.backend == "cuda" and bool(self.own_card)

    @property
    def quota(self):
        """Each user's device memory: so little that jobs wait for it, and tiles are needed."""
        return max(2, math.ceil(self.clients / self.users)) * (6 << 20)
