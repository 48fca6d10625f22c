"""One session's records on disk: a file of JSON lines that is only ever appended to.

A file for each session means that erasing one is an unlink, and that no session waits for another's write.
"""

from __future__ import annotations

import io
import os
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from anvil.config.app_dirs import file_name_of
from anvil.core.errors import StoreError
from anvil.core.records import Record, StoredRecord

FOLDER = "journals"


def journal_path(index: Path, session: str) -> Path:
    return index.with_name(FOLDER) / f"{file_name_of(session)}.jsonl"


class JournalFile:
    """Reads and appends records. One thread may use it at a time, and no other process may write the file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._size = 0  # Up to the end of the last whole line. A kill may have left half of one after that.
        self._position = 0
        self._descriptor: int | None = None
        # Lines that failed stay here and go first next time. So a full disk leaves no hole in a session.
        self._unwritten = b""

    def read(self) -> list[StoredRecord]:
        """Return the records. Raises ``OSError``, or ``ValueError`` for a damaged line."""
        return self._scan()[0]

    def load(self) -> list[StoredRecord]:
        """Read the records, and have later ones follow them."""
        stored, self._size = self._scan()
        self._position = len(stored)
        return stored

    def append(self, lane: str | None, records: Sequence[Record]) -> None:
        """Write records, or none if one cannot be encoded. After an ``OSError`` they wait for the next."""
        now = round(time.time(), 3)
        stored = [StoredRecord(self._position + n, now, lane, each) for n, each in enumerate(records, 1)]
        try:
            self._unwritten += msgspec.json.Encoder().encode_lines(stored)
        except (TypeError, ValueError, RecursionError) as error:
            raise StoreError(f"A record cannot be stored: {error}") from None
        self._position += len(stored)
        if self._unwritten:
            self._flush()

    def fill(self, stored: Sequence[StoredRecord]) -> None:
        """Write a new file that holds these records with their own times. Raises ``OSError``."""
        self._unwritten = msgspec.json.Encoder().encode_lines(stored)
        try:
            self._flush()
        finally:
            self.close()

    def close(self) -> None:
        """Give up the descriptor. The next ``append`` opens another."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _flush(self) -> None:
        if self._descriptor is None:
            if not self._size:
                self.path.parent.mkdir(0o700, exist_ok=True)
            self._descriptor = os.open(self.path, os.O_WRONLY | (0 if self._size else os.O_CREAT), 0o600)
        done, data = 0, memoryview(self._unwritten)
        while done < len(data):
            done += os.pwrite(self._descriptor, data[done:], self._size + done)
        self._size, self._unwritten = self._size + done, b""

    def _scan(self) -> tuple[list[StoredRecord], int]:
        data = self.path.read_bytes() if os.path.lexists(self.path) else b""
        decode, stored = msgspec.json.Decoder(StoredRecord).decode, list[StoredRecord]()
        for number, line in enumerate(io.BytesIO(data), 1):
            try:
                if line.endswith(b"\n"):
                    stored.append(decode(line))
            except (msgspec.DecodeError, UnicodeError) as error:
                raise ValueError(f"line {number}: {error}") from None
        return stored, data.rfind(b"\n") + 1
