"""The session that the chat is in, and the ways to move to another."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import anvil
from anvil.cli.launch import open_session, whole_id
from anvil.cli.terminal import one_line
from anvil.config.settings import Settings

MAX_OFFERED = 99


class ChatSessions:
    """A move that fails raises ``AnvilError`` and leaves the current session open.

    One that succeeds returns the line that tells how to go back, if that is possible.
    """

    def __init__(
        self,
        runtime: anvil.Runtime,
        flags: Mapping[str, Any],
        settings: Settings,
        tell: Callable[[anvil.Event], object],
    ) -> None:
        self.runtime, self.tell = runtime, tell
        self._settings = settings
        self._flags = {name: value for name, value in flags.items() if name != "continue"}
        self._options: dict[str, Any] = {"sink": self, "lane_events": True, "lane_text": False}
        self.current = open_session(runtime, flags, settings, **self._options)
        self.is_unused = flags.get("resume") is None and "continue" not in flags  # It is then not kept.
        if not self.is_unused:  # Or --fork is for the session that is still to be chosen.
            self._flags.pop("fork", None)

    def others(self) -> list[anvil.SessionInfo]:
        """Return the directory's other sessions that have been prompted, the latest first."""
        found = self.runtime.list_sessions(self.current.cwd, unused=False, limit=MAX_OFFERED)
        return [info for info in found if info.id != self.current.id and info.title]

    def clear(self) -> str:
        return self._move(self.runtime.new_session(self.current.cwd, **self._inherited()), is_unused=True)

    def fork(self) -> str:
        return self._move(self.runtime.fork_session(self.current.id, **self._inherited()), self.is_unused)

    def resume(self, given: str) -> str:
        """``given`` is a number in ``others``, the start of an id, or a part of one title."""
        others = self.others()
        if given.isdecimal() and len(given) < 3:
            named = others[int(given) - 1 : int(given)]
            if not named:
                raise anvil.UsageError(f"The list has no session {given}.")
        else:
            given = whole_id(self.runtime, given)
            named = [info for info in others if given.casefold() in (info.title or "").casefold()]
        flags = {**self._flags, "resume": named[0].id if len(named) == 1 else given}
        session = open_session(self.runtime, flags, self._settings, **self._options)
        self._flags.pop("fork", None)
        return self._move(session, is_unused=False)

    def leave(self) -> str:
        """Close the current session, and delete it if it is unused."""
        self.current.close()
        if self.is_unused:
            self.runtime.delete_session(self.current.id)
        is_gone = self.is_unused or self._settings.no_store
        return "" if is_gone else f"anvil chat --resume {one_line(self.current.id)}"

    def _inherited(self) -> dict[str, Any]:
        chosen = ("permission_mode", "model", "reasoning_effort")
        return self._options | {name: getattr(self.current, name) for name in chosen}

    def _move(self, session: anvil.Session, is_unused: bool) -> str:
        try:
            return self.leave()
        finally:
            self.current, self.is_unused = session, is_unused
