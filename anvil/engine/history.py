"""Rebuilds a session's state from its stored records."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from anvil.core.records import (
    CalledFirst,
    ModelRequested,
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
    if transcript.progress and transcript.progress.ending is None:
        latest = itertools.takewhile(lambda each: not is_request(each), reversed(kept))
        transcript.progress.usage = usage_of(latest)
    stops = (each.record for each in stored if each.lane is None and isinstance(each.record, Stopped))
    transcript.stopped = next(stops, None)  # No undo lifts it.
    return History(transcript, UsageMeter(start=usage_of(stored)))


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
