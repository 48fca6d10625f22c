"""When each call of a step may start, and where its result goes. Pure: no threads and no clock.

A step has three phases, and each begins when the one before is over:

1. the serial calls, which may mutate, may ask or are unknown: one at a time, in the model's order;
2. the safe calls, six at a time unless ``max_parallel`` is set, each starting as soon as there is room,
   where a call with several attempts counts once for each;
3. the landings of worktree lanes, one at a time, in dispatch order.
"""

from __future__ import annotations

import heapq
from collections.abc import Sequence

from anvil.core.values import Outcome


def dispatch_order(safe: Sequence[bool]) -> list[int]:
    """For each dispatch index, the call's position in the model's order."""
    return sorted(range(len(safe)), key=safe.__getitem__)


class Schedule:
    """The order of one step's calls, and their outcomes by dispatch index."""

    def __init__(self, safe: Sequence[bool], max_parallel: int, lanes: Sequence[int] = ()) -> None:
        """``safe`` is by dispatch index, and so is how many ``lanes`` each call would run at once."""
        self.outcomes: list[Outcome | None] = [None] * len(safe)
        self.running: set[int] = set()
        self._safe = safe
        self._max_parallel = max_parallel
        self._widths = [min(count, max_parallel) for count in lanes] or [1] * len(safe)
        self._next, self._end = 0, len(safe)
        self._landings: list[int] = []
        self._exclusive = False

    def take(self) -> int | None:
        """The index of a call that may start now, which then counts as running."""
        if self.running and self._exclusive:
            return None
        if self._next < self._end:
            if sum(self._widths[index] for index in (*self.running, self._next)) > self._max_parallel:
                return None
            index, self._exclusive = self._next, not self._safe[self._next]
            self._next += 1
        elif self._landings and not self.running:
            index, self._exclusive = heapq.heappop(self._landings), True
        else:
            return None
        self.running.add(index)
        return index

    def record(self, index: int, outcome: Outcome) -> None:
        self.running.remove(index)
        self.outcomes[index] = outcome

    def defer(self, index: int) -> None:
        """Have a call taken once more, because it has a change to land."""
        self.running.remove(index)
        heapq.heappush(self._landings, index)

    @property
    def queued(self) -> list[int]:
        """The calls whose changes wait to land, in the order that they will."""
        return sorted(self._landings)

    def halt(self) -> None:
        """Start no more calls. Landings are still taken, so that each can say what became of its change."""
        self._end = self._next

    @property
    def finished(self) -> bool:
        return not (self.running or self._landings or self._next < self._end)
