"""Decides which checks of a step's merge queue run now. Pure: no threads, no clock and no files.

Changes are settled one at a time, in dispatch order. The one in front asks for the check of the workspace
with its change, A, and also names what those behind it will need if all goes well: A+B, A+B+C and so on.
These run side by side. A verdict is filed under the files that it judged, so a wrong guess is never used. It
is only wasted, and the result is that of a queue that checks one by one.
"""

from __future__ import annotations

from collections.abc import Sequence

from anvil.core.values import CheckResult

Key = tuple[str, ...]  # A tree in the store of changes, and the commands of the check.
Verdict = CheckResult | str  # A text says why the check could not be run.


class MergeQueue:
    """The checks of one step, of which at most ``width`` run at once."""

    def __init__(self, width: int) -> None:
        self.verdicts: dict[Key, Verdict] = {}
        self.running: set[Key] = set()
        self._width = width
        self._wanted: Sequence[Key] = ()
        self._abandoned: set[Key] = set()

    def want(self, keys: Sequence[Key]) -> list[Key]:
        """Replace what is wanted, the most urgent first. Returns the running checks that should now stop."""
        self._wanted = keys
        self._abandoned.update(stale := sorted(self.running - self._abandoned - set(keys)))
        return stale

    def take(self) -> Key | None:
        """Return a check that may start now, which then counts as running."""
        unknown = (key for key in self._wanted if key not in self.verdicts and key not in self.running)
        if len(self.running) >= self._width or (key := next(unknown, None)) is None:
            return None
        self.running.add(key)
        return key

    def record(self, key: Key, verdict: Verdict) -> None:
        """Note the end of a check. An abandoned one proves nothing: the files under it may have changed."""
        self.running.remove(key)
        if key in self._abandoned:
            self._abandoned.remove(key)
        else:
            self.verdicts[key] = verdict
