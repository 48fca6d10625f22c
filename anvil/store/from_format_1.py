"""The migration from format 1, which kept all records in one table, to a journal file for each session.

Bodies are copied byte for byte, so a damaged one still stops only its own session. Format 1 had no record of
usage or of active skills, so those are worked out here.
"""

from __future__ import annotations

import contextlib
import logging
import os
import re
import shutil
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec

from anvil.core.errors import StoreError
from anvil.core.records import CallEnded, ModelRequested, PromptEnded, Record, Replied
from anvil.core.values import Hint, SkillActivated, Usage, UserMessage
from anvil.store.journal_file import FOLDER, journal_path

logger = logging.getLogger("anvil")

Row = tuple[str | None, bytes]  # A lane and a record's JSON.

_SKILL = re.compile(r"Follow the skill (.+)\. Its instructions are in (.+)/SKILL\.md, and paths in them")
_IN_A_STEP = (b'{"type":"began"', b'{"type":"ended"')
_START_BYTES = 300  # Of a result's record. Its text begins well within them.
_BUFFER_BYTES = 1 << 16
_decode = msgspec.json.Decoder(Record).decode


def move_records(
    database: sqlite3.Connection, path: Path, is_alive: Callable[[str], bool], undo: contextlib.ExitStack
) -> None:
    owners = database.execute("SELECT DISTINCT owner FROM sessions WHERE owner NOT NULL").fetchall()
    if any(is_alive(owner) for (owner,) in owners):
        raise StoreError(
            f"{path} must be upgraded, but an older release of Anvil has a session open in it. Close that "
            "one, or the editor that started it, and try again. Or pass --no-store."
        )
    folder, draft = path.with_name(FOLDER), path.with_name(f"{FOLDER}.draft")
    shutil.rmtree(draft, ignore_errors=True)  # A kill may have left one.
    draft.mkdir(0o700)
    undo.callback(shutil.rmtree, draft, ignore_errors=True)
    query = "SELECT lane, CAST(body AS BLOB) FROM records WHERE session = ? ORDER BY id"
    for (session,) in database.execute("SELECT DISTINCT session FROM records").fetchall():
        with open(draft / journal_path(path, session).name, "xb", _BUFFER_BYTES, opener=_private) as file:
            file.writelines(_lines(_completed(database.execute(query, (session,)))))
    os.sync()  # The only other copy is about to go, and one sync costs far less than one for each file.
    if folder.exists():
        aside = folder.rename(path.with_name(f"{FOLDER}.replaced-{os.urandom(4).hex()}"))
        undo.callback(aside.rename, folder)
        logger.warning("%s did not belong to %s, and is now %s.", folder, path, aside)
    draft.rename(folder)
    undo.callback(folder.rename, draft)


def _private(name: str, flags: int) -> int:
    return os.open(name, flags, 0o600)


def _lines(rows: Iterable[Row]) -> Iterator[bytes]:
    for position, (lane, body) in enumerate(rows, 1):
        fields = position, msgspec.json.encode(lane), body.replace(b"\n", b" ")
        yield b'{"position":%d,"time":null,"lane":%b,"record":%b}\n' % fields


def _completed(rows: Iterable[Row]) -> Iterator[Row]:
    """Each prompt gains a record of its usage, and each activation of a skill a record of that."""
    replies: list[bytes] = []  # Of a prompt that has not ended. After a kill, only they hold its usage.
    for lane, body in rows:
        record = None
        if body.startswith(b'{"type":"replied"'):
            replies.append(body)
        elif lane is None and (
            b"Follow the skill " in body[:_START_BYTES] or not body.startswith(_IN_A_STEP)
        ):
            record = _record(body)
        if isinstance(record, PromptEnded):
            yield from _usage([record.usage])
            replies = []
        elif isinstance(record, UserMessage) and record.is_request:
            yield from _usage(_usages(replies))
            replies = []
        yield lane, body
        for text in _texts(record):
            if found := _SKILL.match(text):
                yield None, msgspec.json.encode(SkillActivated(found[1], found[2], text))
    yield from _usage(_usages(replies))


def _record(body: bytes) -> Record | None:
    try:
        record: Record = _decode(body)
    except (msgspec.DecodeError, UnicodeError):
        return None
    return record


def _usages(replies: list[bytes]) -> list[Usage]:
    return [record.reply.usage for record in map(_record, replies) if isinstance(record, Replied)]


def _usage(parts: list[Usage]) -> Iterator[Row]:
    if parts and (total := sum(parts[1:], parts[0])) != Usage():
        yield None, msgspec.json.encode(ModelRequested(None, total))


def _texts(record: Record | None) -> list[str]:
    if isinstance(record, UserMessage):
        return [part.text for part in record.parts if isinstance(part, Hint)]
    return [record.outcome.text] if isinstance(record, CallEnded) else []
