"""Copies a workspace byte for byte. Git only names the files, so no filter or line-end setting has a say."""

from __future__ import annotations

import contextlib
import functools
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from anvil.config.app_dirs import git_root
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.core.held import is_held
from anvil.lanes.worktrees.file_cache import FileCache, Version, version_of
from anvil.lanes.worktrees.gitdir import mirror_git_dir
from anvil.workspace.git import Git
from anvil.workspace.workspace import Workspace

MAX_COPY_BYTES = 2 << 30
_RULE_FILES = (".gitignore", ".gitattributes")
_GONE = (FileNotFoundError, NotADirectoryError)
_UNREACHABLE = (*_GONE, PermissionError)


Found = dict[str, os.stat_result]  # By path. Plain strings, since a ``Path`` costs more than a link.
Supply = Callable[[str, os.stat_result, str, CancelToken], None]


def copy_workspace(workspace: Workspace, folder: Path, cache: FileCache, token: CancelToken) -> Path:
    """Make ``folder`` a copy of the repository, as far as tools can reach it. Returns the copy's ``cwd``."""
    found = survey(workspace, token)
    with cache.turn(token):
        fill(folder, workspace.root, found, cache.supply, token)
    for top in repositories(found):
        mirror(workspace, top, folder, token)
    return folder / workspace.cwd.relative_to(workspace.root)


def survey(workspace: Workspace, token: CancelToken) -> Found:
    """All that a copy is to hold."""
    root, cwd = workspace.root, workspace.cwd
    if git_root(cwd) is None:
        raise ToolError("the working directory is not in a Git repository")
    names = list(_names(workspace, cwd, token))
    if not names and Git(cwd, workspace.runner, token).run("check-ignore", str(cwd), ok=(0, 1)):
        raise ToolError("Git ignores the working directory")
    above = [parent for parent in cwd.parents if parent.is_relative_to(root)]
    names += [str(parent / name) for parent in above for name in _RULE_FILES]
    return {str(root): root.stat(), str(cwd): cwd.stat(), **dict(statuses(names, token))}


def versions(found: Found) -> dict[str, Version]:
    return {path: version_of(status) for path, status in found.items() if not stat.S_ISDIR(status.st_mode)}


def repositories(found: Found) -> list[Path]:
    """The top folder of each, the workspace's own first."""
    folders = (path for path, status in found.items() if stat.S_ISDIR(status.st_mode))
    return [Path(path) for path in folders if os.path.exists(f"{path}/.git")]


def mirror(workspace: Workspace, top: Path, folder: Path, token: CancelToken) -> tuple[Path, Path]:
    """Give the copy of a repository its ``.git``. Returns the original's own and common Git folders."""
    own, common = map(Git(top, workspace.runner, token).folder, ("--git-dir", "--git-common-dir"))
    mirror_git_dir(own, common, folder / top.relative_to(workspace.root) / ".git")
    return own, common


def fill(folder: Path, root: Path, found: Found, supply: Supply, token: CancelToken) -> None:
    if sum(status.st_size for status in found.values()) > MAX_COPY_BYTES:
        raise ToolError(f"the files that Git does not ignore hold more than {MAX_COPY_BYTES >> 30} GiB")
    folder.mkdir(0o700)
    make_folder = functools.cache(functools.partial(os.makedirs, exist_ok=True))
    above = len(str(root).removesuffix("/"))
    for source, status in found.items():
        token.raise_if_cancelled()
        target = f"{folder}{source[above:]}"
        make_folder(target if stat.S_ISDIR(status.st_mode) else target.rpartition("/")[0])
        with contextlib.suppress(*_UNREACHABLE, FileExistsError):  # Two names may differ in case alone.
            if stat.S_ISREG(status.st_mode):
                supply(source, status, target, token)
            elif stat.S_ISLNK(status.st_mode):
                os.symlink(os.readlink(source), target)


def _names(workspace: Workspace, folder: Path, token: CancelToken) -> Iterator[str]:
    """All that is tracked or not ignored. Git gives a repository inside another as one name."""
    private = (place.relative_to(folder) for place in workspace.private if place.is_relative_to(folder))
    excluded = (f":(exclude,literal){place}" for place in private)
    listing = Git(folder, workspace.runner, token).run(
        "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--deduplicate", "--", *excluded
    )
    start = os.path.join(folder, "")
    for name in os.fsdecode(listing).split("\0")[:-1]:
        token.raise_if_cancelled()
        path = start + name.removesuffix("/")
        if path != f"{start}." and not is_held(name):  # A submodule that is not checked out lists itself.
            yield path
            if os.access(f"{path}/.git", os.F_OK) and os.path.realpath(path) == path:
                yield from _names(workspace, Path(path), token)


def statuses(
    paths: list[str], token: CancelToken, *, must_reach: bool = False
) -> Iterator[tuple[str, os.stat_result]]:
    """The index may name files that are gone, or whose folder has become a symlink."""
    real = functools.cache(os.path.realpath)
    for path in paths:
        token.raise_if_cancelled()
        if real(folder := path.rpartition("/")[0] or "/") == folder:
            with contextlib.suppress(*(_GONE if must_reach else _UNREACHABLE)):
                yield path, os.lstat(path)
