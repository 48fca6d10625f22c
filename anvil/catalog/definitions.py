"""Finds and reads agents, skills and slash commands. Where a key is in doubt, the narrower reading wins."""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from anvil.catalog import frontmatter
from anvil.catalog.agent import MAX_NAME_LENGTH, Agent, check_heading, means_all
from anvil.catalog.files import Files, Parser, encodable, is_markdown
from anvil.catalog.frontmatter import Fields, canonical
from anvil.catalog.team_file import Contents, Owner, Place, TeamFile, parse_agent_hooks, with_option_variables
from anvil.catalog.tool_names import tool_list
from anvil.config.app_dirs import git_root
from anvil.config.settings import Count, Positive
from anvil.core.values import Value

_LIMIT_NAMES = "tools allowedTools disallowedTools permissionMode maxTurns timeout_secs token_budget hooks"
_AGENT_LIMITS = {canonical(key): key for key in _LIMIT_NAMES.split()}
_AGENT_KEYS = {"name", "description", "model", "projectinstructions", *_AGENT_LIMITS}
_LANE_CONTROLS = {"timeoutsecs", "tokenbudget"}
_SHARED_KEYS = ("description", "arguments", "argumenthint", "disablemodelinvocation")
_SKILL_KEYS = (*_SHARED_KEYS, "name", "userinvocable")
_IGNORED_IN_COMMANDS = ("model", "effort", "context", "agent", "background", "hooks", "shell")
_COMMAND_KEYS = (*_SHARED_KEYS, "allowedtools", "disallowedtools", *_IGNORED_IN_COMMANDS)
_NO = ("false", "no", "off", "0")
_READ_ONLY_MODES = {"plan", "readonly"}
_OTHER_MODES = {"", "acceptedits", "auto", "bypasspermissions", "default", "dontask", "inherit", "none"}


class FoundAgent(Value, frozen=True):
    """An agent and where it came from.

    ``source`` is ``bundled``, ``plugin NAME``, ``user``, ``project``, ``agents-dir``, or ``code``, which has
    no ``path``. ``overrides`` are the paths of the definitions that it shadows.
    """

    agent: Agent
    path: str | None
    source: str
    overrides: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    hooks: TeamFile | None = None


class Definition(Value, frozen=True):
    """An agent, and what its author should know about how its file was read."""

    agent: Agent
    caveats: tuple[str, ...]
    hooks: Contents | None
    unused: tuple[str, ...]  # The keys that do nothing here.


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


class CommandFile(Value, frozen=True):
    """A slash command in Markdown. ``allowed`` and ``denied`` are rules for the prompt that it starts."""

    body: str
    description: str
    hint: str = ""
    names: tuple[str, ...] = ()  # Of its arguments.
    allowed: tuple[str, ...] = ()
    denied: tuple[str, ...] = ()
    caveats: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()  # Its other keys that do nothing here.
    name: str = ""
    path: str = ""
    owner: Owner = Owner("")


def agents_in(files: Files, place: Place, parse: Parser[Definition]) -> Iterator[FoundAgent]:
    """Yield the agents of a folder, or the one of a file."""
    owner, is_file = place.owner, is_markdown(place.path) and not os.path.isdir(place.path)
    for path in [place.path] if is_file else [entry.path for entry in files.entries(place.path)]:
        if not is_markdown(path):
            nearest = itertools.islice(os.walk(path), 20)  # A link may lead to a huge tree.
            if any(is_markdown(name) for _, _, names in nearest for name in names):
                files.skip(path, "subfolders are not searched; name it with --agents-dir")
        elif definition := files.load(path, parse):
            files.warn(path, *definition.caveats, unused=definition.unused)
            agent = definition.agent
            for option in (each for each in owner.options if not each.is_secret):
                filled = agent.instructions.replace(f"${{{option.variable}}}", option.value)
                agent = replace(agent, instructions=filled)
            aliases = (f"{owner.plugin}:{agent.name}",) if owner.plugin else ()
            hooks = TeamFile(path, owner, definition.hooks, is_agent=True) if definition.hooks else None
            yield FoundAgent(agent, encodable(path), place.source, (), aliases, hooks)


def skills_in(files: Files, place: Place, home: Path | None) -> Iterator[Skill]:
    """Yield the skill of a folder, or else those below it."""
    owner = place.owner
    for found in [place.path] if _is_skill(place.path) else files.walk(place.path, _is_category):
        path = os.path.join(found, "SKILL.md")
        if os.path.isfile(found) or not (skill := files.load(path, _parse_skill)):
            continue
        folder = os.path.realpath(found)  # Resolved now: a link could be turned after the scan.
        opened = (folder, os.path.realpath(owner.folder)) if owner.plugin else (folder,)
        if home and any(map(Path(os.path.realpath(home)).is_relative_to, opened)):
            files.skip(path, "activating it would make the whole home folder readable")
            continue
        if guards := [key for key in skill.unused if key.casefold() == "hooks"]:
            files.warn(path, "Anvil does not run its hooks")
        files.warn(path, unused=[key for key in skill.unused if key not in guards])
        yield replace(skill, folder=encodable(folder), owner=owner)


def _is_skill(folder: str) -> bool:
    return os.path.lexists(f"{folder}/SKILL.md")


def _is_category(folder: str) -> bool:
    return not _is_skill(folder) and any(name[0] != "." for name in next(os.walk(folder), ("", [], []))[1])


def commands_in(files: Files, place: Place, cwd: Path) -> Iterator[CommandFile]:
    """Yield the commands of a folder, or the one of a file. One in a subfolder is named ``folder:name``."""
    owner, is_file = place.owner, os.path.isfile(place.path)
    confined_to = (git_root(cwd) or cwd) if owner.is_project else None
    for path in [place.path] if is_file else filter(is_markdown, files.walk(place.path)):
        relative = os.path.basename(path) if is_file else os.path.relpath(path, place.path)
        name = relative[: -len(".md")].replace("/", ":")
        if confined_to and not Path(os.path.realpath(path)).is_relative_to(confined_to):
            files.skip(path, "it is a link to a file outside the project")
        elif not name.isprintable() or len(name) > MAX_NAME_LENGTH:
            files.skip(path, f"its name must be plain text of at most {MAX_NAME_LENGTH} characters")
        elif command := files.load(path, _parse_command):
            files.warn(path, *command.caveats, unused=command.unused)
            name = f"{owner.plugin}:{name}" if owner.plugin else name
            yield replace(command, name=name, path=encodable(path), owner=owner)


def parse_agent(path: str, text: str, *, lane_controls: bool) -> Definition:
    fields, body = frontmatter.parse(with_option_variables(text), _AGENT_LIMITS)
    slips = {key: meant for key in fields if (meant := _near(key))}
    caveats = [f"the key {key!r} is ignored; did you mean {meant}?" for key, meant in slips.items()]
    name, description = _heading(fields, os.path.basename(path).rpartition(".")[0])
    model = _first(fields, "model")
    allowed, denied = _tool_lists(fields)
    agent = Agent(
        name,
        description,
        body,
        tools=_common(allowed, caveats),
        disallowed_tools=_entries("disallowedTools", *denied),
        read_only=_read_only(fields, caveats),
        max_turns=_lowest(fields, "max_turns", Positive, "a positive integer"),
        model=model.strip() if isinstance(model, str) else None,
        timeout_secs=_lowest(fields, "timeout_secs", float, "a number") if lane_controls else 0,
        token_budget=_lowest(fields, "token_budget", Count, "a whole number") if lane_controls else 0,
        project_instructions=canonical(_first(fields, "projectinstructions")) in ("true", "yes", "on", "1"),
    )
    used = _AGENT_KEYS if lane_controls else _AGENT_KEYS - _LANE_CONTROLS
    hooks = parse_agent_hooks(fields["hooks"]) if "hooks" in fields else None
    caveats += hooks.caveats if hooks else ()
    return Definition(agent, tuple(caveats), hooks, frontmatter.other_keys(text, fields, {*used, *slips}))


def _parse_skill(path: str, text: str) -> Skill:
    fields, body = frontmatter.parse(with_option_variables(text), {"disablemodelinvocation"})
    folder, names = os.path.dirname(path), _argument_names(fields)
    return Skill(
        *_heading(fields, os.path.basename(folder)),
        body,
        folder,
        all(canonical(value) in (*_NO, "none") for value in fields.get("disablemodelinvocation", [])),
        names,
        takes_numbers=bool(names) or "argumenthint" in fields,
        user_may_use=canonical(_first(fields, "userinvocable")) not in _NO,
        unused=frontmatter.other_keys(text, fields, _SKILL_KEYS),
    )


def _parse_command(path: str, text: str) -> CommandFile:
    fields, body = frontmatter.parse(with_option_variables(text), {"disallowedtools"}, optional=True)
    if not body:
        raise ValueError("it has no text")
    first_line = re.sub(r"^[#>*\s]+", "", body).partition("\n")[0]
    if isinstance(hint := _first(fields, "argumenthint"), list):  # As YAML reads ``[file]``.
        hint = " ".join(f"[{item}]" for item in hint)
    ignored = [key for key in _IGNORED_IN_COMMANDS if key in fields]
    caveats = [f"Anvil does not use its {', '.join(ignored)}"] if ignored else []
    try:
        allowed = _entries("allowed-tools", *filter(None, fields.get("allowedtools", [])))
    except ValueError as error:
        allowed = ()
        caveats.append(f"it approves nothing: {error}")
    return CommandFile(
        body,
        encodable(str(_first(fields, "description") or first_line[:200]).strip()),
        encodable(str(hint or "")),
        _argument_names(fields),
        allowed,
        _entries("disallowed-tools", *filter(None, fields.get("disallowedtools", []))),
        tuple(caveats),
        frontmatter.other_keys(text, fields, _COMMAND_KEYS),
    )


@functools.lru_cache
def _near(key: str) -> str | None:
    """Find the limit that a key is probably a slip for."""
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


def _argument_names(fields: Fields) -> tuple[str, ...]:
    value = _first(fields, "arguments") or []
    items = value if isinstance(value, list) else re.split(r"[\s,]+", str(value))
    return tuple(str(item.get("name") if isinstance(item, dict) else item) for item in items)


def _entries(key: str, *tool_lists: object) -> tuple[str, ...]:
    return tuple(encodable(entry) for value in tool_lists for entry in tool_list(key, value))


def _tool_lists(fields: Fields) -> tuple[list[Any], list[Any]]:
    """Collect the allowlists and the denylists. A mapping like ``{read: true, bash: false}`` is both."""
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
    """Return the tightest value of a limit, where 0 stands for none."""
    try:
        values = [msgspec.convert(value, kind, strict=False) for value in fields.get(canonical(key), [])]
    except msgspec.ValidationError:
        raise ValueError(f"{key} must be {expected}") from None
    return min(filter(None, values), default=0)
