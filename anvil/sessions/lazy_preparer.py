"""Lets a session open before the tools and the prompts have been imported."""

from __future__ import annotations

from collections.abc import Callable

from anvil.core.cancel_token import CancelToken
from anvil.core.events import Event
from anvil.core.prompt import Prompt
from anvil.engine.progress import PromptProgress
from anvil.engine.prompt_config import Prepared, PromptConfig, PromptPreparer, SessionState
from anvil.sessions.on_demand import OnDemand
from anvil.sessions.resources import SessionResources


class LazyPreparer:
    """Implements ``PromptPreparer``, by making the real one when the first prompt comes."""

    def __init__(self, session: SessionResources, emit: Callable[[Event], object]) -> None:
        def make() -> PromptPreparer:
            from anvil.sessions.prompt_preparer import SessionPromptPreparer

            return SessionPromptPreparer(session, emit)

        self._real = OnDemand(make)

    def prepare(self, prompt: Prompt, state: SessionState, token: CancelToken) -> Prepared:
        return self._real().prepare(prompt, state, token)

    def resume(self, progress: PromptProgress, state: SessionState, token: CancelToken) -> PromptConfig:
        return self._real().resume(progress, state, token)
