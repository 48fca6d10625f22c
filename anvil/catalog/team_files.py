"""Where Claude Code's settings, hooks and servers are looked for."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from anvil.catalog.files import Files
from anvil.catalog.plugins import Plugin
from anvil.catalog.team_file import Contents, Hook, Owner, TeamFile


def settings_files(files: Files, base: Path, owner: Owner) -> Iterator[TeamFile]:
    """Those of the home folder, or of one folder of a project."""
    for name in ("settings.json", "settings.local.json"):
        yield from _load(files, f"{base}/.claude/{name}", owner, "parse_settings")
    if owner.is_project:
        yield from _load(files, f"{base}/.mcp.json", owner, "parse_servers")


def plugin_files(files: Files, plugin: Plugin) -> Iterator[TeamFile]:
    owner = plugin.owner
    yield from _load(files, f"{plugin.folder}/.claude-plugin/plugin.json", owner, "parse_manifest")
    for path in plugin.hooks:
        yield from _load(files, path, owner, "parse_hooks")
    for path in plugin.servers:
        yield from _load(files, path, owner, "parse_servers")


def _load(files: Files, path: str, owner: Owner, parser: str) -> Iterator[TeamFile]:
    if not os.path.lexists(path):
        return
    from anvil.catalog import team_file_parsing

    if contents := files.load(path, getattr(team_file_parsing, parser)):
        for caveat in contents.caveats:
            files.report(path, f"loaded, but {caveat}")
        yield TeamFile(path, owner, contents)
    elif parser == "parse_settings":
        yield TeamFile(path, owner, Contents(fault=files.diagnostics[-1].message.removeprefix("skipped: ")))
    elif parser == "parse_hooks":
        guard = Hook("PreToolUse", os.path.basename(path), fault="its file cannot be read")
        yield TeamFile(path, owner, Contents(hooks=(guard,)))
