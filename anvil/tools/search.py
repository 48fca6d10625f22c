"""``glob`` and ``grep_search``. Git does the walking and the matching, and its output is worded here."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from anvil.config.settings import Count
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.core.globs import Glob, alternatives
from anvil.core.results import listed
from anvil.core.tool import Action, Arguments, Label
from anvil.file_names import escape
from anvil.processes.runner import EnoughError
from anvil.tools.base import BuiltinTool, Continuation, Param, shown
from anvil.tools.paging import PAGE_BYTES, Page
from anvil.workspace.atomic_write import file_errors
from anvil.workspace.git import likely_links, tracked_but_ignored, walk, walker
from anvil.workspace.workspace import Workspace

DEFAULT_MATCHES = 200
MAX_CONTEXT = 100
MAX_SEARCHED_BYTES = 512 << 20
_BOUNDED = {"GIT_ALLOC_LIMIT": str(MAX_SEARCHED_BYTES)}
_NAMES_AT_ONCE = 500
_ANY_LINE_END = "(*ANYCRLF)"  # Lets $ match before CRLF.
_IGNORED = "What .gitignore names is skipped, unless Git tracks it or path names it."

LINE_BYTES = 400
_LONGEST_LINE = 1 << 20  # No more than this of a line is held.
_LINE = re.compile(rb"(?:--\n)?([^\0]*)\0(\d+)\0(?:(\d+)\0)?([^\n]*)\n")  # A line of context has no column.
_FILE = re.compile(rb"([^\0]*)\0")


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
    note = f"\n[Symlinks were skipped. To search one, give it as path: {listed(skipped, 10)}]"
    return note if skipped else ""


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
        return self.label_at(f"Find {shown(arguments, 'pattern')} {path and 'in'}", path, "search")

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

    @property
    def most_matches(self) -> int:
        return self.limit or DEFAULT_MATCHES

    def command(self) -> list[str]:
        form = ["--line-number", "--column", f"--context={min(self.context, MAX_CONTEXT)}"]
        return [
            *("grep", "--no-index", "--perl-regexp", "-I", "--null"),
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
        return self.label_at(f"Search {shown(arguments, 'pattern')} {path and 'in'}", path, "search")

    def action(self, call: GrepCall, token: CancelToken) -> Action:
        if "\n" in call.pattern:
            raise ToolError("A pattern matches within one line. Search for one of the lines.")
        target = _existing(self.workspace, call.path)

        def search() -> str:
            text = self._search(call, target, token)
            names = (likely_links if text else walk)(self.workspace, target, token) if target.is_dir() else ()
            links = _skipped_links(self.workspace, target, names, files=True)
            return (text or f"No matches. {_IGNORED}") + links

        return self.reading(call.path, target, search, token)

    def _search(self, call: GrepCall, target: Path, token: CancelToken, too_large: Sequence[str] = ()) -> str:
        folder, scopes = target.parent, [["--", f":(literal){target.name}"]]
        if target.is_dir():
            folder, pathspecs = target, _pathspecs(call.glob)
            missed = [f":(literal){n}" for n in tracked_but_ignored(self.workspace, folder, token, pathspecs)]
            scopes = [["--exclude-standard", "--", *pathspecs]]
            for at in range(0, len(missed), _NAMES_AT_ONCE):
                scopes.append(["--", *missed[at : at + _NAMES_AT_ONCE]])
        may_show, found = _may_show(self.workspace, target), []
        spared = [f":(exclude,literal){name}" for name in too_large]
        with walker(self.workspace, folder, token) as git:
            for number, scope in enumerate(scopes):
                reader = _GrepReader(self.workspace, folder, may_show, call)
                try:
                    git.run(*call.command(), *scope, *spared, sink=reader.feed, ok=(0, 1), env=_BOUNDED)
                except ToolError as error:
                    if not too_large and re.search("attempting to allocate|Out of memory", str(error)):
                        return self._without_large_files(call, target, token)
                    raise ToolError(_reworded(str(error))) from None
                found += reader.found
                if number and reader.is_full:  # The names that are left sort after these.
                    break
        return _worded(found, call)

    def _without_large_files(self, call: GrepCall, target: Path, token: CancelToken) -> str:
        """Search again without the files too large for Git. Looking for them first would slow each search."""
        why = f"over {MAX_SEARCHED_BYTES >> 20} MiB"
        names = walk(self.workspace, target, token) if target.is_dir() else ()
        if not (large := [name for name in names if (target / name).lstat().st_size >= MAX_SEARCHED_BYTES]):
            raise ToolError(f"A file is {why}, which is too large to search here. Use a command.")
        shown = filter(_may_show(self.workspace, target), (target / name for name in large))
        note = f"[Not searched, being {why}: {listed(list(map(self.workspace.show, shown)), 10)}]"
        return f"{self._search(call, target, token, large) or 'No matches.'}\n{note}"


def _pathspecs(glob: str) -> list[str]:
    """Spell a glob for Git. One with no slash matches at any depth, and one that starts with ! excludes."""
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


class Found(NamedTuple):
    """One line of a result. They sort as Git sorts them."""

    name: bytes
    number: int
    is_match: bool
    text: str


class _GrepReader:
    """Takes the output of one ``git grep`` as it comes, and stops it once there is more than enough."""

    def __init__(
        self, workspace: Workspace, folder: Path, may_show: Callable[[Path], bool], call: GrepCall
    ) -> None:
        self._workspace, self._folder, self._may_show = workspace, folder, may_show
        self._entry = _FILE if call.files_only else _LINE
        self._pending = b""
        self._matches_left, self._room = call.most_matches, PAGE_BYTES
        self._latest: tuple[bytes, str | None] = b"", None  # A name, and how it is shown if it may be.
        self.found: list[Found] = []

    @property
    def is_full(self) -> bool:
        return min(self._matches_left, self._room) < 0

    def feed(self, chunk: bytes) -> None:
        if len(self._pending) > _LONGEST_LINE and b"\n" not in chunk:
            return
        data, start = self._pending + chunk, 0
        while entry := self._entry.match(data, start):
            if path := self._shown(entry[1]):
                self.found.append(found := self._found(path, entry))
                self._matches_left -= found.is_match
                self._room -= len(found.text.encode())
                if self.is_full:
                    raise EnoughError
            start = entry.end()
        self._pending = data[start:]

    def _shown(self, name: bytes) -> str | None:
        if name != self._latest[0]:
            file = self._folder / os.fsdecode(name)
            self._latest = name, self._workspace.show(file) if self._may_show(file) else None
        return self._latest[1]

    def _found(self, path: str, entry: re.Match[bytes]) -> Found:
        if self._entry is _FILE:
            return Found(entry[1], 0, True, f"{path}\n")
        name, number, column, text = entry.groups()
        mark, part = ":" if column else "-", _around(self._workspace.redact.data(text), int(column or 0))
        return Found(name, int(number), bool(column), f"{path}{mark}{int(number)}{mark}{part}\n")


def _worded(found: Iterable[Found], call: GrepCall) -> str:
    """Join the findings of several readers into one result."""
    has_context = call.context and not call.files_only
    lines: list[str] = []
    matches, room, previous = 0, PAGE_BYTES, None
    for each in sorted(set(found)):
        is_apart = has_context and previous and (previous.name, previous.number + 1) != each[:2]
        line, previous = f"--\n{each.text}" if is_apart else each.text, each
        room -= len(line.encode())
        if room < 0 or (each.is_match and matches == call.most_matches):
            advice = "Narrow pattern, path or glob" + ("" if room < 0 else ", or raise limit")
            lines.append(f"[Cut after {matches} matches; there are more. {advice}.]")
            break
        matches += each.is_match
        lines.append(line)
    return "".join(lines)


def _around(text: bytes, column: int) -> str:
    """Cut a long line to the part around its first match."""
    text = text.removesuffix(b"\r")
    start = max(column - LINE_BYTES // 4, 0) if len(text) > LINE_BYTES and column < _LONGEST_LINE else 0
    part = text[start : start + LINE_BYTES].decode("utf-8-sig", "replace")
    return f"{'…' if start else ''}{part}{'…' if len(text) > start + LINE_BYTES else ''}"
