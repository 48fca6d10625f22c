"""What the last prompt changed, from the journal and the snapshots that it names."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from anvil.core.errors import UndoError
from anvil.core.records import CallBegan, CalledFirst, Replied, ReviewBegan, SnapshotEnded, StoredRecord
from anvil.core.values import Text, UserMessage, Value
from anvil.engine.history import is_request, standing, start_of_last_prompt
from anvil.undo import snapshot_files
from anvil.undo.changes import Change, State, combined, has_content
from anvil.undo.session_snapshots import SessionSnapshots

_NO_SNAPSHOT = "The last prompt has no snapshot."


class LastPrompt(Value, frozen=True):
    """``shared`` are files that someone else changed between two of its calls.

    ``unknown`` are the titles of its calls that a kill interrupted, whose changes nobody saw.
    ``has_unseen_review`` is for a check or a Stop hook that a kill interrupted, or whose snapshot failed.
    """

    position: int
    text: str
    changes: Sequence[Change]
    shared: set[str]
    unknown: Sequence[str]
    has_unseen_review: bool
    archives: Sequence[Path]

    def contents(self, states: Iterable[State | None]) -> dict[str, bytes]:
        with _readable():
            digests = {state.digest for state in states if state and has_content(state)}
            return snapshot_files.contents(self.archives, digests)


def last_prompt(snapshots: SessionSnapshots, stored: Sequence[StoredRecord]) -> LastPrompt:
    """Raises ``UndoError`` if there is none, or if what it changed is not known."""
    kept = standing(stored)
    if (start := start_of_last_prompt(kept)) is None:
        raise UndoError("The conversation has no prompt.")
    request, records = next(filter(is_request, kept[start:])), [each.record for each in kept[start:]]
    titles = {card.id: card.title for each in records if isinstance(each, Replied) for card in each.cards}
    titles |= {each.card.id: each.card.title for each in records if isinstance(each, CalledFirst)}
    if request.time is None and titles:
        raise UndoError(f"{_NO_SNAPSHOT} An earlier release of Anvil ran it.")
    endings = {each.record.card_id: each.record for each in stored if isinstance(each.record, SnapshotEnded)}
    archives, unknown, has_unseen_review = [], [], False
    for call in records:
        if not (isinstance(call, ReviewBegan) or (isinstance(call, CallBegan) and call.mutates)):
            continue
        ending = endings.get(call.card_id)
        if isinstance(call, CallBegan) and not call.watched:
            raise UndoError(f"{_NO_SNAPSHOT} It ran with --no-undo.")
        if isinstance(call, ReviewBegan) and (ending is None or ending.failure):
            has_unseen_review = True
        elif ending is None:
            unknown.append(titles[call.card_id])
        elif ending.failure:
            raise UndoError(f"{_NO_SNAPSHOT} {ending.failure}")
        elif ending.changes:
            archives.append(snapshots.path_of(call.card_id))
    assert isinstance(request.record, UserMessage)
    text = " ".join(part.text for part in request.record.parts if isinstance(part, Text))
    changes, shared = combined(_changes(archives, str(snapshots.workspace.cwd)))
    return LastPrompt(request.position, text, changes, shared, unknown, has_unseen_review, archives)


def _changes(archives: Sequence[Path], cwd: str) -> Iterator[Change]:
    for path in archives:
        with _readable():
            snapshot = snapshot_files.load(path)
        if snapshot.cwd != cwd:
            raise UndoError(f"The snapshot of the last prompt is of another folder, {snapshot.cwd}.")
        yield from snapshot.changes


@contextlib.contextmanager
def _readable() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise UndoError(
            "The snapshot of the last prompt is gone. Old ones are removed to make room."
        ) from None
    except (OSError, snapshot_files.DamagedError) as error:
        raise UndoError(f"The snapshot of the last prompt cannot be read. {error}") from None
