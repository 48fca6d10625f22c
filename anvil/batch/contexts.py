"""The runtimes of a worker process: one for each run of a batch that it has jobs of."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import anvil
from anvil.batch.database import Database, DatabaseError
from anvil.batch.folders import OutFolder, worker_scratch
from anvil.batch.job_run import JobContext
from anvil.batch.messages import Terms, WorkerSpec
from anvil.batch.meter import BatchMeter
from anvil.batch.sources import Downloads
from anvil.cli.launch import settings_of

IDLE_SECS = 60


@dataclass
class _Open:
    context: JobContext
    cleanup: contextlib.ExitStack
    users: int = 0
    used_at: float = field(default_factory=time.monotonic)


class Contexts:
    """Any thread may use it."""

    def __init__(self, spec: WorkerSpec, database: Database) -> None:
        self._spec, self._database = spec, database
        self._lock = threading.Lock()
        self._open: dict[str, _Open] = {}  # By run.
        self._own_terms: Terms | None = None  # A batch's own workers end with its run.

    @contextlib.contextmanager
    def using(self, batch: str) -> Iterator[JobContext]:
        terms = self._own_terms or self._database.patiently(lambda: self._database.terms(batch))
        self._own_terms = terms if self._spec.out else None
        with self._lock:
            if (entry := self._open.get(terms.run)) is None:
                entry = self._open[terms.run] = self._make(batch, terms)
            entry.users += 1
        try:
            yield entry.context
        finally:
            with self._lock:
                entry.users, entry.used_at = entry.users - 1, time.monotonic()

    def tidy(self) -> None:
        """Report what has been spent, and close what is idle. Raises ``DatabaseError``."""
        for run, entry in self._open.copy().items():
            entry.context.meter.report()
            with self._lock:
                if entry.users or time.monotonic() < entry.used_at + IDLE_SECS:
                    continue
                del self._open[run]
            entry.cleanup.close()

    def close(self) -> None:
        for entry in self._open.copy().values():
            entry.cleanup.close()
            with contextlib.suppress(DatabaseError):
                entry.context.meter.report()

    def _make(self, batch: str, terms: Terms) -> _Open:
        cleanup = contextlib.ExitStack()
        if self._spec.out:
            out, options = OutFolder(Path(self._spec.out)), self._spec.options
            checkouts, local = out.checkouts, out.sources
        else:
            checkouts, local, options = worker_scratch(), None, _merged(terms.options, self._spec.options)
        downloads = Downloads((local or checkouts) / f"sources-{uuid.uuid4()}", self._database, batch, local)
        cleanup.callback(downloads.close)
        meter = BatchMeter(self._database, batch, terms, lambda: runtime.default_model())
        runtime: anvil.Runtime = cleanup.enter_context(
            anvil.Runtime(store=True, request_meter=meter, **options)
        )
        making = threading.Lock()
        unstored = functools.cache(lambda: cleanup.enter_context(anvil.Runtime(**options)))

        def for_trials() -> anvil.Runtime:
            with making:
                return unstored()

        context = JobContext(
            for_trials=for_trials,
            terms=terms,
            runtime=runtime,
            meter=meter,
            checkouts=checkouts,
            downloads=downloads,
        )
        return _Open(context, cleanup)


def _merged(of_batch: dict[str, Any], of_worker: dict[str, Any]) -> dict[str, Any]:
    """The worker's flags win. Lists add up, its config's too, so that neither side drops a rule."""
    own = settings_of(of_worker)
    lists = {name: [*sent, *getattr(own, name)] for name, sent in of_batch.items() if isinstance(sent, list)}
    return of_batch | of_worker | lists
