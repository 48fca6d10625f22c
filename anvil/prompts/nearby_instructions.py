"""Gives a model the instructions of a subfolder, or a rule for some paths, once it reads a file there."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from anvil.catalog.instructions import InstructionFile
from anvil.core.cancel_token import CancelToken
from anvil.core.tool import Arguments
from anvil.core.values import Card, Outcome
from anvil.engine.prompt_config import CallHooks, Screened, StepNotes


class NearbyInstructions:
    """Implements ``CallHooks`` for one prompt or lane, around the ``others`` that it may have.

    It works in ``here``, which for a worktree lane is a copy of ``cwd``. ``conditional`` are the files with
    globs that are known from the start, and ``of_folder`` reads those of a folder below ``cwd``.
    """

    def __init__(
        self,
        others: CallHooks | None,
        here: str,
        cwd: str,
        conditional: Sequence[InstructionFile],
        of_folder: Callable[[Path], Sequence[InstructionFile]],
    ) -> None:
        self._others = others
        self._here = here
        self._cwd = cwd
        self._conditional = conditional
        self._of_folder = of_folder
        self._found: dict[str, str] = {}  # By path, so that their order is not that of the workers.

    def before(self, card: Card, arguments: Arguments, token: CancelToken) -> Screened:
        return self._others.before(card, arguments, token) if self._others else Screened(arguments)

    def after(self, card: Card, arguments: Arguments, outcome: Outcome, token: CancelToken) -> Outcome:
        if card.tool == "read_file" and not outcome.failed:
            for path in card.locations:
                self._note(path)
        return self._others.after(card, arguments, outcome, token) if self._others else outcome

    def end_step(self) -> StepNotes:
        notes = self._others.end_step() if self._others else StepNotes()
        if not self._found:
            return notes
        found, self._found = self._found, {}
        nearest_last = sorted(found, key=lambda path: (path.count("/"), path))
        return StepNotes([*notes.hints, *map(found.__getitem__, nearest_last)], notes.stop)

    def _note(self, path: str) -> None:
        if path.startswith(f"{self._here}/"):
            path = self._cwd + path[len(self._here) :]
        files, folder = list(self._conditional), path
        while (folder := os.path.dirname(folder)).startswith(f"{self._cwd}/"):
            files += self._of_folder(Path(folder))
        for file in files:
            if file.path != path and (not file.globs or file.applies_to(path)):
                self._found[file.path] = file.section
