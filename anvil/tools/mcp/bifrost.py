"""Bifrost, the code-intelligence server that the ``bifrost`` extra installs."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection
from pathlib import Path

from anvil.places import Places
from anvil.settings import McpServer
from anvil.tools.mcp import names
from anvil.tools.mcp.server import Server
from anvil.tools.mcp.tool import McpTool

NAME = "bifrost"

# From the core set of 0.14.1. A tool that a later release adds stays serial until it is listed here.
SAFE_TOOLS = (
    "analyze_diff",
    "blast_radius",
    "cyclomatic_complexity",
    "get_active_workspace",
    "get_declarations_by_location",
    "get_definitions_by_location",
    "get_summaries",
    "get_symbol_sources",
    "get_type_by_location",
    "list_function_sources",
    "missing_tests",
    "rename_symbol",  # It returns the edits and applies none.
    "scan_usages_by_location",
    "score_diff",
    "search_symbols",
    "usage_graph",
)
WITHHELD = "activate_workspace"  # It would point the server, for every session, at any directory.


def find_executable() -> Path | None:
    """Read the distribution's own record. Importing ``importlib.metadata`` would slow every start."""
    for folder in filter(Path.is_absolute, map(Path, sys.path)):
        for record in folder.glob("brokk_bifrost-*.dist-info/RECORD"):
            for line in record.read_text("utf-8").splitlines():
                if (path := Path(line.rsplit(",", 2)[0])).name == NAME:
                    return (folder / path).resolve()
    return None


def configuration(executable: Path, root: Path, places: Places) -> McpServer:
    import hashlib

    cache = places.cache / NAME / hashlib.sha256(os.fsencode(root)).hexdigest()[:16]
    return McpServer(
        command=str(executable),
        args=("--root", str(root), "--mcp", "core"),
        # Left alone, it keeps its index in the workspace and downloads packs.
        env={"BIFROST_CACHE_DIR": str(cache), "BIFROST_OPEN_PACKS_OFFLINE": "1"},
        safe_tools=SAFE_TOOLS,
    )


def tools(server: Server, taken: Collection[str], has_namesake: bool) -> list[McpTool]:
    """A namesake is a server of the user's that is also called ``bifrost``. It keeps the ``mcp__`` names."""

    def name(bare: str) -> str:
        if names.can_stand_bare(bare, taken):
            return bare
        return (
            names.digested(NAME, bare, salt="built in")
            if has_namesake
            else names.qualified(NAME, bare, taken)
        )

    return [
        McpTool(name(listed.name), listed, server) for listed in server.listing if listed.name != WITHHELD
    ]
