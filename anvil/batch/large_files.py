"""Git LFS for a branch: a patch holds a large file's content, and its commit holds a pointer.

Anvil runs no filter, so it makes the pointers itself. The content stays where Git LFS keeps it, in
``lfs/objects`` of a Git folder, until a push uploads it.
"""

from __future__ import annotations

import hashlib
import os
import re
import shutil
from pathlib import Path

from msgspec.structs import replace

from anvil.changes.store import Edit

_POINTER = (
    rb"version https://git-lfs\.github\.com/spec/v1\n(?:ext-.*\n)*oid sha256:([0-9a-f]{64})\nsize \d+\n"
)


class LargeFiles:
    """The content of large files in one Git folder, each named by its SHA-256."""

    def __init__(self, git_folder: Path) -> None:
        self._objects = git_folder / "lfs/objects"

    def names(self) -> set[str]:
        return {path.name for path in self._objects.glob("*/*/*")}

    def path(self, name: str) -> Path:
        return self._objects / name[:2] / name[2:4] / name

    def keep(self, data: bytes) -> str:
        path = self.path(hashlib.sha256(data).hexdigest())
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            (draft := self._objects.with_name("draft")).write_bytes(data)
            draft.replace(path)
        return path.name

    def link_into(self, git_folder: Path) -> None:
        if self._objects.exists():
            shutil.copytree(
                self._objects, git_folder / "lfs/objects", copy_function=os.link, dirs_exist_ok=True
            )

    def with_pointer(self, edit: Edit) -> Edit:
        """Keep what an edit writes, and have it write a pointer. As in Git LFS, an empty file stays empty."""
        if not (new := edit.new) or new.is_link or not new.data or re.fullmatch(_POINTER, new.data):
            return edit
        lines = "version https://git-lfs.github.com/spec/v1", f"oid sha256:{self.keep(new.data)}"
        pointer = "\n".join([*lines, f"size {len(new.data)}\n"])
        return replace(edit, new=replace(new, data=pointer.encode()))

    def with_content(self, edit: Edit) -> Edit:
        """Undo ``with_pointer``."""
        found = re.fullmatch(_POINTER, edit.new.data) if edit.new else None
        if edit.new and found and (path := self.path(found[1].decode())).exists():
            return replace(edit, new=replace(edit.new, data=path.read_bytes()))
        return edit
