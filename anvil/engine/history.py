"""Reads a session's stored records: the state that they leave, and the events that they stand for."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

import msgspec
from msgspec.structs import replace

from anvil.core import events
from anvil.core.records import (
    CalledFirst,
    CallEnded,
    ChangeKept,
    ChangeLanded,
    ChangeProposed,
    ChangeReturned,
    Checked,
    LandingBegan,
    LaneOpened,
    ModelRequested,
    PromptEnded,
    Record,
    Redone,
    Replied,
    Stopped,
    StoredRecord,
    Summarized,
    Undone,
)
from anvil.core.tool import Arguments
from anvil.core.values import Card, Hint, Text, Usage, UserMessage, Value
from anvil.engine.progress import BETWEEN_STEPS, PromptProgress, repaired
from anvil.engine.step import announcement
from anvil.engine.transcript import Transcript
from anvil.engine.usage import UsageMeter


class History(Value, frozen=True):
    """What a session carries from one prompt to the next: the root's transcript, and all usage so far."""

    transcript: Transcript
    meter: UsageMeter


def restore(stored: Sequence[StoredRecord] = ()) -> History:
    transcript, kept = Transcript(), standing(stored)
    for record in repaired(each.record for each in kept if each.lane is None):
        transcript.add(record)
    # An undone prompt has still used its tokens and the ids of its cards.
    transcript.cards = len(_cards_of(stored))
    transcript.lane_count = max(lane_numbers(stored).values(), default=0)
    if transcript.progress and transcript.progress.ending is None:
        latest = itertools.takewhile(lambda each: not is_request(each), reversed(kept))
        transcript.progress.usage = usage_of(latest)
    stops = (each.record for each in stored if each.lane is None and isinstance(each.record, Stopped))
    transcript.stopped = next(stops, None)  # No undo lifts it.
    return History(transcript, UsageMeter(start=usage_of(stored)))


def lane_numbers(stored: Iterable[StoredRecord]) -> dict[str, int]:
    """Map each ``task`` call to the number of its lane. Cards from before format 3 count in their order."""
    numbers, count = {}, 0
    for card in _cards_of(stored):
        if card.agent is not None:
            numbers[card.id] = card.lane_number or count + 1
            count = max(count, numbers[card.id])
    return numbers


def _cards_of(stored: Iterable[StoredRecord]) -> list[Card]:
    of_root = (each.record for each in stored if each.lane is None)
    return [card for record in of_root if isinstance(record, Replied) for card in record.cards]


class StoredLane(Value, frozen=True):
    """A lane that has ended: the id of its call, its records, and the commit of any kept change."""

    name: str
    agent: str
    records: Sequence[Record]
    kept: str | None


def stored_lane(stored: Sequence[StoredRecord], number: int, session_id: str) -> StoredLane | None:
    """Find a lane by its number. Of several attempts, it is the one whose change was proposed last."""
    cards = {card for card, its_number in lane_numbers(stored).items() if its_number == number}
    lane, agent, kept = None, "", None
    for each in (stored := standing(stored)):
        match each.record:
            case LaneOpened(card_id=card_id) if card_id in cards:
                lane, agent = lane or each.lane, each.record.agent
            case ChangeProposed(card_id=card_id) if card_id in cards:
                lane, kept = each.record.lane, each.record.commit
            case ChangeLanded(card_id=card_id) if card_id in cards:
                kept = None
    records = list(repaired(each.record for each in stored if each.lane == lane))
    return StoredLane(lane.removeprefix(f"{session_id}."), agent, records, kept) if lane else None


def open_changes(stored: Iterable[StoredRecord]) -> dict[str, list[Record]]:
    """Gather the records of each change whose call has no result, which only a kill leaves."""
    steps: dict[str, list[Record]] = {}
    for each in stored:
        match record := each.record:
            case ChangeProposed():
                steps.setdefault(record.card_id, []).append(record)
            case Checked() | ChangeReturned() | LandingBegan() | ChangeLanded() | ChangeKept() if (
                record.card_id in steps
            ):
                steps[record.card_id].append(record)
            case CallEnded():
                steps.pop(record.card_id, None)
    return steps


def usage_of(stored: Iterable[StoredRecord]) -> Usage:
    return sum((each.record.usage for each in stored if isinstance(each.record, ModelRequested)), Usage())


def standing(stored: Sequence[StoredRecord]) -> list[StoredRecord]:
    """The records that no undo has taken back."""
    return _after_undos(stored)[0]


def redoable(stored: Sequence[StoredRecord]) -> Undone | None:
    """Return the latest undo, if the conversation has not gone on since."""
    undos = _after_undos(stored)[1]
    return undos[-1][0] if undos else None


def _after_undos(
    stored: Sequence[StoredRecord],
) -> tuple[list[StoredRecord], list[tuple[Undone, list[StoredRecord]]]]:
    kept: list[StoredRecord] = []
    undos: list[tuple[Undone, list[StoredRecord]]] = []
    for each in stored:
        if isinstance(each.record, Undone):
            start = start_of_last_prompt(kept) or 0
            undos.append((each.record, kept[start:]))
            del kept[start:]
        elif isinstance(each.record, Redone):
            kept += undos.pop()[1]
        else:
            kept.append(each)
            if undos and (type(each.record) in BETWEEN_STEPS or isinstance(each.record, CalledFirst)):
                undos = []
    return kept, undos


def start_of_last_prompt(stored: Sequence[StoredRecord]) -> int | None:
    """Find the last prompt's request, or the first call that its command file made before that."""
    start = next((index for index in reversed(range(len(stored))) if is_request(stored[index])), None)
    for index in reversed(range(start or 0)):
        if isinstance(record := stored[index].record, CalledFirst):
            start = index
        elif type(record) in BETWEEN_STEPS:
            break
    return start


def is_request(each: StoredRecord) -> bool:
    return each.lane is None and isinstance(each.record, UserMessage) and each.record.is_request


def events_of(record: Record) -> Iterator[events.Event]:
    """Yield the events that a record shows, except a reply's text and reasoning, which were streamed."""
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
            text, change = outcome.labelled_text, outcome.change
            yield events.CallFinished(
                card_id, outcome.failed, text, outcome.diffs, cause, outcome.images, change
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
    runs: dict[str, list[tuple[str, list[Record]]]] = {}  # By card: each run of a lane, with its records.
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
                yield replace(event, session_id=session_id, lane=lane)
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
