"""The MCP servers of a runtime, which sessions share them, and the tools that one session gets of them."""

from __future__ import annotations

import functools
import logging
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from anvil.config.app_dirs import AppDirs
from anvil.config.credentials import CredentialFile
from anvil.config.settings import McpServer, Settings
from anvil.core.cancel_token import CancelToken
from anvil.core.elicitation import ElicitationHandler, ElicitationMode
from anvil.core.errors import ClosedError, ConfigError
from anvil.core.tool import Arguments, ProgressFeed
from anvil.mcp.context import Caller, ServerContext
from anvil.permissions.rules import PathPatterns

if TYPE_CHECKING:
    from anvil.event_loop import EventLoopThread
    from anvil.mcp.listing import Listing
    from anvil.mcp.server import Server
    from anvil.mcp.tool import McpTool

logger = logging.getLogger("anvil")

Warn = Callable[[str], object]

CLOSE_SECS = 1.5  # A process is killed within a second. An import that is under way may need longer.
ONE_ADDRESS = "needs either a command or a url, and not both"


class McpHub:
    """The MCP servers of one runtime. Any thread may use it."""

    def __init__(
        self,
        settings: Settings,
        environ: Mapping[str, str],
        dirs: AppDirs,
        event_loop: Callable[[], EventLoopThread],
        credentials: CredentialFile,
        whole_environ: Mapping[str, str],
    ) -> None:
        for name, config in settings.mcp_servers.items():
            if not _has_one_address(config):
                raise ConfigError(f"mcp_servers: {name!r} {ONE_ADDRESS}.")
        self._configured = settings.mcp_servers
        self._executable = None if settings.no_bifrost else find_executable()
        self._dirs = dirs
        self._context = ServerContext((), (), environ, credentials, event_loop, whole_environ)
        self._lock = threading.Lock()
        self._shared: dict[object, Server] = {}
        self._users: Counter[Server] = Counter()
        self._stopping: list[Server] = []
        self._closed = False

    def attach(
        self,
        cwd: Path,
        servers: Mapping[str, McpServer],
        additional: Sequence[Path] = (),
        on_elicitation: ElicitationHandler | None = None,
        elicitation_modes: tuple[ElicitationMode, ...] = ("form",),
    ) -> Attachment:
        """Start what a session in ``cwd`` needs, without waiting. ``servers`` are those it brought."""
        roots = tuple(dict.fromkeys(folder.resolve() for folder in (cwd, *additional)))
        modes = elicitation_modes if on_elicitation else ()
        context = replace(self._context, roots=roots, elicitation_modes=modes)
        with self._lock:
            if self._closed:
                raise ClosedError("The runtime is closed.")
            used = []
            for name, config in {**self._configured, **servers}.items():
                if not _has_one_address(config):
                    logger.warning("MCP server %r is skipped: it %s.", name, ONE_ADDRESS)
                    continue
                from anvil.mcp.server import Server

                used.append(self._use(Server(name, config, context), may_share=name not in servers))
            used.sort(key=lambda server: server.name)
            if self._executable:
                from anvil.mcp.bifrost import Bifrost

                used.append(self._use(Bifrost(self._executable, context, self._dirs), may_share=True))
        return Attachment(self, used, on_elicitation)

    def close(self) -> None:
        """End every server, and wait for that. The event loop must still be open."""
        with self._lock:
            self._closed = True
            servers = [*self._users, *self._stopping]
        for server in servers:
            server.stop()
        deadline = time.monotonic() + CLOSE_SECS
        for server in servers:
            server.join(deadline)

    def _use(self, server: Server, *, may_share: bool) -> Server:
        """Start a server, unless it may be shared and a session with the same folders already has it."""
        if may_share:
            key = type(server), server.name, server.context.roots, server.context.elicitation_modes
            server = self._shared.setdefault(key, server)
        if not self._users[server]:
            server.start()
        self._users[server] += 1
        return server

    def release(self, servers: list[Server]) -> None:
        """Count one user less for each server, and begin to end those that have none."""
        with self._lock:
            self._users -= Counter(servers)
            self._shared = {key: server for key, server in self._shared.items() if server in self._users}
            unused = [server for server in servers if server not in self._users]
            self._stopping = [server for server in self._stopping + unused if not server.ended]
        for server in unused:
            server.stop()


def _has_one_address(config: McpServer) -> bool:
    return bool(config.command) != bool(config.url)


def find_executable() -> Path | None:
    """Find Bifrost by its distribution's record. Importing ``importlib.metadata`` would slow every start."""
    for folder in filter(Path.is_absolute, map(Path, sys.path)):
        for record in folder.glob("brokk_bifrost-*.dist-info/RECORD"):
            for line in record.read_text("utf-8").splitlines():
                if (path := Path(line.rsplit(",", 2)[0])).name == "bifrost":
                    return (folder / path).resolve()
    return None


class Attachment:
    """The MCP servers that one session uses."""

    def __init__(self, hub: McpHub, servers: list[Server], on_elicitation: ElicitationHandler | None) -> None:
        self.hidden = PathPatterns()  # Set before each prompt.
        self._hub, self._servers, self._on_elicitation = hub, servers, on_elicitation
        self._once, self._telling = threading.Lock(), threading.Lock()
        self._told: dict[Server, set[str]] = {}
        self._offered: dict[Server, Listing] = {}
        self._changes = object()

    def note_change(self) -> None:
        """Note that the session is about to do something that may change a file."""
        self._changes = object()

    def has_new_tools(self) -> bool:
        """Tell, without I/O, whether a server's list has changed since ``tools`` gave it."""
        return any(server.listing is not listing for server, listing in self._offered.items())

    def tools(
        self, token: CancelToken, taken: Collection[str], warn: Warn = lambda text: None
    ) -> list[McpTool]:
        """Return the next prompt's tools, named apart from ``taken``. Waits for servers that are starting.

        ``warn`` hears once of each trouble with a server.
        """
        from anvil.mcp.tool import McpTool

        self._tell(warn, [server for server in self._servers if server.listing.tools])
        for server in self._servers:
            server.revive()
        for server in self._servers:
            server.wait_for_listing(token)
        self._tell(warn, self._servers)
        self.note_change()  # The user may have made one.
        self._offered = {server: server.listing for server in self._servers}

        def send(
            server: Server, tool: str, arguments: Arguments, token: CancelToken, feed: ProgressFeed
        ) -> dict[str, Any]:
            caller = Caller(token, self, self._changes, self._on_elicitation, feed.report, self.hidden)
            try:
                return server.call(tool, arguments, caller)
            finally:
                self._tell(warn, [server])

        tools = []
        for server, listing in self._offered.items():
            has_namesake = any(other is not server and other.name == server.name for other in self._servers)
            for spec in listing.tools:
                named = replace(spec, name=server.name_of(spec.name, taken, has_namesake))
                is_safe = spec.name in server.safe_tools
                call = functools.partial(send, server, spec.name)
                tools.append(McpTool(named, server.name, spec.name, is_safe, listing.instructions, call))
        return tools

    def close(self) -> None:
        """Let go of the servers, without waiting. It may be called twice."""
        if self._once.acquire(blocking=False):
            self._hub.release(self._servers)

    def _tell(self, warn: Warn, servers: Sequence[Server]) -> None:
        with self._telling:
            for server in servers:
                standing = set(server.warnings.copy().values())
                for text in sorted(standing - self._told.get(server, set())):
                    warn(text)
                self._told[server] = standing
