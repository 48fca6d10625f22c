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
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import msgspec

from anvil.actors.threads import ThreadedActorSystem
from anvil.arguments import from_an_argument
from anvil.catalog.agent import Agent
from anvil.catalog.definitions import CommandFile
from anvil.catalog.discovery import Catalog, Discovery
from anvil.catalog.files import Diagnostic
from anvil.catalog.team_file import TeamFile
from anvil.config.app_dirs import AppDirs, git_root, home_folder
from anvil.config.credentials import CredentialFile
from anvil.config.settings import McpServer, Settings, load_settings
from anvil.core.errors import ClosedError, ConfigError, ToolError, UsageError
from anvil.core.redaction import Redactor
from anvil.core.tool import RULE_EFFECTS, Confirm
from anvil.mcp.hub import McpHub
from anvil.permissions.remembered import RememberedApprovals
from anvil.permissions.rules import Origin, WrittenRule
from anvil.providers.registry import ModelSource, Providers
from anvil.store.session_journal import NO_STORE
from anvil.workspace.workspace import Workspace

if TYPE_CHECKING:
    from anvil.event_loop import EventLoopThread
    from anvil.lanes.scratch import Scratch
    from anvil.permissions.trust import TeamSetup, TrustStore
    from anvil.sandbox.sandbox import SessionSandbox
    from anvil.sessions.tool_choice import ToolChoice
    from anvil.store.store import Store
    from anvil.undo.baseline import Baselines


logger = logging.getLogger("anvil")

CLOSE_SECONDS = 2

T = TypeVar("T")


class OnDemand(Generic[T]):
    """A service that is made by the first thread that calls it, and never after ``close``."""

    def __init__(self, make: Callable[[], T], close: Callable[[T], object] | None = None) -> None:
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
        if self._close and self._value is not None:
            self._close(self._value)


class RuntimeServices:
    """The settings, providers, servers, store and threads that all sessions of one runtime use."""

    def __init__(
        self,
        options: Mapping[str, Any],
        *,
        model: str | ModelSource | None,
        tools: Sequence[Callable[..., Any]],
        builtin_tools: Sequence[str] | None,
        agents: Sequence[Agent],
        stores: bool,
        user_files: bool,
    ) -> None:
        environ = dict(os.environ)
        self.dirs = dirs = AppDirs.find(environ)
        self.model_source = model if isinstance(model, ModelSource) else None
        given = {**options, "model": None if self.model_source else model}
        self.arguments = {name: value for name, value in given.items() if value is not None}
        self.settings = settings = load_settings(given, environ, dirs.config_file if user_files else None)
        self.stores = stores
        self.user_files = user_files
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
        if "model" in self.arguments and settings.model is not None:
            self.qualify(settings.model)
        self.environ = self.providers.environ_without_keys()

        def choose_tools() -> ToolChoice:
            from anvil.sessions.tool_choice import ToolChoice, offered_tools

            return ToolChoice(offered_tools(builtin_tools, settings, has_agents=bool(agents)), tools)

        self.tools = OnDemand(choose_tools)
        if tools or builtin_tools is not None:
            self.tools()  # A mistake in them is an error now. Otherwise they load with the first prompt.
        self.rules = configured_rules(settings, self.arguments)
        self.mcp = McpHub(settings, self.environ, dirs, self.event_loop, self.credentials, environ)
        self.discovery = Discovery(settings, home_folder() if user_files else None, agents)
        self._remembered = weakref.WeakValueDictionary[Path, RememberedApprovals]()  # A batch has thousands.
        self._with_unsaved: set[RememberedApprovals] = set()
        self._reported: set[Diagnostic] = set()
        self._lock = threading.Lock()
        if os.path.isdir(dirs.worktrees):
            self.scratch()  # It clears away what a crash left.
        self.trace = TraceFile(settings.trace_jsonl, self.providers.redact) if settings.trace_jsonl else None
        logger.addFilter(self._redact_log)

    @property
    def has_store(self) -> bool:
        """Whether sessions are stored and the store exists, so that using it creates nothing."""
        return self.stores and os.path.lexists(self.dirs.database)

    def _redact_log(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = self.providers.redact(record.getMessage()), None
        return True

    def hide_client_secrets(self, servers: Mapping[str, McpServer]) -> None:
        names = (server.oauth.client_secret_env or "" for server in servers.values() if server.oauth)
        if secrets := [self._whole_environ.get(name, "").strip() for name in names]:
            self.providers.learn_keys(secrets)

    def qualify(self, model: str) -> str:
        """Return the full name of a model that came as an argument."""
        if not isinstance(model, str):
            raise UsageError(f"A model is named by text, as provider::name, not {model!r:.80}.")
        with from_an_argument():
            return self.providers.qualify(model)

    def scan(self, cwd: Path) -> Catalog:
        catalog = self.discovery.scan(cwd)
        self.report(catalog.diagnostics)
        return catalog

    def report(self, diagnostics: Iterable[Diagnostic]) -> None:
        """Log the diagnostics that have not been logged before."""
        with self._lock:
            news = [diagnostic for diagnostic in diagnostics if diagnostic not in self._reported]
            self._reported.update(news)
        for diagnostic in news:
            logger.warning("%s", diagnostic)

    def remembered(self, workspace: Path) -> RememberedApprovals:
        home = self.dirs.approvals if self.user_files else None
        new = RememberedApprovals(workspace, home, self._with_unsaved.add)
        with self._lock:
            return self._remembered.setdefault(workspace, new)

    def team_setup(
        self, cwd: Path, files: Sequence[TeamFile], commands: Sequence[CommandFile] = ()
    ) -> TeamSetup:
        """Apply the user's trust to Claude Code's files. A session with none spares itself the imports."""
        from anvil.permissions.trust import TeamSetup

        def trusts(path: str, digest: str) -> bool:
            return self.settings.trust or (self.user_files and self.trust_store().holds(path, digest))

        options = (option for file in files for option in file.owner.options)
        self.providers.redact.learn(option.value for option in options if option.is_secret)
        return TeamSetup(files, commands, str(git_root(cwd) or cwd), self.environ, trusts)

    def trusted_servers(self, cwd: Path, files: Sequence[TeamFile]) -> dict[str, McpServer]:
        """Return the servers of trusted ``.mcp.json`` files. One of the same name in the config wins."""
        servers = self.team_setup(cwd, files).servers if any(file.contents.servers for file in files) else {}
        return {
            name: server for name, (server, _) in servers.items() if name not in self.settings.mcp_servers
        }

    def trust_store(self) -> TrustStore:
        from anvil.permissions.trust import TrustStore

        if not self.user_files:
            raise UsageError(
                "Trust is kept among the user's files, which user_files=False ignores. Use trust=True."
            )
        return TrustStore(self.dirs.trust)

    def open_sandbox(self, workspace: Workspace, confirm: Confirm) -> SessionSandbox:
        """Open a sandbox, or raise ``ConfigError``, so that no model is paid before a command fails."""
        from anvil.sandbox.bans import secret_places
        from anvil.sandbox.sandbox import SessionSandbox

        # A session with a HOME of its own must not uncover the secrets in the host's.
        moved = set(secret_places(self.environ)) - set(secret_places(workspace.environ))
        hidden = (*self.settings.sandbox_hide, *sorted(filter(os.path.exists, map(str, moved))))
        settings, scratch = msgspec.structs.replace(self.settings, sandbox_hide=hidden), self.scratch().folder
        try:
            return SessionSandbox(workspace, settings, scratch, self.dirs.data, confirm)
        except ToolError as error:
            raise ConfigError(str(error)) from None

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
        from anvil.undo.baseline import Baselines

        return Baselines(self.dirs.data)


def configured_rules(settings: Settings, arguments: Mapping[str, Any]) -> list[WrittenRule]:
    """Parse the settings ``deny``, ``ask`` and ``allow``. One that is no rule is an error."""
    rules: list[WrittenRule] = []
    for effect in RULE_EFFECTS:
        for entry in getattr(settings, effect):
            from anvil.permissions.written_rules import parse_rules

            is_argument = entry in arguments.get(effect, ())
            origin = Origin(f"--{effect}" if is_argument else "the config")
            with from_an_argument(is_argument):
                try:
                    rules += parse_rules(effect, entry, origin)
                except ValueError as error:
                    raise ConfigError(f"{effect}: {error}.") from None
    return rules


def _start_event_loop() -> EventLoopThread:
    from anvil.event_loop import EventLoopThread

    return EventLoopThread()


class TraceFile:
    """Appends the records of ``--trace-jsonl`` on a thread of its own, so that no session waits for it."""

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
