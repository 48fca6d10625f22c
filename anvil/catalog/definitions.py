"""What the keys of an agent file or a ``SKILL.md`` mean. Where one is in doubt, the narrower reading wins."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from anvil.catalog import frontmatter
from anvil.catalog.agent import MAX_NAME_LENGTH, Agent, check_heading, means_all
from anvil.catalog.files import Files, encodable
from anvil.catalog.frontmatter import Fields, canonical
from anvil.catalog.team_file import Contents, Owner, with_option_variables
from anvil.catalog.tool_names import tool_list
from anvil.config.settings import Count, Positive
from anvil.core.values import Value

_AGENT_LIMITS = {
    canonical(key): key
    for key in [
        "tools",
        "allowedTools",
        "disallowedTools",
        "permissionMode",
        "maxTurns",
        "timeout_secs",
        "token_budget",
        "hooks",
    ]
}
_AGENT_KEYS = {"name", "description", "model", "projectinstructions", *_AGENT_LIMITS}
_LANE_CONTROLS = {"timeoutsecs", "tokenbudget"}
_SKILL_KEYS = ("name", "description", "arguments", "argumenthint", "disablemodelinvocation", "userinvocable")
_NO = ("false", "no", "off", "0")
_READ_ONLY_MODES = {"plan", "readonly"}
_OTHER_MODES = {"", "acceptedits", "auto", "bypasspermissions", "default", "dontask", "inherit", "none"}


class Definition(Value, frozen=True):
    """An agent, and what its author should know about how its file was read."""

    agent: Agent
    caveats: tuple[str, ...]
    hooks: Contents | None = None
    unused: tuple[str, ...] = ()  # The keys that do nothing here.


class Skill(Value, frozen=True):
    """Instructions that are loaded on demand. ``folder`` holds the files that they refer to."""

    name: str
    description: str
    body: str
    folder: str
    model_may_use: bool = True
    names: tuple[str, ...] = ()  # Of its arguments.
    takes_numbers: bool = False  # It says that it has arguments, so ``$0`` in it is the first.
    owner: Owner = Owner("")
    user_may_use: bool = True
    unused: tuple[str, ...] = ()  # The keys that do nothing here.


def parse_agent(path: str, text: str, *, lane_controls: bool) -> Definition:
    fields, body = frontmatter.parse(with_option_variables(text), _AGENT_LIMITS)
    caveats = [
        f"the key {key!r} is ignored; did you mean {meant}?" for key in fields if (meant := _near(key))
    ]
    name, description = _heading(fields, os.path.basename(path).rpartition(".")[0])
    model = _first(fields, "model")
    allowed, denied = _tool_lists(fields)
    agent = Agent(
        name,
        description,
        body,
        tools=_common(allowed, caveats),
        disallowed_tools=[entry for value in denied for entry in _entries("disallowedTools", value)],
        read_only=_read_only(fields, caveats),
        max_turns=_lowest(fields, "max_turns", Positive, "a positive integer"),
        model=model.strip() if isinstance(model, str) else None,
        timeout_secs=_lowest(fields, "timeout_secs", float, "a number") if lane_controls else 0,
        token_budget=_lowest(fields, "token_budget", Count, "a whole number") if lane_controls else 0,
        project_instructions=canonical(_first(fields, "projectinstructions")) in ("true", "yes", "on", "1"),
    )
    used = {*_AGENT_KEYS - (set() if lane_controls else _LANE_CONTROLS), *filter(_near, fields)}
    unused = frontmatter.other_keys(text, fields, used)
    if "hooks" not in fields:
        return Definition(agent, tuple(caveats), None, unused)
    from anvil.catalog.team_file import parse_agent_hooks

    hooks = parse_agent_hooks(fields["hooks"])
    return Definition(agent, (*caveats, *hooks.caveats), hooks, unused)


def parse_skill(path: str, text: str) -> Skill:
    fields, body = frontmatter.parse(with_option_variables(text), {"disablemodelinvocation"})
    folder = os.path.dirname(path)
    name, description = _heading(fields, os.path.basename(folder))
    switches = fields.get("disablemodelinvocation", [])
    may_use = all(canonical(value) in (*_NO, "none") for value in switches)
    names = frontmatter.argument_names(fields)
    return Skill(
        name,
        description,
        body,
        folder,
        may_use,
        names,
        bool(names) or "argumenthint" in fields,
        user_may_use=canonical(_first(fields, "userinvocable")) not in _NO,
        unused=frontmatter.other_keys(text, fields, _SKILL_KEYS),
    )


@functools.lru_cache
def _near(key: str) -> str | None:
    """The limit that a key is probably a slip for."""
    if key in _AGENT_LIMITS or key in ("name", "description", "model"):
        return None
    from difflib import get_close_matches

    close = get_close_matches(key, _AGENT_LIMITS, n=1, cutoff=0.8)
    return _AGENT_LIMITS[close[0]] if close else None


def _first(fields: Fields, key: str) -> Any:
    return fields.get(key, [None])[0]


def _heading(fields: Fields, default_name: str) -> tuple[str, str]:
    name, description = _first(fields, "name") or encodable(default_name), _first(fields, "description")
    name = name.strip() if isinstance(name, str) else name
    check_heading(name, description)
    return name, description.strip()


def _entries(key: str, value: object) -> list[str]:
    return [encodable(entry) for entry in tool_list(key, value)]


def _tool_lists(fields: Fields) -> tuple[list[Any], list[Any]]:
    """Every allowlist and every denylist. A mapping such as ``{read: true, bash: false}`` is one of each."""
    allowed, denied = [], [value for value in fields.get("disallowedtools", []) if value is not None]
    for value in fields.get("tools", []) + fields.get("allowedtools", []):
        if isinstance(value, dict) and all(isinstance(switch, bool) for switch in value.values()):
            denied.append([name for name, switch in value.items() if not switch and name != "*"])
            value = [name for name, switch in value.items() if switch] or None
        allowed.append(value)
    return allowed, denied


def _common(values: list[Any], caveats: list[str]) -> list[str] | None:
    if None in values or "" in values:
        caveats.append("tools names no tool, so it has none; write * for all of them")
        return []
    lists = [entries for value in values if not means_all(entries := _entries("tools", value))]
    if not lists:
        return None
    common = set.intersection(*(set(map(str.casefold, entries)) for entries in lists))
    if any(value != values[0] for value in values):
        caveats.append("tools is given more than once, so it has only those in every list")
    return [entry for entry in lists[0] if entry.casefold() in common]


def _read_only(fields: Fields, caveats: list[str]) -> bool:
    modes = set(map(canonical, fields.get("permissionmode", []))) - _OTHER_MODES
    for mode in sorted(modes - _READ_ONLY_MODES):
        caveats.append(f"permissionMode {mode[:60]!r} is not known, so it stays read-only")
    return bool(modes)


def _lowest(fields: Fields, key: str, kind: Any, expected: str) -> Any:
    """The tightest value of a limit, where 0 stands for none."""
    try:
        values = [msgspec.convert(value, kind, strict=False) for value in fields.get(canonical(key), [])]
    except msgspec.ValidationError:
        raise ValueError(f"{key} must be {expected}") from None
    return min(filter(None, values), default=0)


_USED_KEYS = (
    "description",
    "argumenthint",
    "arguments",
    "allowedtools",
    "disallowedtools",
    "disablemodelinvocation",
)
_UNUSED_KEYS = ("model", "effort", "context", "agent", "background", "hooks", "shell")


class CommandFile(Value, frozen=True):
    """``allowed`` and ``denied`` are rules for the prompt that it starts. ``names`` are of its arguments."""

    body: str
    description: str
    hint: str = ""
    names: tuple[str, ...] = ()
    allowed: tuple[str, ...] = ()
    denied: tuple[str, ...] = ()
    caveats: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()  # Its other keys that do nothing here.
    name: str = ""
    path: str = ""
    owner: Owner = Owner("")


def commands_in(files: Files, place: str, owner: Owner, confined_to: Path | None) -> Iterator[CommandFile]:
    """The commands of a folder, or the one of a file. One in a subfolder is named ``folder:name``."""
    is_file = os.path.isfile(place)
    for path in [place] if is_file else files.markdown_below(place):
        relative = os.path.basename(path) if is_file else os.path.relpath(path, place)
        name = relative[: -len(".md")].replace("/", ":")
        if confined_to and not Path(os.path.realpath(path)).is_relative_to(confined_to):
            files.skip(path, "it is a link to a file outside the project")
        elif not name.isprintable() or len(name) > MAX_NAME_LENGTH:
            files.skip(path, f"its name must be plain text of at most {MAX_NAME_LENGTH} characters")
        elif command := files.load(path, _parse_command):
            for caveat in command.caveats:
                files.report(path, f"loaded, but {caveat}")
            files.note_unused(path, command.unused)
            yield replace(command, name=name, path=encodable(path), owner=owner)


def _parse_command(path: str, text: str) -> CommandFile:
    fields, body = frontmatter.parse_optional(with_option_variables(text), {"disallowedtools"})
    if not body:
        raise ValueError("it has no text")
    first_line = re.sub(r"^[#>*\s]+", "", body).partition("\n")[0]
    description, hint = (fields.get(key, [None])[0] for key in ("description", "argumenthint"))
    if isinstance(hint, list):  # As YAML reads ``[file]``.
        hint = " ".join(f"[{item}]" for item in hint)
    unused = [key for key in _UNUSED_KEYS if key in fields]
    caveats = [f"Anvil does not use its {', '.join(unused)}"] if unused else []
    try:
        allowed = _rule_entries(fields, "allowedtools", "allowed-tools")
    except ValueError as error:
        allowed = ()
        caveats.append(f"it approves nothing: {error}")
    return CommandFile(
        body,
        encodable(str(description or first_line[:200]).strip()),
        encodable(str(hint or "")),
        frontmatter.argument_names(fields),
        allowed,
        _rule_entries(fields, "disallowedtools", "disallowed-tools"),
        tuple(caveats),
        frontmatter.other_keys(text, fields, (*_USED_KEYS, *_UNUSED_KEYS)),
    )


def _rule_entries(fields: frontmatter.Fields, key: str, label: str) -> tuple[str, ...]:
    return tuple(
        encodable(entry) for value in fields.get(key, []) if value for entry in tool_list(label, value)
    )
