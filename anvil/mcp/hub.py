"""Which MCP servers a session has, and who shares them."""

from __future__ import annotations

import logging
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, cast

from msgspec.structs import replace

from anvil.config.app_dirs import AppDirs
from anvil.config.credentials import CredentialFile
from anvil.config.settings import McpServer, Settings
from anvil.core.elicitation import ElicitationHandler, ElicitationMode
from anvil.core.errors import ClosedError, ConfigError
from anvil.mcp.attachment import Attachment
from anvil.mcp.context import ServerContext

if TYPE_CHECKING:
    from anvil.event_loop import EventLoopThread
    from anvil.mcp.server import Server


logger = logging.getLogger("anvil")

S = TypeVar("S", bound="Server")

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
            named = []
            for name, config in {**self._configured, **servers}.items():
                if not _has_one_address(config):
                    logger.warning("MCP server %r is skipped: it %s.", name, ONE_ADDRESS)
                    continue
                from anvil.mcp.server import Server

                server = Server(name, config, context)
                named.append(self._use(server) if name in servers else self._share(server))
            builtin = None
            if self._executable:
                from anvil.mcp.bifrost import Bifrost

                builtin = self._share(Bifrost(self._executable, context, self._dirs))
        return Attachment(
            sorted(named, key=lambda server: server.name), builtin, on_elicitation, self._release
        )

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

    def _share(self, candidate: S) -> S:
        """The candidate starts only if no session with the same folders has such a server yet."""
        key = type(candidate), candidate.name, candidate.context.roots, candidate.context.elicitation_modes
        return cast("S", self._use(self._shared.setdefault(key, candidate)))

    def _use(self, server: Server) -> Server:
        if not self._users[server]:
            server.start()
        self._users[server] += 1
        return server

    def _release(self, servers: list[Server]) -> None:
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
    """Read the distribution's own record. Importing ``importlib.metadata`` would slow every start."""
    for folder in filter(Path.is_absolute, map(Path, sys.path)):
        for record in folder.glob("brokk_bifrost-*.dist-info/RECORD"):
            for line in record.read_text("utf-8").splitlines():
                if (path := Path(line.rsplit(",", 2)[0])).name == "bifrost":
                    return (folder / path).resolve()
    return None
