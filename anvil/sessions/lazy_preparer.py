"""Lets a session open before the tools and the prompts have been imported."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from anvil.catalog.team_file import TeamFile
from anvil.core.cancel_token import CancelToken
from anvil.core.events import Event
from anvil.core.prompt import Prompt
from anvil.engine.progress import PromptProgress
from anvil.engine.prompt_config import Prepared, PromptConfig, PromptPreparer, SessionState
from anvil.sessions.on_demand import OnDemand
from anvil.sessions.resources import SessionResources


class LazyPreparer:
    """Implements ``PromptPreparer``, by making the real one when the first prompt comes."""

    def __init__(
        self, session: SessionResources, emit: Callable[[Event], object], team_files: Sequence[TeamFile]
    ) -> None:
        def make() -> PromptPreparer:
            from anvil.sessions.prompt_preparer import SessionPromptPreparer

            return SessionPromptPreparer(session, emit, self._note)

        self._real = OnDemand(make)
        self._team_files = team_files

    def prepare(self, prompt: Prompt, state: SessionState, token: CancelToken) -> Prepared:
        return self._real().prepare(prompt, state, token)

    def resume(self, progress: PromptProgress, state: SessionState, token: CancelToken) -> PromptConfig:
        return self._real().resume(progress, state, token)

    def screens_prompts(self) -> bool:
        """Whether the files had a hook for prompts when last read. A cancel cannot wait to read them anew."""
        hooks = (hook for file in self._team_files for hook in file.contents.hooks)
        return any(hook.event == "UserPromptSubmit" for hook in hooks)

    def _note(self, team_files: Sequence[TeamFile]) -> None:
        self._team_files = team_files
