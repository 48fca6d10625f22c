"""The events that records stand for, so that a stored session is shown as it was live."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import msgspec

from anvil.core import events
from anvil.core.records import (
    CalledFirst,
    CallEnded,
    ChangeReturned,
    Checked,
    LaneOpened,
    PromptEnded,
    Record,
    Redone,
    Replied,
    StoredRecord,
    Summarized,
    Undone,
)
from anvil.core.tool import Arguments
from anvil.core.values import Hint, Text, UserMessage
from anvil.engine.open_step import repaired
from anvil.engine.progress import PromptProgress
from anvil.engine.step import announcement


def events_of(record: Record) -> Iterator[events.Event]:
    """All but a reply's text and reasoning, which are streamed before there is a record."""
    match record:
        case UserMessage(parts=parts) if record.is_request:
            shown = (part for part in parts if not isinstance(part, Hint))
            yield events.PromptStarted(tuple(part.text if isinstance(part, Text) else part for part in shown))
        case UserMessage(parts=[Text(text=text)], steers=True):
            yield events.PromptSteered(text)
        case Undone(files=files, caveats=caveats):
            yield events.PromptUndone(files, caveats)
        case Redone(files=files):
            yield events.PromptRedone(files)
        case Checked():
            yield events.CheckFinished(record.check, record.card_id, record.duration_ms)
        case ChangeReturned():
            yield events.ChangeSentBack(record.card_id, record.repair, record.reason)
        case Replied(reply=reply):
            for card, position in zip(record.cards, record.order, strict=True):
                yield announcement(card, msgspec.json.decode(reply.calls[position].arguments, type=Arguments))
        case CalledFirst(card=card, arguments=arguments):
            yield announcement(card, arguments)
        case CallEnded(card_id=card_id, outcome=outcome):
            if outcome.plan is not None:
                yield events.PlanUpdated(outcome.plan)
            cause = (outcome.cause or outcome.text) if outcome.failed else None
            yield events.CallFinished(
                card_id,
                outcome.failed,
                outcome.labelled_text,
                outcome.diffs,
                cause,
                outcome.images,
                outcome.change,
            )
        case Summarized(text=text):
            yield events.CompactionUpdated("completed", text)


def replay(
    session_id: str, stored: Iterable[StoredRecord], *, endings: bool = False
) -> Iterator[events.Event]:
    """Replay the root's records, and each lane among them just before the result of its call.

    With ``endings``, each prompt that ended has its ``PromptFinished``.
    """
    of_root: list[Record] = []
    runs: dict[
        str, list[tuple[str, list[Record]]]
    ] = {}  # By card: each time that a lane ran, and its records.
    latest: dict[str, list[Record]] = {}
    for each in stored:
        if each.lane is None:
            of_root.append(each.record)
            continue
        if isinstance(each.record, LaneOpened):
            latest[each.lane] = []
            runs.setdefault(each.record.card_id, []).append((each.lane, latest[each.lane]))
        latest.get(each.lane, []).append(each.record)

    def conversation(lane: str | None, records: Sequence[Record]) -> Iterator[events.Event]:
        progress = None
        for record in repaired(records):
            for inner in runs.pop(record.card_id, ()) if isinstance(record, CallEnded) else ():
                yield from conversation(*inner)
            for event in (*_only_in_replay(record, lane), *events_of(record)):
                yield msgspec.structs.replace(event, session_id=session_id, lane=lane)
            if endings and lane is None and isinstance(record, UserMessage) and record.is_request:
                progress = PromptProgress(record)
            if progress:
                progress.add(record)
                if isinstance(record, PromptEnded):
                    yield events.PromptFinished(progress.result(record), session_id=session_id)

    return conversation(None, of_root)


def _only_in_replay(record: Record, lane: str | None) -> Iterator[events.Event]:
    if isinstance(record, PromptEnded) and lane is not None:
        yield events.LaneFinished(record.stop_reason, record.error, record.usage)
    if isinstance(record, LaneOpened):
        yield events.LaneStarted(record.card_id, record.agent, record.description, record.cwd)
    if isinstance(record, Replied) and record.reply.reasoning:
        yield events.ThoughtDelta(record.reply.reasoning)
    if isinstance(record, Replied) and record.reply.text:
        yield events.TextDelta(record.reply.text)
