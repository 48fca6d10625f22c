"""``git_inspect``: history and changes, for a reader who may not run commands.

Nothing that the model wrote reaches Git as it is. A revision becomes commit ids, since a tree or a blob could
be from anywhere in the repository, and a path becomes a literal pathspec inside an allowed folder.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from anvil.config.app_dirs import git_root
from anvil.config.settings import Count
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.core.tool import Action, Arguments, Label
from anvil.file_names import escape
from anvil.tools.base import BuiltinTool, Continuation, Param, shown
from anvil.tools.paging import Page
from anvil.workspace.git import Git
from anvil.workspace.workspace import Workspace

Operation = Literal["status", "diff", "log", "show", "blame"]

LOG_LINES = 50
_PATCH = ("--relative", "--stat=120", "--patch")
_SUMMARY = ("--relative", "--numstat", "--shortstat", "--summary")
_NAMES = ("--relative", "--name-only", "--no-renames", "-z")


class InspectCall(msgspec.Struct):
    operation: Operation
    revision: Annotated[str, Param("Commit or range; default HEAD")] = ""
    path: str = ""
    summary: Annotated[bool, Param("Only the changed files and their line counts")] = False
    offset: Annotated[Count, Param("Lines to skip; in blame, of the file")] = 0
    limit: Annotated[Count, Param("Most lines")] = 0
    column: Continuation = 0


class GitInspect(BuiltinTool[InspectCall]):
    call_type = InspectCall
    name = "git_inspect"
    description = (
        "Read Git. log lists commits, show gives one, and diff with no revision gives uncommitted changes."
    )

    def label(self, arguments: Arguments) -> Label:
        words = filter(None, ("git", shown(arguments, "operation"), shown(arguments, "revision")))
        return self.label_at(" ".join(words), shown(arguments, "path"), "read")

    def action(self, call: InspectCall, token: CancelToken) -> Action:
        revision, colon, file = call.revision.strip().partition(":")
        revision = "..".join(revision.split())  # "main HEAD" is a range too.
        if colon and not (revision and file and call.operation == "show"):
            raise ToolError("Only show takes REVISION:FILE. Give a commit as revision, and a file as path.")
        if colon and not file.startswith(("./", "../")):  # As in Git, it then starts at the root.
            file = os.path.relpath(self.workspace.root / file, self.workspace.cwd)
        view = _View(self.workspace, file or call.path, token)

        def inspect() -> str:
            limit = call.limit or (LOG_LINES if call.operation == "log" else 0)
            skipped = call.offset if call.operation == "blame" else 0
            page = Page(call.offset, call.column, limit, skipped=skipped, redact=self.workspace.redact)
            view.git.run(*(view.file_at(revision) if colon else view.command(call, revision)), sink=page.feed)
            is_uncommitted = call.operation == "diff" and ".." not in revision
            return (page.of(view.untracked()) if is_uncommitted else page.text()) or "[Nothing to show.]"

        return self.reading(file or call.path, view.target, inspect, token)


class _View:
    """The part of a repository that one path covers."""

    def __init__(self, workspace: Workspace, path: str, token: CancelToken) -> None:
        self.target = workspace.resolve(path)
        base = workspace.base_of(self.target, write=True)
        # A command could make a .git in its /tmp that names a hidden repository.
        root = git_root(base) if base and base != workspace.tmp else None
        if base is None or root is None:
            raise ToolError(f"{escape(path) or 'The working directory'} is not in a Git repository.")
        self.git = Git(base, workspace.runner, token)
        self._name = str(self.target.relative_to(base))
        private = [place for place in workspace.private if place.is_relative_to(base)]
        self._base, self._root, self._hidden = base, root, workspace.hidden(self.target)
        self._sees_all = base == root and not private and not self._hidden
        excluded = [f":(exclude,literal){place.relative_to(base)}" for place in private]
        # With any pathspec, even ".", log and show leave out merges and empty commits.
        whole = self.target == root and not private
        self._paths = ["--"] if whole else ["--", f":(literal){self._name}", *excluded]

    def command(self, call: InspectCall, revision: str) -> tuple[str, ...]:
        form = _SUMMARY if call.summary else _PATCH
        match call.operation:
            case "status":
                status = ("status", "--untracked-files=all")
                paths = self._shown(*status, "--porcelain", "-z", "--no-renames")
                return (*status, "--short", "--branch", *paths)
            case "diff":
                span = self._range(revision) if revision else self._head()
                return ("diff", *form, span, *self._shown("diff", *_NAMES, span))
            case "log":
                return ("log", "--format=%h %as %an:%d %s", self._range(revision), *self._paths)
            case "show":
                show = ("show", "--diff-merges=first-parent", self._range(revision))
                return (*show, "--format=medium", *form, *self._shown(*show, "--format=", *_NAMES))
            case "blame":
                if os.path.isdir(self.target):
                    raise ToolError("blame needs a file as path.")
                renames = () if self._sees_all else ("--no-follow",)  # The old name may lie outside.
                commits = (self._range(revision),) if revision else ()
                # One more shows if more follow.
                last = f"+{min(call.limit + 1, 1 << 30)}" if call.limit else ""
                lines = (f"-L{call.offset + 1},{last}",) if call.offset or call.limit else ()
                return ("blame", "--date=short", *lines, *renames, *commits, "--", self._name)

    def untracked(self) -> Iterator[bytes]:
        listing = ("ls-files", "--others", "--exclude-standard")
        if names := self.git.run(*listing, *self._shown(*listing, "-z")):
            yield b"\nUntracked files, which no diff shows (use read_file):\n" + names

    def file_at(self, revision: str) -> tuple[str, ...]:
        return ("cat-file", "blob", f"{self._commit(revision)}:./{self._name}")

    def _shown(self, *listing: str) -> list[str]:
        """The pathspecs, less what a rule hides of the files that a command lists."""
        if not self._hidden:
            return self._paths
        names = self.git.names(*listing, *self._paths)
        # Status puts two letters before each name, and starts at the root.
        paths = (self._root / name[3:] if listing[0] == "status" else self._base / name for name in names)
        tops = {self._hidden_top(path) for path in paths if self._hidden.match(str(path))}
        return [*self._paths, *(f":(exclude,literal){top.relative_to(self._base)}" for top in sorted(tops))]

    def _hidden_top(self, path: Path) -> Path:
        """Return the highest hidden folder around a path, which takes one pathspec for all its files."""
        while self._base in path.parent.parents and self._hidden.match(str(path.parent)):
            path = path.parent
        return path

    def _head(self) -> str:
        """Return HEAD or, before the first commit, the empty tree."""
        return self._find("HEAD") or self.git.run("hash-object", "-t", "tree", "--stdin").decode().strip()

    def _range(self, revision: str) -> str:
        parts = re.split(r"(\.\.\.?)", revision, maxsplit=1)
        parts[::2] = map(self._commit, parts[::2])
        return "".join(parts)

    def _commit(self, name: str) -> str:
        if commit := self._find(name or "HEAD"):
            return commit
        if name in ("", "HEAD"):
            raise ToolError("The repository has no commits yet.")
        raise ToolError(
            f"{escape(name[:200])} is not a commit. As revision, give a branch, a tag, a hash or a range "
            "such as main...HEAD, with no options; or leave it out."
        )

    def _find(self, name: str) -> str:
        query = ("rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}")
        found = self.git.run(*query, ok=(0, 1)).decode(errors="replace").strip()
        return found if found.isalnum() else ""
