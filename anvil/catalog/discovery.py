"""Where agents, skills, commands and settings are looked for, and which of them win."""

from __future__ import annotations

import functools
import itertools
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from anvil.catalog import tool_names
from anvil.catalog.agent import MAX_NAME_LENGTH, Agent
from anvil.catalog.definitions import (
    CommandFile,
    FoundAgent,
    Skill,
    agents_in,
    commands_in,
    parse_agent,
    skills_in,
)
from anvil.catalog.files import Diagnostic, Files
from anvil.catalog.instructions import InstructionReader
from anvil.catalog.plugins import Plugins
from anvil.catalog.team_file import Kind, Owner, Place, TeamFile, load_team_files
from anvil.catalog.tool_names import KnownTool
from anvil.config.app_dirs import git_root
from anvil.config.settings import Settings
from anvil.core.errors import UsageError
from anvil.core.values import Value

T = TypeVar("T")
_Owners = list[tuple[Path, Owner]]  # Each folder that may hold a ``.claude``, and whose it is.
_DEFINITIONS: tuple[Kind, ...] = ("agents", "skills", "commands")

# Where an organisation keeps the settings that hold for every user of a machine.
MANAGED = "/Library/Application Support/ClaudeCode" if sys.platform == "darwin" else "/etc/claude-code"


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
        self._agents_dirs = [os.path.abspath(os.path.expanduser(path)) for path in settings.agents_dir]
        self._plugin_dirs = [os.path.abspath(os.path.expanduser(path)) for path in settings.plugin_dir]
        self._parse_agent = functools.partial(parse_agent, lane_controls=settings.lane_controls)
        self._files = Files()
        self._lock = threading.Lock()

    def scan(self, cwd: Path) -> Catalog:
        """Read what is in force now. A bad file becomes a diagnostic, never an exception."""
        cwd, files = Path(os.path.realpath(cwd)), self._files
        with self._lock:
            owners = self._owners(cwd)
            of_plugins, team_files = self._begin_scan(owners, cwd)
            places = list(self._places(owners, of_plugins))
            found = (agents_in(files, place, self._parse_agent) for place in _distinct(places, "agents"))
            agents, overridden = _rank_agents(itertools.chain(*found, self._given))
            team_files += tuple(each.hooks for each in (*agents, *overridden) if each.hooks)
            offered = (skills_in(files, place, self._home) for place in _distinct(places, "skills"))
            skills = _rank_skills(itertools.chain(*offered))
            written = (commands_in(files, place, cwd) for place in places if place.kind == "commands")
            commands = _by_name({each.name.casefold(): each for each in itertools.chain(*written)})
            diagnostics, unused = tuple(files.diagnostics), tuple(files.unused)
            return Catalog(agents, skills, diagnostics, overridden, commands, team_files, unused)

    def team_files(self, cwd: Path) -> tuple[TeamFile, ...]:
        """Read only the JSON files of a scan."""
        with self._lock:
            return self._begin_scan(self._owners(cwd), cwd)[1]

    def read_instructions(
        self, read: Callable[[InstructionReader], T], cwd: Path, refusal: Callable[[str], str | None]
    ) -> tuple[T, list[Diagnostic]]:
        """Read instructions with ``read``. A scan cannot do that, since rules decide what they may import."""
        with self._lock:
            self._files.diagnostics = []
            reader = InstructionReader(self._files, git_root(cwd) or cwd, self._home, refusal)
            return read(reader), self._files.diagnostics

    def project_folders(self, cwd: Path) -> list[Path]:
        """List the folders from the Git root down to ``cwd``."""
        if self._settings.no_project_files:
            return []
        root = git_root(cwd) or cwd
        return [folder for folder in (*reversed(cwd.parents), cwd) if folder.is_relative_to(root)]

    def _owners(self, cwd: Path) -> _Owners:
        home = self._home
        real_home = home and Path(os.path.realpath(home))
        owners = [(home, Owner(f"{home}/.claude", is_user=True))] if home else []
        return owners + [(each, Owner(str(each))) for each in self.project_folders(cwd) if each != real_home]

    def _begin_scan(self, owners: _Owners, cwd: Path) -> tuple[list[Place], tuple[TeamFile, ...]]:
        """Return the places of the plugins in force, and the JSON files of those and of the owners."""
        self._files.begin_scan()
        settings = list(load_team_files(self._files, self._settings_places(owners)))
        plugins = Plugins(self._files, settings)
        places = list(plugins.installed(self._home, cwd)) if self._home else []
        places += (place for folder in self._plugin_dirs for place in plugins.in_folder(folder))
        return places, (*load_team_files(self._files, places), *settings)

    def _settings_places(self, owners: _Owners) -> Iterator[Place]:
        for base, owner in owners:
            yield Place("settings", f"{base}/.claude/settings.json", owner)
            yield Place("settings", f"{base}/.claude/settings.local.json", owner)
            if owner.is_project:
                yield Place("servers", f"{base}/.mcp.json", owner)
        managed = Owner(MANAGED, is_user=True)  # No option switches its files off.
        more = self._files.entries(path) if os.path.isdir(path := f"{MANAGED}/managed-settings.d") else []
        yield Place("settings", f"{MANAGED}/managed-settings.json", managed)
        yield from (Place("settings", each.path, managed) for each in more if each.name.endswith(".json"))

    def _places(self, owners: _Owners, of_plugins: list[Place]) -> Iterator[Place]:
        """Yield where agents, skills and commands are, from the lowest precedence to the highest."""
        if not self._settings.no_bundled_agents:
            yield Place("agents", os.path.join(os.path.dirname(__file__), "bundled"), source="bundled")
        yield from (place for place in of_plugins if place.kind != "skills" or os.path.lexists(place.path))
        for base, owner in owners:
            for folder, kind in itertools.product((".claude", ".agents"), _DEFINITIONS):
                if os.path.lexists(path := os.path.join(base, folder, kind)):
                    yield Place(kind, path, owner, "user" if owner.is_user else "project")
        for path in self._agents_dirs:
            yield Place("agents", path, source="agents-dir")
            beside = os.path.join(os.path.dirname(path), "skills")
            if os.path.basename(path) == "agents" and os.path.lexists(beside):
                yield Place("skills", beside)


def _distinct(places: list[Place], kind: Kind) -> list[Place]:
    """Pick the places of a kind. One that is reached twice, as through a link, counts where it comes last."""
    places = [place for place in places if place.kind == kind]
    last = {(os.path.realpath(place.path), place.owner.plugin): index for index, place in enumerate(places)}
    return [places[index] for index in sorted(last.values())]


def _rank_agents(found: Iterable[FoundAgent]) -> tuple[tuple[FoundAgent, ...], tuple[FoundAgent, ...]]:
    """Let the later of two agents win. Return the winners, and the plugin agents that the user overrides."""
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
    return _by_name(winners), tuple(overridden)


def _rank_skills(found: Iterable[Skill]) -> tuple[Skill, ...]:
    """Let the later of two skills win. A plugin's that loses to another's stays, as ``plugin:name``."""
    winners: dict[str, Skill] = {}
    for new in found:
        if (old := winners.get(new.name)) and new.owner.plugin not in ("", old.owner.plugin):
            name = f"{old.owner.plugin}:{new.name}"
            winners[name] = replace(old, name=name)
        winners[new.name] = new
    return _by_name(winners)


def _by_name(winners: Mapping[str, T]) -> tuple[T, ...]:
    return tuple(winners[name] for name in sorted(winners))


def check_tools(catalog: Catalog, available: Sequence[KnownTool]) -> list[Diagnostic]:
    """Report the entries of agents' tool lists that do nothing. A scan cannot: MCP tools are known later."""

    @functools.cache
    def is_known(entry: str) -> bool:
        return bool(tool_names.expand(entry) or tool_names.select(available, [entry]))

    diagnostics = []
    for found in catalog.agents:
        allowed = found.agent.tools or ()
        denied = [tool_names.unscoped(entry) for entry in found.agent.disallowed_tools if "*" not in entry]
        unknown = [repr(entry) for entry in (*allowed, *denied) if "(" not in entry and not is_known(entry)]
        problems = [f"no tool is named {', '.join(unknown)}"] if unknown else []
        if scoped := [repr(entry) for entry in allowed if "(" in entry]:
            problems.append(f"a scoped entry grants nothing: {', '.join(scoped)}")
        if problems and found.source != "bundled":  # Those name optional servers.
            path = found.path or f"agent {found.agent.name}"
            diagnostics.append(Diagnostic(path, f"loaded, but {'; '.join(problems)}"))
    return diagnostics


def check_models(catalog: Catalog, aliases: Collection[str]) -> list[Diagnostic]:
    """Report each name of a model that is not mapped, once, however many agents give it."""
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
