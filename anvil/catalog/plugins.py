"""Which plugins are in force, in Claude Code's layout, and where each keeps its parts."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from anvil.catalog.files import Files, parse_object
from anvil.catalog.team_file import Owner
from anvil.core.values import Value


class Plugin(Value, frozen=True):
    """A plugin's name and root, and the files and folders of each kind that it has."""

    name: str
    folder: str
    agents: tuple[str, ...]
    skills: tuple[str, ...]
    commands: tuple[str, ...]
    hooks: tuple[str, ...]
    servers: tuple[str, ...]

    @property
    def owner(self) -> Owner:
        return Owner(self.folder, plugin=self.name)


class _Manifest(Value, frozen=True):
    name: str = ""
    agents: str | list[str] | None = None
    skills: Any = None
    commands: Any = None
    hooks: Any = None
    servers: Any = msgspec.field(default=None, name="mcpServers")


class _Install(Value, frozen=True, rename="camel"):
    install_path: str
    scope: str = "user"
    project_path: str | None = None


class _Registry(Value, frozen=True):
    plugins: dict[str, Any]  # Checked one by one, so that a bad record costs only its own plugin.


def installed(files: Files, home: Path, enabled: Mapping[str, Any], cwd: Path) -> Iterator[Plugin]:
    """The user's plugins that apply in ``cwd``, less those that ``enabled`` switches off."""
    path = home / ".claude/plugins/installed_plugins.json"
    registry = files.load(str(path), _parse_registry) if os.path.lexists(path) else None
    if not registry:
        return
    for key, records in sorted(registry.plugins.items()):
        if enabled.get(key) in (False, "false"):
            continue
        try:
            installs = msgspec.convert(records if isinstance(records, list) else [records], list[_Install])
            install = _nearest(installs, cwd)
        except ValueError as error:
            files.skip(str(path), f"the plugin {key!r}: {error}")
            continue
        if install:
            folder = home / install.install_path.removeprefix("~/")
            yield from in_folder(files, str(folder), key.rpartition("@")[0] or key)


def in_folder(files: Files, folder: str, default_name: str) -> Iterator[Plugin]:
    """The plugin in a folder, unless it is broken."""
    folder = os.path.normpath(folder)
    if not os.path.isdir(folder):
        files.skip(folder, "there is no such plugin folder")
        return
    path = os.path.join(folder, ".claude-plugin", "plugin.json")
    manifest = files.load(path, _parse_manifest) if os.path.lexists(path) else _Manifest()
    if manifest is None:
        return

    def places(key: str, usual: str | None) -> tuple[str, ...]:
        """The usual place if it is there, and those that the manifest names."""
        found = [place] if usual and os.path.lexists(place := os.path.join(folder, usual)) else []
        named = getattr(manifest, key)
        for entry in [named] if isinstance(named, str) else named if isinstance(named, list) else []:
            place = os.path.normpath(os.path.join(folder, str(entry)))
            if "\0" not in place and Path(place).is_relative_to(folder):
                found.append(place)
            else:
                files.skip(path, f"the {key} path {entry!r} is outside the plugin")
        return tuple(dict.fromkeys(found))

    yield Plugin(
        "".join(filter(str.isprintable, manifest.name or default_name)),
        folder,
        places("agents", "agents" if manifest.agents is None else None),
        places("skills", "skills"),
        places("commands", "commands"),
        places("hooks", "hooks/hooks.json"),
        places("servers", ".mcp.json"),
    )


def _nearest(installs: list[_Install], cwd: Path) -> _Install | None:
    """An install for this project if there is one, else one for every project."""
    everywhere = [each for each in installs if each.scope not in ("project", "local")]
    here = [
        each
        for each in installs
        if each.project_path and cwd.is_relative_to(os.path.realpath(each.project_path))
    ]
    return next(iter(here + everywhere), None)


def _parse_manifest(path: str, text: str) -> _Manifest:
    return msgspec.convert(parse_object(text), _Manifest)


def _parse_registry(path: str, text: str) -> _Registry:
    return msgspec.convert(parse_object(text), _Registry)
