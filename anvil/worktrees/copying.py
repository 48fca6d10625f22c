"""Copies a workspace byte for byte. Git only names the files, so no filter or line-end setting has a say."""

from __future__ import annotations

import contextlib
import functools
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from actors.cancel import CancelToken
from actors.errors import ToolError
from anvil.places import git_root
from anvil.tools.git import Git
from anvil.tools.workspace import Workspace
from anvil.worktrees.gitdir import mirror_git_dir
from anvil.worktrees.stock import Stock

MAX_COPY_BYTES = 2 << 30
_RULE_FILES = (".gitignore", ".gitattributes")
_UNREACHABLE = (FileNotFoundError, NotADirectoryError, PermissionError)


def copy_workspace(workspace: Workspace, folder: Path, stock: Stock, token: CancelToken) -> Path:
    """Make ``folder`` a copy of the repository, as far as tools can reach it. Returns the copy's ``cwd``."""
    root, cwd = workspace.root, workspace.cwd
    if git_root(cwd) is None:
        raise ToolError("the working directory is not in a Git repository")
    names = list(_names(workspace, cwd, token))
    if not names and Git(cwd, workspace.environ, token).run("check-ignore", str(cwd), ok=(0, 1)):
        raise ToolError("Git ignores the working directory")
    names += (
        str(above / name) for above in cwd.parents if above.is_relative_to(root) for name in _RULE_FILES
    )
    found = dict(_statuses(names, token))
    if sum(status.st_size for status in found.values()) > MAX_COPY_BYTES:
        raise ToolError(f"the files that Git does not ignore hold more than {MAX_COPY_BYTES >> 30} GiB")

    for private in folder, stock.folder:
        private.mkdir(0o700, parents=True, exist_ok=True)
    make_folder = functools.cache(functools.partial(os.makedirs, exist_ok=True))
    for source, status in {str(root): root.stat(), str(cwd): cwd.stat(), **found}.items():
        token.raise_if_cancelled()
        target = f"{folder}/{source.removeprefix(str(root))}"
        make_folder(os.path.dirname(target))
        if stat.S_ISREG(status.st_mode):
            with contextlib.suppress(*_UNREACHABLE, FileExistsError):  # Two names may differ in case alone.
                stock.supply(source, status, target, token)
        elif stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(source), target)
        elif stat.S_ISDIR(status.st_mode):
            make_folder(target)
            if os.path.exists(f"{source}/.git"):
                mirror_git_dir(Git(Path(source), workspace.environ, token), Path(target, ".git"))
    return folder / cwd.relative_to(root)


def _names(workspace: Workspace, folder: Path, token: CancelToken) -> Iterator[str]:
    """All that is tracked or not ignored. Git gives a repository inside another as one name."""
    private = (place.relative_to(folder) for place in workspace.private if place.is_relative_to(folder))
    excluded = (f":(exclude,literal){place}" for place in private)
    listing = Git(folder, workspace.environ, token).run(
        "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--deduplicate", "--", *excluded
    )
    for name in os.fsdecode(listing).split("\0")[:-1]:
        token.raise_if_cancelled()
        path = os.path.join(folder, name).removesuffix("/")
        if path != f"{folder}/.":  # A submodule that is not checked out lists itself.
            yield path
            if os.path.exists(f"{path}/.git") and os.path.realpath(path) == path:
                yield from _names(workspace, Path(path), token)


def _statuses(paths: list[str], token: CancelToken) -> Iterator[tuple[str, os.stat_result]]:
    """The index may name files that are gone, or whose folder has become a symlink."""
    real = functools.cache(os.path.realpath)
    for path in paths:
        token.raise_if_cancelled()
        if real(folder := os.path.dirname(path)) == folder:
            with contextlib.suppress(*_UNREACHABLE):
                yield path, os.lstat(path)
