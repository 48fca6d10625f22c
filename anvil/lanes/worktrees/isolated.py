"""The workspace of a worktree lane: it keeps writes inside the copy, and knows which files they changed."""

from __future__ import annotations

import os
from pathlib import Path

from anvil.core.errors import ToolError
from anvil.core.held import is_held
from anvil.core.values import Value
from anvil.permissions.path_patterns import PathPatterns
from anvil.tools.write import editable_bytes
from anvil.workspace.atomic_write import Content
from anvil.workspace.file_names import escape
from anvil.workspace.workspace import Workspace


class Change(Value, frozen=True):
    """What a lane did at one ``path`` of the real workspace. None stands for no file."""

    path: Path
    base: Content | None
    new: Content | None
    protected: bool = False


class IsolatedWorkspace(Workspace):
    """Every write starts with ``resolve``, so noting the file's content there spares a search for changes."""

    def __init__(self, origin: Workspace, cwd: Path) -> None:
        inside = [place for place in origin.private if place.is_relative_to(origin.cwd)]
        super().__init__(
            cwd,
            environ=origin.environ,
            additional=origin.additional,
            readable=(origin.cwd, *origin.readable),
            # They are not copied, but Git could still show them.
            private=(*origin.private, *(cwd / place.relative_to(origin.cwd) for place in inside)),
            outputs=origin.outputs,
            redact=origin.redact,
        )
        self.rules, self.has_undo = origin.rules, origin.has_undo
        self._origin = origin
        self._bases: dict[Path, bytes | None] = {}
        self._protected: set[Path] = set()

    def resolve(self, path: str, *, write: bool = False) -> Path:
        real = super().resolve(path)
        if not real.is_relative_to(self.cwd) and real.is_relative_to(self._origin.cwd):
            # A parent's prompt, or a symlink, can name the real workspace.
            twin = self.cwd / real.relative_to(self._origin.cwd)
            if write:
                raise ToolError(
                    f"{escape(path)} is outside your private copy. Use {self.show(twin)} instead."
                )
            return super().resolve(str(twin)) if os.path.lexists(twin) else real
        if write:
            self._note_write(path, real)
        return real

    def spellings(self, path: str, real: Path) -> tuple[str, ...]:
        """Rules are about the real workspace, so a path in the copy is judged as its twin there."""
        places = map(Path, super().spellings(path, real))
        return tuple(dict.fromkeys(str(self._in_origin(place)) for place in places))

    def hidden(self, target: Path | None = None) -> PathPatterns:
        hidden = super().hidden(target and self._in_origin(target))
        return hidden.for_copy(str(self.cwd), str(self._origin.cwd))

    def _in_origin(self, path: Path) -> Path:
        return self._origin.cwd / path.relative_to(self.cwd) if path.is_relative_to(self.cwd) else path

    def changes(self) -> list[Change]:
        return [
            Change(
                self._origin.cwd / real.relative_to(self.cwd),
                None if base is None else Content(base),
                Content(new),
                real in self._protected,
            )
            for real, base in sorted(self._bases.items())
            if os.path.isfile(real) and (new := real.read_bytes()) != base
        ]

    def _check_write(self, path: str, real: Path) -> None:
        if not real.is_relative_to(self.cwd):
            raise ToolError(f"{escape(path)} is outside your private copy, so it can only be read.")
        if is_held(str(real)):
            raise ToolError(f"{escape(path)} is held for the user, so a worktree lane cannot change it.")
        if ".git" in map(str.casefold, real.relative_to(self.cwd).parts):
            raise ToolError(f"{escape(path)} is Git's own, which a worktree lane cannot change.")

    def _note_write(self, path: str, real: Path) -> None:
        self._check_write(path, real)
        if real not in self._bases:
            self._bases[real] = editable_bytes(real, path)
        if self.is_protected(self.locate(path)):  # The landing does not see the name that was used.
            self._protected.add(real)
