"""Holds the model requests of all workers to a batch's pace and total cost."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable

import anvil
from anvil.batch.database import Database, DatabaseError
from anvil.batch.messages import Terms


class BatchMeter:
    """The ``request_meter`` of a worker's runtime. The pace and the total are one row of the database."""

    def __init__(
        self, database: Database, batch: str, terms: Terms, default_model: Callable[[], str]
    ) -> None:
        self.halt: str | None = None  # Why no more requests may start.
        self._database, self._batch, self._terms = database, batch, terms
        self._default_model = default_model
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
        return self._database.patiently(lambda: self._database.book_request(self._batch, interval))

    def confirm(self) -> None:
        if self.is_exhausted():
            raise anvil.AnvilError(self.halt)

    def add(self, usage: anvil.Usage) -> None:
        with self._lock:
            self._unreported += usage.cost_usd or 0

    def is_exhausted(self) -> bool:
        limit = self._terms.max_total_cost_usd
        if limit is not None and not self.halt and (spent := self._database.patiently(self._total)) >= limit:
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
                return round(self._database.spend(self._batch, dollars), 9)
            except DatabaseError:
                self.add(anvil.Usage(cost_usd=dollars))
                raise
