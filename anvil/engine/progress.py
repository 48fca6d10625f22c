"""How far the latest prompt has come, folded from its records. A live result and a stored one share it."""

from __future__ import annotations

from anvil.core.events import LaneReport, Result
from anvil.core.records import CallEnded, OutputSchema, PromptEnded, Record, Replied, Resumed
from anvil.core.values import DeniedCall, ModelReply, Outcome, Usage, UserMessage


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
        if isinstance(record, CallEnded):
            self.last_outcome = record.outcome
        if isinstance(record, CallEnded) and record.outcome.denied:
            self._denied[record.card_id] = record.outcome.denied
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
            case CallEnded(card_id=card_id, outcome=outcome) if card_id in self._lanes:
                agent, error = self._lanes[card_id].agent, outcome.text if outcome.failed else None
                self._lanes[card_id] = LaneReport(
                    agent, "failed" if error else "completed", error, outcome.change
                )
            case PromptEnded() if self.ending is None:
                self.ending, self.usage = record, record.usage
            case Resumed():
                if self.was_cut_short:
                    self.said.pop()
                    self.last_reply = None
                self.ending = None

    @property
    def is_finished(self) -> bool:
        """A prompt that was killed, was cancelled or failed is not, and can be resumed."""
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
