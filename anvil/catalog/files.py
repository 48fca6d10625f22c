"""Reads the catalog's files: never blocks, never raises, and parses a file only when it has changed."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from msgspec.structs import force_setattr, replace

from anvil.config.parsing import load_json
from anvil.core.values import Value

MAX_FILE_BYTES = 256 * 1024
MAX_DEPTH = 4
MAX_FOLDERS = 500
SCANS_REMEMBERED = 100

T = TypeVar("T")
Parser = Callable[[str, str], T]  # Takes a file's path and text. Raises ValueError with the cause.


class Diagnostic(Value, frozen=True):
    """What is wrong with a file. ``message`` starts with ``skipped:`` or with ``loaded, but``."""

    path: str
    message: str

    def __post_init__(self) -> None:
        force_setattr(self, "path", encodable(self.path))
        force_setattr(self, "message", encodable(self.message))

    def __str__(self) -> str:
        """One line that is safe to print, whatever the file is called."""
        return "".join(c if c.isprintable() else repr(c)[1:-1] for c in f"{self.path}: {self.message}")


class _Parsed(Value, frozen=True):
    signature: tuple[int, ...] | None  # None while another write could still leave it the same.
    digest: int
    value: Any = None
    error: str | None = None


def encodable(text: str) -> str:
    """Join the surrogate pairs that escapes give, and replace the lone ones that odd file names give."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def is_markdown(name: str) -> bool:
    return name[-3:].lower() == ".md"


class Files:
    """The disk as one scan after another sees it. Not thread-safe."""

    def __init__(self) -> None:
        self.diagnostics: list[Diagnostic] = []
        self.unused: list[Diagnostic] = []  # Too harmless for a warning, but the doctor lists them.
        self._scans = 0
        self._recent: dict[tuple[str, Parser[Any]], _Parsed] = {}
        self._older: dict[tuple[str, Parser[Any]], _Parsed] = {}

    def begin_scan(self) -> None:
        self.diagnostics, self.unused = [], []
        self._scans += 1
        if self._scans % SCANS_REMEMBERED == 0:  # Forgets the files that no scan has asked for in a while.
            self._recent, self._older = {}, self._recent

    def warn(self, path: str, *caveats: str, unused: Sequence[str] = ()) -> None:
        """Report what is wrong with a file that was loaded, and which of its keys or parts do nothing."""
        self.diagnostics += (Diagnostic(path, f"loaded, but {caveat}") for caveat in caveats)
        if unused:
            self.unused.append(Diagnostic(path, f"loaded, but Anvil does not use its {', '.join(unused)}"))

    def skip(self, path: str, cause: object) -> None:
        if isinstance(cause, FileNotFoundError):
            cause = "it is a broken link" if os.path.islink(path) else "it does not exist"
        elif isinstance(cause, OSError):
            cause = cause.strerror
        self.diagnostics.append(Diagnostic(path, f"skipped: {cause}"))

    def entries(self, folder: str) -> list[os.DirEntry[str]]:
        """List a folder, sorted, without the hidden files that editors and file systems leave."""
        try:
            with os.scandir(folder) as found:
                return sorted((entry for entry in found if entry.name[0] != "."), key=lambda e: e.name)
        except OSError as error:
            self.skip(folder, error)
            return []

    def walk(self, top: str, enters: Callable[[str], bool] = lambda folder: True) -> Iterator[str]:
        """Yield the paths below a folder, nearest first and through links.

        A subfolder that ``enters`` accepts is searched instead of yielded.
        """
        folders, seen = [(top, 0)], {os.path.realpath(top)}
        for folder, depth in folders:
            for entry in self.entries(folder):
                if not (os.path.isdir(entry.path) and enters(entry.path)):
                    yield entry.path
                elif depth == MAX_DEPTH:
                    self.skip(entry.path, f"it lies more than {MAX_DEPTH} folders deep")
                elif len(folders) == MAX_FOLDERS:
                    self.warn(top, f"only its first {MAX_FOLDERS} folders are searched")
                    return
                elif (real := os.path.realpath(entry.path)) not in seen:
                    seen.add(real)
                    folders.append((entry.path, depth + 1))

    def load(self, path: str, parse: Parser[T]) -> T | None:
        """Parse a file, or report why that fails and return None."""
        key = (path, parse)
        try:
            parsed = self._recent[key] = _refresh(self._recent.get(key) or self._older.get(key), path, parse)
        except (OSError, ValueError) as error:
            self.skip(path, error)
            return None
        if parsed.error is not None:
            self.skip(path, parsed.error)
        value: T | None = parsed.value
        return value


def _refresh(known: _Parsed | None, path: str, parse: Parser[Any]) -> _Parsed:
    status = os.stat(path)
    signature = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    if known and known.signature == signature:
        return known
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not a regular file")
    # File times move in ticks, so a file written within the last tick is read again next time.
    tick = 0.05 if status.st_ctime_ns % 10**9 else 2
    trusted = signature if time.time() - status.st_ctime > tick else None
    text = _read(path)
    if known and known.digest == hash(text):
        return replace(known, signature=trusted)
    try:
        return _Parsed(trusted, hash(text), parse(path, text))
    except (ValueError, RecursionError) as error:
        return _Parsed(trusted, hash(text), error=str(error))


def _read(path: str) -> str:
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        data = file.read(MAX_FILE_BYTES + 1) or b""
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than {MAX_FILE_BYTES // 1024} KiB")
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text") from None


def parse_object(text: str) -> dict[str, Any]:
    """Parse a JSON object or raise ValueError. A repeated key's values are joined, so no rule is lost."""
    document = load_json(text, _joined) if text.strip() else {}
    if not isinstance(document, dict):
        raise ValueError("it must hold one JSON object, in { }")
    return document


def _joined(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    joined: dict[str, Any] = {}
    for key, value in pairs:
        key, value = encodable(key), _encodable(value)
        old = joined.get(key)
        if isinstance(old, list) and isinstance(value, list):
            old += value
        elif isinstance(old, dict) and isinstance(value, dict):
            joined[key] = _joined([*old.items(), *value.items()])
        else:
            joined[key] = value
    return joined


def _encodable(value: Any) -> Any:
    if isinstance(value, list):
        return [_encodable(item) for item in value]
    return encodable(value) if isinstance(value, str) else value
