"""One result's worth of a long text, with a note that says how to get the rest."""

from __future__ import annotations

import codecs
import io
from collections.abc import Iterable

from anvil.core.errors import ToolError
from anvil.core.redaction import NO_KEYS, Redactor
from anvil.core.tool import MAX_RESULT_BYTES
from anvil.processes.runner import EnoughError

PAGE_BYTES = MAX_RESULT_BYTES - 2000  # The rest is for notes.


class Page:
    """Takes bytes in blocks. Skips ``offset`` lines and then ``column`` bytes, and keeps what fits."""

    def __init__(
        self,
        offset: int = 0,
        column: int = 0,
        limit: int = 0,
        *,
        skipped: int = 0,
        numbered: bool = False,
        redact: Redactor = NO_KEYS,
    ) -> None:
        """The source has itself left out the first ``skipped`` of the ``offset`` lines."""
        self._offset, self._column, self._limit, self._numbered = offset, column, limit, numbered
        self._lines_to_skip, self._bytes_to_skip = offset - skipped, column
        self._redact = redact  # Only to keep a cut out of a secret, which could then not be recognised.
        self._fed = 0
        self._of = ""
        self._shown = 0
        self._unfinished_line = False
        self._kept = b""

    def feed(self, block: bytes) -> None:
        """Take the next block. Raises ``EnoughError`` once the page is full."""
        self._fed += len(block)
        if self._lines_to_skip:
            skipped = min(block.count(b"\n"), self._lines_to_skip)
            self._lines_to_skip -= skipped
            self._unfinished_line = not block.endswith(b"\n")
            block = b"" if self._lines_to_skip else block.split(b"\n", skipped)[-1]
        self._kept += block[self._bytes_to_skip :]
        self._bytes_to_skip = max(self._bytes_to_skip - len(block), 0)
        if len(self._kept) > PAGE_BYTES:
            raise EnoughError

    def of(self, blocks: Iterable[bytes], *, counts: bool = True) -> str:
        """Return the page. If it ``counts``, it reads on to the end, to say how many lines there are."""
        lines, last, is_full = 0, b"\n", False
        for block in filter(None, blocks):
            lines, last = lines + block.count(b"\n"), block
            try:
                if not is_full:
                    self.feed(block)
            except EnoughError:
                is_full = True
                if not counts:
                    return self.text()
        return self.text(lines + (not last.endswith(b"\n")))

    @property
    def span(self) -> tuple[int, int]:
        """Where the bytes that ``text`` has shown start and end in the source."""
        start = self._fed - len(self._kept)
        return start, start + self._shown

    def text(self, total: int | None = None) -> str:
        """Return the page. ``total`` is the number of lines in the source, if that is known."""
        self._of = "" if total is None else f" of {total}"
        if self._offset and not self._kept:
            total = self._offset - self._lines_to_skip + self._unfinished_line
            raise ToolError(f"offset {self._offset} is past the end: there are {total} lines, from offset 0.")
        lines: list[str] = []
        room = PAGE_BYTES
        for number, raw in enumerate(io.BytesIO(self._kept), self._offset + 1):
            line = self._margin(number) + raw.decode(errors="replace")
            room -= len(line.encode())
            if room < 0 and not lines:
                return self._part_of_a_line()
            if room < 0 or 0 < self._limit == len(lines):
                return self._noted(lines, f"Continue with offset={self._offset + len(lines)}.")
            lines.append(line)
            self._shown += len(raw)
        return self._noted(lines, "That is the end.") if self._offset or self._column else "".join(lines)

    def _margin(self, number: int) -> str:
        return f"{number}\t" if self._numbered else ""

    def _noted(self, lines: list[str], advice: str) -> str:
        return f"{''.join(lines)}\n[Lines {self._offset + 1}-{self._offset + len(lines)}{self._of}. {advice}]"

    def _part_of_a_line(self) -> str:
        margin = self._margin(self._offset + 1)
        text, used = codecs.utf_8_decode(self._kept[: PAGE_BYTES - len(margin)], "replace")
        if len(text.encode()) > PAGE_BYTES:  # Each invalid byte has become three.
            text, used = codecs.utf_8_decode(self._kept[: PAGE_BYTES // 3], "replace")
        if unfinished := self._redact.unfinished(text):
            text, used = text[:-unfinished], used - len(text[-unfinished:].encode())
        self._shown = used
        return (
            f"{margin}{text}\n[Line {self._offset + 1} is cut. Continue with offset={self._offset} and "
            f"column={self._column + used}, or skip the rest of it with offset={self._offset + 1}.]"
        )
