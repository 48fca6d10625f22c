"""A change to a file as the user is shown it: small enough to send and to store, or else whole. Pure."""

from __future__ import annotations

import bisect
import difflib
import io
import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from anvil.core.redaction import Redactor
from anvil.core.values import Diff

WHOLE_BYTES = 32_000  # A file up to this size is shown whole.
REGION_BYTES = 4000  # A region up to this size is not split.
SIDE_BYTES = 256_000  # The most that is shown of the old text, and of the new.
MAX_REGIONS = 20


class _Region(NamedTuple):
    old: bytes | None
    new: bytes
    old_line: int = 1
    new_line: int = 1

    def shown(self, path: str, most: int | None) -> Diff:
        old = None if self.old is None else _text(self.old, most)
        return Diff(path, old, _text(self.new, most), self.old_line, self.new_line)


def diffs(path: str, old: bytes | None, new: bytes, redact: Redactor) -> tuple[Diff, ...]:
    regions = list(itertools.islice(_regions(old, new, redact), MAX_REGIONS + 1))
    if len(regions) > MAX_REGIONS:
        regions[-1] = regions[-1]._replace(old=b"", new=b"[More changes follow, which are not shown.]\n")
    return tuple(region.shown(path, SIDE_BYTES // len(regions)) for region in regions)


def whole_diffs(path: str, old: bytes | None, new: bytes, redact: Redactor) -> tuple[Diff, ...]:
    """Return what ``diffs`` does, with nothing left out."""
    return tuple(region.shown(path, None) for region in _regions(old, new, redact))


def _regions(old: bytes | None, new: bytes, redact: Redactor) -> Iterator[_Region]:
    """Yield the regions to show. Keys are redacted first, since nothing could find one that has been cut."""
    old, new = old and redact.data(old), redact.data(new)
    if old is None or max(len(old), len(new)) <= WHOLE_BYTES:
        yield _Region(old, new)
    else:
        yield from _changed(old, new, 1, 1)


def _changed(old: bytes, new: bytes, old_line: int, new_line: int) -> Iterator[_Region]:
    """Trim what is the same at both ends, and split what is still large at a stretch that did not change."""
    if old == new:
        return
    head, tail = shared_ends(old, new)
    before = old[max(head - 500, 0) : head].splitlines(keepends=True)[-4:]
    after = old[len(old) - tail :][:500].splitlines(keepends=True)[:4]
    start, keep = head - sum(map(len, before)), tail - sum(map(len, after))
    skipped = old.count(b"\n", 0, start)
    old_line, new_line = old_line + skipped, new_line + skipped
    old, new = old[start : len(old) - keep], new[start : len(new) - keep]
    middle = old.find(b"\n", len(old) // 2, len(old) * 3 // 4) + 1
    if len(old) > REGION_BYTES and middle and new.count(anchor := old[middle : middle + 200]) == 1:
        split = new.find(anchor)
        yield from _changed(old[:middle], new[:split], old_line, new_line)
        old_line, new_line = old_line + old.count(b"\n", 0, middle), new_line + new.count(b"\n", 0, split)
        yield from _changed(old[middle:], new[split:], old_line, new_line)
    else:
        yield _Region(old, new, old_line, new_line)


def _text(data: bytes, most: int | None) -> str:
    note = f"\n[{len(data) - most} more bytes are not shown.]\n" if most and len(data) > most else ""
    return data[:most].decode(errors="replace") + note


def longest(most: int, holds: Callable[[int], bool]) -> int:
    """The greatest length up to ``most`` for which something holds that also holds for all shorter ones."""
    return bisect.bisect(range(1, most + 1), False, key=lambda length: not holds(length))


def shared_ends(old: bytes, new: bytes) -> tuple[int, int]:
    """The lengths of the common start and of the common end, which do not overlap."""
    most, view = min(len(old), len(new)), memoryview(new)
    start = longest(most, lambda length: old.startswith(view[:length]))
    return start, longest(most - start, lambda length: old.endswith(view[-length:]))


def hunks(diff: Diff) -> Iterator[str]:
    """Yield the lines of a unified diff, with their line ends. Hunks are numbered as in the file."""
    old, new = (list(io.StringIO(text, newline="\n")) for text in (diff.old or "", diff.new))
    for line in list(difflib.unified_diff(old, new))[2:]:
        if line.endswith("\n"):
            yield _renumbered(line, diff) if line.startswith("@") else line
        else:
            yield from (f"{line}\n", "\\ No newline at end of file\n")


def _renumbered(header: str, diff: Diff) -> str:
    before = {"-": diff.old_line - 1, "+": diff.new_line - 1}
    return re.sub(r"([-+])(\d+)", lambda start: f"{start[1]}{int(start[2]) + before[start[1]]}", header)
