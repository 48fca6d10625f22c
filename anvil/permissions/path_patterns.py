"""The paths that ``Read(...)`` and ``Edit(...)`` rules cover. Pure."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable

from msgspec.structs import replace

from anvil.core.globs import Glob
from anvil.core.held import is_held, unheld
from anvil.core.values import Value


class PathPattern(Value, frozen=True):
    """A ``glob`` below the absolute ``folder``. It covers what it matches, and all that lies below that.

    With a ``name``, it also covers any file outside the folder whose own name fits that. A ``loose`` pattern
    ignores letter case, as some file systems do. ``rule`` is how a message names it. ``copy`` is a
    folder, and the one that it stands in for.
    """

    rule: str
    folder: str
    glob: str
    name: str = ""
    loose: bool = False
    copy: tuple[str, str] | None = None


class PathPatterns:
    """Several patterns. A quick test for a piece of plain text rules out most, so hundreds cost little."""

    def __init__(self, patterns: Iterable[PathPattern] = ()) -> None:
        self.patterns = tuple(patterns)
        self._clues = [(_clue(pattern), pattern) for pattern in self.patterns]

    def __bool__(self) -> bool:
        return bool(self.patterns)

    def match(self, path: str) -> str | None:
        """The first rule that covers an absolute, normalized path."""
        folded = _fold(path) if self._clues else ""
        for clue, pattern in self._clues:
            if clue in folded and _covers(pattern, path):
                return pattern.rule
        return self.match(unheld(path)) if self._clues and is_held(path) else None

    def names(self, path: str) -> bool:
        """Tell whether a rule spells out this very path, with no wildcard."""
        return any(pattern.folder == path and not pattern.glob for pattern in self.patterns)

    def for_copy(self, copy: str, original: str) -> PathPatterns:
        """The same patterns, which also cover a copy of a folder as they do the original."""
        return PathPatterns(replace(pattern, copy=(copy, original)) for pattern in self.patterns)

    def match_any(self, paths: Iterable[str]) -> str | None:
        return next(filter(None, map(self.match, paths)), None) if self._clues else None


def _fold(text: str) -> str:
    if text.isascii():
        return text.lower()
    import unicodedata

    return unicodedata.normalize("NFC", text).casefold()


def _clue(pattern: PathPattern) -> str:
    """Text that every covered path holds."""
    plain = re.split(r"[*?/]", re.sub(r"[\[{].*[\]}]", "*", pattern.glob, flags=re.DOTALL))
    return "" if pattern.copy else _fold(max(plain, key=len) or ("" if pattern.name else pattern.folder))


def _covers(pattern: PathPattern, path: str) -> bool:
    folder, globs, name = _compiled(pattern)
    if pattern.copy and f"{path}/".startswith(f"{pattern.copy[0]}/"):
        path = pattern.copy[1] + path[len(pattern.copy[0]) :]
    path = _fold(path) if pattern.loose else path
    if not f"{path}/".startswith(folder):
        return name is not None and name.matches(path.rpartition("/")[2])
    return not globs or any(glob.matches(path[len(folder) :]) for glob in globs)


@functools.lru_cache(4096)
def _compiled(pattern: PathPattern) -> tuple[str, list[Glob], Glob | None]:
    folder, glob, name = (
        _fold(text) if pattern.loose else text for text in (pattern.folder, pattern.glob, pattern.name)
    )
    globs = [Glob(glob), Glob(f"{glob}/**")] if glob else []
    return f"{folder.rstrip('/')}/", globs, Glob(name) if name else None
