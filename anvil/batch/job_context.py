"""What the jobs of one run of a batch share in a worker process: a runtime, its meter, and the sources."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anvil
from anvil.batch.database import BatchTables, DatabaseError
from anvil.batch.folders import OutFolder, worker_scratch
from anvil.batch.messages import Terms, WorkerSpec
from anvil.batch.options import command_keys
from anvil.batch.sources import Downloads
from anvil.cli.launch import settings_of
from anvil.locks import acquired
from anvil.processes.runner import ProcessRunner


class BatchMeter:
    """The ``request_meter`` that holds all workers to a batch's pace and total cost, through the database."""

    def __init__(self, tables: BatchTables, terms: Terms, default_model: Callable[[], str]) -> None:
        self.halt: str | None = None  # Why no more requests may start.
        self._tables, self._terms, self._default_model = tables, terms, default_model
        self._patiently = tables.database.patiently
        self._lock = threading.Lock()
        self._reporting = threading.Lock()  # Whoever asks for the total waits for what is on its way there.
        self._unreported = 0.0

    def admit(self, model: str, is_priced: bool) -> float:
        if self._terms.max_total_cost_usd is not None and not is_priced:
            problem = f"--max-total-cost-usd needs the price of {model}. Set it under prices in the config."
            with contextlib.suppress(anvil.ConfigError):
                if model == self._default_model():  # Any other fails only the job that names it.
                    self.halt = problem
            raise anvil.AnvilError(problem)
        self.confirm()
        if not self._terms.requests_per_minute:
            return 0
        interval = 60 / self._terms.requests_per_minute
        return self._patiently(lambda: self._tables.book_request(interval))

    def confirm(self) -> None:
        if self.is_exhausted():
            raise anvil.AnvilError(self.halt)

    def add(self, usage: anvil.Usage) -> None:
        with self._lock:
            self._unreported += usage.cost_usd or 0

    def is_exhausted(self) -> bool:
        limit = self._terms.max_total_cost_usd
        if limit is not None and not self.halt and (spent := self._patiently(self._total)) >= limit:
            self.halt = f"The batch has spent ${spent:g}, of a limit of ${limit:g} (--max-total-cost-usd)."
        return self.halt is not None

    def report(self) -> None:
        """Add what has been spent here to the batch's total. Raises ``DatabaseError``."""
        if self._unreported:
            self._total()

    def _total(self) -> float:
        with self._reporting:
            with self._lock:
                dollars, self._unreported = self._unreported, 0
            try:
                return round(self._tables.spend(dollars), 9)
            except DatabaseError:
                self.add(anvil.Usage(cost_usd=dollars))
                raise


class JobContext:
    """What the jobs of one run share, on any thread. The worker closes it once it has been idle a while."""

    def __init__(self, spec: WorkerSpec, tables: BatchTables, terms: Terms) -> None:
        self.tables, self.terms = tables, terms
        self.users, self.used_at = 0, time.monotonic()
        out = OutFolder(Path(spec.out)) if spec.out else None
        self._options = spec.options if out else _merged(terms.options, spec.options)
        self.checkouts, local = (out.checkouts, out.sources) if out else (worker_scratch(), None)
        self.downloads = Downloads((local or self.checkouts) / f"sources-{uuid.uuid4()}", tables, local)
        self.meter: BatchMeter = BatchMeter(tables, terms, lambda: self.runtime.default_model())
        self.runtime = anvil.Runtime(store=True, request_meter=self.meter, **self._options)
        self._unstored: anvil.Runtime | None = None
        self._keys: list[str] | None = None
        self._lock = threading.Lock()

    def learn_keys(self, token: anvil.CancelToken) -> None:
        """Redact the key of each ``api_key_command`` from now on, although no request may have run it yet."""
        with acquired(self._lock, token):
            if self._keys is None:
                self._keys = command_keys(settings_of(self._options), ProcessRunner(os.environ), token)
                self.runtime.redact.learn(self._keys)

    def runtime_for_trials(self, token: anvil.CancelToken) -> anvil.Runtime:
        """Return a runtime that stores no sessions."""
        self.learn_keys(token)
        with self._lock:
            if self._unstored is None:
                self._unstored = anvil.Runtime(**self._options)
                self._unstored.redact.learn(self._keys or ())
            return self._unstored

    def close(self) -> None:
        if self._unstored:
            self._unstored.close()
        self.runtime.close()
        self.downloads.close()
        with contextlib.suppress(DatabaseError):
            self.meter.report()


def _merged(of_batch: dict[str, Any], of_worker: dict[str, Any]) -> dict[str, Any]:
    """Let the worker's flags win. Lists add up, its config's too, so that neither side drops a rule."""
    own = settings_of(of_worker)
    lists = {name: [*sent, *getattr(own, name)] for name, sent in of_batch.items() if isinstance(sent, list)}
    return of_batch | of_worker | lists
