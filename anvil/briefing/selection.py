"""Which model a session and its lanes talk to."""

from __future__ import annotations

import abc
from collections.abc import Mapping

from actors.cancel import CancelToken
from actors.model import Model
from actors.records import Value
from anvil.catalog.agent import Agent
from anvil.providers.registry import Providers


class ModelSource(abc.ABC):
    """A model that no provider serves, such as a scripted one."""

    name: str

    @abc.abstractmethod
    def open(self, agent: str | None) -> Model:
        """A line for one conversation: the root's, or that of a lane of this agent."""


class Pick(Value, frozen=True):
    model: str | ModelSource
    effort: str | None


class Selection:
    """One session's choice. A change takes effect at the next prompt."""

    def __init__(
        self,
        providers: Providers,
        aliases: Mapping[str, str],
        model: str | ModelSource | None,
        effort: str | None,
    ) -> None:
        self.model = model
        self.effort = effort
        self._providers = providers
        self._aliases = {alias.casefold(): target for alias, target in aliases.items()}
        self._root: tuple[Pick, Model] | None = None

    @property
    def name(self) -> str | None:
        return self.model.name if isinstance(self.model, ModelSource) else self.model

    @property
    def choices(self) -> list[str]:
        return list(dict.fromkeys([*filter(None, [self.name]), *self._providers.choices()]))

    @property
    def efforts(self) -> tuple[str, ...]:
        return self._providers.efforts(self.model) if isinstance(self.model, str) else ()

    def pick(self, token: CancelToken) -> Pick:
        """Settle on a model for one prompt. With none set, this may look for a running Ollama."""
        if not isinstance(self.model, ModelSource):
            default = self._providers.choose(token) if self.model in (None, self._providers.default()) else ""
            self.model = self.model or default
        return Pick(self.model, self.effort)

    def for_root(self, pick: Pick) -> Model:
        if self._root is None or self._root[0] != pick:
            self._root = pick, self._open(pick, None)
        return self._root[1]

    def for_lane(self, pick: Pick, agent: Agent) -> Model:
        if isinstance(pick.model, str) and (target := self._aliases.get((agent.model or "").casefold())):
            pick = Pick(self._providers.qualify(target), None)
        return self._open(pick, agent.name)

    def _open(self, pick: Pick, agent: str | None) -> Model:
        if isinstance(pick.model, ModelSource):
            return pick.model.open(agent)
        return self._providers.open(pick.model, pick.effort)
