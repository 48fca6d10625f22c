"""Bifrost, the code-intelligence server that the ``bifrost`` extra installs."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from anvil.config.app_dirs import AppDirs
from anvil.config.settings import McpServer
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import DeniedError, ToolError
from anvil.core.model import ToolSpec
from anvil.core.tool import Arguments
from anvil.locks import acquired
from anvil.mcp.context import Caller, ServerContext
from anvil.mcp.listing import Listing
from anvil.mcp.server import Server
from anvil.mcp.tool import can_stand_bare, digested, qualified, strings_in
from anvil.processes.runner import ProcessRunner
from anvil.workspace.git import Git, as_variables, walk
from anvil.workspace.workspace import Workspace

_AT = "at each path, line and column (from 1)"
_BETWEEN = "between base and target, as in analyze_diff"

# From the core set of 0.14.1. A tool that a later release adds stays serial until it is listed here.
SAFE_TOOLS = {
    "analyze_diff": (
        "Files, symbols and calls that changed between two Git revisions. By default, from the merge base "
        "with the default branch to the working tree; a target alone is compared with its parent."
    ),
    "blast_radius": f"Test files that import what changed {_BETWEEN}.",
    "cyclomatic_complexity": f"Complexity, before and after, of functions changed {_BETWEEN}.",
    "get_active_workspace": "The indexed folder, and whether its index of usages is ready.",
    "get_declarations_by_location": f"The prototype or interface member for the reference {_AT}.",
    "get_definitions_by_location": f"The definition for the reference {_AT}.",
    "get_summaries": "Outline files, globs, classes or modules, or list a folder or package. Keep it narrow.",
    "get_symbol_sources": "The source of symbols, by their short or qualified names.",
    "get_type_by_location": f"The type of the expression {_AT}.",
    "list_function_sources": "The source of every function in these files, or in all.",
    "missing_tests": f"Functions changed {_BETWEEN}, that no test's calls reach.",
    "rename_symbol": "The edits that would rename the symbol at a line and column (from 1). It applies none.",
    "scan_usages_by_location": "References and callers of the declaration at each target, within paths.",
    "score_diff": f"Size, spread and untested symbols of the change {_BETWEEN}.",
    "search_symbols": "Find classes, functions and other declarations by name, with case-blind regexes.",
    "usage_graph": "The call graph from the declarations in paths, or in all files, to this depth.",
}
_SERIAL_TOOLS = {"refresh": "Rebuild the code index. Queries already see changed files."}
_KEPT_KEYS = ("type", "enum", "required")
_UNLISTED_LENGTH = 200
NAME = "bifrost"

WITHHELD = "activate_workspace"  # It would point the server, for every session, at any directory.
WHOLE_AS_TEXT = ("get_summaries", "get_symbol_sources", "search_symbols")  # Their JSON says it all again.
WATCHER_SECS = 0.05
SHARED_WALK_SECS = 10
WATCHER_FILES = 10  # As many changes as it takes in within that time, with room to spare.


class _Walk:
    """One look at every file. It serves the lanes of one prompt for as long as that changes nothing."""

    def __init__(self, caller: Caller) -> None:
        self.began = time.monotonic()
        self._changes = caller.changes
        self._served = {caller.token}

    def serves(self, caller: Caller, arrived: float) -> bool:
        """Tell whether a query may use this walk. A lane's next may not, as other programs write too."""
        is_shared = caller.changes == self._changes and caller.token not in self._served
        self._served.add(caller.token)
        return arrived <= self.began or (is_shared and arrived < self.began + SHARED_WALK_SECS)


class Bifrost(Server):
    """The server that Anvil starts. Its calls run unasked, so it is held to a built-in tool's rules."""

    def __init__(self, executable: Path, context: ServerContext, dirs: AppDirs) -> None:
        self.cwd = context.roots[0]
        config = McpServer(command=str(executable), args=("--root", str(self.cwd), "--mcp", "core"))
        super().__init__(NAME, config, replace(context, roots=(self.cwd,), elicitation_modes=()))
        self.safe_tools = SAFE_TOOLS
        self._dirs = dirs
        self._workspace = Workspace(self.cwd, environ=context.environ)
        self._refreshing = threading.Lock()

    def start(self) -> None:
        self._files: dict[str, int] | None = None  # The watcher misses all during the first indexing.
        self._walk: _Walk | None = None
        super().start()

    def name_of(self, tool: str, taken: Collection[str], has_namesake: bool) -> str:
        """Keep the bare name if it is free. A user's server called ``bifrost`` keeps the ``mcp__`` ones."""
        if can_stand_bare(tool, taken):
            return tool
        return digested(NAME, tool, salt="built in") if has_namesake else qualified(NAME, tool, taken)

    def call(self, tool: str, arguments: Arguments, caller: Caller) -> dict[str, Any]:
        self._refuse_forbidden_paths(arguments, caller)
        self.revive()
        self._catch_up(caller)
        result = super().call(tool, arguments, caller)
        self._refuse_forbidden_paths(result.get("structuredContent"), caller)
        return result | {"structuredContent": None} if tool in WHOLE_AS_TEXT else result

    def _take(self, listing: Listing) -> None:
        """Take a shortened list, without the instructions, which only say again what the tools are."""
        tools = tuple(shortened(spec) for spec in listing.tools if spec.name != WITHHELD)
        super()._take(Listing(tools, faults=listing.faults))

    def _catch_up(self, caller: Caller) -> None:
        """Make the index see earlier writes. A refresh indexes everything anew, so it is the last resort."""
        token, arrived = caller.token, time.monotonic()
        with acquired(self._refreshing, token):
            if self._walk and self._walk.serves(caller, arrived):
                return
            self._walk, this_walk = None, _Walk(caller)
            files = _change_times(self._workspace, token)
            if self._files is None or _watcher_may_miss(self._files, files):
                super().call("refresh", {}, caller)
            elif files != self._files:
                token.wait(WATCHER_SECS)
                token.raise_if_cancelled()
            self._files, self._walk = files, this_walk

    def _environment(self, token: CancelToken) -> Mapping[str, str]:
        import hashlib

        inherited = super()._environment(token)
        cache = self._dirs.cache / NAME / hashlib.sha256(os.fsencode(self.cwd)).hexdigest()[:16]
        return {
            **inherited,
            **_tame_git(self.cwd, inherited, token),
            "BIFROST_CACHE_DIR": str(cache),  # Left alone, it keeps its index in the workspace
            "BIFROST_OPEN_PACKS_OFFLINE": "1",  # and downloads packs.
        }

    def _refuse_forbidden_paths(self, value: Any, caller: Caller) -> None:
        """Refuse arguments, or a result, that name a path which the session may not read.

        Bifrost refuses ``..`` but follows symlinks. Each result names the files that it was read from.
        """
        own = [place.resolve() for place in (self._dirs.config, self._dirs.data)]
        private = [place for place in own if not self.cwd.is_relative_to(place)]
        private.append(self._dirs.config_file.resolve())
        for text in set(strings_in(value)):
            path = os.path.join(self.cwd, text)
            if os.path.exists(path) and Path(os.path.normpath(path)).is_relative_to(self.cwd):
                real = Path(path).resolve()
                if rule := caller.hidden.match_any((os.path.normpath(path), str(real))):
                    raise DeniedError(
                        f"The answer is withheld: the rule {rule} covers {text!r}. "
                        "Narrow the query so that it leaves this path out."
                    )
                if not real.is_relative_to(self.cwd) or any(map(real.is_relative_to, private)):
                    raise ToolError(
                        f"The answer is withheld: {text!r} leads outside the workspace or to Anvil's own "
                        "files. Narrow the query so that it leaves this path out."
                    )


def _change_times(workspace: Workspace, token: CancelToken) -> dict[str, int]:
    times = {}
    for name in walk(workspace, workspace.cwd, token):
        with contextlib.suppress(OSError):
            times[name] = os.lstat(f"{workspace.cwd}/{name}").st_ctime_ns
    return times


def _watcher_may_miss(before: dict[str, int], now: dict[str, int]) -> bool:
    """Bifrost's watcher falls behind many changes, and never sees what comes or goes with a whole folder."""
    changed = {name for name, _ in before.items() ^ now.items()}
    old, new = ({os.path.dirname(name) for name in files} for files in (before, now))
    return len(changed) > WATCHER_FILES or old != new


def _tame_git(root: Path, environ: Mapping[str, str], token: CancelToken) -> dict[str, str]:
    """Bifrost runs ``git status``, which runs what a repository names. So it gets our own Git's settings."""
    config = {**Git(root, ProcessRunner(environ), token).config, "diff.ignoreSubmodules": "dirty"}
    return {"GIT_OPTIONAL_LOCKS": "0", "GIT_ALLOW_PROTOCOL": "", **as_variables(config)}


def shortened(spec: ToolSpec) -> ToolSpec:
    """Shorten a tool but keep every argument. Bifrost checks their limits, and names one that is broken."""
    description = (SAFE_TOOLS | _SERIAL_TOOLS).get(spec.name) or spec.description[:_UNLISTED_LENGTH]
    return ToolSpec(spec.name, description, _bare(spec.parameters))


def _bare(schema: dict[str, Any]) -> dict[str, Any]:
    if "type" not in schema or "$defs" in schema:
        return schema
    bare = {key: schema[key] for key in _KEPT_KEYS if schema.get(key)}
    if "items" in schema:
        bare["items"] = _bare(schema["items"])
    if "properties" in schema:
        bare["properties"] = {name: _bare(inner) for name, inner in schema["properties"].items()}
    return bare
