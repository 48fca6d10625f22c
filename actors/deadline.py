"""A lane's deadline, which stands still while the lane waits for the user."""

from __future__ import annotations

from collections.abc import Callable

from actors.ports import Stage


class Deadline:
    def __init__(self, stage: Stage, seconds: float, expire: Callable[[], object]) -> None:
        """It starts paused. Zero seconds means no deadline."""
        self._stage = stage
        self._expire = expire
        self._left = seconds or None
        self._since = 0.0
        self._call_off: Callable[[], object] | None = None

    def resume(self) -> None:
        if self._left is not None and self._call_off is None:
            self._since = self._stage.now()
            self._call_off = self._stage.later(max(self._left, 0), self._expire)

    def pause(self) -> None:
        if self._left is not None and self._call_off is not None:
            self._call_off()
            self._call_off = None
            self._left -= self._stage.now() - self._since
