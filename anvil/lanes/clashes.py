"""Puts into words why a change has not landed, for its lane to repair and for its parent to judge."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from anvil.changes.merge import CLOSING, DIVIDER, OPENING, Conflict, count_lines
from anvil.changes.store import Edit
from anvil.core.results import clip, listed
from anvil.core.values import CheckResult
from anvil.engine.delegation import Clash
from anvil.workspace.diffs import diffs, hunks
from anvil.workspace.workspace import Workspace

MAX_EXCERPT_BYTES = 4000
MAX_EXCERPTS = 20


class Marks:
    """Remembers the conflict markers that Anvil wrote in a copy, so that none of them lands."""

    def __init__(self) -> None:
        self._dividers: dict[Path, int] = {}  # How many such lines each marked file has of its own.
        self._unmarked: dict[Path, Edit] = {}  # The lane's edit of each, from before it was marked.

    def note(self, conflicts: Sequence[Conflict]) -> None:
        for conflict in conflicts:
            if marked := conflict.marked:
                self._unmarked.setdefault(marked.path, conflict.edit)
                own = count_lines(marked.new, DIVIDER) - count_lines(marked.new, OPENING)
                self._dividers[marked.path] = own

    def without(self, edits: Sequence[Edit]) -> list[Edit]:
        """Put the lane's earlier edit in the place of each that still has markers."""
        marked = set(self.left_in(edits))
        self._unmarked = {path: edit for path, edit in self._unmarked.items() if path in marked}
        return [self._unmarked.get(edit.path, edit) for edit in edits]

    def left_in(self, edits: Sequence[Edit]) -> list[Path]:
        """List the files that these edits leave with markers."""
        return [
            edit.path
            for edit in edits
            if count_lines(edit.new, OPENING, CLOSING) > count_lines(edit.old, OPENING, CLOSING)
            or count_lines(edit.new, DIVIDER) > self._dividers.get(edit.path, math.inf)
        ]


def of_markers(workspace: Workspace, paths: Sequence[Path]) -> Clash:
    said = f"Conflict markers are left in {listed(list(map(workspace.show, paths)), 10)}."
    return Clash(said, said)


def of_conflicts(workspace: Workspace, conflicts: Sequence[Conflict], landed_by: Mapping[Path, str]) -> Clash:
    names = listed([workspace.show(conflict.edit.path) for conflict in conflicts], 5)
    cause = f"It conflicts with the workspace:{_listed(workspace, conflicts, landed_by)}"
    return Clash(f"It conflicts in {names}.", cause)


def of_check(
    workspace: Workspace,
    check: CheckResult,
    remark: str,
    guesses: Sequence[str],
    landed_by: Mapping[Path, str],
) -> Clash:
    tasks = listed([f'"{task}"' for task in reversed(dict.fromkeys(landed_by.values()))], 10)
    parts = [
        f"It was tried on the workspace, with all that landed before it{tasks and f' (the tasks {tasks})'}.",
        check.report,
        remark,
        f"These lines were merged for it:\n{excerpts(guesses)}" if guesses else "",
    ]
    return Clash("The check fails on it as merged.", "\n".join(filter(None, parts)), check)


def instructions(workspace: Workspace, conflicts: Sequence[Conflict], landed_by: Mapping[Path, str]) -> str:
    """Tell a lane what its copy holds now, and what to do."""
    said = refreshed(", with your change on top")
    if not conflicts:
        return f"{said} Mend your change, keep what others have landed, and give your whole answer again."
    unmarked = "".join(_redo(workspace, each.edit) for each in conflicts if not each.marked)
    return (
        f"{said} It conflicts:{_listed(workspace, conflicts, landed_by)}{unmarked}\n"
        "Resolve each conflict so that it keeps the intent of both sides, remove the marker lines, and give "
        "your whole answer again."
    )


def refreshed(addition: str) -> str:
    return f"Your copy now holds the workspace as it is{addition}. Read a file again before you change it."


def excerpts(texts: Sequence[str]) -> str:
    return listed([clip(text, MAX_EXCERPT_BYTES) for text in texts], MAX_EXCERPTS, "\n")


def _redo(workspace: Workspace, edit: Edit) -> str:
    """Tell a lane what to do about an edit that its copy was not given."""
    said = f"\n{workspace.show(edit.path)} is as the workspace has it."
    if edit.new is None:
        return f"{said} If you moved it, carry the other change over to its new place before you delete it."
    return f"{said} Make your change to it again, where it belongs now.{_as_diff(workspace, edit, 'Your')}"


def _listed(workspace: Workspace, conflicts: Sequence[Conflict], landed_by: Mapping[Path, str]) -> str:
    def told(conflict: Conflict) -> str:
        task = landed_by.get(conflict.edit.path)
        whose = f'the task "{task}"' if task else "someone else"
        shown = excerpts([workspace.redact(text) for text in conflict.excerpts])
        said = f"\n- {workspace.show(conflict.edit.path)}: {conflict.cause} It met the work of {whose}"
        said += f", {shown}" if shown else "."
        return said + _as_diff(workspace, conflict.met, "That") if conflict.met else said

    return listed(list(map(told, conflicts)), 50, "")


def _as_diff(workspace: Workspace, edit: Edit, whose: str) -> str:
    if edit.new is None or b"\0" in edit.new.data:
        return ""
    regions = diffs("", edit.old.data if edit.old else None, edit.new.data, workspace.redact)
    text = "".join(line for region in regions for line in hunks(region))
    return f" {whose} change was:\n{clip(text, MAX_EXCERPT_BYTES)}"
