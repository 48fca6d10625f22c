"""Gives a copy a ``.git`` that shows the user's history, and that the user's repository knows nothing of."""

from __future__ import annotations

import contextlib
import shutil
from pathlib import Path

# A copied file has another inode and ctime. Were those compared, Git would read every file again, and find
# changes wherever a filter had been at work.
_CONFIG = b"\n[core]\nbare = false\ncheckStat = minimal\ntrustctime = false\n"
_NOT_LINKED = {"HEAD", "index", "config", "commondir", "gitdir"}


def mirror_git_dir(own: Path, common: Path, mirror: Path) -> None:
    """Symlinks are enough for objects and refs, since the Git commands that Anvil runs only read."""
    mirror.mkdir()
    copy_git_state(own, common, mirror)
    for name, entry in {entry.name: entry for folder in (own, common) for entry in folder.iterdir()}.items():
        if name not in _NOT_LINKED:
            (mirror / name).symlink_to(entry)


def copy_git_state(own: Path, common: Path, target: Path, more: bytes = b"") -> None:
    """The files that tell one working tree from another. ``more`` is added to the config's core section."""
    (target / "config").touch()
    for folder, name in (own, "HEAD"), (own, "index"), (common, "config"):
        with contextlib.suppress(FileNotFoundError):
            shutil.copy2(folder / name, target)
    with open(target / "config", "ab") as config:
        config.write(_CONFIG + more)
