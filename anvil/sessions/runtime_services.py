"""What the sessions of one runtime share. The costly parts start when first needed, and stop in reverse."""

from __future__ import annotations

import logging
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from anvil.actors.threads import ThreadedActorSystem
from anvil.arguments import from_an_argument
from anvil.catalog.agent import Agent
from anvil.catalog.discovery import Catalog, Discovery
from anvil.catalog.files import Diagnostic
from anvil.config.app_dirs import AppDirs, home_folder
from anvil.config.credentials import CredentialFile
from anvil.config.settings import McpServer, Settings
from anvil.core.errors import ConfigError, UsageError
from anvil.core.redaction import Redactor
from anvil.mcp.hub import McpHub
from anvil.permissions.remembered import RememberedApprovals
from anvil.providers.model_selection import ModelSource
from anvil.providers.registry import Providers
from anvil.sessions.on_demand import OnDemand
from anvil.sessions.session_rules import configured_rules
from anvil.store.session_journal import NO_STORE

if TYPE_CHECKING:
    from anvil.event_loop import EventLoopThread
    from anvil.lanes.scratch import Scratch
    from anvil.sessions.tool_choice import ToolChoice
    from anvil.store.store import Store
    from anvil.undo.watching import Baselines


logger = logging.getLogger("anvil")

CLOSE_SECONDS = 2


class RuntimeServices:
    """The settings, providers, servers, store and threads that all sessions of one runtime use."""

    def __init__(
        self,
        settings: Settings,
        environ: Mapping[str, str],
        dirs: AppDirs,
        *,
        tools: Sequence[Callable[..., Any]],
        builtin_tools: Sequence[str] | None,
        agents: Sequence[Agent],
        model_source: ModelSource | None,
        stores: bool,
        user_files: bool,
        arguments: Mapping[str, Any],
    ) -> None:
        self.settings = settings
        self.arguments = arguments  # The settings that came from the caller.
        self.model_source = model_source
        self.stores = stores
        self.user_files = user_files
        self.dirs = dirs
        self.event_loop = OnDemand(_start_event_loop, lambda event_loop: event_loop.close(CLOSE_SECONDS))
        self.store = OnDemand(self._open_store, lambda store: store.close(CLOSE_SECONDS))
        self.scratch = OnDemand(self._open_scratch, lambda scratch: scratch.close())
        self.check_slots = threading.Semaphore(settings.max_checks) if settings.max_checks else None
        self.baselines = OnDemand(self._open_baselines)
        self.actors = ThreadedActorSystem(
            lambda seconds, callback: self.event_loop().later(seconds, callback)
        )
        self.providers = Providers(settings, environ, dirs, self.event_loop)
        self.credentials = CredentialFile(dirs.data if user_files else None, self.providers.learn_keys)
        self.credentials.read()
        self.providers.saved_keys = lambda: self.credentials.read().keys
        self._whole_environ = environ
        self.hide_client_secrets(settings.mcp_servers)
        if "model" in arguments and settings.model is not None:
            self.qualify(settings.model)
        self.environ = self.providers.environ_without_keys()
        self.tools = OnDemand(lambda: _choose_tools(settings, builtin_tools, tools, agents))
        if tools or builtin_tools is not None:
            self.tools()  # A mistake in them is an error now. Otherwise they load with the first prompt.
        self.rules = configured_rules(settings, arguments)
        self.mcp = McpHub(settings, self.environ, dirs, self.event_loop, self.credentials, environ)
        self.discovery = Discovery(settings, home_folder() if user_files else None, agents)
        self._approvals_home = dirs.approvals if user_files else None
        self._remembered = weakref.WeakValueDictionary[Path, RememberedApprovals]()  # A batch has thousands.
        self._with_unsaved: set[RememberedApprovals] = set()
        self._reported: set[Diagnostic] = set()
        self._lock = threading.Lock()
        if os.path.isdir(dirs.worktrees):
            self.scratch()  # It clears away what a crash left.
        self.trace = TraceFile(settings.trace_jsonl, self.providers.redact) if settings.trace_jsonl else None
        logger.addFilter(self._redact_log)

    def _redact_log(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = self.providers.redact(record.getMessage()), None
        return True

    def hide_client_secrets(self, servers: Mapping[str, McpServer]) -> None:
        names = (server.oauth.client_secret_env or "" for server in servers.values() if server.oauth)
        if secrets := [self._whole_environ.get(name, "").strip() for name in names]:
            self.providers.learn_keys(secrets)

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

    def remembered(self, workspace: Path) -> RememberedApprovals:
        new = RememberedApprovals(workspace, self._approvals_home, self._with_unsaved.add)
        with self._lock:
            return self._remembered.setdefault(workspace, new)

    def close(self) -> None:
        self.mcp.close()
        self.providers.close()
        self.event_loop.close()
        self.actors.close(timeout=0.5)
        self.store.close()
        if self.trace:
            self.trace.close()
        self.scratch.close()  # It can be slow, and the next start finishes what an exit cuts short.
        logger.removeFilter(self._redact_log)

    def _open_store(self) -> Store:
        from anvil.store.store import Store

        if not self.stores:
            raise UsageError(NO_STORE)
        return Store(self.dirs.database)

    def _open_scratch(self) -> Scratch:
        from anvil.lanes.scratch import Scratch

        return Scratch(self.dirs.worktrees)

    def _open_baselines(self) -> Baselines:
        from anvil.undo.watching import Baselines

        return Baselines(self.dirs.data)


def _choose_tools(
    settings: Settings,
    built_in: Sequence[str] | None,
    functions: Sequence[Callable[..., Any]],
    agents: Sequence[Agent],
) -> ToolChoice:
    from anvil.sessions.tool_choice import ToolChoice

    return ToolChoice(settings, built_in, functions, has_agents=bool(agents))


def _start_event_loop() -> EventLoopThread:
    from anvil.event_loop import EventLoopThread

    return EventLoopThread()


class TraceFile:
    def __init__(self, path: str, redact: Redactor) -> None:
        try:
            self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)
            if os.path.isfile(path):
                os.fchmod(self._descriptor, 0o600)
        except OSError as error:
            raise ConfigError(
                f"The trace (--trace-jsonl, ANVIL_TRACE_JSONL) cannot be written: {error}"
            ) from None
        self._path = path
        self._redact = redact
        self._records: queue.SimpleQueue[dict[str, object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._write_all, name="anvil-trace", daemon=True)
        self._thread.start()

    def add(self, session_id: str, kind: str, lane: str | None, /, **fields: object) -> None:
        self._records.put(
            {"type": kind, "timestamp": time.time(), "session_id": session_id, "lane": lane, **fields}
        )

    def close(self) -> None:
        self._records.put(None)
        self._thread.join()
        os.close(self._descriptor)

    def _write_all(self) -> None:
        warned = False
        for record in iter(self._records.get, None):
            clean = self._redact.value(record)
            try:
                # One write for each line keeps lines whole when several processes share the file.
                os.write(self._descriptor, msgspec.json.encode(clean) + b"\n")
            except (OSError, UnicodeError) as error:
                if not warned:
                    logger.warning("%s: the trace is incomplete: %s", self._path, error)
                warned = True
