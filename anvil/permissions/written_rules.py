"""Reads rules such as ``Read(.env)``, and compiles them for one prompt, with its tools and its folder."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence

from anvil.catalog import tool_names
from anvil.catalog.tool_names import KnownTool, tool_list
from anvil.core.errors import ToolError
from anvil.core.globs import alternatives
from anvil.core.tool import RuleEffect
from anvil.core.values import Value
from anvil.permissions.rules import (
    CommandPattern,
    CommandPatterns,
    Kind,
    Origin,
    PathPattern,
    PathPatterns,
    Rules,
    RuleSet,
    WrittenRule,
    plain_host,
)
from anvil.permissions.shell_parser import plain_words, word

MAX_RULE_LENGTH = 10_000

_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("read_file", "grep_search", "glob", "list_directory"), "read"),
    **dict.fromkeys(("edit", "write_file"), "edit"),
    "run_shell_command": "command",
    "web_fetch": "domain",
    "task": "agent",
    "activate_skill": "skill",
}
# What a bare name covers in deny and ask. ``Bash`` leaves out ``git_inspect``, which only reads.
_FAMILIES = {
    "read": ["Read", "Grep", "Glob", "LS", "git_inspect"],
    "edit": ["Edit", "Write"],
    "bash": ["run_shell_command"],
}


def parse_rules(effect: RuleEffect, entry: str, origin: Origin) -> list[WrittenRule]:
    """The rules of one entry, which may be a comma list. Raises ``ValueError`` with the cause."""
    if len(entry) > MAX_RULE_LENGTH:
        raise ValueError(f"{entry[:60]!r}… is longer than {MAX_RULE_LENGTH} characters")
    is_list = re.search(r"\)[,\s]+[A-Z]\w+\(", entry)
    is_one = not is_list and re.fullmatch(r"\s*[\w*-]+\s*\(.*\)\s*", entry, re.DOTALL)
    texts = [entry.strip()] if is_one else tool_list(effect, entry)
    return [WrittenRule(effect, text, origin, *_meaning(effect, text)) for text in texts]


def _command_and_end(value: str) -> tuple[str, bool]:
    """The command of a rule, and whether any arguments may follow it."""
    return (value[:-2].strip(), True) if value.endswith((":*", " *")) else (value, False)


def _meaning(effect: RuleEffect, text: str) -> tuple[Kind, str]:
    name, parenthesis, value = (piece.strip() for piece in text.partition("("))
    if not parenthesis and name.casefold().startswith("mcp__"):  # A server may have any name.
        return "tool", name
    if not re.fullmatch(r"[\w*. -]+", name) or (parenthesis and not value.endswith(")")):
        raise ValueError(f"{text!r} is no rule. Give a tool's name, or a rule as in Bash(pytest:*)")
    value = value[:-1].strip()
    if not parenthesis or value == "*":
        return "tool", name
    kind = _KINDS.get(next(iter(tool_names.expand(name)), ""))
    if kind is None:
        raise ValueError(f"in {text!r}, {name} takes nothing in parentheses")
    if not value:
        raise ValueError(f"{text!r} has nothing in its parentheses")
    if kind == "command":
        value = value.replace("\xa0", " ")  # As pasted from a web page.
        command, is_open = _command_and_end(value)
        if not command or (effect == "allow" and is_open and not plain_words(command)):
            raise ValueError(f"in {text!r}, only plain words may come before the star")
    elif kind == "domain":
        if not (host := re.fullmatch(r"(?i)domain\s*:\s*([^\s/:@]+|\[[\da-f:.]+\])", value)):
            raise ValueError(f"{text!r} names no host. Write it as in WebFetch(domain:example.com)")
        value = plain_host(host[1])
    elif kind in ("read", "edit"):
        if value.startswith("!") or "\0" in value:
            raise ValueError(f"{text!r} is no path: a rule cannot make an exception to another")
        try:
            alternatives(f"**/{value}/**")
        except ToolError as error:
            raise ValueError(f"{text[:60]!r}: {error}".rstrip(".")) from None
    elif kind == "agent" and re.match(r"(?:model|isolation|permission_mode|run_in_background):", value):
        raise ValueError(f"{text!r} tests an argument, which rules cannot do")
    return kind, value


class Places(Value, frozen=True):
    """The folders that path rules start from. ``others`` are those that tools may use besides ``cwd``."""

    cwd: str
    home: str
    others: tuple[str, ...] = ()


def compile_rules(written: Sequence[WrittenRule], tools: Sequence[KnownTool], places: Places) -> Rules:
    def of(effect: RuleEffect, kind: Kind) -> list[WrittenRule]:
        return [rule for rule in written if rule.effect == effect and rule.kind == kind]

    def rule_set(effect: RuleEffect) -> RuleSet:
        reads = [pattern for rule in of(effect, "read") for pattern in _paths(rule, places)]
        edits = [pattern for rule in of(effect, "edit") for pattern in _paths(rule, places)]
        return RuleSet(
            {name: str(rule) for rule in of(effect, "tool") for name in _tools_of(rule, tools)},
            PathPatterns(reads),
            PathPatterns(edits + reads if effect == "deny" else edits),
            CommandPatterns(map(_command, of(effect, "command"))),
            {rule.value: str(rule) for rule in of(effect, "domain")},
            {rule.value.casefold(): str(rule) for rule in of(effect, "agent")},
            {_command_and_end(rule.value)[0].casefold(): str(rule) for rule in of(effect, "skill")},
        )

    return Rules(rule_set("deny"), rule_set("ask"), rule_set("allow"), written)


def unknown_tools(written: Sequence[WrittenRule], tools: Sequence[KnownTool]) -> list[WrittenRule]:
    """List the rules that name no tool at hand."""
    named = (rule for rule in written if rule.kind == "tool")
    return [rule for rule in named if not _tools_of(rule, tools) and not tool_names.expand(rule.value)]


def _tools_of(rule: WrittenRule, tools: Sequence[KnownTool]) -> list[str]:
    name = rule.value.casefold()
    if rule.effect == "allow":
        is_claudes_edit = name == "edit" and bool(rule.origin.top)
        return tool_names.select(tools, _FAMILIES["edit"] if is_claudes_edit else [rule.value])
    spared = set(tool_names.select(tools, None, _FAMILIES.get(name, [rule.value])))
    if rule.effect == "ask":  # The question came when the command was started.
        spared.add("background_command")
    return [tool.name for tool in tools if tool.name not in spared]


def _command(rule: WrittenRule) -> CommandPattern:
    """Compile a command's rule. Deny and ask rules ignore quotes, and allow rules do not."""
    text, is_open = _command_and_end(rule.value)
    words = plain_words(text)
    if rule.effect == "allow":
        return CommandPattern(str(rule), " ".join(words) or text, is_open)
    plain = [word(each.replace("\\*", "\0")).value.replace("\0", "\\*") for each in words]
    return CommandPattern(str(rule), " ".join(plain or text.split()), is_open)


def _paths(rule: WrittenRule, places: Places) -> Iterator[PathPattern]:
    narrows = rule.effect != "allow"
    folder, path = _anchored(rule, places)
    glob = re.sub(r"\\([*?\[])|\\(.)", lambda escaped: escaped[2] or f"[{escaped[1]}]", path)
    names = [name for name in glob.split("/") if name not in ("", ".")]
    while names[:1] == [".."]:
        folder, names = os.path.dirname(folder or rule.origin.folder or places.cwd), names[1:]
    is_bare = len(names) == 1 and not path.startswith("./")
    if names[-1:] == ["**"]:
        names.pop()
    base = folder or rule.origin.folder or places.cwd
    if not folder and (names[:1] == ["**"] or (len(names) == 1 and (narrows or is_bare))):  # At any depth.
        names = names[1:] if names[0] == "**" else names
        name = names[0] if narrows and len(names) == 1 else ""
        for start in dict.fromkeys([base, *(places.others if narrows else ())]):
            yield PathPattern(str(rule), start, "/".join(["**", *names]), name, narrows)
    plain = next((index for index, name in enumerate(names) if re.search(r"[*?\[{]", name)), len(names))
    written = os.path.normpath(os.path.join(base, *names[:plain]))
    # A denied link hides its target too. An allowed one must not open it.
    real = os.path.realpath(written) if narrows else os.path.join(os.path.realpath(base), *names[:plain])
    for start in dict.fromkeys((written, real)):
        yield PathPattern(str(rule), start, "/".join(names[plain:]), loose=narrows)


def _anchored(rule: WrittenRule, places: Places) -> tuple[str, str]:
    """The folder that a path is tied to, if any, and the rest of it."""
    path, top = rule.value, rule.origin.top or places.cwd
    if path.startswith("//"):
        return "/", path
    if path.partition("/")[0] == "~":
        return places.home, path[1:]
    if not path.startswith("/"):
        return "", path
    # One slash means the project's top. But a path that spells out one of these folders can only be absolute.
    known = (folder for folder in (top, places.cwd, places.home, *places.others) if folder.count("/") > 1)
    return "/" if any(f"{path}/".startswith(f"{folder}/") for folder in known) else top, path
