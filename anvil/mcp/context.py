"""What a server is started with, what one call to it brings along, and the ways in which either fails."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from anvil.config.credentials import CredentialFile
from anvil.core.cancel_token import CancelSource, CancelToken
from anvil.core.elicitation import ElicitationHandler, ElicitationMode
from anvil.core.errors import AnvilError, explain, printable_line
from anvil.core.tool import Arguments
from anvil.core.values import Value
from anvil.permissions.rules import PathPatterns

if TYPE_CHECKING:
    from anvil.event_loop import EventLoopThread


MAX_CAUSE_LENGTH = 2000


class ServerContext(Value, frozen=True):
    """What a server needs besides its config. The first of the ``roots`` is the directory that it runs in."""

    roots: tuple[Path, ...]
    elicitation_modes: tuple[ElicitationMode, ...]
    environ: Mapping[str, str]
    credentials: CredentialFile
    event_loop: Callable[[], EventLoopThread]
    whole_environ: Mapping[str, str]  # With the secrets, which no server inherits.


class Caller(Value, frozen=True):
    """The session's side of one call. ``changes`` stays equal for as long as the session changes no file."""

    token: CancelToken
    session: object
    changes: object
    on_elicitation: ElicitationHandler | None
    on_progress: Callable[[str], object]
    hidden: PathPatterns  # What the session's rules keep out of a search.


class RunningCall:
    """One call, which its worker and the event loop share. Its clock stops while the user is asked."""

    def __init__(self, tool: str, arguments: Arguments, caller: Caller, timeout: float) -> None:
        self.tool, self.arguments, self.caller, self._timeout = tool, arguments, caller, timeout
        self.open_questions = 0
        self.over = CancelSource()
        self.restart_clock()

    def deadline(self) -> float:
        return time.monotonic() + self._timeout if self.open_questions else self._deadline

    def restart_clock(self) -> None:
        self._deadline = time.monotonic() + self._timeout


class NotRunError(AnvilError):
    """The connection was lost before the call could run, so it may be sent on the next one."""


class ForgottenError(NotRunError):
    """The server no longer knows the connection, and turned the call away."""


class LoginNeededError(AnvilError):
    """The server wants a login, or one with more scopes. ``challenge`` holds what it demanded."""

    def __init__(self, message: str, challenge: dict[str, str]) -> None:
        super().__init__(message)
        self.challenge = challenge


def first_cause(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def describe(error: BaseException) -> str:
    """Put the cause on one printable line, since part of it is the server's own text."""
    return printable_line(explain(first_cause(error))[:MAX_CAUSE_LENGTH])
