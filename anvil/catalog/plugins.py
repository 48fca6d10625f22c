"""Which plugins are in force, in Claude Code's layout, and where each keeps its parts."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from anvil.catalog.files import Diagnostic, Files, encodable, parse_object
from anvil.catalog.team_file import Option, Owner, option_variable
from anvil.core.values import Value

_USED_KEYS = ("name", "agents", "skills", "commands", "hooks", "mcpServers", "userConfig", "defaultEnabled")
_METADATA = (
    "$schema",
    "displayName",
    "version",
    "description",
    "author",
    "homepage",
    "repository",
    "license",
    "keywords",
)
_UNUSED_PARTS = (".lsp.json", "settings.json", "output-styles", "monitors", "themes", "workflows")


class Plugin(Value, frozen=True):
    """A plugin's name and root, and the files and folders of each kind that it has."""

    name: str
    folder: str
    agents: tuple[str, ...]
    skills: tuple[str, ...]
    commands: tuple[str, ...]
    hooks: tuple[str, ...]
    servers: tuple[str, ...]
    options: tuple[Option, ...]

    @property
    def owner(self) -> Owner:
        return Owner(self.folder, plugin=self.name, options=self.options)


class _Manifest(Value, frozen=True):
    name: str = ""
    agents: str | list[str] | None = None
    skills: Any = None
    commands: Any = None
    hooks: Any = None
    servers: Any = msgspec.field(default=None, name="mcpServers")
    user_config: Any = msgspec.field(default=None, name="userConfig")
    default_enabled: Any = msgspec.field(default=True, name="defaultEnabled")
    unused: tuple[str, ...] = ()


class _Install(Value, frozen=True, rename="camel"):
    install_path: str
    scope: str = "user"
    project_path: str | None = None


class _Registry(Value, frozen=True):
    plugins: dict[str, Any]  # Checked one by one, so that a bad record costs only its own plugin.


def installed(
    files: Files, home: Path, enabled: Mapping[str, Any], configs: Mapping[str, Any], cwd: Path
) -> Iterator[Plugin]:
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
            yield from in_folder(files, str(folder), key, configs, is_chosen=key in enabled)


def in_folder(
    files: Files, folder: str, key: str | None, configs: Mapping[str, Any], *, is_chosen: bool = True
) -> Iterator[Plugin]:
    """The plugin in a folder, unless it is broken or off by default. An installed one has a ``key``.

    ``configs`` is the ``pluginConfigs`` of the user's settings.
    """
    folder = os.path.normpath(folder)
    if not os.path.isdir(folder):
        files.skip(folder, "there is no such plugin folder")
        return
    path = os.path.join(folder, ".claude-plugin", "plugin.json")
    manifest = files.load(path, _parse_manifest) if os.path.lexists(path) else _Manifest()
    if manifest is None:
        return
    if not is_chosen and manifest.default_enabled in (False, "false"):
        why = "skipped: its defaultEnabled is false, and enabledPlugins does not switch it on"
        files.unused.append(Diagnostic(encodable(folder), why))
        return
    files.note_unused(path, manifest.unused)
    files.note_unused(folder, [part for part in _UNUSED_PARTS if os.path.lexists(f"{folder}/{part}")])
    default_name = (key.rpartition("@")[0] or key) if key else os.path.basename(folder)
    name = "".join(filter(str.isprintable, manifest.name or default_name))
    config = configs.get(key or f"{name}@inline") or configs.get(name)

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
        name,
        folder,
        places("agents", "agents" if manifest.agents is None else None),
        places("skills", "skills"),
        places("commands", "commands"),
        places("hooks", "hooks/hooks.json"),
        places("servers", ".mcp.json"),
        tuple(
            _options(files, path, _mapping(manifest.user_config), _mapping(_mapping(config).get("options")))
        ),
    )


def _options(
    files: Files, path: str, declared: Mapping[str, Any], given: Mapping[str, Any]
) -> Iterator[Option]:
    for key, about in ((key, _mapping(about)) for key, about in declared.items()):
        value = about.get("default") if given.get(key) is None else given[key]
        if value is None and about.get("required"):
            files.report(path, f"loaded, but its option {key!r} has no value. Set it in pluginConfigs")
        items = value if isinstance(value, list) else [] if value is None else [value]
        text = ",".join(
            item if isinstance(item, str) else msgspec.json.encode(item).decode() for item in items
        )
        yield Option(option_variable(key), text, bool(about.get("sensitive")))


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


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
    keys = parse_object(text)
    unused = [key for key in keys if key not in (*_USED_KEYS, *_METADATA)]
    return msgspec.convert(keys | {"unused": unused}, _Manifest)


def _parse_registry(path: str, text: str) -> _Registry:
    return msgspec.convert(parse_object(text), _Registry)
