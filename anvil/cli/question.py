"""Questions on a terminal: how a line is asked for, and what the gate's question shows and accepts."""

from __future__ import annotations

import contextlib
import os
import select
import sys
import termios
from collections.abc import Callable, Iterator
from typing import TypeVar

import anvil
from anvil.cli.terminal import Lines, diff_lines, inert, one_line

T = TypeVar("T")

_AT_ONCE = 2000  # Characters that a terminal takes without making its writer wait.
_KEYS = {"allow": ("y", "yes"), "allow_exact": ("e", "exact"), "allow_always": ("a", "always")}


def ask(
    details: str,
    question: str,
    understand: Callable[[str], T | None],
    is_cancelled: Callable[[], bool] = lambda: False,
) -> T | None:
    """Show both texts on stderr, and repeat the question until ``understand`` makes something of a line.

    Only keys that are typed after it is shown can answer it. Stdin must be a terminal in its usual mode, and
    the texts must be ``inert``. Returns None after a cancel, or at the end of input.
    """
    _show(details + question)
    while (line := _read_line(is_cancelled)) is not None:
        if (answer := understand(line.strip())) is not None:
            return answer
        _show(question)
    print(file=sys.stderr, flush=True)
    return None


def _show(text: str) -> None:
    """Write a text, and drop what was typed just before its end. Any later, a quick answer could be lost."""
    print(text[:-_AT_ONCE], end="", file=sys.stderr, flush=True)
    with contextlib.suppress(termios.error):  # The terminal has hung up.
        termios.tcdrain(sys.stdin)
        termios.tcflush(sys.stdin, termios.TCIFLUSH)
    print(text[-_AT_ONCE:], end="", file=sys.stderr, flush=True)


def _read_line(is_cancelled: Callable[[], bool]) -> str | None:
    """Read past Python's buffer, which would keep a second line for the next question."""
    line = b""
    while not line.endswith(b"\n"):
        if is_cancelled():
            return None
        if select.select([sys.stdin], [], [], 0.1)[0]:
            if not (typed := os.read(sys.stdin.fileno(), 4096)):
                return None
            line += typed
    return line.decode(errors="replace")


def choices(request: anvil.PermissionRequested) -> Iterator[str]:
    """Yield each answer with its key. They do not repeat the command, which is among the ``details``."""
    for option, label in request.options.items():
        if option in _KEYS:
            words = "yes" if option == "allow" else label.replace(f"`{_command(request)}`", "this command")
            yield f"[{_KEYS[option][0]}] {one_line(words)}"
    yield "[n] no"


def understand(request: anvil.PermissionRequested, line: str) -> tuple[str, str | None] | None:
    """Return the option that a line picks, if any, and the reason for a rejection, as in ``n use make``."""
    word, _, reason = line.partition(" ")
    if word.lower().rstrip(",:.") in ("", "n", "no"):
        return "reject", reason.strip() or None
    return next(((option, None) for option in request.options if line.lower() in _KEYS.get(option, ())), None)


def details(
    request: anvil.PermissionRequested, title: str, lines_of: Callable[[anvil.Diff], Lines] = diff_lines
) -> Lines:
    """Yield all that is being approved, since a title alone is cut short and hides line breaks."""
    arguments = dict(request.call.arguments)
    if (command := _command(request)) and command in title:
        del arguments["command"]
    elif command and (start := one_line(command)[:20]) in title:
        title = f"{title.partition(start)[0]}Run a command"
    yield title, "bold"
    if not request.diffs:
        yield from ((inert(f"  {name}: {value}"), "") for name, value in arguments.items())
    for diff in request.whole_diffs or request.diffs:
        yield from lines_of(diff)


def _command(request: anvil.PermissionRequested) -> str:
    return str(request.call.arguments.get("command", "")).strip() if request.call.kind == "execute" else ""
