"""What one model has seen of each file, so that a rewrite cannot erase what it has not. Pure."""

from __future__ import annotations

import threading
from collections.abc import Iterable

from msgspec.structs import replace

from anvil.core.values import FileSeen

Span = tuple[int, int]

_ALL_OF_IT = ((0, 1 << 62),)


class SeenFiles:
    """What the model of the root, or of one lane, has seen of each file.

    A tool notes what it shows or writes at once, for the next call of the step. The transcript notes it again
    from the call's record, which changes nothing then, and brings it back when a session is loaded.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._files: dict[str, FileSeen] = {}

    def get(self, path: str) -> FileSeen | None:
        return self._files.get(path)

    def note(self, seen: FileSeen) -> None:
        """Add a view of a file to those of the same content. A view of other content replaces them."""
        with self._lock:
            known = self._files.get(seen.path)
            if seen.was_cut:  # It takes back what the tool noted.
                seen = FileSeen(seen.path, seen.digest, _ALL_OF_IT)
            elif known and known.digest == seen.digest:
                unread = [(max(a, c), min(b, d)) for a, b in known.unread for c, d in seen.unread]
                longest = max(known.longest_read, seen.longest_read)
                seen = FileSeen(seen.path, seen.digest, spans(unread), longest, known.is_own and seen.is_own)
            self._files[seen.path] = seen

    def copy(self) -> SeenFiles:
        twin = SeenFiles()
        with self._lock:
            twin._files = self._files.copy()
        return twin

    def take_from(self, other: SeenFiles, folder: str, its_copy: str) -> None:
        """Note all that another model has seen. The files of ``folder`` are now those of ``its_copy``."""
        for path, seen in other._files.items():
            is_inside = path.startswith(f"{folder}/")
            self.note(replace(seen, path=its_copy + path.removeprefix(folder)) if is_inside else seen)

    def shorten(self, limit: int) -> None:
        """The model is now sent only ``limit`` bytes of each result, so a longer read no longer counts."""
        with self._lock:
            for path, seen in self._files.items():
                if seen.longest_read > limit:
                    self._files[path] = replace(seen, unread=_ALL_OF_IT, longest_read=0)


def spans(candidates: Iterable[Span]) -> tuple[Span, ...]:
    """Return the spans that are not empty, each once."""
    return tuple(dict.fromkeys((start, end) for start, end in candidates if start < end))
