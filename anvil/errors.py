"""The errors that Anvil raises to its caller."""

from __future__ import annotations

from typing import TYPE_CHECKING

from actors.errors import AnvilError as AnvilError
from actors.errors import BusyError as BusyError
from actors.errors import ClosedError as ClosedError
from actors.errors import UsageError as UsageError

if TYPE_CHECKING:
    from actors.events import Result


class ConfigError(AnvilError):
    """The config file, the environment or the choice of model is wrong."""


class LimitError(AnvilError):
    """The runtime already holds ``max_sessions`` sessions."""


class UnknownSessionError(AnvilError):
    """No stored session has that id."""


class StoreError(AnvilError):
    """The session store cannot be read or written. It has been left as it was."""


class PromptError(AnvilError):
    """A prompt failed, most often because of its model. ``result`` holds what it had done by then."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return str(self.result.error)
