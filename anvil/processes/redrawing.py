"""Turns what a command prints into what a terminal would be left showing. Pure.

Escape codes go, and a line that is drawn again keeps its last frame. All other bytes stay, CRLF included.
"""

from __future__ import annotations

import re
from collections.abc import Callable

KEPT_BYTES = 16_000  # This much of the end can still be drawn again. What is above it has been passed on.

_COLOUR = re.compile(rb"\x1b\[[0-9;:]*m")
_CONTROL = re.compile(
    rb"\x1b\[(?P<argument>[0-?]*)[ -/]*(?P<final>[@-~])"
    rb"|\x1b[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)"  # A title, a link or a picture.
    rb"|\x1b(?:[ -/]*[0-~])?"
    rb"|(?P<returns>\r++)(?!\n)"
    rb"|(?P<backspaces>\x08+)"
)
_UNFINISHED = re.compile(rb"(?:\x1b(?:\[[0-?]*[ -/]*|[\]PX^_][^\x07\x1b\n]*\x1b?|[ -/]*)|\r{1,8})\Z")
_LONGEST_CODE = 4096
_MOST_ROWS = 200


class Redrawing:
    """Takes output in chunks of any size, and passes it to ``sink`` once it can no longer change.

    ``redact`` sees whole lines where it can, and otherwise enough of one that no key is split.
    """

    def __init__(self, sink: Callable[[bytes], object], redact: Callable[[bytes], bytes] = bytes) -> None:
        self._sink = sink
        self._redact = redact
        self._held = b""  # The start of a code whose end has not come.
        self._above = bytearray()
        self._line = bytearray()
        self._below: list[bytearray] = []  # After the cursor moved up. The nearest is last.
        self._column: int | None = None  # Where the next text replaces the rest of the line.

    def feed(self, chunk: bytes) -> None:
        data = self._held + chunk
        if any(map(data.__contains__, b"\x1b\r\x08")):
            unfinished = _UNFINISHED.search(data, max(len(data) - _LONGEST_CODE, 0))
            end = unfinished.start() if unfinished else len(data)
            self._held = data[end:]
            self._draw(data[:end])
        else:  # Plain text, which is most output, is spared the patterns.
            self._write(data)
        self._pass_on()

    def tail(self) -> bytes:
        """The end as it stands now, which has not been passed on."""
        return self._redact(b"\n".join((self._above + self._line, *reversed(self._below))))

    def close(self) -> None:
        self._draw(self._held)
        self._sink(self.tail())

    def _draw(self, data: bytes) -> None:
        if b"\x1b" not in data and b"\x08" not in data and data.count(b"\r") == data.count(b"\r\n"):
            self._write(data)
            return
        data, done = _COLOUR.sub(b"", data), 0
        for control in _CONTROL.finditer(data):
            self._write(data[done : control.start()])
            done = control.end()
            if control["returns"]:
                self._column = 0
            elif control["backspaces"]:
                self._move_left(len(control[0]))
            elif control["final"]:
                digits = control["argument"].partition(b";")[0][:6]
                self._obey(control["final"], int(digits) if digits.isdigit() else 0)
        self._write(data[done:])

    def _write(self, text: bytes) -> None:
        while text:
            first, newline, text = text.partition(b"\n")
            if first.strip(b"\r"):
                self._erase_rest()
                self._column = None
            self._line += first
            if newline:
                self._move_down()
                if not self._below and self._column is None:  # The usual case, taken in one go.
                    lines, newline, text = text.rpartition(b"\n")
                    self._above += lines + newline

    def _obey(self, final: bytes, number: int) -> None:
        if final in b"AF":
            for _ in range(min(number or 1, _MOST_ROWS - len(self._below))):
                self._move_up()
        elif final in b"BE":
            for _ in range(min(number or 1, len(self._below))):
                self._move_down()
        elif final == b"D":
            self._move_left(number or 1)
        elif final == b"G" and number <= 1:
            self._column = 0
        elif final == b"K" and number:
            self._line, self._column = bytearray(), None
        elif final in b"KJ" and not number:
            self._erase_rest()
            if final == b"J":
                self._below.clear()

    def _erase_rest(self) -> None:
        if self._column is not None:
            del self._line[self._column :]

    def _move_left(self, characters: int) -> None:
        column = len(self._line) if self._column is None else self._column
        while column and characters:
            column -= 1
            characters -= self._line[column] & 0xC0 != 0x80  # Not a continuation byte of UTF-8.
        self._column = column

    def _move_up(self) -> None:
        if self._above.endswith(b"\n"):
            start = self._above.rfind(b"\n", 0, -1) + 1
            self._below.append(self._line)
            self._line, self._column = self._above[start:-1], 0
            del self._above[start:]

    def _move_down(self) -> None:
        self._above += self._line + b"\n"
        self._line = self._below.pop() if self._below else bytearray()
        self._column = 0 if self._line else None

    def _pass_on(self) -> None:
        if len(self._line) > 4 * KEPT_BYTES:
            whole = self._redact(bytes(self._above + self._line))
            self._sink(whole[:-KEPT_BYTES])
            self._above, self._line, self._column = bytearray(), bytearray(whole[-KEPT_BYTES:]), None
        elif end := self._above.rfind(b"\n", 0, -KEPT_BYTES) + 1:
            self._sink(self._redact(bytes(self._above[:end])))
            del self._above[:end]
