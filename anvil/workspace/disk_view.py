"""The file system as the policy sees it when it judges a command."""

from __future__ import annotations

import itertools
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from anvil.core.errors import ToolError
from anvil.workspace.workspace import Workspace

if TYPE_CHECKING:
    from anvil.permissions.command_judge import Repository
    from anvil.permissions.shell_parser import Word

MAX_MATCHES = 1000


class DiskView:
    """Implements ``Disk`` for a workspace."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace

    def places(self, folder: str, name: Word) -> list[str]:
        home = self._workspace.environ.get("HOME", "~")
        start = re.match(r"(?:~|\$HOME|\$\{HOME\}|(\$PWD|\$\{PWD\}))(?=/|$)", name.value)
        path = (folder if start[1] else home) + name.value[start.end() :] if start else name.value
        if "\0" in path or len(path) > 4096:
            return []
        paths = [path]
        if re.search(r"[*?\[]", path) and path.count("*/") < 3:  # More could take long to list.
            import glob

            paths += itertools.islice(glob.iglob(path, root_dir=folder), MAX_MATCHES)
        joined = [os.path.join(folder, each) for each in paths]
        return list(dict.fromkeys([*map(os.path.normpath, joined), *map(os.path.realpath, joined)]))

    def is_open(self, path: str, *, write: bool) -> bool:
        try:
            real = self._workspace.resolve(path, write=True)
        except ToolError:
            return False
        if (tmp := self._workspace.tmp) and real.is_relative_to(tmp):  # The command may get the host's.
            return False
        return not (write and self._workspace.is_protected(Path(path)))

    def repository(self, folder: str) -> Repository:
        place, bases = folder, (self._workspace.cwd, *self._workspace.additional)
        while not os.path.lexists(f"{place}/.git"):
            if os.path.isfile(f"{place}/HEAD") or os.path.islink(f"{place}/HEAD"):
                return "planted"
            if place == (place := os.path.dirname(place)):
                return "inside"
        if not any(f"{base}/".startswith(f"{place.rstrip('/')}/") for base in bases):
            return "nested"
        return "top" if place == folder else "inside"
