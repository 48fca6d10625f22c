"""Rebuilds a session's state from its stored records."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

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
    Record,
    Redone,
    Replied,
    Stopped,
    StoredRecord,
    Undone,
)
from anvil.core.values import Usage, UserMessage, Value
from anvil.engine.open_step import BETWEEN_STEPS, repaired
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
    transcript.cards = sum(
        len(each.record.cards) for each in stored if each.lane is None and isinstance(each.record, Replied)
    )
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
    for each in stored:
        for card in each.record.cards if each.lane is None and isinstance(each.record, Replied) else ():
            if card.agent is not None:
                numbers[card.id] = card.lane_number or count + 1
                count = max(count, numbers[card.id])
    return numbers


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
    """The index of its request, or of the first call that its command file made before that."""
    start = next((index for index in reversed(range(len(stored))) if is_request(stored[index])), None)
    for index in reversed(range(start or 0)):
        if isinstance(record := stored[index].record, CalledFirst):
            start = index
        elif type(record) in BETWEEN_STEPS:
            break
    return start


def is_request(each: StoredRecord) -> bool:
    return each.lane is None and isinstance(each.record, UserMessage) and each.record.is_request
