"""The gate's questions, and when the keyboard may answer them."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable

import anvil
from anvil.cli import question
from anvil.cli.chat.scrollback import Scrollback
from anvil.cli.terminal import one_line

REACTION_SECS = 0.25  # A key that comes sooner after a question was not typed in answer to it.
PAUSE_SECS = 0.5  # Nor was one that goes on from a run of typing.


class Questions:
    """Shows one at a time. It takes the keyboard only once the input is empty and the typing has paused."""

    def __init__(self, session: Callable[[], anvil.Session], scrollback: Scrollback) -> None:
        self.has_keyboard = False
        self._session = session
        self._scrollback = scrollback
        self._open: deque[anvil.PermissionRequested] = deque()
        self._shown_at: float | None = None
        self._typed_at = 0.0

    @property
    def is_waiting(self) -> bool:
        return bool(self._open) and not self.has_keyboard

    @property
    def call_id(self) -> str | None:
        """The call that the shown question is about."""
        return self._open[0].call.call_id if self._open else None

    @property
    def choices(self) -> list[str]:
        return list(question.choices(self._open[0])) if self.has_keyboard else []

    def show(self, event: anvil.Event) -> None:
        if isinstance(event, anvil.PermissionRequested):
            self._open.append(event)
            if len(self._open) == 1:
                self._print()
        elif isinstance(event, anvil.CallFinished):  # A cancel or a deadline may have ended the call.
            for request in [each for each in self._open if each.call.call_id == event.call_id]:
                self._close(request)

    def typed(self) -> None:
        if not self.has_keyboard:
            self._typed_at = time.monotonic()

    def drawn(self, draft: str) -> None:
        """All that was printed has now gone to the terminal."""
        now = time.monotonic()
        if self.is_waiting:
            self._shown_at = self._shown_at or now
            is_calm = now > max(self._shown_at + REACTION_SECS, self._typed_at + PAUSE_SECS)
            self.has_keyboard = is_calm and not draft

    def answer(self, line: str) -> bool:
        """False if the line is no answer."""
        request = self._open[0]
        if (answer := question.understand(request, line.strip())) is None:
            return False
        self._session().answer(request.request_id, *answer)
        self._close(request)
        return True

    def _close(self, request: anvil.PermissionRequested) -> None:
        was_shown = request is self._open[0]
        self._open.remove(request)
        if was_shown:
            self.has_keyboard, self._shown_at = False, None
            if self._open:
                self._print()

    def _print(self) -> None:
        request = self._open[0]
        title = one_line(self._scrollback.open_calls.title(request.call, request.lane))
        self._scrollback.question(request, title)
