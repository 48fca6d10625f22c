"""How far the latest step and the latest prompt have come, folded from their records, live or stored.

Each call of a step gets exactly one result, even if a kill or a cancel left it with none.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Literal

from anvil.core.events import LaneReport, Result
from anvil.core.records import (
    CallBegan,
    CallEnded,
    ImagesDropped,
    OutputSchema,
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
from anvil.core.values import DeniedCall, ModelReply, Outcome, ToolResult, Turn, Usage, UserMessage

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
        """Take a call's result, or return False if the call is not of this step or has one already."""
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


class PromptProgress:
    """The state of one prompt or lane, from its request on."""

    def __init__(self, request: UserMessage) -> None:
        self.request = request
        self.said: list[str] = []  # Each message, even one that was cut short.
        self.schema: OutputSchema | None = None
        self.last_reply: ModelReply | None = None
        self.is_steered = False  # Whether the user has spoken since that reply.
        self.last_outcome: Outcome | None = None
        self.ending: PromptEnded | None = None
        self.usage = Usage()  # Up to its end, or to a kill.
        self._lanes: dict[str, LaneReport] = {}
        self._cards: list[str] = []  # In dispatch order.
        self._denied: dict[str, tuple[DeniedCall, ...]] = {}

    def add(self, record: Record) -> None:
        match record:
            case OutputSchema():
                self.schema = record
            case UserMessage(steers=True):
                self.is_steered = True
            case Replied(reply=reply, cards=cards):
                self.is_steered = False
                self.said.append(reply.text)
                self.last_reply = reply
                for card in cards:
                    self._cards.append(card.id)
                    if card.agent is not None:
                        self._lanes[card.id] = LaneReport(card.agent, "failed", "It did not finish.")
            case CallEnded(card_id=card_id, outcome=outcome):
                self.last_outcome = outcome
                if outcome.denied:
                    self._denied[card_id] = outcome.denied
                if lane := self._lanes.get(card_id):
                    error = outcome.text if outcome.failed else None
                    status: Literal["completed", "failed"] = "failed" if error else "completed"
                    self._lanes[card_id] = LaneReport(lane.agent, status, error, outcome.change)
            case PromptEnded() if self.ending is None:
                self.ending, self.usage = record, record.usage
            case Resumed():
                if self.was_cut_short:
                    self.said.pop()
                    self.last_reply = None
                self.ending = None

    @property
    def is_finished(self) -> bool:
        """Whether the prompt ran to its end. One that was killed, was cancelled or failed can be resumed."""
        return self.ending is not None and self.ending.stop_reason not in ("cancelled", "error")

    @property
    def was_cut_short(self) -> bool:
        """Whether the last reply is text that a cancel or a failure broke off."""
        return bool(self.ending and not self.is_finished and self.last_reply and not self.last_reply.calls)

    def result(self, ending: PromptEnded) -> Result:
        said = self.said if ending.stop_reason == "end_turn" else [text for text in self.said if text]
        return Result(
            said[-1] if said else "",
            ending.stop_reason,
            ending.usage,
            tuple(self._lanes.values()),
            ending.structured_output,
            ending.error,
            tuple(call for card in self._cards for call in self._denied.get(card, ())),
            check=ending.check,
        )
