"""How a host holds a runtime's model requests to limits of its own, such as ones that processes share."""

from __future__ import annotations

from typing import Protocol

from anvil.core.values import Usage


class RequestMeter(Protocol):
    """Hears of every request of every session, those of lanes and summaries too."""

    def admit(self, model: str, is_priced: bool, /) -> float:
        """The seconds to wait before an attempt. It may block, and an exception fails the request."""

    def confirm(self) -> None:
        """Called after such a wait, in which a limit may have been reached. It too may block or raise."""

    def add(self, usage: Usage, /) -> None:
        """What an attempt used, however it ended, before its session can ask again. It must not block."""
