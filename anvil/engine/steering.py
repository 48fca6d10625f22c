"""What a user says to a prompt while it runs."""

from __future__ import annotations

from anvil.core.values import Text, UserMessage


class Steering:
    """The messages that wait for a prompt's next request."""

    def __init__(self) -> None:
        self.waiting: list[UserMessage] = []  # Taken, but not yet recorded.
        self._is_open = True

    def take(self, text: str) -> bool:
        if self._is_open:
            self.waiting.append(UserMessage((Text(text),), steers=True))
        return self._is_open

    def close(self) -> None:
        """The prompt will make no request that could carry another."""
        self._is_open = False
