"""``glob`` and ``grep_search``."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated

import msgspec

from anvil.config.settings import Count
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.core.globs import Glob, alternatives
from anvil.core.results import listed
from anvil.core.tool import Action, Arguments, Label
from anvil.file_names import escape
from anvil.tools.base import BuiltinTool, Param, shown
from anvil.tools.grep_output import GrepReader, worded
from anvil.tools.paging import Continuation, Page
from anvil.workspace.atomic_write import file_errors
from anvil.workspace.walk import likely_links, tracked_but_ignored, walk, walker
from anvil.workspace.workspace import Workspace

DEFAULT_MATCHES = 200
MAX_CONTEXT = 100
MAX_SEARCHED_BYTES = 512 << 20
_BOUNDED = {"GIT_ALLOC_LIMIT": str(MAX_SEARCHED_BYTES)}
_NAMES_AT_ONCE = 500
_ANY_LINE_END = "(*ANYCRLF)"  # Lets $ match before CRLF.
_IGNORED = "What .gitignore names is skipped, unless Git tracks it or path names it."


def _existing(workspace: Workspace, path: str) -> Path:
    real = workspace.resolve(path)
    with file_errors(path):
        real.stat()
    return real


def _may_show(workspace: Workspace, target: Path) -> Callable[[Path], bool]:
    """Tells which files a search of a resolved path may name."""
    hidden = workspace.hidden(target)
    return lambda file: not (workspace.is_private(file) or hidden.match(str(file)))


def _skipped_links(workspace: Workspace, folder: Path, names: Iterable[str], *, files: bool) -> str:
    """Name the symlinks that lead elsewhere in the workspace, to a folder or, if asked, to a file."""
    may_show, skipped = _may_show(workspace, folder), []
    for link in (folder / name for name in names if os.path.islink(f"{folder}/{name}")):
        with contextlib.suppress(ToolError):
            real = workspace.resolve(str(link))
            holds_more = os.path.isdir(real) or (files and os.path.isfile(real))
            if holds_more and may_show(link) and may_show(real):
                skipped.append(workspace.show(link))
    return f"\n[Symlinks were skipped. To search one, give it as path: {listed(skipped, 10)}]" * bool(skipped)


class GlobCall(msgspec.Struct):
    pattern: Annotated[str, Param("Such as **/*.py")]
    path: Annotated[str, Param("Folder to search")] = ""
    offset: Continuation = 0


class FindFiles(BuiltinTool[GlobCall]):
    call_type = GlobCall
    name = "glob"
    description = "Find files by name."

    def label(self, arguments: Arguments) -> Label:
        path = shown(arguments, "path")
        return self.label_at(path, f"Find {shown(arguments, 'pattern')} {path and f'in {path}'}", "search")

    def action(self, call: GlobCall, token: CancelToken) -> Action:
        path, pattern = call.path, call.pattern
        if start := re.match(r"(/|\.\./)([^*?\[{]*/)?", pattern):  # Folders that lead elsewhere are a path.
            path, pattern = os.path.join(path, start[0]), pattern[start.end() :]
        glob, folder = Glob(pattern), _existing(self.workspace, path)
        if not folder.is_dir():
            raise ToolError(f"{escape(path)} is not a directory. Leave path out, or give a folder.")
        return self.reading(path, folder, lambda: self._find(glob, folder, call.offset, token), token)

    def _find(self, glob: Glob, folder: Path, offset: int, token: CancelToken) -> str:
        names = sorted(walk(self.workspace, folder, token))
        files = filter(_may_show(self.workspace, folder), (folder / n for n in names if glob.matches(n)))
        text = Page(offset).of(f"{self.workspace.show(file)}\n".encode() for file in files)
        links = likely_links(self.workspace, folder, token) if text else names
        text = text or f"No files match. To look in subfolders, start the pattern with **/. {_IGNORED}"
        return text + _skipped_links(self.workspace, folder, links, files=False)


class GrepCall(msgspec.Struct):
    pattern: Annotated[str, Param("Perl regex")]
    path: Annotated[str, Param("File or folder to search")] = ""
    glob: Annotated[str, Param("Such as *.py")] = ""
    limit: Count = 0
    ignore_case: bool = False
    context: Annotated[Count, Param("Lines around each match")] = 0
    files_only: bool = False

    def options(self) -> list[str]:
        form = ["--line-number", "--column", f"--context={min(self.context, MAX_CONTEXT)}"]
        return [
            *("--no-index", "--perl-regexp", "-I", "--null"),
            *(["--files-with-matches"] if self.files_only else form),
            *(["--ignore-case"] if self.ignore_case else []),
            *("-e", _ANY_LINE_END + self.pattern),
        ]


class GrepSearch(BuiltinTool[GrepCall]):
    call_type = GrepCall
    name = "grep_search"
    description = "Search the text of files. Returns path:line:text."

    def label(self, arguments: Arguments) -> Label:
        path = shown(arguments, "path")
        return self.label_at(path, f"Search {shown(arguments, 'pattern')} {path and f'in {path}'}", "search")

    def action(self, call: GrepCall, token: CancelToken) -> Action:
        if "\n" in call.pattern:
            raise ToolError("A pattern matches within one line. Search for one of the lines.")
        target = _existing(self.workspace, call.path)

        def search() -> str:
            text = self._search(call, target, token)
            names = (likely_links if text else walk)(self.workspace, target, token) if target.is_dir() else ()
            return (text or f"No matches. {_IGNORED}") + _skipped_links(
                self.workspace, target, names, files=True
            )

        return self.reading(call.path, target, search, token)

    def _search(self, call: GrepCall, target: Path, token: CancelToken, too_large: Sequence[str] = ()) -> str:
        folder, scopes = target.parent, [["--", f":(literal){target.name}"]]
        if target.is_dir():
            folder, pathspecs = target, _pathspecs(call.glob)
            missed = [f":(literal){n}" for n in tracked_but_ignored(self.workspace, folder, token, pathspecs)]
            scopes = [["--exclude-standard", "--", *pathspecs]]
            scopes += [
                ["--", *missed[at : at + _NAMES_AT_ONCE]] for at in range(0, len(missed), _NAMES_AT_ONCE)
            ]
        limit, may_show, found = call.limit or DEFAULT_MATCHES, _may_show(self.workspace, target), []
        spared = [f":(exclude,literal){name}" for name in too_large]
        with walker(self.workspace, folder, token) as git:
            for number, scope in enumerate(scopes):
                reader = GrepReader(self.workspace, folder, may_show, limit, call.files_only)
                try:
                    git.run(
                        "grep", *call.options(), *scope, *spared, sink=reader.feed, ok=(0, 1), env=_BOUNDED
                    )
                except ToolError as error:
                    if not too_large and re.search("attempting to allocate|Out of memory", str(error)):
                        return self._without_large_files(call, target, token)
                    raise ToolError(_reworded(str(error))) from None
                found += reader.found
                if number and reader.is_full:  # The names that are left sort after these.
                    break
        return worded(found, limit, bool(call.context) and not call.files_only)

    def _without_large_files(self, call: GrepCall, target: Path, token: CancelToken) -> str:
        """Git reads each file whole. Sizes are looked up only now, since that would slow every search."""
        why = f"over {MAX_SEARCHED_BYTES >> 20} MiB"
        names = walk(self.workspace, target, token) if target.is_dir() else ()
        if not (large := [name for name in names if (target / name).lstat().st_size >= MAX_SEARCHED_BYTES]):
            raise ToolError(f"A file is {why}, which is too large to search here. Use a command.")
        shown = filter(_may_show(self.workspace, target), (target / name for name in large))
        note = f"[Not searched, being {why}: {listed(list(map(self.workspace.show, shown)), 10)}]"
        return f"{self._search(call, target, token, large) or 'No matches.'}\n{note}"


def _pathspecs(glob: str) -> list[str]:
    """A glob with no slash matches at any depth, and one that starts with ! leaves files out."""
    if not glob:
        return []
    magic = ":(exclude,glob)" if glob.startswith("!") else ":(glob)"
    choices = alternatives(glob.removeprefix("!"))
    if any(choice.startswith("/") or ".." in choice.split("/") for choice in choices):
        raise ToolError("glob cannot be absolute or hold '..'. Give the folder as path.")
    return [magic + (choice if "/" in choice else f"**/{choice}") for choice in choices]


def _reworded(complaint: str) -> str:
    if complaint.startswith("pcre2"):
        return f"The pattern is too slow ({complaint}). Avoid nested repeats such as (a+)+."
    if _ANY_LINE_END in complaint:
        cause = complaint.rpartition("': ")[2]
        return f"Invalid regular expression: {cause}. Put a backslash before ( [ * + ? to match them as text."
    return complaint
