"""Where a batch and a worker keep their files."""

from __future__ import annotations

import os
import uuid
from pathlib import Path

from anvil.config.app_dirs import AppDirs
from anvil.locks import file_lock

TRIAL = "trial-"  # It starts the name of a checkout in which a commit is checked.


class OutFolder:
    """The places in ``--out``."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.results = path / "results.jsonl"
        self.patches = path / "patches"
        self.state = path / ".anvil-batch"
        self.ledger = self.state / "ledger.db"
        self.queue = self.state / "queue.db"
        self.batch_lock = self.state / "batch.lock"
        self.workers_lock = self.state / "workers.lock"
        self.running_lock = self.state / "running.lock"  # A report tests it, which must keep no batch out.
        self.superseded = self.state / "superseded"
        self.branches = path / "branches"
        self.sources = self.state / "sources"
        self.checkouts = path / "checkouts"  # Some test runners skip all that lies in a hidden folder.


def machine_folder() -> Path:
    """Return the folder that all batches and workers of this machine share, beside the stored sessions."""
    folder = AppDirs.find(os.environ).data / "batch"
    folder.parent.mkdir(0o700, parents=True, exist_ok=True)
    folder.mkdir(exist_ok=True)
    return folder


def machine_id() -> str:
    """Name the stored sessions that this process reaches. A container's host name would not last."""
    path = machine_folder() / "machine"
    with file_lock(path):
        if not path.stat().st_size:
            path.write_text(uuid.uuid4().hex)
        return path.read_text()


def worker_scratch() -> Path:
    """Return the folder for the checkouts and sources of ``anvil worker``."""
    return AppDirs.find(os.environ).cache / "batch"
