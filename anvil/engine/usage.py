"""The one place where usage is added up."""

from __future__ import annotations

import math
import threading

from anvil.core.errors import ConfigError, StopError
from anvil.core.model import Model
from anvil.core.values import Usage


class UsageMeter:
    """The running total of a session, a prompt or a lane. What is added counts for its ``parent`` too.

    So a prompt's meter shows what its lanes have spent as they spend it. Any thread may use it.
    """

    def __init__(self, parent: UsageMeter | None = None, start: Usage | None = None) -> None:
        self.usage = start or Usage()
        self.max_cost_usd = 0.0  # Or 0 for no limit. It binds the meters below this one too.
        self._parent = parent
        self._lock = threading.Lock()

    def add(self, usage: Usage) -> None:
        with self._lock:
            self.usage += usage
        if self._parent:
            self._parent.add(usage)

    def dollars_left(self) -> float:
        own = self.max_cost_usd - (self.usage.cost_usd or 0) if self.max_cost_usd else math.inf
        return min(own, self._parent.dollars_left()) if self._parent else own

    def stop_if_spent(self, note: str = "") -> None:
        if (limit := self.max_cost_usd) and (spent := self.usage.cost_usd or 0) >= limit:
            cause = f"The prompt spent ${spent:g}, of a limit of ${limit:g} (--max-cost-usd)."
            raise StopError("max_tokens", f"{cause} {note}".rstrip())
        if self._parent:
            self._parent.stop_if_spent(note)

    def admit(self, model: Model) -> None:
        """Raise unless a request to the model may start."""
        if self.max_cost_usd:
            require_price(model)
            if self.usage.cost_usd is None and self.usage != Usage():
                raise ConfigError(
                    "--max-cost-usd cannot be kept: what the prompt has spent so far is unknown."
                )
            self.stop_if_spent()
        if self._parent:
            self._parent.admit(model)


def require_price(model: Model) -> None:
    if not model.traits.is_priced:
        raise ConfigError(
            f"--max-cost-usd needs the price of {model.name}. Set it under prices in the config."
        )
