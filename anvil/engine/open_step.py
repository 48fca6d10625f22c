"""Gives each call of a step exactly one result, even if a kill or a cancel left it with none."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from anvil.core.records import (
    CallBegan,
    CallEnded,
    ImagesDropped,
    PromptEnded,
    Record,
    Replied,
    Resumed,
    Shortened,
    Summarized,
    Undone,
    Withheld,
)
from anvil.core.results import interrupted, not_run
from anvil.core.values import Outcome, ToolResult, Turn, UserMessage

KILLED = "Anvil was stopped"

# A step has ended before any of these is written, so one that follows an open step shows a kill. Every other
# kind of record may come in mid-step.
BETWEEN_STEPS = frozenset(
    {UserMessage, Resumed, Replied, Summarized, Shortened, ImagesDropped, Withheld, PromptEnded, Undone}
)


class OpenStep:
    """The calls of one reply, while their results come in."""

    def __init__(self, step: Replied) -> None:
        self.waiting = {card.id: False for card in step.cards}  # Whether each has begun, in dispatch order.
        self._step = step
        self._outcomes: dict[str, Outcome] = {}

    def begin(self, record: CallBegan) -> None:
        if record.card_id in self.waiting:
            self.waiting[record.card_id] = True

    def end(self, record: CallEnded) -> bool:
        """False if the call is not of this step, or has its result already."""
        if self.waiting.pop(record.card_id, None) is None:
            return False
        self._outcomes[record.card_id] = record.outcome
        return True

    def repairs(self, cause: str) -> list[CallEnded]:
        """A result for each call that has none."""
        return [
            CallEnded(card_id, interrupted(cause) if has_begun else not_run(cause))
            for card_id, has_begun in self.waiting.items()
        ]

    def turn(self) -> Turn:
        """The reply with its results in dispatch order, once no call is waiting."""
        reply, results = self._step.reply, []
        for card, position in zip(self._step.cards, self._step.order, strict=True):
            outcome = self._outcomes[card.id]
            call_id = reply.calls[position].id
            results.append(ToolResult(call_id, outcome.labelled_text, outcome.failed, outcome.images))
        return Turn(reply, tuple(results))


def repaired(records: Iterable[Record]) -> Iterator[Record]:
    """The stored records of one conversation, with a result added for each call that a kill left open."""
    step = None
    for record in records:
        if type(record) in BETWEEN_STEPS:
            if step and step.waiting:
                yield from step.repairs(KILLED)
            step = OpenStep(record) if isinstance(record, Replied) else None
        elif step and isinstance(record, CallBegan):
            step.begin(record)
        elif step and isinstance(record, CallEnded):
            step.end(record)
        yield record
    if step:
        yield from step.repairs(KILLED)
