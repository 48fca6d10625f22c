"""Where agents, skills, commands and settings are looked for, and which of them win."""

from __future__ import annotations

import functools
import itertools
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from anvil.catalog import plugins, team_file, tool_names
from anvil.catalog.agent import MAX_NAME_LENGTH, Agent
from anvil.catalog.definitions import CommandFile, Skill, commands_in, parse_agent, parse_skill
from anvil.catalog.files import Diagnostic, Files, encodable, is_markdown
from anvil.catalog.instructions import InstructionReader
from anvil.catalog.plugins import Plugin
from anvil.catalog.team_file import Contents, Hook, Owner, TeamFile
from anvil.catalog.tool_names import KnownTool
from anvil.config.app_dirs import git_root
from anvil.config.settings import Settings
from anvil.core.errors import UsageError
from anvil.core.values import Value

__all__ = ["Catalog", "Diagnostic", "Discovery", "FoundAgent", "Skill"]

T = TypeVar("T")

# Where an organisation keeps the settings that hold for every user of a machine.
MANAGED = "/Library/Application Support/ClaudeCode" if sys.platform == "darwin" else "/etc/claude-code"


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


class Catalog(Value, frozen=True):
    """What is in force in one directory, sorted by name.

    ``overridden`` are plugin agents that the user has replaced. They are not listed, but ``plugin:name``
    still reaches them.
    """

    agents: tuple[FoundAgent, ...] = ()
    skills: tuple[Skill, ...] = ()
    diagnostics: tuple[Diagnostic, ...] = ()
    overridden: tuple[FoundAgent, ...] = ()
    commands: tuple[CommandFile, ...] = ()
    team_files: tuple[TeamFile, ...] = ()  # From the lowest precedence to the highest.
    unused: tuple[Diagnostic, ...] = ()  # What does nothing here, and is too harmless for a warning.

    def agent(self, name: str) -> FoundAgent | None:
        """Look up a name or an alias: exactly, or else in any letter case if only one agent fits."""
        names = {alias: found for found in self.overridden + self.agents for alias in found.aliases}
        names |= {found.agent.name: found for found in self.agents}
        if name in names:
            return names[name]
        close = [found for known, found in names.items() if known.casefold() == name.casefold()]
        return close[0] if len(close) == 1 else None


class _Place(Value, frozen=True):
    """A folder of agents or of skills, or one agent file."""

    path: str
    source: str
    owner: Owner = Owner("", is_user=True)

    @property
    def plugin(self) -> str:
        return self.owner.plugin


class Discovery:
    """Scans for a runtime's sessions, from any thread. Without a ``home``, no user files are read."""

    def __init__(self, settings: Settings, home: Path | None, agents: Sequence[Agent] = ()) -> None:
        if not all(isinstance(agent, Agent) for agent in agents):
            raise UsageError("agents must be a list of anvil.Agent")
        if twice := [name for name, count in Counter(agent.name for agent in agents).items() if count > 1]:
            raise UsageError(f"Two agents are named {twice[0]}.")
        self._settings = settings
        self._home = home
        self._given = [FoundAgent(agent, None, "code") for agent in agents]
        self._agents_dirs = [_absolute(folder) for folder in settings.agents_dir]
        self._plugin_dirs = [_absolute(folder) for folder in settings.plugin_dir]
        self._parse_agent = functools.partial(parse_agent, lane_controls=settings.lane_controls)
        self._files = Files()
        self._lock = threading.Lock()

    def scan(self, cwd: Path) -> Catalog:
        """What is in force now. A bad file becomes a diagnostic, never an exception."""
        cwd = Path(os.path.realpath(cwd))
        with self._lock:
            self._files.begin_scan()
            owners, in_force, team_files = self._owners(cwd)
            agent_places, skill_places = self._dirs(owners, in_force)
            found = [agent for place in _distinct(agent_places) for agent in self._agents(place)]
            agents, overridden = _rank(found + self._given)
            team_files += tuple(each.hooks for each in (*agents, *overridden) if each.hooks)
            skills = self._skills(_distinct(skill_places))
            commands = self._commands(owners, in_force, cwd)
            diagnostics, unused = tuple(self._files.diagnostics), tuple(self._files.unused)
            return Catalog(agents, skills, diagnostics, overridden, commands, team_files, unused)

    def team_files(self, cwd: Path) -> tuple[TeamFile, ...]:
        """That part of a scan alone."""
        with self._lock:
            self._files.begin_scan()
            return self._owners(cwd)[2]

    def read_instructions(
        self, read: Callable[[InstructionReader], T], cwd: Path, refusal: Callable[[str], str | None]
    ) -> tuple[T, list[Diagnostic]]:
        """Apart from the scan, since rules decide what may be imported."""
        with self._lock:
            self._files.diagnostics = []
            reader = InstructionReader(self._files, git_root(cwd) or cwd, self._home, refusal)
            return read(reader), self._files.diagnostics

    def project_folders(self, cwd: Path) -> list[Path]:
        """From the Git root down to ``cwd``."""
        if self._settings.no_project_files:
            return []
        root = git_root(cwd) or cwd
        return [folder for folder in (*reversed(cwd.parents), cwd) if folder.is_relative_to(root)]

    def _owners(
        self, cwd: Path
    ) -> tuple[list[tuple[Path, Owner]], list[plugins.Plugin], tuple[TeamFile, ...]]:
        """The folders that may hold a ``.claude``, the plugins, and the JSON files of both."""
        home = self._home
        real_home = home and Path(os.path.realpath(home))
        owners = [(home, Owner(f"{home}/.claude", is_user=True))] if home else []
        owners += [(each, Owner(str(each))) for each in self.project_folders(cwd) if each != real_home]
        settings = [file for base, owner in owners for file in settings_files(self._files, base, owner)]
        settings += _managed_files(self._files)
        enabled = {name: on for file in settings for name, on in file.contents.enabled_plugins.items()}
        configs: dict[str, object] = {}
        for file in settings:  # A project must not choose the values that a trusted plugin runs with.
            if file.owner.is_user:
                configs |= file.contents.plugin_configs
            elif file.contents.plugin_configs:
                self._files.note_unused(file.path, ["pluginConfigs, which only your own settings can give"])
        in_force = list(plugins.installed(self._files, home, enabled, configs, cwd)) if home else []
        for folder in self._plugin_dirs:
            in_force += plugins.in_folder(self._files, folder, None, configs)
        of_plugins = [file for plugin in in_force for file in plugin_files(self._files, plugin)]
        return owners, in_force, (*of_plugins, *settings)

    def _dirs(
        self, owners: list[tuple[Path, Owner]], in_force: list[plugins.Plugin]
    ) -> tuple[list[_Place], list[_Place]]:
        """Where agents are, and where skills may be, from the lowest precedence to the highest."""
        agents, skills = [], []
        if not self._settings.no_bundled_agents:
            agents.append(_Place(os.path.join(os.path.dirname(__file__), "bundled"), "bundled"))
        for plugin in in_force:
            agents += [_Place(path, f"plugin {plugin.name}", plugin.owner) for path in plugin.agents]
            skills += [_Place(path, f"plugin {plugin.name}", plugin.owner) for path in plugin.skills]
        for (base, owner), kind in itertools.product(owners, (".claude", ".agents")):
            source = "user" if owner.is_user else "project"
            if os.path.lexists(path := os.path.join(base, kind, "agents")):
                agents.append(_Place(path, source, owner))
            skills.append(_Place(os.path.join(base, kind, "skills"), source, owner))
        for path in self._agents_dirs:
            agents.append(_Place(path, "agents-dir"))
            if os.path.basename(path) == "agents":
                skills.append(_Place(os.path.join(os.path.dirname(path), "skills"), "agents-dir"))
        return agents, [place for place in skills if os.path.lexists(place.path)]

    def _commands(
        self, owners: list[tuple[Path, Owner]], in_force: list[plugins.Plugin], cwd: Path
    ) -> tuple[CommandFile, ...]:
        places = [(path, plugin.owner) for plugin in in_force for path in plugin.commands]
        for (base, owner), kind in itertools.product(owners, (".claude", ".agents")):
            if os.path.lexists(path := f"{base}/{kind}/commands"):
                places.append((path, owner))
        winners = {}
        for path, owner in places:
            confined_to = (git_root(cwd) or cwd) if owner.is_project else None
            for command in commands_in(self._files, path, owner, confined_to):
                name = f"{owner.plugin}:{command.name}" if owner.plugin else command.name
                winners[name.casefold()] = replace(command, name=name)
        return tuple(winners[name] for name in sorted(winners))

    def _agents(self, place: _Place) -> Iterator[FoundAgent]:
        for path in self._agent_files(place.path):
            if definition := self._files.load(path, self._parse_agent):
                for caveat in definition.caveats:
                    self._files.report(path, f"loaded, but {caveat}")
                self._files.note_unused(path, definition.unused)
                agent = definition.agent
                for option in (each for each in place.owner.options if not each.is_secret):
                    agent = replace(
                        agent,
                        instructions=agent.instructions.replace(f"${{{option.variable}}}", option.value),
                    )
                aliases = (f"{place.plugin}:{definition.agent.name}",) if place.plugin else ()
                hooks = (
                    TeamFile(path, place.owner, definition.hooks, is_agent=True) if definition.hooks else None
                )
                yield FoundAgent(agent, encodable(path), place.source, (), aliases, hooks)

    def _agent_files(self, place: str) -> Iterator[str]:
        if is_markdown(place) and not os.path.isdir(place):
            yield place
            return
        for entry in self._files.entries(place):
            if is_markdown(entry.name):
                yield entry.path
            elif _holds_markdown(entry.path):
                self._files.skip(entry.path, "subfolders are not searched; name it with --agents-dir")

    def _skills(self, places: Iterable[_Place]) -> tuple[Skill, ...]:
        winners: dict[str, tuple[Skill, str]] = {}
        for place in places:
            for skill in filter(
                None, (self._skill(each, place.owner) for each in self._skill_folders(place.path))
            ):
                loser, plugin = winners.get(skill.name, (None, ""))
                if loser and place.plugin and plugin != place.plugin:
                    name = f"{plugin}:{skill.name}"
                    winners[name] = replace(loser, name=name), plugin
                winners[skill.name] = skill, place.plugin
        return tuple(winners[name][0] for name in sorted(winners))

    def _skill_folders(self, place: str) -> Iterator[str]:
        """A folder with no ``SKILL.md`` that holds folders is a category."""
        if _is_skill(place):
            return iter([place])
        found = self._files.walk(place, lambda folder: not _is_skill(folder) and _holds_folders(folder))
        return (entry.path for entry in found if not os.path.isfile(entry.path))

    def _skill(self, place: str, owner: Owner) -> Skill | None:
        path = os.path.join(place, "SKILL.md")
        if not (skill := self._files.load(path, parse_skill)):
            return None
        folder = os.path.realpath(place)  # Resolved now: a link could be turned after the scan.
        opened = (folder, os.path.realpath(owner.folder)) if owner.plugin else (folder,)
        if self._home and any(map(Path(os.path.realpath(self._home)).is_relative_to, opened)):
            self._files.skip(path, "activating it would make the whole home folder readable")
            return None
        if guards := [key for key in skill.unused if key.casefold() == "hooks"]:
            self._files.report(path, "loaded, but Anvil does not run its hooks")
        self._files.note_unused(path, [key for key in skill.unused if key not in guards])
        return replace(skill, folder=encodable(folder), owner=owner)


def _rank(found: Iterable[FoundAgent]) -> tuple[tuple[FoundAgent, ...], tuple[FoundAgent, ...]]:
    """The agents in force, where the later of two wins, and the plugin agents that the user overrides."""
    winners: dict[str, FoundAgent] = {}
    overridden = []
    for new in found:
        if old := winners.get(new.agent.name):
            new = replace(new, overrides=(*old.overrides, *filter(None, [old.path])))
            if old.aliases and not new.aliases:
                overridden.append(old)
            elif old.aliases and old.aliases != new.aliases:  # Two plugins share a name.
                name = old.aliases[0][:MAX_NAME_LENGTH]
                winners[name] = replace(old, agent=replace(old.agent, name=name))
        winners[new.agent.name] = new
    return tuple(winners[name] for name in sorted(winners)), tuple(overridden)


def _distinct(places: list[_Place]) -> list[_Place]:
    """A folder that is reached twice, as through a link, counts where it comes last."""
    last = {(os.path.realpath(place.path), place.plugin): index for index, place in enumerate(places)}
    return [places[index] for index in sorted(last.values())]


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _is_skill(folder: str) -> bool:
    return os.path.lexists(f"{folder}/SKILL.md")


def _holds_folders(folder: str) -> bool:
    return any(name[0] != "." for name in next(os.walk(folder), ("", [], []))[1])


def _holds_markdown(folder: str) -> bool:
    nearest = itertools.islice(os.walk(folder), 20)  # A link may lead to a huge tree.
    return any(is_markdown(name) for _, _, names in nearest for name in names)


def settings_files(files: Files, base: Path, owner: Owner) -> Iterator[TeamFile]:
    """Those of the home folder, or of one folder of a project."""
    for name in ("settings.json", "settings.local.json"):
        yield from _load(files, f"{base}/.claude/{name}", owner, "parse_settings")
    if owner.is_project:
        yield from _load(files, f"{base}/.mcp.json", owner, "parse_servers")


def _managed_files(files: Files) -> Iterator[TeamFile]:
    """No option switches these off."""
    more = (
        files.entries(f"{MANAGED}/managed-settings.d")
        if os.path.isdir(f"{MANAGED}/managed-settings.d")
        else []
    )
    for path in (
        f"{MANAGED}/managed-settings.json",
        *(each.path for each in more if each.name.endswith(".json")),
    ):
        yield from _load(files, path, Owner(MANAGED, is_user=True), "parse_settings")


def plugin_files(files: Files, plugin: Plugin) -> Iterator[TeamFile]:
    owner = plugin.owner
    yield from _load(files, f"{plugin.folder}/.claude-plugin/plugin.json", owner, "parse_manifest")
    for path in plugin.hooks:
        yield from _load(files, path, owner, "parse_hooks")
    for path in plugin.servers:
        yield from _load(files, path, owner, "parse_servers")
    if os.path.isdir(folder := f"{plugin.folder}/bin") and os.pathsep not in folder:
        yield TeamFile(folder, owner, Contents(programs=tuple(each.name for each in files.entries(folder))))


def _load(files: Files, path: str, owner: Owner, parser: str) -> Iterator[TeamFile]:
    if not os.path.lexists(path):
        return
    if contents := files.load(path, getattr(team_file, parser)):
        for caveat in contents.caveats:
            files.report(path, f"loaded, but {caveat}")
        yield TeamFile(path, owner, contents)
    elif parser == "parse_settings":
        yield TeamFile(path, owner, Contents(fault=files.diagnostics[-1].message.removeprefix("skipped: ")))
    elif parser == "parse_hooks":
        guard = Hook("PreToolUse", os.path.basename(path), fault="its file cannot be read")
        yield TeamFile(path, owner, Contents(hooks=(guard,)))


def check_tools(catalog: Catalog, available: Sequence[KnownTool]) -> list[Diagnostic]:
    """One diagnostic at most for each agent. Bundled agents name optional servers, so they get none."""

    @functools.cache
    def is_unknown(entry: str) -> bool:
        return bool(tool_names.unknown(available, [entry]))

    diagnostics = []
    for found in catalog.agents:
        allowed = found.agent.tools or ()
        denied = [tool_names.unscoped(entry) for entry in found.agent.disallowed_tools if "*" not in entry]
        scoped = [entry for entry in allowed if "(" in entry]
        unknown = [entry for entry in (*allowed, *denied) if "(" not in entry and is_unknown(entry)]
        problems = [f"no tool is named {_quoted(unknown)}"] if unknown else []
        if scoped:
            problems.append(f"a scoped entry grants nothing: {_quoted(scoped)}")
        if problems and found.source != "bundled":
            path = found.path or f"agent {found.agent.name}"
            diagnostics.append(Diagnostic(path, f"loaded, but {'; '.join(problems)}"))
    return diagnostics


def check_models(catalog: Catalog, aliases: Collection[str]) -> list[Diagnostic]:
    """One diagnostic for each name of a model that is not mapped, however many agents give it."""
    known = {"", "inherit", *map(str.casefold, aliases)}
    asking: dict[str, list[FoundAgent]] = {}
    for found in catalog.agents:
        if (model := found.agent.model or "").casefold() not in known:
            asking.setdefault(model, []).append(found)
    diagnostics = []
    for model, (first, *others) in asking.items():
        names = ", ".join(found.agent.name for found in others[:10]) + (", …" if others[10:] else "")
        message = f"loaded, but its model {model!r:.60} is not in model_aliases, so it uses the session's"
        message += f". So do {len(others)} more: {names}" if others else ""
        diagnostics.append(Diagnostic(first.path or f"agent {first.agent.name}", message))
    return diagnostics


def _quoted(entries: list[str]) -> str:
    return ", ".join(map(repr, entries))
