"""Walks a folder. Git does it, in a subprocess, and so applies ``.gitignore``."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from anvil.config.app_dirs import git_root
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError, shortage
from anvil.workspace.git import Git
from anvil.workspace.removal import scratch_folder
from anvil.workspace.workspace import Workspace


@contextlib.contextmanager
def walker(workspace: Workspace, folder: Path, token: CancelToken) -> Iterator[Git]:
    """Git in a folder, with an empty repository of ours, so that none is needed and no config is read."""
    top = git_root(folder) or workspace.base_of(folder) or folder

    def fill(scratch: Path) -> None:
        for name in ("objects", "refs", "info"):
            (scratch / name).mkdir()
        (scratch / "HEAD").write_text("ref: refs/heads/main\n")
        (scratch / "info/attributes").write_text("* !diff\n")  # Content alone says what is binary.
        (scratch / "info/exclude").symlink_to(_common_folder(top) / "info/exclude")

    with scratch_folder(fill, workspace.outputs.folder.parent if workspace.outputs else None) as scratch:

        def starting_at(tree: Path) -> Git:
            env = {"GIT_DIR": str(scratch), "GIT_WORK_TREE": str(tree)}
            return Git(folder, workspace.runner, token, env, may_filter=False)

        git = starting_at(top)
        is_ignored = folder != top and git.run("check-ignore", "--no-index", str(folder), ok=(0, 1))
        yield starting_at(folder) if is_ignored else git


def tracked_but_ignored(
    workspace: Workspace, folder: Path, token: CancelToken, pathspecs: Sequence[str] = ()
) -> list[str]:
    """The files that a walker misses, since only the real repository knows that they are tracked."""
    if git_root(folder) is None:
        return []
    git = Git(folder, workspace.runner, token, may_filter=False)
    try:
        listing = git.run("ls-files", "-z", "--cached", "--ignored", "--exclude-standard", "--", *pathspecs)
    except ToolError as error:
        if shortage(error):
            raise
        return []  # A repository that Git will not open can still be searched.
    names = dict.fromkeys(os.fsdecode(listing).split("\0")[:-1])
    # The index may name files that are gone, or whose folder has become a symlink.
    return [name for name in names if os.path.isfile(path := f"{folder}/{name}") and _is_real(path)]


def walk(workspace: Workspace, folder: Path, token: CancelToken) -> Iterator[str]:
    """The files below a folder, relative to it."""
    with walker(workspace, folder, token) as git:
        listing = git.run("ls-files", "-z", "--others", "--exclude-standard")
    names = dict.fromkeys(os.fsdecode(listing).split("\0")[:-1])
    for name in names | dict.fromkeys(tracked_but_ignored(workspace, folder, token)):
        token.raise_if_cancelled()
        if name.endswith("/"):  # Git stops at a repository inside another.
            yield from (name + inner for inner in walk(workspace, folder / name, token))
        else:
            yield name


def likely_links(workspace: Workspace, folder: Path, token: CancelToken) -> list[str]:
    """Name the symlinks that can be found without a walk: those in the folder itself, and tracked ones."""
    names = []
    with contextlib.suppress(OSError, ToolError):
        with os.scandir(folder) as entries:
            names = [entry.name for entry in entries if entry.is_symlink()]
        if git_root(folder):
            index = Git(folder, workspace.runner, token, may_filter=False).run("ls-files", "-z", "--stage")
            names += map(os.fsdecode, re.findall(rb"\x00120000 [^\t]*\t([^\0]*)", b"\0" + index))
    return sorted(set(names))


def _common_folder(top: Path) -> Path:
    """Find the repository's shared folder. In a linked worktree or a submodule, ``.git`` only names it."""
    folder = top / ".git"
    for name, start in ((".git", "gitdir: "), ("commondir", "")):
        holder = top if start else folder
        with contextlib.suppress(OSError):
            if (holder / name).is_file():
                folder = holder / os.fsdecode((holder / name).read_bytes()).strip().removeprefix(start)
    return folder


def _is_real(path: str) -> bool:
    return os.path.realpath(path) == os.path.normpath(path)
