"""What a model is told of the permission mode, and of all else that changes between its requests."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from anvil.core.events import Notice
from anvil.core.results import storable
from anvil.core.values import Hint
from anvil.engine.prompt_config import Change, News
from anvil.tools.background import BackgroundCommands

_MODES = {
    "default": "edits and commands may need the user's approval",
    "acceptEdits": "edits need no approval",
    "readOnly": "edits, and commands that could change anything, are refused",
    "plan": "edits are refused until the user approves a plan",
    "bypassPermissions": "edits and commands need no approval",
}
_CHANGED = "[The permission mode has changed.]"


def mode_line(mode: str) -> str:
    return f"Permission mode: {mode} ({_MODES[mode]})" if mode in _MODES else ""


def news(commands: BackgroundCommands, first_mode: str = "", mode: Callable[[], str] = str) -> News:
    """Return a ``PromptConfig.news``. The system prompt keeps ``first_mode``, so that it stays cached."""

    def since() -> Iterator[Change | Hint | Notice]:
        if now := mode():
            yield Change(_CHANGED, mode_line(now), now == first_mode)
        for line, text in commands.take_ended():
            yield Notice("info", storable(line))
            yield Hint(storable(text))

    return since
