"""Merges two versions of a text that started from the same one, line by line.

Changes with an unchanged line between them are merged, as Git does. Changes that touch are a conflict, unless
the caller has a check to judge a guess: then changes to neighbouring lines are both made, and two insertions
at one place are both kept, each whole, with the earlier one first. Changes to the same line always conflict,
since merging them word by word is wrong too often.
"""

from __future__ import annotations

import codecs
import contextlib
import io
import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from anvil.core.cancel_token import CancelToken
from anvil.core.values import Value
from anvil.processes.runner import ProcessRunner
from anvil.workspace.atomic_write import Content
from anvil.workspace.git import NO_SETTINGS, Git
from anvil.workspace.removal import scratch_folder

OPENING = b"<<<<<<< the workspace (anvil)"
DIVIDER = b"======="
CLOSING = b">>>>>>> your change (anvil)"
CONTEXT_LINES = 2

Lines = list[bytes]


class Hunk(NamedTuple):
    """The base's lines from ``start`` up to ``end`` become ``lines``.

    ``side`` is 0 for the earlier version.
    """

    start: int
    end: int
    side: int
    lines: Lines


class MergedText(Value, frozen=True):
    """The merged ``data``, with an excerpt of each conflict, which it marks, and of each guess."""

    data: bytes
    conflicts: Sequence[str]
    guesses: Sequence[str]


def merge_text(base: bytes, versions: Sequence[bytes], git: ScratchGit, *, may_guess: bool) -> MergedText:
    """``versions`` are the workspace's and then the lane's."""
    marks = [data.startswith(codecs.BOM_UTF8) for data in (base, *versions)]
    texts = _with_one_line_end([data.removeprefix(codecs.BOM_UTF8) for data in (base, *versions)])
    newline = b"\r\n" if b"\r\n" in (texts[1] or texts[2]) else b"\n"
    open_ends = [bool(text) and not text.endswith(b"\n") for text in texts]
    texts = [text + newline * is_open for text, is_open in zip(texts, open_ends, strict=True)]
    old, *sides = (list(io.BytesIO(text)) for text in texts)
    with git(texts) as scratch:
        hunks = [hunk for side, lines in enumerate(sides) for hunk in _hunks(scratch, side, lines)]
    merged: Lines = []
    conflicts: list[tuple[int, int]] = []
    guesses: list[tuple[int, int]] = []
    done = 0
    for group in _touching(_aligned(old, hunks)):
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
    conflicts_shown, guesses_shown = (
        [_excerpt(merged, *span) for span in spans] for spans in (conflicts, guesses)
    )
    data = codecs.BOM_UTF8 * _three_ways(*marks) + b"".join(merged)
    return MergedText(data.removesuffix(newline * _three_ways(*open_ends)), conflicts_shown, guesses_shown)


def _three_ways(base: bool, first: bool, second: bool) -> bool:
    return second if first == base else first


def _with_one_line_end(texts: list[bytes]) -> list[bytes]:
    """If one version has converted the whole file between LF and CRLF, convert the others too."""
    counts = [(text.count(b"\r\n"), text.count(b"\n")) for text in texts]
    if not all(lines and returns in (0, lines) for returns, lines in counts):
        return texts
    newline = b"\r\n" if _three_ways(*(returns > 0 for returns, _ in counts)) else b"\n"
    return [text.replace(b"\r\n", b"\n").replace(b"\n", newline) for text in texts]


def count_lines(content: Content | None, *wanted: bytes) -> int:
    """Count the lines of a file that are one of these markers."""
    data = content.data.removeprefix(codecs.BOM_UTF8) if content else b""
    return (
        sum(line.strip() in wanted for line in io.BytesIO(data)) if any(map(data.__contains__, wanted)) else 0
    )


ScratchGit = Callable[[Sequence[bytes]], contextlib.AbstractContextManager[Git]]


@contextlib.contextmanager
def scratch_git(environ: Mapping[str, str], spare: Path, texts: Sequence[bytes]) -> Iterator[Git]:
    """Give Git in a folder that holds these texts, named by their numbers, and away from every setting."""

    def fill(folder: Path) -> None:
        for number, text in enumerate(texts):
            (folder / str(number)).write_bytes(text)

    runner = ProcessRunner({"PATH": environ.get("PATH", os.defpath)})
    with scratch_folder(fill, spare) as folder:
        yield Git(folder, runner, CancelToken(), {"GIT_DIR": os.devnull, **NO_SETTINGS}, may_filter=False)


def _hunks(git: Git, side: int, lines: Lines) -> Iterator[Hunk]:
    diff = git.run("diff", "--no-index", "--text", "--histogram", "-U0", "0", str(side + 1), ok=(0, 1))
    for header in re.finditer(rb"(?m)^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@", diff):
        old_at, old_count, new_at, new_count = (int(number or 1) for number in header.groups())
        start, new_start = old_at - bool(old_count), new_at - bool(new_count)
        yield Hunk(start, start + old_count, side, lines[new_start : new_start + new_count])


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


def _touching(hunks: Sequence[Hunk]) -> Iterator[list[Hunk]]:
    group: list[Hunk] = []
    for hunk in hunks:
        if group and hunk.start > max(each.end for each in group):
            yield group
            group = []
        group.append(hunk)
    if group:
        yield group


def _side_by_side(old: Lines, group: Sequence[Hunk]) -> list[Hunk] | None:
    """Order hunks that touch, or return None if two of them change the same line differently."""
    ordered: list[Hunk] = []
    for hunk in sorted(part for each in group for part in _line_by_line(old, each)):
        last = ordered[-1] if ordered else None
        if last and last[:2] == hunk[:2] and last.side != hunk.side:
            shorter, longer = sorted((last.lines, hunk.lines), key=len)
            is_within = hunk.start == hunk.end and shorter in (
                longer[: len(shorter)],
                longer[-len(shorter) :],
            )
            if shorter == longer or is_within:  # Both added the same, and one of them more.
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


def _excerpt(lines: Lines, start: int, end: int) -> str:
    shown = b"".join(lines[max(start - CONTEXT_LINES, 0) : end + CONTEXT_LINES])
    return f"at line {start + 1}:\n{shown.decode(errors='replace').replace(chr(13), '').rstrip()}"
