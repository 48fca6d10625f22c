"""Reads a stored session without opening it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import msgspec

from anvil.core.events import CallFinished, Event, PromptStarted
from anvil.core.records import CallEnded, ModelRequested
from anvil.core.values import Usage
from anvil.engine.history import replay, usage_of
from anvil.store.info import SessionInfo
from anvil.store.session_journal import StoredJournal

if TYPE_CHECKING:
    from anvil.store.store import Store


class StoredSession(msgspec.Struct, frozen=True):
    """A session as it is stored now. ``usage`` covers every request, and ``models`` names their models.

    ``events`` are those of ``Session.history``, with a ``PromptFinished`` for each prompt that has ended. If
    the session ``is_open``, a call with no ``CallFinished`` is still to end.
    """

    info: SessionInfo
    is_open: bool
    models: tuple[str, ...]
    usage: Usage
    events: tuple[Event, ...]


def read_session(store: Store, session_id: str, *, lanes: bool) -> StoredSession:
    info, is_open = store.query(lambda index: index.look_up(session_id))
    stored = StoredJournal(store, session_id).load(info)
    events = list(replay(session_id, (each for each in stored if lanes or each.lane is None), endings=True))
    if is_open:  # A replay takes a call with no result for one that a kill interrupted.
        ended = {each.record.card_id for each in stored if isinstance(each.record, CallEnded)}
        last = max(
            (n for n, event in enumerate(events) if isinstance(event, PromptStarted) and not event.lane),
            default=0,
        )
        events[last:] = [e for e in events[last:] if not isinstance(e, CallFinished) or e.call_id in ended]
    requests = [each.record for each in stored if isinstance(each.record, ModelRequested)]
    models = tuple(dict.fromkeys(request.model for request in requests if request.model))
    return StoredSession(info, is_open, models, usage_of(stored), tuple(events))
