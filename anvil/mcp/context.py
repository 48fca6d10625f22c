"""What a server is started with, and what one call to it brings along."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from anvil.config.credentials import CredentialFile
from anvil.core.cancel_token import CancelSource, CancelToken
from anvil.core.elicitation import ElicitationHandler, ElicitationMode
from anvil.core.tool import Arguments
from anvil.core.values import Value
from anvil.permissions.rules import PathPatterns

if TYPE_CHECKING:
    from anvil.event_loop import EventLoopThread


class ServerContext(Value, frozen=True):
    """All but a server's own config. The first of the ``roots`` is the directory that it runs in."""

    roots: tuple[Path, ...]
    elicitation_modes: tuple[ElicitationMode, ...]
    environ: Mapping[str, str]
    credentials: CredentialFile
    event_loop: Callable[[], EventLoopThread]
    whole_environ: Mapping[str, str]  # With the secrets, which no server inherits.


class Caller(Value, frozen=True):
    """The session's side of one call. ``changes`` stays equal for as long as the session changes no file."""

    token: CancelToken
    session: object = None
    changes: object = None
    on_elicitation: ElicitationHandler | None = None
    on_progress: Callable[[str], object] | None = None
    hidden: PathPatterns = PathPatterns()  # What the session's rules keep out of a search.


class RunningCall:
    """One call, which its worker and the event loop share. Its clock stops while the user is asked."""

    def __init__(self, tool: str, arguments: Arguments, caller: Caller, timeout: float) -> None:
        self.tool = tool
        self.arguments = arguments
        self.caller = caller
        self.open_questions = 0
        self.over = CancelSource()
        self._timeout = timeout
        self.restart_clock()

    @property
    def deadline(self) -> float:
        return time.monotonic() + self._timeout if self.open_questions else self._deadline

    def restart_clock(self) -> None:
        self._deadline = time.monotonic() + self._timeout
