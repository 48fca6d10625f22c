"""A lane's limits on turns, tokens and time. Its agent can lower what it inherits, and never raise it.

By default a lane has no token budget and no deadline. Both are opt-ins.
"""

from __future__ import annotations

from typing import TypeVar

from anvil.catalog.agent import Agent
from anvil.config.settings import Settings
from anvil.core.values import Value

N = TypeVar("N", int, float)


class LaneLimits(Value, frozen=True):
    """Zero means no limit."""

    max_turns: int
    token_budget: int
    timeout_secs: float


def limits_of(agent: Agent, inherited: Settings) -> LaneLimits:
    """An agent's own budget and deadline count only with ``lane_controls``."""
    controlled = inherited.lane_controls
    return LaneLimits(
        _lowest(inherited.max_turns, agent.max_turns),
        _lowest(inherited.lane_token_budget, agent.token_budget if controlled else 0),
        _lowest(inherited.lane_timeout_secs, agent.timeout_secs if controlled else 0),
    )


def _lowest(*limits: N) -> N:
    return min(filter(None, limits), default=limits[0])
