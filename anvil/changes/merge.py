"""Merges a change with the workspace as it is now. A conflict is part of the result, and no error.

Text is merged line by line. Changes with an unchanged line between them are merged, as Git does. Changes that
touch are a conflict, unless the caller has a check to judge a guess: then changes to neighbouring lines are
both made, and two insertions at one place are both kept, each whole, with the earlier one first. Changes to
the same line always conflict, since merging them word by word is wrong too often.
"""

from __future__ import annotations

import codecs
import functools
import io
import itertools
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from anvil.changes.store import Edit
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError, shortage
from anvil.core.values import Value
from anvil.processes.runner import ProcessRunner
from anvil.workspace.atomic_write import Content, content_at, file_errors
from anvil.workspace.git import NO_SETTINGS, Git
from anvil.workspace.removal import scratch_folder
from anvil.workspace.workspace import Workspace

MAX_FILE_BYTES = 256 << 20
OPENING = b"<<<<<<< the workspace (anvil)"
DIVIDER = b"======="
CLOSING = b">>>>>>> your change (anvil)"
CONTEXT_LINES = 2

Lines = list[bytes]


class Conflict(Value, frozen=True):
    """Why one edit does not fit.

    ``marked`` is the file with conflict markers. Where those cannot show it, ``met`` is the other change.
    """

    edit: Edit
    cause: str
    excerpts: Sequence[str] = ()
    marked: Edit | None = None
    met: Edit | None = None


class Merged(Value, frozen=True):
    """The ``edits`` that are still to be made, from the files as they are, and those that cannot be.

    ``guesses`` show the lines of each merge that only a check, and then a reader, can judge.
    """

    edits: Sequence[Edit]
    conflicts: Sequence[Conflict] = ()
    guesses: Sequence[str] = ()


def merge(
    workspace: Workspace,
    edits: Sequence[Edit],
    spare: Path,
    *,
    may_guess: bool = False,
    ahead: Mapping[Path, Content | None] = {},
) -> Merged:
    """Merge with the files on disk or, where ``ahead`` has them, as earlier changes will leave them.

    ``spare`` is a folder of Anvil's, for scratch files when the system's temporary folder is full.
    """
    diff = functools.partial(_diff, workspace.environ, spare)
    pending, conflicts, guesses = list[Edit](), list[Conflict](), list[str]()
    leaving = {edit.path for edit in edits if edit.new is None}
    for edit in edits:
        now = None
        try:
            now = ahead[edit.path] if edit.path in ahead else content_under(workspace, edit, leaving)
            new, text = _merge_file(edit, now, diff, may_guess)
        except ToolError as error:
            if shortage(error):
                raise
            conflicts.append(Conflict(edit, str(error), met=Edit(edit.path, edit.old, now) if now else None))
            continue
        if text and text.conflicts:
            cause = "both changed the same lines." if edit.old else "both created it, with different content."
            conflicts.append(Conflict(edit, cause, text.conflicts, Edit(edit.path, now, new)))
        elif new != now:
            pending.append(Edit(edit.path, now, new))
            guesses += (f"{workspace.show(edit.path)}, {guess}" for guess in (text.guesses if text else ()))
    return Merged(pending, conflicts, guesses)


def _merge_file(
    edit: Edit, now: Content | None, diff: _Diff, may_guess: bool
) -> tuple[Content | None, MergedText | None]:
    """Return what the file becomes, and its merge if one was needed. Raises ``ToolError`` if none can be."""
    old, new, text = edit.old, edit.new, None
    if _same(now, new) or _same(now, old):
        data = new.data if new else None
    elif now is None:
        raise ToolError("it was deleted or moved meanwhile.")
    elif new is None:
        raise ToolError("the lane deleted or moved it, but it was changed meanwhile.")
    elif old and _same(new, old):  # The lane changed only its mode.
        data = now.data
    elif any(side and (side.is_link or b"\0" in side.data) for side in (old, new, now)):
        raise ToolError("it was changed meanwhile, and a symlink or a binary file cannot be merged.")
    else:
        text = _merge_text((old.data if old else b"", now.data, new.data), diff, may_guess and bool(old))
        data = text.data
    if new is None or data is None:
        return None, None
    if now and old and _same(new, old) and now.is_link != new.is_link:
        raise ToolError("the lane changed its mode, but it has become a symlink.")
    keeps_mode = now and not (new.is_link or now.is_link) and new.mode in (None, old and old.mode)
    return Content(data, now.mode if now and keeps_mode else new.mode, new.is_link), text


def _same(one: Content | None, other: Content | None) -> bool:
    return (one and (one.data, one.is_link)) == (other and (other.data, other.is_link))


def content_under(workspace: Workspace, edit: Edit, leaving: Collection[Path]) -> Content | None:
    """Return what an edit would replace, or raise ``ToolError``. No symlink can lead it elsewhere."""
    path, name = edit.path, workspace.show(edit.path)
    if workspace.is_private(path):
        raise ToolError(f"{name} is among Anvil's own files.")
    for parent in reversed(path.parents[: len(path.parts) - len(workspace.cwd.parts)]):
        is_link = os.path.islink(parent)
        if parent in leaving and (is_link or os.path.isfile(parent)):
            return None
        if is_link:
            raise ToolError(f"{name} leads through a symlink that the lane did not have.")
        if os.path.isfile(parent):
            raise ToolError(f"{workspace.show(parent)} is no longer a directory.")
    with file_errors(name):
        if os.path.isdir(path) and not os.path.islink(path):
            if edit.new and any(other not in leaving for other in files_in(path)):
                raise ToolError(f"{name} is a directory.")
            return None
        if os.path.lexists(path) and path.lstat().st_size > MAX_FILE_BYTES:
            raise ToolError(f"{name} is over {MAX_FILE_BYTES >> 20} MiB.")
        now = content_at(path)
    if now is None and os.path.lexists(path):
        raise ToolError(f"{name} is not a regular file.")
    # A lane that found it read-only has made it writable, or deleted it, on purpose.
    is_known = edit.old and edit.old.mode is not None and not edit.old.mode & 0o200
    if now and not (now.is_link or is_known or os.access(path, os.W_OK)):
        raise ToolError(f"{name} is read-only.")
    return now


def files_in(folder: Path) -> Iterator[Path]:
    """Yield every file and symlink below a folder."""
    for parent, folders, files in os.walk(folder):
        links = (name for name in folders if os.path.islink(f"{parent}/{name}"))
        yield from (Path(parent, name) for name in (*files, *links))


def count_lines(content: Content | None, *markers: bytes) -> int:
    """Count the lines of a file that are one of these markers."""
    data = content.data.removeprefix(codecs.BOM_UTF8) if content else b""
    if not any(marker in data for marker in markers):
        return 0
    return sum(line.strip() in markers for line in io.BytesIO(data))


class Hunk(NamedTuple):
    """The base's lines from ``start`` up to ``end`` become ``lines``. The workspace's ``side`` is 0."""

    start: int
    end: int
    side: int
    lines: Lines


class MergedText(NamedTuple):
    """The merged ``data``, with an excerpt of each conflict, which it marks, and of each guess."""

    data: bytes
    conflicts: Sequence[str]
    guesses: Sequence[str]


_Diff = Callable[[Sequence[bytes]], list[Hunk]]


def _merge_text(versions: Sequence[bytes], diff: _Diff, may_guess: bool) -> MergedText:
    """Merge three versions of a text: the base, the workspace's and the lane's."""
    has_bom = _three_ways(*(data.startswith(codecs.BOM_UTF8) for data in versions))
    texts = _with_one_line_end([data.removeprefix(codecs.BOM_UTF8) for data in versions])
    newline = b"\r\n" if b"\r\n" in (texts[1] or texts[2]) else b"\n"
    open_ends = [bool(text) and not text.endswith(b"\n") for text in texts]
    texts = [text + newline if is_open else text for text, is_open in zip(texts, open_ends, strict=True)]
    old = list(io.BytesIO(texts[0]))
    merged: Lines = []
    conflicts: list[tuple[int, int]] = []
    guesses: list[tuple[int, int]] = []
    done = 0
    for group in _touching(_aligned(old, diff(texts))):
        start, end = group[0].start, max(hunk.end for hunk in group)
        merged += old[done:start]
        first, second = (_applied(old, start, end, [h for h in group if h.side == side]) for side in (0, 1))
        at, done = len(merged), end
        if first == second or old[start:end] in (first, second):
            merged += second if first == old[start:end] else first
        elif may_guess and (both := _side_by_side(old, group)) is not None:
            merged += _applied(old, start, end, both)
            guesses.append((at, len(merged)))
        else:
            merged += [OPENING + newline, *first, DIVIDER + newline, *second, CLOSING + newline]
            conflicts.append((at, len(merged)))
    merged += old[done:]
    data = b"".join([codecs.BOM_UTF8, *merged] if has_bom else merged)
    if _three_ways(*open_ends):
        data = data.removesuffix(newline)
    return MergedText(data, _excerpts(merged, conflicts), _excerpts(merged, guesses))


def _three_ways(base: bool, first: bool, second: bool) -> bool:
    return second if first == base else first


def _with_one_line_end(texts: list[bytes]) -> list[bytes]:
    """If one version has converted the whole file between LF and CRLF, convert the others too."""
    counts = [(text.count(b"\r\n"), text.count(b"\n")) for text in texts]
    if not all(lines and returns in (0, lines) for returns, lines in counts):
        return texts
    newline = b"\r\n" if _three_ways(*(returns > 0 for returns, _ in counts)) else b"\n"
    return [text.replace(b"\r\n", b"\n").replace(b"\n", newline) for text in texts]


def _diff(environ: Mapping[str, str], spare: Path, texts: Sequence[bytes]) -> list[Hunk]:
    """Have Git, away from every setting, compare the first of three texts with the other two."""

    def fill(folder: Path) -> None:
        for number, text in enumerate(texts):
            (folder / str(number)).write_bytes(text)

    runner, hunks = ProcessRunner({"PATH": environ.get("PATH", os.defpath)}), []
    with scratch_folder(fill, spare) as folder:
        git = Git(folder, runner, CancelToken(), {"GIT_DIR": os.devnull, **NO_SETTINGS}, may_filter=False)
        for side, name in enumerate("12"):
            lines = list(io.BytesIO(texts[side + 1]))
            diff = git.run("diff", "--no-index", "--text", "--histogram", "-U0", "0", name, ok=(0, 1))
            for header in re.finditer(rb"(?m)^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@", diff):
                old_at, old_count, new_at, new_count = (int(number or 1) for number in header.groups())
                start, new_start = old_at - bool(old_count), new_at - bool(new_count)
                hunks.append(Hunk(start, start + old_count, side, lines[new_start : new_start + new_count]))
    return hunks


def _aligned(old: Lines, hunks: list[Hunk]) -> list[Hunk]:
    """Move an insertion down to the other side's, where it reads the same there.

    An insertion that starts or ends as its neighbours do fits in several places, and a diff picks any.
    """
    hunks = sorted(hunks)
    for at, (upper, lower) in enumerate(itertools.pairwise(hunks)):
        if upper.side != lower.side and upper.start == upper.end < lower.start == lower.end:
            between = old[upper.start : lower.start]
            if (slid := upper.lines + between)[: len(between)] == between:
                hunks[at] = Hunk(lower.start, lower.start, upper.side, slid[len(between) :])
    return sorted(hunks)


def _touching(hunks: Sequence[Hunk]) -> list[list[Hunk]]:
    """Group sorted hunks that have no unchanged line between them."""
    groups, end = list[list[Hunk]](), -1
    for hunk in hunks:
        if hunk.start > end:
            groups.append([])
        groups[-1].append(hunk)
        end = max(end, hunk.end)
    return groups


def _side_by_side(old: Lines, group: Sequence[Hunk]) -> list[Hunk] | None:
    """Order hunks that touch, or return None if two of them change the same line differently."""
    ordered: list[Hunk] = []
    for hunk in sorted(part for each in group for part in _line_by_line(old, each)):
        last = ordered[-1] if ordered else None
        if last and last[:2] == hunk[:2] and last.side != hunk.side:
            shorter, longer = sorted((last.lines, hunk.lines), key=len)
            ends = longer[: len(shorter)], longer[-len(shorter) :]
            # Both made the same change, or both added the same and one of them more.
            if shorter == longer or (hunk.start == hunk.end and shorter in ends):
                ordered[-1] = last._replace(lines=longer)
                continue
        if last and hunk.start < last.end:
            return None
        ordered.append(hunk)
    return ordered


def _line_by_line(old: Lines, hunk: Hunk) -> Iterator[Hunk]:
    if len(hunk.lines) != hunk.end - hunk.start:
        yield hunk
    else:
        numbered = enumerate(hunk.lines, hunk.start)
        yield from (Hunk(at, at + 1, hunk.side, [line]) for at, line in numbered if line != old[at])


def _applied(old: Lines, start: int, end: int, hunks: Sequence[Hunk]) -> Lines:
    lines: Lines = []
    for hunk in hunks:
        lines += old[start : hunk.start] + hunk.lines
        start = hunk.end
    return lines + old[start:end]


def _excerpts(lines: Lines, spans: Sequence[tuple[int, int]]) -> list[str]:
    def excerpt(start: int, end: int) -> str:
        shown = b"".join(lines[max(start - CONTEXT_LINES, 0) : end + CONTEXT_LINES])
        return f"at line {start + 1}:\n" + shown.decode(errors="replace").replace("\r", "").rstrip()

    return [excerpt(*span) for span in spans]
