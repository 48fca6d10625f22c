"""Changes as a unified diff, in Git's notation."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from anvil.undo.changes import Change, Read, State, has_content
from anvil.workspace.diffs import diffs
from anvil.workspace.hunks import hunks
from anvil.workspace.workspace import Workspace

MAX_CHARACTERS = 400_000


def patch(changes: Sequence[Change], read: Read, workspace: Workspace) -> Iterator[str]:
    room = MAX_CHARACTERS
    for shown, change in enumerate(changes):
        if room < 0:
            yield f"[{len(changes) - shown:,} more files changed, and are not shown.]\n"
            return
        text = "".join(_of_one_file(workspace, change, read))
        room -= len(text)
        yield text


def _of_one_file(workspace: Workspace, change: Change, read: Read) -> Iterator[str]:
    name = workspace.show(Path(change.path))
    before, after = (state if has_content(state) else None for state in (change.before, change.after))
    old, new = (b"".join(read(state.digest)) if state else b"" for state in (before, after))
    yield f"diff --git a/{name} b/{name}\n"
    if before and after and _mode(before) != _mode(after):
        yield f"old mode {_mode(before)}\nnew mode {_mode(after)}\n"
    elif before and not after:
        yield f"deleted file mode {_mode(before)}\n"
    elif after and not before:
        yield f"new file mode {_mode(after)}\n"
    source, target = f"a/{name}" if before else "/dev/null", f"b/{name}" if after else "/dev/null"
    if old != new and (b"\0" in old or b"\0" in new):
        yield f"Binary files {source} and {target} differ\n"
    elif old != new:
        yield f"--- {source}\n+++ {target}\n"
        for region in diffs(name, old, new, workspace.redact):
            yield from hunks(region)


def _mode(state: State) -> str:
    return "120000" if state.kind == "link" else f"{0o100000 | state.mode:o}"
