"""Reads lists of tools, and matches their entries: built-in names, Claude Code's and MCP's. Pure."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from anvil.core.errors import UsageError
from anvil.core.values import Value

CLAUDE_NAMES = {
    "run_shell_command": ("Bash",),
    "background_command": (),
    "git_inspect": (),
    "read_file": ("Read",),
    "write_file": ("Write",),
    "edit": ("Edit", "MultiEdit"),
    "glob": ("Glob",),
    "grep_search": ("Grep",),
    "list_directory": ("LS",),
    "web_fetch": ("WebFetch",),
    "web_search": ("WebSearch",),
    "update_plan": ("TodoWrite",),
    "activate_skill": ("Skill",),
    "task": ("Agent", "Task"),
}
_BUILT_IN: dict[str, tuple[str, ...]] = {
    **{name.casefold(): (tool,) for tool, names in CLAUDE_NAMES.items() for name in (tool, *names)},
    "run_shell_command": ("run_shell_command", "background_command"),
    "bash": ("run_shell_command", "background_command", "git_inspect"),
}
_NEGATIONS = {"but", "except", "excluding", "minus", "never", "no", "not", "without"}


class KnownTool(Value, frozen=True):
    """A tool on offer. One from an MCP server also has that ``server``, and its ``bare`` name there."""

    name: str
    server: str | None = None
    bare: str | None = None


def expand(entry: str) -> tuple[str, ...]:
    """The built-in tools that a Claude-style or built-in name stands for, in any letter case."""
    return _BUILT_IN.get(entry.casefold(), ())


def unscoped(entry: str) -> str:
    """Drop an entry's parentheses, so that ``Bash(make:*)`` becomes ``Bash``."""
    return entry.partition("(")[0].strip()


def select(
    available: Sequence[KnownTool], allow: Sequence[str] | None, deny: Sequence[str] = ()
) -> list[str]:
    """The names that ``allow`` grants and ``deny`` leaves. A scoped entry grants nothing, and denies all."""
    return [
        tool.name
        for tool in available
        if (allow is None or any(_grants(entry, tool) for entry in allow))
        and not any(_denies(unscoped(entry), tool) for entry in deny)
    ]


def tool_list(key: str, value: object) -> tuple[str, ...]:
    """Return the entries of a comma string or a list, each once. An error calls the list ``key``."""
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, Sequence | set | frozenset) or not all(isinstance(item, str) for item in items):
        raise UsageError(f"{key} must be a comma string or a list of names")
    try:
        return tuple(dict.fromkeys(entry for item in items for entry in _split(item)))
    except UsageError as error:
        raise UsageError(f"in {key}, {error}") from None


def _split(text: str) -> list[str]:
    """The entries of a list that is written as text: separated by commas, lines or spaces."""
    entries = []
    for item in _outside_parentheses(text, ",;\n"):
        item = item.removeprefix("- ").strip("[]\"'` ")
        words = list(_outside_parentheses(re.sub(r"(?<=\S)\s+\(", "(", item), " \t"))
        is_prose = any(word.casefold() in _NEGATIONS or word.endswith(":") for word in words)
        if not is_prose and all(expand(unscoped(word)) or word[0].isupper() or "_" in word for word in words):
            entries += words
        elif is_prose or len(words) > 2:
            # Read as names, "all except Write, Bash" would grant what it means to withhold.
            raise UsageError(f"{item[:60]!r} is not a tool name")
        else:
            entries.append(item)
    return entries


def _outside_parentheses(text: str, separators: str) -> Iterator[str]:
    depth = start = 0
    for mark in re.finditer(rf"[(){separators}]|\Z", text):
        depth += {"(": 1, ")": -1}.get(mark[0], 0)
        if depth < 0 or (depth and not mark[0]):
            raise UsageError(f"{text[start : start + 60].strip()!r} has unbalanced parentheses")
        if not depth and mark[0] != ")":
            if piece := text[start : mark.start()].strip():
                yield piece
            start = mark.end()


def _grants(entry: str, tool: KnownTool) -> bool:
    if entry in ("*", tool.name):
        return True
    if names := expand(entry):
        return tool.server is None and tool.name in names
    entry, bare = entry.casefold(), (tool.bare or tool.name).casefold()
    if entry in (tool.name.casefold(), bare):
        return True
    return any(
        entry == prefix or (entry.startswith(f"{prefix}__") and fnmatchcase(bare, entry[len(prefix) + 2 :]))
        for prefix in _prefixes(tool)
    )


def _denies(entry: str, tool: KnownTool) -> bool:
    """Match as ``_grants`` does, but with a wildcard anywhere, as in ``mcp__*`` and ``Web*``."""
    names = [tool.name, tool.bare or tool.name, *(f"{prefix}__{tool.bare}" for prefix in _prefixes(tool))]
    return _grants(entry, tool) or (
        "*" in entry and any(fnmatchcase(name.casefold(), entry.casefold()) for name in names)
    )


def _prefixes(tool: KnownTool) -> tuple[str, ...]:
    """Spell ``mcp__server`` with the server as the user named it, and as it appears in tool names."""
    if tool.server is None:
        return ()
    prefix = f"mcp__{tool.server}".casefold()
    return prefix, re.sub(r"[^a-z0-9_-]", "_", prefix)
