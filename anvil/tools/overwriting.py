"""When ``write_file`` may replace a file, and what a model has seen of one after changing it. Pure."""

from __future__ import annotations

import codecs
import io
from typing import Protocol

from msgspec.structs import replace

from anvil.core.errors import ToolError
from anvil.core.redaction import MARK, Redactor
from anvil.core.seen_files import spans
from anvil.core.values import FileSeen
from anvil.workspace.diffs import shared_ends
from anvil.workspace.text_edit import is_utf8

_REPLACEMENT = "\ufffd".encode()


class Hash(Protocol):
    def update(self, data: bytes, /) -> None: ...

    def hexdigest(self) -> str: ...


def new_hash(data: bytes = b"") -> Hash:
    import hashlib

    return hashlib.sha256(data)


def digest(data: bytes) -> str:
    return new_hash(data).hexdigest()


def check_overwrite(name: str, old: bytes, new: bytes, seen: FileSeen | None, redact: Redactor) -> None:
    """Raises ``ToolError`` if the write would erase something that was kept from the model."""
    refusal = f"{name} was not written, because"
    if seen and seen.digest != digest(old):
        raise ToolError(
            f"{refusal} it has changed since you read it. Read it again and keep what is new, or use edit."
        )
    if seen and seen.unread:
        start = seen.unread[0][0]
        offset, column = old.count(b"\n", 0, start), start - old.rfind(b"\n", 0, start) - 1
        column -= len(codecs.BOM_UTF8) * (not offset and old.startswith(codecs.BOM_UTF8))
        raise ToolError(
            f"{refusal} you have read only part of it, and the rest would be lost. Use edit, or first read "
            f"the rest, from offset={offset}{f' and column={column}' if column > 0 else ''}."
        )
    if new.count(MARK.encode()) > old.count(MARK.encode()) and redact.data(old) != old:
        raise ToolError(f"{refusal} {MARK} would replace a key in it that you are not shown. Use edit.")
    if _REPLACEMENT in new and not is_utf8(old):
        raise ToolError(
            f"{refusal} it is not UTF-8, and \ufffd would replace text that you cannot see. Use edit."
        )


def in_the_style_of(old: bytes, new: bytes) -> bytes:
    """New content with the old BOM and line ends. A line that stays keeps its end; others get the usual."""
    had_bom, old = old.startswith(codecs.BOM_UTF8), old.removeprefix(codecs.BOM_UTF8)
    bom, new = (
        codecs.BOM_UTF8 * (had_bom or new.startswith(codecs.BOM_UTF8)),
        new.removeprefix(codecs.BOM_UTF8),
    )
    crlf, ends = old.count(b"\r\n"), old.count(b"\n")
    if not ends and b"\r" not in old:
        return bom + new
    if crlf in (0, ends):
        return bom + new.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n" if crlf else b"\n" if ends else b"\r")
    usual = b"\r\n" if crlf * 2 > ends else b"\n"
    before: dict[bytes, list[bytes]] = {}  # The ends that each line had, with the first last.
    for line in reversed(list(io.BytesIO(old))):
        text, end = _split(line)
        before.setdefault(text, []).extend(filter(None, [end]))
    lines = map(_split, io.BytesIO(new))
    return bom + b"".join(text + (end and (before.get(text) or [usual]).pop()) for text, end in lines)


def after_edit(seen: FileSeen | None, old: bytes, new: bytes) -> FileSeen | None:
    """None if the model's view stays as it is: missing, or out of date."""
    if seen is None or seen.digest != digest(old):
        return None
    head, tail = shared_ends(old, new) if seen.unread else (0, 0)

    def moved(spot: int, if_inside: int) -> int:
        return spot + len(new) - len(old) if spot >= len(old) - tail else spot if spot <= head else if_inside

    unread = spans((moved(start, head), moved(end, len(new) - tail)) for start, end in seen.unread)
    return replace(seen, digest=digest(new), unread=unread)


def _split(line: bytes) -> tuple[bytes, bytes]:
    end = b"\r\n" if line.endswith(b"\r\n") else b"\n" if line.endswith(b"\n") else b""
    return line.removesuffix(end), end
