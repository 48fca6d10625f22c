"""The paths in a message: how ``@`` finds them, and what each one attaches."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import re
import shlex
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

import anvil
from anvil.cli.inputs import MAX_BYTES, attachment
from anvil.core.cancel_token import CancelSource

MENTION = r"(?<![^\s(])@((?:\\[^\w\n]|\S){0,1000})"
MAX_MENTIONED_BYTES = 256_000
MAX_FOLDER_ENTRIES = 1000
LISTING_SECS = 2  # How long the search of a huge folder may take.
LISTING_LASTS_SECS = 10

# Terminals give a dropped file as an absolute path, with quotes or with backslashes, or as a URL.
_DROPPED = r"""(?<!\S)(?:'(/[^'\n]+)'|"(/[^"\n]+)"|((?:file://|~)?/(?:\\[^\w\n]|\S){1,1000}))"""
_IMAGES = (".png", ".jpg", ".jpeg", ".gif", ".webp")
_PUNCTUATION = ".,;:!?)"
_RANGE = re.compile(r"(.+?)(?::|#L?)(\d{1,9})(?:-L?(\d{1,9}))?")


def escaped(name: str) -> str:
    return re.sub(r"([\\ ])", r"\\\1", name)


def unescaped(written: str) -> str:
    return re.sub(r"\\(\W)", r"\1", written)


def as_mentions(pasted: str) -> str:
    """Turn a paste that holds only the absolute paths of files or folders, as a drop does, into mentions."""
    with contextlib.suppress(ValueError):
        for words in ([pasted.strip()], shlex.split(pasted[:10_000])):
            paths = list(map(_without_scheme, words))
            if paths and all(os.path.isabs(path) and path != "/" and os.path.exists(path) for path in paths):
                return "".join(f"@{escaped(path)} " for path in paths)
    return pasted


def attach(text: str, cwd: Path) -> tuple[list[anvil.Image | anvil.Resource], list[str]]:
    """Return what a message attaches, and a sentence on each mention that attaches nothing."""
    names = [unescaped(written) for written in re.findall(MENTION, text) if written.strip(_PUNCTUATION)]
    for single, double, bare in re.findall(_DROPPED, text):
        name = single or double or _without_scheme(unescaped(bare)).rstrip(_PUNCTUATION)
        names += [name] if name.lower().endswith(_IMAGES) else []
    parts, problems = [], []
    for name in dict.fromkeys(names):
        try:
            parts.append(_content(name, cwd))
        except anvil.UsageError as problem:
            problems.append(f"{problem} The model gets only its name.")
    return list(dict.fromkeys(parts)), problems


def _content(written: str, cwd: Path) -> anvil.Image | anvil.Resource:
    name, lines = _locate(written, cwd)
    path = cwd / os.path.expanduser(name)
    is_inside = Path(os.path.realpath(path)).is_relative_to(cwd)
    if path.is_file() and (is_inside or name.lower().endswith(_IMAGES)):
        part = attachment(os.path.expanduser(name), cwd, MAX_BYTES if lines else MAX_MENTIONED_BYTES)
        if isinstance(part, anvil.Image):
            return part
        if is_inside:
            return _excerpt(part, *lines) if lines else part
    if not is_inside:
        raise anvil.UsageError(
            f"{name} cannot be attached: outside the session's directory, only images can."
        )
    try:
        entries = sorted(map(_shown_name, os.scandir(path)))
    except OSError as error:
        raise anvil.UsageError(f"{name} cannot be attached: {error.strerror}.") from None
    if (more := len(entries) - MAX_FOLDER_ENTRIES) > 0:
        entries[MAX_FOLDER_ENTRIES:] = [f"[and {more:,} more]"]
    listing = "\n".join(entries) or "[The folder is empty.]"
    return anvil.Resource(f"{path.resolve().as_uri()}/", listing, f"{name.rstrip('/')}/")


def _locate(written: str, cwd: Path) -> tuple[str, tuple[int, int] | None]:
    """Split a mention into a path that exists and any range of lines. Punctuation may follow it."""
    with contextlib.suppress(ValueError):
        for name in (written, written.rstrip(_PUNCTUATION)):
            if os.path.exists(cwd / os.path.expanduser(name)):
                return name, None
            if (ranged := _RANGE.fullmatch(name)) and os.path.isfile(cwd / os.path.expanduser(ranged[1])):
                return ranged[1], (int(ranged[2]), int(ranged[3] or ranged[2]))
    raise anvil.UsageError(f"{written.rstrip(_PUNCTUATION)} cannot be attached: there is no such file.")


def _excerpt(whole: anvil.Resource, first: int, last: int) -> anvil.Resource:
    lines, name = list(io.StringIO(whole.content, newline="\n")), f"{whole.name}:{first}-{last}"
    if not 1 <= first <= min(last, len(lines)):
        raise anvil.UsageError(f"{name} cannot be attached: the file has lines 1 to {len(lines):,}.")
    text, last = "".join(lines[first - 1 : last]), min(last, len(lines))
    if len(text.encode()) > MAX_MENTIONED_BYTES:
        raise anvil.UsageError(f"{name} cannot be attached: it is over {MAX_MENTIONED_BYTES:,} bytes.")
    return anvil.Resource(f"{whole.uri}#L{first}-{last}", text, f"{whole.name}:{first}-{last}")


def _shown_name(entry: os.DirEntry[str]) -> str:
    return f"{entry.name}/" if entry.is_dir() else entry.name


def _without_scheme(word: str) -> str:
    return unquote(word.removeprefix("file://")) if word.startswith("file:///") else word


class FileFinder:
    """Finds the paths that a few letters may mean. It blocks, so it is for the completer's thread."""

    def __init__(self, runtime: anvil.Runtime) -> None:
        self._environ = runtime.environ
        self._listed: tuple[Path, float, list[str]] | None = None

    def matches(self, cwd: Path, typed: str) -> Iterator[str]:
        """Yield the names that start so in their folder, then any path with those letters in order."""
        nearby = _starting_with(cwd, typed)
        yield from nearby
        if not typed or typed.endswith("/") or typed.startswith(("/", "~", "..")):
            return
        wanted, shown = typed.casefold(), set(nearby)
        in_order = re.compile("".join(f"[^{letter}]*+{letter}" for letter in map(re.escape, wanted)))

        def rank(path: str) -> tuple[object, ...]:
            name = os.path.basename(path.rstrip("/")).casefold()
            is_close = (name.startswith(wanted), wanted in name, wanted in path.casefold())
            return (*(not each for each in is_close), not in_order.match(name), len(path), path)

        found = (path for path in self._paths(cwd) if in_order.match(path.casefold()) and path not in shown)
        yield from sorted(found, key=rank)

    def _paths(self, cwd: Path) -> list[str]:
        """List the files that Git does not ignore, and their folders."""
        from anvil.workspace.git import walk
        from anvil.workspace.workspace import Workspace

        if not (self._listed and self._listed[0] == cwd and time.monotonic() < self._listed[1]):
            source, files = CancelSource(), list[str]()
            (timer := threading.Timer(LISTING_SECS, source.cancel)).start()
            with contextlib.suppress(anvil.AnvilError, anvil.CancelledError, anvil.ToolError, OSError):
                files.extend(walk(Workspace(cwd, environ=self._environ), cwd, source.token))
            timer.cancel()
            folders = {name[: slash.end()] for name in files for slash in re.finditer("/", name)}
            paths = list(filter(str.isprintable, itertools.chain(files, folders)))
            self._listed = cwd, time.monotonic() + LISTING_LASTS_SECS, paths
        return self._listed[2]


def _starting_with(cwd: Path, typed: str) -> list[str]:
    folder, start = os.path.split(typed)
    with contextlib.suppress(OSError, ValueError), os.scandir(cwd / os.path.expanduser(folder)) as entries:
        return sorted(
            os.path.join(folder, _shown_name(entry))
            for entry in entries
            if entry.name.casefold().startswith(start.casefold())
            and entry.name.isprintable()
            and (start or not entry.name.startswith("."))
        )
    return []
