"""What the last prompt changed, from the journal and the snapshots that it names."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from anvil.core.errors import UndoError
from anvil.core.records import (
    CallBegan,
    CalledFirst,
    LandingBegan,
    Replied,
    ReviewBegan,
    SnapshotEnded,
    StoredRecord,
)
from anvil.core.values import Card, Text, UserMessage, Value
from anvil.engine.history import is_request, standing, start_of_last_prompt
from anvil.undo import snapshot_files
from anvil.undo.changes import Change, combined
from anvil.undo.session_snapshots import SessionSnapshots

_NO_SNAPSHOT = "The last prompt has no snapshot."


class LastPrompt(Value, frozen=True):
    """The net changes of a prompt. ``shared`` are files that someone else changed between two of its calls.

    ``unknown`` has a sentence on each call whose changes nobody saw. ``vanished`` are the ignored paths that
    went during its commands, and ``heirs`` the new files that may hold all that is left of them.
    """

    text: str
    changes: Sequence[Change]
    shared: set[str]
    unknown: Sequence[str]
    archives: Sequence[Path]
    vanished: Sequence[str]
    heirs: set[str]


def last_prompt(snapshots: SessionSnapshots, stored: Sequence[StoredRecord]) -> LastPrompt:
    """Raises ``UndoError`` if there is none, or if nothing is known of what it changed."""
    kept = standing(stored)
    if (start := start_of_last_prompt(kept)) is None:
        raise UndoError("The conversation has no prompt.")
    return _prompt_at(snapshots, stored, kept, start)


def all_prompts(snapshots: SessionSnapshots, stored: Sequence[StoredRecord]) -> LastPrompt:
    """Add up every prompt that stands. One whose changes are not known is named in ``unknown``."""
    kept = standing(stored)
    prompts: list[LastPrompt] = []
    unknown: list[str] = []
    while (start := start_of_last_prompt(kept)) is not None:
        try:
            prompts.insert(0, _prompt_at(snapshots, kept[start:], kept[start:], 0))
        except UndoError:
            unknown.insert(0, f"Prompt {sum(map(is_request, kept))} has no snapshot that can be read.")
        del kept[start:]
    changes, shared = combined(change for each in prompts for change in each.changes)
    return LastPrompt(
        "",
        changes,
        shared.union(*(each.shared for each in prompts)),
        [*unknown, *(sentence for each in prompts for sentence in each.unknown)],
        [archive for each in prompts for archive in each.archives],
        [path for each in prompts for path in each.vanished],
        set(),
    )


def _prompt_at(
    snapshots: SessionSnapshots, stored: Sequence[StoredRecord], kept: Sequence[StoredRecord], start: int
) -> LastPrompt:
    request, records = next(filter(is_request, kept[start:])), [each.record for each in kept[start:]]
    cards = {card.id: card for each in records if isinstance(each, Replied) for card in each.cards}
    cards |= {each.card.id: each.card for each in records if isinstance(each, CalledFirst)}
    if request.time is None and cards:
        raise UndoError(f"{_NO_SNAPSHOT} An earlier release of Anvil ran it.")
    since = (each.record for each in stored if each.position >= kept[start].position)
    endings = {each.card_id: each for each in since if isinstance(each, SnapshotEnded)}
    calls: dict[str, Sequence[Change]] = {}
    unknown, failure = [], None
    for call in records:
        is_mutation = isinstance(call, CallBegan) and call.mutates
        if (
            isinstance(call, CallBegan | LandingBegan)
            and not call.watched
            and (is_mutation or isinstance(call, LandingBegan))
        ):
            raise UndoError(f"{_NO_SNAPSHOT} It ran with --no-undo.")
        if not (isinstance(call, ReviewBegan) or (isinstance(call, CallBegan) and is_mutation)):
            continue
        ending, card = endings.get(call.card_id), cards.get(call.card_id)
        if card is None and (ending is None or ending.failure):
            unknown.append("A landing, a check or a Stop hook has no snapshot.")
        elif card and ending is None:
            unknown.append(f"Anvil was stopped during {as_code(card.title)}.")
        elif card and ending and ending.failure:
            unknown.append(f"{as_code(card.title)} has no snapshot. {(failure := ending.failure)}")
        elif ending and ending.changes:
            calls[call.card_id] = _changes(snapshots, call.card_id, card)
    if failure and not calls:
        raise UndoError(f"{_NO_SNAPSHOT} {failure}")
    assert isinstance(request.record, UserMessage)
    text = " ".join(part.text for part in request.record.parts if isinstance(part, Text))
    changes, shared = combined(itertools.chain.from_iterable(calls.values()))
    archives = list(map(snapshots.path_of, calls))
    vanished = list(dict.fromkeys(path for ending in endings.values() for path in ending.vanished))
    heirs = _heirs(endings.values(), calls)
    return LastPrompt(text, changes, shared, list(dict.fromkeys(unknown)), archives, vanished, heirs)


def _heirs(endings: Iterable[SnapshotEnded], calls: Mapping[str, Sequence[Change]]) -> set[str]:
    """Find the files that commands made up to each loss of ignored files, and follow them as they move.

    The endings include those of later prompts that were undone, since no undo brings an ignored file back.
    """
    made, heirs = set[str](), set[str]()
    for ending in endings:
        changes = [each for each in calls.get(ending.card_id, ()) if not each.is_own]
        made |= {each.path for each in changes if each.before is None}
        if ending.vanished or any(each.after is None and each.path in heirs for each in changes):
            heirs |= made
    return heirs


def _changes(snapshots: SessionSnapshots, card_id: str, card: Card | None) -> list[Change]:
    with readable():
        snapshot = snapshot_files.load(snapshots.path_of(card_id))
    if snapshot.cwd != str(snapshots.workspace.cwd):
        raise UndoError(f"The snapshot of the last prompt is of another folder, {snapshot.cwd}.")
    is_edit = card is not None and card.tool in ("write_file", "edit", "task")
    return [replace(each, is_own=is_edit) if each.is_own is None else each for each in snapshot.changes]


def as_code(text: str) -> str:
    """Quote a name for an answer that clients show as Markdown."""
    ticks = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    pad = " " if len(ticks) > 1 else ""
    return f"{ticks}{pad}{' '.join(text.splitlines())}{pad}{ticks}"


@contextlib.contextmanager
def readable() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise UndoError(
            "The snapshot of the last prompt is gone. Old ones are removed to make room."
        ) from None
    except (OSError, snapshot_files.DamagedError) as error:
        raise UndoError(f"The snapshot of the last prompt cannot be read. {error}") from None
