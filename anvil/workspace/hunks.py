"""A ``Diff`` as the hunks of a unified diff. Pure."""

from __future__ import annotations

import difflib
import io
import re
from collections.abc import Iterator

from anvil.core.values import Diff


def hunks(diff: Diff) -> Iterator[str]:
    """Each line, with its line end. Hunks are numbered as in the file."""
    old, new = (list(io.StringIO(text, newline="\n")) for text in (diff.old or "", diff.new))
    for line in list(difflib.unified_diff(old, new))[2:]:
        if line.endswith("\n"):
            yield _renumbered(line, diff) if line.startswith("@") else line
        else:
            yield from (f"{line}\n", "\\ No newline at end of file\n")


def _renumbered(header: str, diff: Diff) -> str:
    before = {"-": diff.old_line - 1, "+": diff.new_line - 1}
    return re.sub(r"([-+])(\d+)", lambda start: f"{start[1]}{int(start[2]) + before[start[1]]}", header)
