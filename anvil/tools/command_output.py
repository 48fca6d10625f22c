"""What one command prints: cleaned, shown as it comes, cut to fit a result, and kept whole if it is cut."""

from __future__ import annotations

import contextlib
import logging
import os
from typing import BinaryIO

from anvil.core.errors import shortage
from anvil.core.tool import ProgressFeed
from anvil.file_names import escape
from anvil.processes.redrawing import Redrawing
from anvil.tools.paging import PAGE_BYTES
from anvil.workspace.kept_outputs import MAX_OUTPUT_BYTES
from anvil.workspace.workspace import Workspace

logger = logging.getLogger("anvil")


class CommandOutput(contextlib.AbstractContextManager["CommandOutput"]):
    """Give ``feed`` to the runner as its sink, then take ``text``. A file that no text names is removed."""

    def __init__(
        self, workspace: Workspace, progress: ProgressFeed | None = None, limit: int = PAGE_BYTES
    ) -> None:
        self._limit, self._half = limit, limit // 2
        self._outputs = workspace.outputs
        self.progress = progress
        self._screen = Redrawing(self._take, workspace.redact.data)
        self._ends = bytearray()  # All of it, or its start and its end.
        self._size = 0
        self._file: BinaryIO | None = None
        self._trouble = "" if self._outputs else "there is no place for it"

    def __exit__(self, *_: object) -> None:
        self._discard_file()

    def feed(self, chunk: bytes) -> None:
        self._screen.feed(chunk)
        if progress := self.progress:
            progress.report(self._screen.tail().decode(errors="replace"))

    def withhold(self) -> None:
        """Forget all that was printed."""
        self._screen, self._ends, self._size = Redrawing(self._take), bytearray(), 0
        self._discard_file()

    def text(self) -> str:
        self._screen.close()
        text = self._ends.decode(errors="replace")
        data = text.encode()  # Each invalid byte has become three.
        if max(self._size, len(data)) <= self._limit:
            return text
        if self._size <= self._limit:
            self._keep(bytes(self._ends))
        head, tail = (part.decode(errors="ignore") for part in (data[: self._half], data[-self._half :]))
        return f"{head}\n[The middle of {self._size} bytes of output is cut. {self._advice(head)}]\n{tail}"

    def _take(self, data: bytes) -> None:
        before, self._size = self._size, self._size + len(data)
        self._ends += data
        if self._size > self._limit:
            self._keep(bytes(self._ends) if before <= self._limit else data)
            del self._ends[self._half : -self._half]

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
        kept = "All" if self._size <= MAX_OUTPUT_BYTES else f"The first {MAX_OUTPUT_BYTES >> 20} MiB"
        offset = head.count("\n")
        return f"{kept} of it is in {escape(path)} for grep_search, or read_file with offset={offset}."

    def _discard_file(self) -> None:
        file, self._file = self._file, None
        if file:
            with contextlib.suppress(OSError), file:
                os.unlink(file.name)
