r"""Replacing text in the bytes of a file, where ``\n`` also stands for CRLF. Pure."""

from __future__ import annotations

import bisect
import codecs
import itertools
import json
import re
from array import array
from collections.abc import Iterator

from anvil.core.errors import ToolError
from anvil.core.redaction import MARK
from anvil.workspace.diffs import longest, shared_ends

LONGEST = 200  # Of an old_string for which a smaller edit is suggested, in bytes.
_WORD = re.compile(rb"\w+")
_PIECE = re.compile(rb"\w+|[^\w\x80-\xff]|[\x80-\xff]+")
MAX_FILE_BYTES = 32 << 20
_NEAR_MISS_BYTES = 4 << 20  # In a larger file, looking for one would take seconds.
_LINE_END = re.compile(rb"\r?\n")


def replace(data: bytes, old: bytes, new: bytes, *, everywhere: bool) -> bytes:
    """Replace ``old``. Raises ``ToolError``, saying what is near, if there is no match or one too many."""
    if b"\r\n" in old:
        old, new = _plain(old), _plain(new)
    if not old:
        raise ToolError("old_string is empty. Give the text to replace, or use write_file for a whole file.")
    if old == new:
        raise ToolError("old_string and new_string are the same, so nothing would change.")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        raise ToolError(
            "The file is UTF-16 or UTF-32, so an edit would put two encodings in it. Use a command."
        )
    if not new.isascii() and not is_utf8(data):
        raise ToolError(
            "The file is not UTF-8, so text that is not ASCII would put two encodings in it. Keep new_string "
            "to ASCII or, if you know the file's encoding, use a command."
        )
    text = _plain(data)
    first = text.find(old)
    if first < 0:
        advice = _nearest(text, old) + smaller_edit(text, old, new)
        raise ToolError(f"old_string was not found, so the file is unchanged. {advice}")
    if not everywhere and text.find(old, first + 1) >= 0:
        raise ToolError(_ambiguity(text, old))
    if len(data) + text.count(old) * (len(new) - len(old)) > MAX_FILE_BYTES:
        raise ToolError(f"The file would grow past the limit of {MAX_FILE_BYTES >> 20} MiB.")
    if len(text) == len(data):
        return data.replace(old, new)
    return _replace_keeping_line_ends(data, text, old, new)


def is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def _plain(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n")


def _matches(text: bytes, old: bytes, step: int) -> Iterator[int]:
    at = text.find(old)
    while at >= 0:
        yield at
        at = text.find(old, at + step)


def _replace_keeping_line_ends(data: bytes, text: bytes, old: bytes, new: bytes) -> bytes:
    """Replace only what differs. A new line ends as the one it replaces did, or else as its neighbour."""
    # Where in ``text`` a carriage return was taken out.
    crlf = array("L", (found.start() - count for count, found in enumerate(re.finditer(b"\r\n", data))))
    head, tail = (0, 0) if b"\r" in new else shared_ends(old, new)
    first, *more = new[head : len(new) - tail].split(b"\n")
    last_newline = data.rfind(b"\n")
    result, done, newline = bytearray(), 0, -1
    for at in _matches(text, old, len(old)):
        start, end = (spot + bisect.bisect_left(crlf, spot) for spot in (at + head, at + len(old) - tail))
        if newline < start:
            newline = data.find(b"\n", min(start, last_newline))
        neighbour = b"\r\n" if data.endswith(b"\r", 0, newline) else b"\n"
        endings = itertools.chain(_LINE_END.findall(data, start, end), itertools.repeat(neighbour))
        result += data[done:start] + first
        for (before, line), ending in zip(itertools.pairwise((first, *more)), endings, strict=False):
            result += (b"\n" if before.endswith(b"\r") else ending) + line
        done = end
    return bytes(result + data[done:])


def _line_number(text: bytes, at: int) -> int:
    return text.count(b"\n", 0, at) + 1


def _excerpt(text: bytes, at: int, lines: int) -> str:
    start = max(text.rfind(b"\n", 0, at) + 1, at - 100)
    found = text[start : start + 200 * lines].split(b"\n")[:lines]
    return b"\n".join(found).decode("utf-8-sig", "replace")


def _ambiguity(text: bytes, old: bytes) -> str:
    places = list(itertools.islice(_matches(text, old, 1), 5))
    lines = "".join(f"\nline {_line_number(text, at)}: {_excerpt(text, at, 1)}" for at in places)
    count = max(text.count(old), len(places))
    return (
        f"old_string matches {count} places:{lines}\n"
        "Call edit again, with replace_all true to change them all, or with surrounding lines to pick one."
    )


def _nearest(text: bytes, old: bytes) -> str:
    """Name a difference that is hard to see, or quote where the longest start or end of ``old`` is."""
    if "\ufffd".encode() in old:
        return "\ufffd stands for bytes that are not UTF-8. Choose an old_string without it."
    if MARK.encode() in old and MARK.encode() not in text:
        return f"{MARK} stands for a key that you are not shown. Choose an old_string without it."
    if (bare := re.sub(rb"(?m)^ *\d+\t", b"", old)) != old and bare and bare in text:
        return "It holds the line numbers of read_file. Leave out each number and the tab after it."
    from anvil.workspace.lookalikes import near_miss

    is_small = len(text) <= _NEAR_MISS_BYTES
    if is_small and (difference := near_miss(text.decode(errors="replace"), old.decode())):
        return difference
    core = old.strip()
    head = longest(len(core), lambda length: core[:length] in text)
    tail = longest(len(core), lambda length: core[-length:] in text)
    if max(head, tail) < min(len(core), 3) or not core:
        return "Nothing like it is in the file. Read the file and copy the text exactly."
    if head >= tail:  # Quote from the line where they part, which a long old_string would otherwise hide.
        at = text.find(core[:head]) + core.rfind(b"\n", 0, head - 1) + 1
    else:
        at = text.find(core[-tail:])
    excerpt = _excerpt(text, at, min(core.count(b"\n") + 1, 10))
    return (
        f"The closest text is at line {_line_number(text, at)}:\n{excerpt}\n"
        "Read the file, then call edit again with the exact text, spaces included."
    )


def smaller_edit(text: bytes, old: bytes, new: bytes) -> str:
    """A sentence with the edit to make instead, or nothing. ``old`` is not in ``text``."""
    if max(len(old), len(new)) > LONGEST or b"\n" in old:
        return ""
    before, after = _PIECE.findall(old), _PIECE.findall(new)
    most = min(len(before), len(after))
    head = longest(most, lambda count: before[:count] == after[:count])
    tail = longest(most - head, lambda count: before[-count:] == after[-count:])
    changed, replacement = (b"".join(pieces[head : len(pieces) - tail]) for pieces in (before, after))
    if head and text.count(new) == 1:
        return f"\nThe file has new_string already. If you swapped them, call edit with {_call(new, old)}"
    # The part that changes must be in the file once, and on a line with the very words of ``old``.
    if not changed or text.count(changed) != 1:
        return ""
    at = text.find(changed)
    line = text[max(at - LONGEST, 0) : at].rpartition(b"\n")[2] + text[at : at + LONGEST].partition(b"\n")[0]
    if _WORD.findall(line) != _WORD.findall(old):
        return ""
    return f"\nOr call edit again with only the part that changes: {_call(changed, replacement)}"


def _call(old: bytes, new: bytes) -> str:
    return json.dumps({"old_string": old.decode(), "new_string": new.decode()}, ensure_ascii=False)
