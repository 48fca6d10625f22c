"""When a model request may be sent: the waits after a failure, and the limits that a host sets."""

from __future__ import annotations

import time
from typing import Protocol

import msgspec

from anvil.core.values import Usage

RATE_LIMIT_PATIENCE = 300


class RateLimit(msgspec.Struct):
    """One provider's rate limit, as the root and the lanes of one session have met it."""

    until: float = 0  # On the monotonic clock. No request starts before then.
    rounds: int = 0  # Of refusals in a row. Those of lanes that set out together count as one.

    def extend(self, retry_after: float | None) -> float:
        """Take in a refusal. Returns how long its request is to wait."""
        now = time.monotonic()
        if now >= self.until:
            self.rounds += 1
        if now >= self.until or retry_after:
            self.until = max(self.until, now + (retry_after or _spread(self.rounds) / 2))
        return self.wait()

    def wait(self) -> float:
        """How long a request must wait. The random part brings lanes back apart."""
        left = self.until - time.monotonic()
        return left + _up_to(_spread(self.rounds)) if left > 0 else 0


class SessionMemory(msgspec.Struct):
    """What the conversations of one session know together. It changes only on the event loop."""

    rate_limits: dict[str, RateLimit] = {}  # By model.
    warnings: set[str] = set()  # Each is given once.


def retry_delay(retry: int, retry_after: float | None) -> float:
    return (retry_after or _spread(retry) / 2) + _up_to(_spread(retry))


def _spread(number: int) -> float:
    return 0.25 * 2.0 ** min(number, 6)


def _up_to(seconds: float) -> float:
    """A random wait, by the system's generator: a host that seeds ``random`` would align all its lanes."""
    import random

    return random.SystemRandom().uniform(0, seconds)


class RequestMeter(Protocol):
    """Hears of every request of every session, those of lanes and summaries too."""

    def admit(self, model: str, is_priced: bool, /) -> float:
        """The seconds to wait before a try. It may block, and an exception fails the request."""

    def confirm(self) -> None:
        """Called after such a wait, in which a limit may have been reached. It too may block or raise."""

    def add(self, usage: Usage, /) -> None:
        """What a try used, however it ended, before its session can ask again. It must not block."""
