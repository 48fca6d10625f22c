"""What the sessions of one runtime share. The costly parts start when first needed, and stop in reverse."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from actors.supervised import ThreadStage
from anvil.arguments import from_an_argument
from anvil.briefing.approvals import AllowList, Remembered
from anvil.briefing.toolbox import BUILT_IN
from anvil.catalog import toolnames
from anvil.catalog.agent import Agent, tool_list
from anvil.catalog.discovery import Catalog, Diagnostic, Discovery
from anvil.errors import ClosedError, UsageError
from anvil.places import Places
from anvil.providers.registry import Providers
from anvil.settings import Settings
from anvil.tools.host import adapt
from anvil.tools.mcp.hub import McpHub
from anvil.tools.web.tools import web_tools
from anvil.wiring.tracefile import TraceFile

if TYPE_CHECKING:
    from anvil.portal import Portal
    from anvil.store.store import Store
    from anvil.worktrees.pool import Worktrees

T = TypeVar("T")

logger = logging.getLogger("anvil")

CLOSE_SECONDS = 2


class OnDemand(Generic[T]):
    """Made by the first thread that calls it, and never after ``close``."""

    def __init__(self, make: Callable[[], T], close: Callable[[T], object]) -> None:
        self._make, self._close = make, close
        self._lock = threading.Lock()
        self._value: T | None = None
        self._closed = False

    def __call__(self) -> T:
        with self._lock:
            if self._value is None:
                if self._closed:
                    raise ClosedError("The runtime is closed.")
                self._value = self._make()
            return self._value

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if self._value is not None:
            self._close(self._value)


class Shared:
    def __init__(
        self,
        settings: Settings,
        environ: Mapping[str, str],
        places: Places,
        *,
        tools: Sequence[Callable[..., Any]],
        builtin_tools: Sequence[str] | None,
        agents: Sequence[Agent],
        user_files: bool,
        arguments: Collection[str],
    ) -> None:
        self.settings = settings
        self.places = places
        self.portal = OnDemand(_start_portal, lambda portal: portal.close(CLOSE_SECONDS))
        self.store = OnDemand(self._open_store, lambda store: store.close(CLOSE_SECONDS))
        self.worktrees = OnDemand(self._open_worktrees, lambda worktrees: worktrees.close())
        self.stage = ThreadStage(lambda seconds, callback: self.portal().later(seconds, callback))
        self.providers = Providers(settings, environ, places, self.portal)
        if "model" in arguments and settings.model is not None:
            self.qualify(settings.model)
        self.environ = self.providers.environ_without_keys()
        self.offered = _offered(builtin_tools, settings) | ({"task"} if agents else set())
        self.host_tools = [adapt(function) for function in tools]
        self.reserved_names = {
            *BUILT_IN,
            *_distinct_names([tool.spec.name for tool in self.host_tools], self.offered),
        }
        self.web_tools = web_tools(settings.web, self.environ)
        with from_an_argument("allow" in arguments):
            self.allow = AllowList(settings.allow)
        self.mcp = McpHub(settings, self.environ, places, self.portal)
        self.discovery = Discovery(settings, Path.home() if user_files else None, agents)
        self._approvals_home = places.approvals if user_files else None
        self._remembered: dict[Path, Remembered] = {}
        self._reported: set[Diagnostic] = set()
        self._lock = threading.Lock()
        if os.path.isdir(places.worktrees):
            self.worktrees()  # It clears away what a crash left.
        self.trace = TraceFile(settings.trace_jsonl, self.providers.redact) if settings.trace_jsonl else None

    def qualify(self, model: str) -> str:
        """The full name of a model that came as an argument."""
        if not isinstance(model, str):
            raise UsageError(f"A model is named by text, as provider::name, not {model!r:.80}.")
        with from_an_argument():
            return self.providers.qualify(model)

    def scan(self, cwd: Path) -> Catalog:
        catalog = self.discovery.scan(cwd)
        self.report(catalog.diagnostics)
        return catalog

    def report(self, diagnostics: Iterable[Diagnostic]) -> None:
        """Log each one once."""
        with self._lock:
            news = [diagnostic for diagnostic in diagnostics if diagnostic not in self._reported]
            self._reported.update(news)
        for diagnostic in news:
            logger.warning("%s", diagnostic)

    def remembered(self, workspace: Path) -> Remembered:
        return self._remembered.setdefault(workspace, Remembered(workspace, self._approvals_home))

    def close(self) -> None:
        self.mcp.close()
        self.providers.close()
        self.portal.close()
        self.stage.close(timeout=0.5)
        self.store.close()
        if self.trace:
            self.trace.close()
        self.worktrees.close()  # It can be slow, and the next start finishes what an exit cuts short.

    def _open_store(self) -> Store:
        from anvil.store.store import Store

        return Store(self.places.database)

    def _open_worktrees(self) -> Worktrees:
        from anvil.worktrees.pool import Worktrees

        return Worktrees(self.places)


def _start_portal() -> Portal:
    from anvil.portal import Portal

    return Portal()


def _offered(wanted: Sequence[str] | None, settings: Settings) -> set[str]:
    entries = BUILT_IN if wanted is None else tool_list("builtin_tools", wanted)
    for entry in entries:
        if not toolnames.expand(entry):
            raise UsageError(f"{entry!r} is no built-in tool. They are {', '.join(BUILT_IN)}.")
    offered = {name for entry in entries for name in toolnames.expand(entry)}
    return offered - {"web_search", "web_fetch"} if settings.no_web else offered


def _distinct_names(names: list[str], built_in: set[str]) -> list[str]:
    for position, name in enumerate(names):
        if name in built_in:
            raise UsageError(
                f"A built-in tool is named {name}. Rename yours, or leave it out of builtin_tools."
            )
        if name in names[:position]:
            raise UsageError(f"Two tools are named {name}.")
    return names
