"""What the engine itself says to a model, and when, as when the model repeats the same calls. Pure."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

import msgspec

from anvil.core.records import OutputSchema
from anvil.core.values import Hint, Outcome, UserMessage
from anvil.engine.effects import StopError
from anvil.engine.step import Call

LONGEST_CYCLE = 5  # In steps.
TELL_EVERY = 3  # Rounds.


def last_turn() -> UserMessage:
    return hint("This is your last turn. Call no more tools: answer now with what you have found.")


def schema_wanted(output: OutputSchema) -> Hint:
    schema = msgspec.json.encode(output.schema).decode()
    return Hint(f"When you are done, answer with only JSON that fits this JSON Schema:\n{schema}")


def correction(errors: Sequence[str]) -> UserMessage:
    listed = "\n".join(f"- {error}" for error in errors)
    return hint(f"Your answer does not fit the JSON Schema:\n{listed}\nAnswer again, with only the JSON.")


def hint(text: str) -> UserMessage:
    return UserMessage((Hint(text),))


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
