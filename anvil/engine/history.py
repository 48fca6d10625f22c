"""Rebuilds a session's state from its stored records."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from anvil.core.records import (
    CalledFirst,
    ModelRequested,
    Replied,
    StoredRecord,
    Undone,
)
from anvil.core.values import UserMessage, Value
from anvil.engine.transcript import BETWEEN_STEPS, Transcript
from anvil.engine.usage import UsageMeter


class History(Value, frozen=True):
    """What a session carries from one prompt to the next: the root's transcript, and all usage so far."""

    transcript: Transcript
    meter: UsageMeter


def restore(stored: Sequence[StoredRecord] = ()) -> History:
    transcript, session = Transcript(), UsageMeter()
    kept = standing(stored)
    for _ in transcript.restore(each.record for each in kept if each.lane is None):
        pass
    transcript.cards = 0
    for each in stored:  # An undone prompt has still used its tokens and the ids of its cards.
        if isinstance(each.record, ModelRequested):
            session.add(each.record.usage)
        elif each.lane is None and isinstance(each.record, Replied):
            transcript.cards += len(each.record.cards)
    prompt = UsageMeter()
    for each in itertools.takewhile(lambda each: not is_request(each), reversed(kept)):
        if isinstance(each.record, ModelRequested):
            prompt.add(each.record.usage)
    if transcript.progress and transcript.progress.ending is None:
        transcript.progress.usage = prompt.usage
    return History(transcript, session)


def standing(stored: Sequence[StoredRecord]) -> list[StoredRecord]:
    """The records that no undo has taken back."""
    kept: list[StoredRecord] = []
    for each in stored:
        if isinstance(each.record, Undone):
            del kept[start_of_last_prompt(kept) or 0 :]
        else:
            kept.append(each)
    return kept


def start_of_last_prompt(stored: Sequence[StoredRecord]) -> int | None:
    """The index of its request, or of the first call that its command file made before that."""
    start = next((index for index in reversed(range(len(stored))) if is_request(stored[index])), None)
    for index in reversed(range(start or 0)):
        if isinstance(record := stored[index].record, CalledFirst):
            start = index
        elif isinstance(record, BETWEEN_STEPS):
            break
    return start


def is_request(each: StoredRecord) -> bool:
    return each.lane is None and isinstance(each.record, UserMessage) and each.record.is_request
