"""What one command prints: cleaned, shown as it comes, cut to fit a result, and kept whole if it is cut."""

from __future__ import annotations

import contextlib
import logging
import os
import re
from collections.abc import Callable
from typing import BinaryIO

from anvil.core.errors import shortage
from anvil.core.tool import ProgressFeed
from anvil.file_names import escape
from anvil.processes.runner import Capture
from anvil.workspace.kept_outputs import MAX_OUTPUT_BYTES
from anvil.workspace.workspace import Workspace

logger = logging.getLogger("anvil")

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
    """Turns output into what a terminal would be left showing, and gives ``sink`` what can no longer change.

    Escape codes go, and a line that is drawn again keeps its last frame. All other bytes stay, CRLF included.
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


class CommandOutput(contextlib.AbstractContextManager["CommandOutput"]):
    """Takes output through ``feed``, and gives a result's ``text``. A file that no text names is removed."""

    def __init__(self, workspace: Workspace, progress: ProgressFeed | None, limit: int) -> None:
        self._limit = limit
        self._outputs = workspace.outputs
        self.progress = progress
        self._screen = Redrawing(self._take, workspace.redact.data)
        self._ends = Capture(limit)
        self._file: BinaryIO | None = None
        self._trouble = "" if self._outputs else "there is no place for it"

    def __exit__(self, *_: object) -> None:
        self._discard_file()

    def feed(self, chunk: bytes) -> None:
        self._screen.feed(chunk)
        if progress := self.progress:
            progress.report(self._screen.tail().decode(errors="replace"))

    def text(self) -> str:
        self._screen.close()
        text, size, half = self._ends.kept.decode(errors="replace"), self._ends.size, self._limit // 2
        data = text.encode()  # Each invalid byte has become three.
        if max(size, len(data)) <= self._limit:
            return text
        if size <= self._limit:
            self._keep(bytes(self._ends.kept))
        head, tail = (part.decode(errors="ignore") for part in (data[:half], data[-half:]))
        return f"{head}\n[The middle of {size} bytes of output is cut. {self._advice(head)}]\n{tail}"

    def _take(self, data: bytes) -> None:
        if self._ends.size + len(data) > self._limit:
            self._keep(data if self._ends.size > self._limit else bytes(self._ends.kept) + data)
        self._ends.write(data)

    def _keep(self, data: bytes) -> None:
        if self._trouble or not self._outputs:
            return
        try:
            self._file = self._file or self._outputs.create()
            rest = memoryview(data)[: MAX_OUTPUT_BYTES - self._file.tell()]
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            self._trouble = str(error.strerror)
            self._discard_file()
            logger.warning("A command's long output could not be kept. %s", shortage(error) or error)

    def _advice(self, head: str) -> str:
        file, self._file = self._file, None
        if file is None or self._outputs is None:
            return f"It could not be kept: {self._trouble}. To see it, send the output to a file."
        path = self._outputs.finish(file)
        kept = "All" if self._ends.size <= MAX_OUTPUT_BYTES else f"The first {MAX_OUTPUT_BYTES >> 20} MiB"
        offset = head.count("\n")
        return f"{kept} of it is in {escape(path)} for grep_search, or read_file with offset={offset}."

    def _discard_file(self) -> None:
        file, self._file = self._file, None
        if file:
            with contextlib.suppress(OSError), file:
                os.unlink(file.name)
