"""Where the file tools of a worktree lane may read and write. Writes stay inside its copy."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from anvil.core.errors import ToolError
from anvil.core.held import is_held
from anvil.file_names import escape
from anvil.permissions.rules import PathPatterns
from anvil.sandbox.mounts import Mount
from anvil.workspace.workspace import Workspace


class IsolatedWorkspace(Workspace):
    """The workspace of a lane with no shell. Every write starts with ``resolve``, which notes its file."""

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
        self._origin, self.command_environ = origin, origin.command_environ
        self.patches = origin.patches
        self.written: dict[Path, bool] = {}  # By the file tools, and whether under a protected name.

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
        if write and not self._in_tmp(real):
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

    def _note_write(self, path: str, real: Path) -> None:
        if not real.is_relative_to(self.cwd):
            raise ToolError(f"{escape(path)} is outside your private copy, so it can only be read.")
        if is_held(str(real)):
            raise ToolError(f"{escape(path)} is held for the user, so a worktree lane cannot change it.")
        if ".git" in map(str.casefold, real.relative_to(self.cwd).parts):
            raise ToolError(f"{escape(path)} is Git's own, which a worktree lane cannot change.")
        # The landing does not see the name that was used.
        self.written[real] = self.written.get(real, False) or self.is_protected(self.locate(path))


class ConfinedWorkspace(IsolatedWorkspace):
    """Shows the file tools what the lane's commands see, under the names that they print."""

    def __init__(self, origin: Workspace, cwd: Path, layers: Sequence[Mount]) -> None:
        super().__init__(origin, cwd)
        self.shown_cwd = origin.cwd
        self._layers = layers  # Over what Git ignores.

    def resolve(self, path: str, *, write: bool = False) -> Path:
        real = self._in_copy(path)
        if not real.is_relative_to(self.cwd):
            return super().resolve(path, write=write)
        original = self._origin.cwd / real.relative_to(self.cwd)
        layer = next((layer for layer in self._layers if original.is_relative_to(layer.path)), None)
        if layer and not write:
            return self._in_layer(layer, original)
        if write and not real.is_dir():
            if layer:
                raise ToolError(
                    f"Git ignores {self._origin.show(layer.path)}, so a change to it would not land. "
                    "To change it for yourself alone, use a command."
                )
            self._note_write(path, real)
        return real

    def _in_copy(self, path: str) -> Path:
        """The real path means the copy, also where a symlink names it."""
        given = self.locate(path)
        for _ in range(8):
            if given.is_relative_to(self._origin.cwd) and not given.is_relative_to(self.cwd):
                path = str(self.cwd / given.relative_to(self._origin.cwd))
            given = Workspace.resolve(self, path)
            if given.is_relative_to(self.cwd) or not given.is_relative_to(self._origin.cwd):
                return given
        raise ToolError(f"{escape(path)}: Too many levels of symbolic links.")

    def _in_layer(self, layer: Mount, original: Path) -> Path:
        """What the lane has written there, or else what the user has."""
        if layer.upper:
            own = Path(os.path.realpath(layer.upper / original.relative_to(layer.path)))
            if own.is_relative_to(layer.upper) and own.exists() and not (own.is_dir() and original.is_dir()):
                return own
        return Workspace.resolve(self, str(original))
