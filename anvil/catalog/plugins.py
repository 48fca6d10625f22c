"""Which plugins are in force, in Claude Code's layout, and where each keeps its parts."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from anvil.catalog.files import Diagnostic, Files, parse_object
from anvil.catalog.team_file import Kind, Option, Owner, Place, TeamFile, as_list, as_mapping, option_variable
from anvil.core.values import Value

_KNOWN_KEYS = """
    name agents skills commands hooks mcpServers userConfig defaultEnabled
    $schema displayName version description author homepage repository license keywords
"""
# For each kind of part: the manifest's key that names more places, and its usual place.
_PARTS: dict[Kind, tuple[str, str]] = {
    "agents": ("agents", "agents"),
    "skills": ("skills", "skills"),
    "commands": ("commands", "commands"),
    "hooks": ("hooks", "hooks/hooks.json"),
    "servers": ("mcpServers", ".mcp.json"),
}
_UNUSED_PARTS = (".lsp.json", "settings.json", "output-styles", "monitors", "themes", "workflows")


class _Manifest(Value, frozen=True):
    """The keys of a manifest whose wrong type costs the whole plugin."""

    name: str = ""
    agents: str | list[str] | None = None


class _Install(Value, frozen=True, rename="camel"):
    install_path: str
    scope: str = "user"
    project_path: str | None = None


class _Registry(Value, frozen=True):
    plugins: dict[str, Any]  # Checked one by one, so that a bad record costs only its own plugin.


class Plugins:
    """Finds the places of plugins, which the ``settings`` files switch on and off and give options."""

    def __init__(self, files: Files, settings: Sequence[TeamFile]) -> None:
        self._files = files
        self._enabled = {name: on for file in settings for name, on in file.contents.enabled_plugins.items()}
        self._configs: dict[str, object] = {}
        for file in settings:  # A project must not choose the values that a trusted plugin runs with.
            if file.owner.is_user:
                self._configs |= file.contents.plugin_configs
            elif file.contents.plugin_configs:
                files.warn(file.path, unused=["pluginConfigs, which only your own settings can give"])

    def installed(self, home: Path, cwd: Path) -> Iterator[Place]:
        """Yield the places of the user's plugins that apply in ``cwd``."""
        path = str(home / ".claude/plugins/installed_plugins.json")
        registry = self._files.load(path, _parse_registry) if os.path.lexists(path) else None
        for key, records in sorted((registry or {}).items()):
            if self._enabled.get(key) in (False, "false"):
                continue
            try:
                install = _nearest(records if isinstance(records, list) else [records], cwd)
            except ValueError as error:
                self._files.skip(path, f"the plugin {key!r}: {error}")
                continue
            if install:
                yield from self.in_folder(str(home / install.install_path.removeprefix("~/")), key)

    def in_folder(self, folder: str, key: str | None = None) -> list[Place]:
        """List a plugin's places, unless it is broken or off by default. An installed one has a ``key``."""
        files, folder = self._files, os.path.normpath(folder)
        if not os.path.isdir(folder):
            files.skip(folder, "there is no such plugin folder")
            return []
        path = os.path.join(folder, ".claude-plugin", "plugin.json")
        manifest = files.load(path, _parse_manifest) if os.path.lexists(path) else {}
        if manifest is None:
            return []
        is_chosen = key is None or key in self._enabled
        if not is_chosen and manifest.get("defaultEnabled") in (False, "false"):
            why = "skipped: its defaultEnabled is false, and enabledPlugins does not switch it on"
            files.unused.append(Diagnostic(folder, why))
            return []
        files.warn(path, unused=[each for each in manifest if each not in _KNOWN_KEYS.split()])
        files.warn(folder, unused=[part for part in _UNUSED_PARTS if os.path.lexists(f"{folder}/{part}")])
        default_name = (key.rpartition("@")[0] or key) if key else os.path.basename(folder)
        name = "".join(filter(str.isprintable, manifest.get("name") or default_name))
        parts = dict.fromkeys(self._parts(folder, path, manifest))
        config = as_mapping(self._configs.get(key or f"{name}@inline") or self._configs.get(name))
        declared, given = as_mapping(manifest.get("userConfig")), as_mapping(config.get("options"))
        owner = Owner(folder, plugin=name, options=tuple(self._options(path, declared, given)))
        return [Place(kind, place, owner, f"plugin {name}") for kind, place in parts]

    def _parts(self, folder: str, path: str, manifest: Mapping[str, Any]) -> Iterator[tuple[Kind, str]]:
        """Yield the kind and the path of each part. Only ``agents`` in a manifest replaces a usual place."""
        yield "manifest", path
        for kind, (key, usual) in _PARTS.items():
            named = manifest.get(key)
            if (kind != "agents" or named is None) and os.path.lexists(place := os.path.join(folder, usual)):
                yield kind, place
            for entry in as_list(named) if isinstance(named, str | list) else ():
                place = os.path.normpath(os.path.join(folder, str(entry)))
                if "\0" not in place and Path(place).is_relative_to(folder):
                    yield kind, place
                else:
                    self._files.skip(path, f"the {kind} path {entry!r} is outside the plugin")
        yield "programs", f"{folder}/bin"

    def _options(self, path: str, declared: Mapping[str, Any], given: Mapping[str, Any]) -> Iterator[Option]:
        for key in declared:
            about = as_mapping(declared[key])
            value = about.get("default") if given.get(key) is None else given[key]
            if value is None and about.get("required"):
                self._files.warn(path, f"its option {key!r} has no value. Set it in pluginConfigs")
            texts = (v if isinstance(v, str) else msgspec.json.encode(v).decode() for v in as_list(value))
            yield Option(option_variable(key), ",".join(texts), bool(about.get("sensitive")))


def _nearest(records: list[object], cwd: Path) -> _Install | None:
    """Choose a plugin's install for this project if there is one, else one for every project."""
    installs = msgspec.convert(records, list[_Install])
    for each in installs:
        if each.project_path and cwd.is_relative_to(os.path.realpath(each.project_path)):
            return each
    return next((each for each in installs if each.scope not in ("project", "local")), None)


def _parse_manifest(path: str, text: str) -> dict[str, Any]:
    manifest = parse_object(text)
    msgspec.convert(manifest, _Manifest)  # Only to check it.
    return manifest


def _parse_registry(path: str, text: str) -> dict[str, Any]:
    return msgspec.convert(parse_object(text), _Registry).plugins
