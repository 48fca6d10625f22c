"""The gate's question on a terminal: all that is being approved, and the answers."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from rich.console import Console
from rich.text import Text

import anvil
from anvil.cli import question
from anvil.cli.terminal import diff_lines, inert, one_line

_KEYS = {"allow": ("y", "yes"), "allow_exact": ("e", "exact"), "allow_always": ("a", "always")}


def ask_permission(
    console: Console, request: anvil.PermissionRequested, title: str, is_cancelled: Callable[[], bool]
) -> tuple[str, str | None]:
    shown = _styled(console, Text("\n").join([*details(request, title), Text()]))
    prompt = _styled(console, Text(f"Allow? {'  '.join(choices(request))}: ", "bold"))
    return question.ask(shown, prompt, lambda line: understand(request, line), is_cancelled) or (
        "reject",
        None,
    )


def choices(request: anvil.PermissionRequested) -> list[str]:
    """The command is shown once, among the ``details``."""
    quoted = f"`{_command(request)}`"
    offered = [
        f"[{_KEYS[option][0]}] "
        f"{'yes' if option == 'allow' else one_line(label.replace(quoted, 'this command'))}"
        for option, label in request.options.items()
        if option in _KEYS
    ]
    return [*offered, "[n] no"]


def understand(request: anvil.PermissionRequested, line: str) -> tuple[str, str | None] | None:
    """Returns the option and, for a rejection, any reason that followed it, as in ``n use make``."""
    word, _, reason = line.partition(" ")
    if word.lower().rstrip(",:.") in ("", "n", "no"):
        return "reject", reason.strip() or None
    return next(((option, None) for option in request.options if line.lower() in _KEYS.get(option, ())), None)


def details(
    request: anvil.PermissionRequested,
    title: str,
    lines_of: Callable[[anvil.Diff], Iterator[tuple[str, str]]] = diff_lines,
) -> Iterator[Text]:
    """A title alone is cut short, and hides line breaks."""
    arguments = dict(request.call.arguments)
    if (command := _command(request)) and command in title:
        del arguments["command"]
    elif command and (start := one_line(command)[:20]) in title:
        title = f"{title.partition(start)[0]}Run a command"
    yield Text(title, "bold")
    if not request.diffs:
        yield from (Text(inert(f"  {name}: {value}")) for name, value in arguments.items())
    for diff in request.whole_diffs or request.diffs:
        yield from (Text(line, style) for line, style in lines_of(diff))


def _command(request: anvil.PermissionRequested) -> str:
    return str(request.call.arguments.get("command", "")).strip() if request.call.kind == "execute" else ""


def _styled(console: Console, text: Text) -> str:
    with console.capture() as captured:
        console.print(text, end="", soft_wrap=True)
    return captured.get()
