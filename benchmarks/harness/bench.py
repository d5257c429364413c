"""What a subject is given. Run as a module, this measures one subject."""

import importlib
import json
import os
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

from benchmarks.harness.rows import Figure, Row
from tests.support.daemon import Daemon

T = TypeVar("T")
Samples = Sequence[float] | None


@dataclass(frozen=True)
class Bench:
    backend: str
    quick: bool
    scratch: str
    journal: str  # a line of JSON for each piece of news, so that a crash loses nothing
    isolated: bool  # in a network namespace with nothing but loopback

    @property
    def runtime(self) -> str:
        return "CuPy" if self.backend == "cuda" else "dpctl"

    def pick(self, *, sycl: T, cuda: T, quick: T | None = None) -> T:
        if self.quick and quick is not None:
            return quick
        return cuda if self.backend == "cuda" else sycl

    @contextmanager
    def daemon(self, **settings: Any) -> Iterator[Daemon]:
        """Start `kernqd serve`, with the sandbox on and all else as it comes."""
        daemon = Daemon(
            tempfile.mkdtemp(dir=self.scratch),
            devices=[self.backend],
            sandbox="required",
            cache_dir=Path(self.scratch, "cache"),
            **settings,
        )
        try:
            with daemon.start().connect() as client:
                self._write(device=client.devices()[0].name)
            yield daemon
        finally:
            daemon.stop()

    def record(
        self,
        work: str,
        unit: str,
        ours: Samples,
        peer: str = "",
        theirs: Samples = None,
        percentile: float = 50,
        **more: Any,
    ) -> None:
        left, right = (Figure.of(s, unit, percentile) if s else None for s in (ours, theirs))
        self._add(Row(work, unit, left, peer, right, **more))

    @contextmanager
    def attempt(self, work: str) -> Iterator[None]:
        """Turn a failure into a row, and go on."""
        try:
            yield
        except ModuleNotFoundError as error:
            self._add(Row(work, note=f"{error.name} is not installed"))
        except Exception as error:
            traceback.print_exc()
            self._add(Row(work, failure=f"{type(error).__name__}: {error}"[:200]))

    def _add(self, row: Row) -> None:
        self._write(row=asdict(row))
        print(row.markdown(), flush=True)

    def _write(self, **news: object) -> None:
        with Path(self.journal).open("a") as journal:
            print(json.dumps(news), file=journal)


def main(name: str, settings: str, seconds: str) -> None:
    # Should the harness be killed, this group of processes still ends by itself.
    guard = threading.Timer(float(seconds) + 5, os.killpg, [os.getpid(), signal.SIGKILL])
    guard.daemon = True
    guard.start()
    bench = Bench(**json.loads(settings))
    with bench.attempt(name):
        importlib.import_module(f"benchmarks.subjects.{name}").measure(bench)


if __name__ == "__main__":
    main(*sys.argv[1:])
