"""Which model a session and its lanes talk to."""

from __future__ import annotations

import abc
from collections.abc import Mapping

from anvil.core.cancel_token import CancelToken
from anvil.core.model import Model
from anvil.core.values import Value
from anvil.providers.back_off import SessionMemory
from anvil.providers.registry import Providers


class ModelSource(abc.ABC):
    """A model that no provider serves, such as a scripted one."""

    name: str

    @abc.abstractmethod
    def open(self, agent: str | None) -> Model:
        """A line for one conversation: the root's, or that of a lane of this agent."""


class ModelChoice(Value, frozen=True):
    """The model and effort that one prompt runs with."""

    model: str | ModelSource
    effort: str | None


class ModelSelection:
    """The model and effort of one session. A change takes effect at the next prompt."""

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
        self._memory = SessionMemory()
        self._root: tuple[ModelChoice, Model] | None = None

    @property
    def name(self) -> str | None:
        return self.model.name if isinstance(self.model, ModelSource) else self.model

    @property
    def choices(self) -> list[str]:
        return list(dict.fromkeys([*filter(None, [self.name]), *self._providers.choices()]))

    @property
    def efforts(self) -> tuple[str, ...]:
        return self._providers.efforts(self.model) if isinstance(self.model, str) else ()

    def choose(self, token: CancelToken) -> ModelChoice:
        """Settle on a model for one prompt. With none set, this may look for a running Ollama."""
        if not isinstance(self.model, ModelSource):
            default = self._providers.choose(token) if self.model in (None, self._providers.default()) else ""
            self.model = self.model or default
        return ModelChoice(self.model, self.effort)

    def for_root(self, choice: ModelChoice) -> Model:
        if self._root is None or self._root[0] != choice:
            self._root = choice, self._open(choice, None)
        return self._root[1]

    def for_lane(self, choice: ModelChoice, agent: str | None, alias: str | None) -> Model:
        """An attempt at the whole prompt has no agent."""
        if isinstance(choice.model, str) and (target := self._aliases.get((alias or "").casefold())):
            choice = ModelChoice(self._providers.qualify(target), None)
        return self._open(choice, agent)

    def _open(self, choice: ModelChoice, agent: str | None) -> Model:
        if isinstance(choice.model, ModelSource):
            return choice.model.open(agent)
        return self._providers.open(choice.model, choice.effort, self._memory)
