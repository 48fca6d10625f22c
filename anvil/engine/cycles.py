"""Notices that a model goes round in a cycle: the same calls, with the same results. Pure."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

import msgspec

from anvil.core.values import Outcome
from anvil.engine.effects import StopError
from anvil.engine.step import Call

LONGEST_CYCLE = 5  # In steps.
TELL_EVERY = 3  # Rounds.


class Cycles:
    """Follows the steps of one prompt or lane."""

    def __init__(self) -> None:
        self._recent: deque[int] = deque(maxlen=LONGEST_CYCLE)
        # For each length of cycle, how many steps in a row were the same as the one that far back.
        self._matches = dict.fromkeys(range(1, LONGEST_CYCLE + 1), 0)

    def advice(self, calls: Sequence[Call], outcomes: Sequence[Outcome], max_repeats: int) -> str | None:
        """What to tell the model after a step. Raises ``StopError`` at ``max_repeats``."""
        step = hash(frozenset(map(_fingerprint, calls, outcomes)))
        for length, matches in self._matches.items():
            is_same = length <= len(self._recent) and self._recent[-length] == step
            self._matches[length] = matches + 1 if is_same else 0
        self._recent.append(step)
        length = max(self._matches, key=lambda length: self._matches[length] // length)
        repeats, into_next_round = divmod(self._matches[length], length)
        what = "step" if length == 1 else f"{length} steps"
        if 0 < max_repeats <= repeats:
            cause = f"The model took the same {what} {repeats + 1} times, with the same results"
            raise StopError("max_turn_requests", f"{cause} (--max-repeats).")
        if into_next_round or (repeats + 1) % TELL_EVERY:
            return None
        return (
            f"You have repeated the same {what} {repeats + 1} times, with the same results. Unless you are "
            "waiting for something to change, try something different, or answer with what you have."
        )


def _fingerprint(call: Call, outcome: Outcome) -> tuple[object, ...]:
    """Neither the order of the arguments counts, nor the words in which a model describes its call."""
    arguments = {name: value for name, value in call.arguments.items() if name != "description"}
    return call.card.tool, msgspec.json.encode(arguments, order="sorted"), outcome.text, outcome.images
