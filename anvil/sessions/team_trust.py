"""Gives and withdraws the user's trust in Claude Code's files, and applies it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from anvil.catalog.definitions import CommandFile
from anvil.catalog.team_file import TeamFile
from anvil.config.app_dirs import git_root
from anvil.config.settings import McpServer
from anvil.core.errors import UsageError
from anvil.sessions.runtime_services import RuntimeServices

if TYPE_CHECKING:
    from anvil.permissions.trust import Grant, TeamSetup, TrustStore


def team_setup(
    runtime: RuntimeServices, cwd: Path, files: Sequence[TeamFile], commands: Sequence[CommandFile] = ()
) -> TeamSetup | None:
    """None if there are no such files, so that they cost nothing."""
    if not (files or commands):
        return None
    from anvil.permissions.trust import TeamSetup

    runtime.providers.redact.learn(
        each.value for file in files for each in file.owner.options if each.is_secret
    )

    def trusts(path: str, digest: str) -> bool:
        return runtime.settings.trust or (runtime.user_files and _store(runtime).holds(path, digest))

    return TeamSetup(files, commands, str(git_root(cwd) or cwd), runtime.environ, trusts)


def trusted_servers(runtime: RuntimeServices, cwd: Path, files: Sequence[TeamFile]) -> dict[str, McpServer]:
    """Those of ``.mcp.json`` files. A server of the same name in the config wins."""
    setup = team_setup(runtime, cwd, files) if any(file.contents.servers for file in files) else None
    servers = setup.servers if setup else {}
    return {name: server for name, (server, _) in servers.items() if name not in runtime.settings.mcp_servers}


def with_trusted_programs(
    runtime: RuntimeServices, cwd: Path, files: Sequence[TeamFile], environ: Mapping[str, str]
) -> Mapping[str, str]:
    """Add the ``bin`` folders of plugins to ``PATH``. They go last, so that they replace no program."""
    setup = team_setup(runtime, cwd, files) if any(file.contents.programs for file in files) else None
    if not (setup and setup.program_folders):
        return environ
    return {**environ, "PATH": os.pathsep.join([environ.get("PATH") or os.defpath, *setup.program_folders])}


def list_grants(runtime: RuntimeServices, cwd: Path) -> list[Grant]:
    catalog = runtime.scan(cwd)
    setup = team_setup(runtime, cwd, catalog.team_files, catalog.commands)
    runtime.report(setup.problems if setup else ())
    return setup.grants if setup else []


def trust(runtime: RuntimeServices, grants: Iterable[Grant]) -> None:
    for grant in grants:
        _store(runtime).add(grant.path, grant.digest)


def forget_trust(runtime: RuntimeServices, cwd: Path) -> list[str]:
    """Also for a file of the project that is gone, since it could come back."""
    catalog, root = runtime.discovery.scan(cwd), git_root(cwd) or cwd
    files: list[TeamFile | CommandFile] = [*catalog.team_files, *catalog.commands]
    here = {file.path for file in files}
    folders = [folder for folder in (cwd, *cwd.parents) if folder.is_relative_to(root)]
    starts = tuple(f"{folder}/{name}" for folder in folders for name in (".claude/", ".agents/", ".mcp.json"))
    return _store(runtime).forget(lambda path: path in here or path.startswith(starts))


def _store(runtime: RuntimeServices) -> TrustStore:
    from anvil.permissions.trust import TrustStore

    if not runtime.user_files:
        raise UsageError(
            "Trust is kept among the user's files, which user_files=False ignores. Use trust=True."
        )
    return TrustStore(runtime.dirs.trust)
