"""The state folder as a whole, and what the last daemon left in it."""

from __future__ import annotations

import time
from pathlib import Path

from kernqd.daemon.state.buffers import BufferFiles, BufferStore
from kernqd.daemon.state.database import Database, JobRecord
from kernqd.daemon.state.history import History
from kernqd.daemon.state.results import Results
from kernqd.daemon.state.unfinished import JobFolder, JobStore


class Stores:
    def __init__(self, state_dir: Path) -> None:
        self.history = History(state_dir, self._survey)
        self.results = Results(state_dir)
        self.space = self.results.space
        self.unfinished, self.buffers = JobStore(state_dir), BufferStore(state_dir)
        self.left_jobs: list[tuple[JobRecord, JobFolder]] = []
        """Those that can go on, in the order of their submission."""
        self.left_buffers: list[BufferFiles] = []

    async def ensure_ours(self) -> None:
        """Raise `UNAVAILABLE` unless this daemon has the folder, and has taken up what was left."""
        if self.history.on_open:
            await self.history.ask(lambda database: None)

    def _survey(self, database: Database) -> None:
        folders = {(folder.user, folder.id): folder for folder in self.unfinished.load()}
        spared = {key for key, folder in folders.items() if folder.can_resume}
        records = database.interrupt_unfinished(time.time(), spared)
        self.left_jobs = [(job, folders.pop((job.user_key, job.id))) for job in records]
        for folder in folders.values():
            folder.delete()
        self.left_buffers = self.buffers.load()
