"""Keeps API keys out of whatever is shown or written."""

from __future__ import annotations

from collections.abc import Iterable


class Redactor:
    """Call it with a text to get the text without any of the keys."""

    def __init__(self, keys: Iterable[str]) -> None:
        # Longest first, since one key may contain another.
        self._keys = sorted({key for key in keys if _is_secret(key)}, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for key in self._keys:
            text = text.replace(key, "[redacted]")
        return text

    def gives_away_a_key(self, value: str) -> bool:
        """A short key counts only alone, since a placeholder such as ``lm-studio`` may occur in ``PATH``."""
        return any(key == value.strip() or (len(key) >= 16 and key in value) for key in self._keys)


def _is_secret(key: str) -> bool:
    """Servers that need no key are given ``x`` or ``ollama``. Hiding such a word would only garble text."""
    return len(key) >= (8 if key.isalnum() else 4)
