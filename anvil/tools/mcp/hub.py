"""Which MCP servers a session has, and who shares them."""

from __future__ import annotations

import functools
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from actors.cancel import CancelToken
from anvil.errors import ClosedError, ConfigError
from anvil.places import Places
from anvil.settings import McpServer, Settings
from anvil.tools.mcp import bifrost
from anvil.tools.mcp.names import qualified
from anvil.tools.mcp.server import Server
from anvil.tools.mcp.tool import McpTool

if TYPE_CHECKING:
    from anvil.portal import Portal

__all__ = ["Attachment", "McpHub", "McpTool"]

logger = logging.getLogger("anvil")

CLOSE_SECS = 1.5  # A process is gone in under a second. An import that is under way may need longer.
ONE_ADDRESS = "needs either a command or a url, and not both"


class McpHub:
    """The MCP servers of one runtime. Any thread may use it."""

    def __init__(
        self, settings: Settings, environ: Mapping[str, str], places: Places, portal: Callable[[], Portal]
    ) -> None:
        for name, config in settings.mcp_servers.items():
            if not _has_one_address(config):
                raise ConfigError(f"mcp_servers: {name!r} {ONE_ADDRESS}.")
        self._configured = settings.mcp_servers
        self._bifrost = None if settings.no_bifrost else bifrost.find_executable()
        self._places = places
        self._new_server = functools.partial(Server, environ=environ, portal=portal)
        self._lock = threading.Lock()
        self._shared: dict[
            tuple[Path, str | None], Server
        ] = {}  # None is Bifrost, so no name can pose as it.
        self._users: Counter[Server] = Counter()
        self._stopping: list[Server] = []
        self._closed = False

    def attach(self, cwd: Path, servers: Mapping[str, McpServer]) -> Attachment:
        """Start what a session in ``cwd`` needs, without waiting. ``servers`` are those it brought."""
        cwd = cwd.resolve()
        with self._lock:
            if self._closed:
                raise ClosedError("The runtime is closed.")
            named = [
                self._share((cwd, name), name, config)
                for name, config in self._configured.items()
                if name not in servers
            ]
            for name, config in servers.items():
                if _has_one_address(config):
                    named.append(self._use(self._new_server(name, config, cwd)))
                else:
                    logger.warning("MCP server %r is skipped: it %s.", name, ONE_ADDRESS)
            builtin = None
            if self._bifrost:
                config = bifrost.configuration(self._bifrost, cwd, self._places)
                builtin = self._share((cwd, None), bifrost.NAME, config)
        return Attachment(sorted(named, key=lambda server: server.name), builtin, self._release)

    def close(self) -> None:
        """End every server, and wait for that. The portal must still be open."""
        with self._lock:
            self._closed = True
            servers = [*self._users, *self._stopping]
        for server in servers:
            server.stop()
        deadline = time.monotonic() + CLOSE_SECS
        for server in servers:
            server.join(deadline)

    def _share(self, key: tuple[Path, str | None], name: str, config: McpServer) -> Server:
        if key not in self._shared:
            self._shared[key] = self._new_server(name, config, key[0])
        return self._use(self._shared[key])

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


class Attachment:
    """One session's hold on its servers."""

    def __init__(
        self, named: list[Server], builtin: Server | None, release: Callable[[list[Server]], None]
    ) -> None:
        self._named = named
        self._builtin = builtin
        self._servers = [*named, builtin] if builtin else named
        self._release = release
        self._once = threading.Lock()

    def tools(self, token: CancelToken, taken: Collection[str]) -> list[McpTool]:
        """The tools for the next prompt, named apart from ``taken``. Waits for servers that are starting."""
        for server in self._servers:
            server.revive()
        for server in self._servers:
            server.wait_for_first_start(token)
        tools = [
            McpTool(qualified(server.name, listed.name, taken), listed, server)
            for server in self._named
            for listed in server.listing
        ]
        if self._builtin:
            has_namesake = any(server.name == bifrost.NAME for server in self._named)
            tools += bifrost.tools(self._builtin, taken, has_namesake)
        return tools

    def close(self) -> None:
        """Let go of the servers, without waiting. Those that no other session holds end."""
        if self._once.acquire(blocking=False):
            self._release(self._servers)


def _has_one_address(config: McpServer) -> bool:
    return bool(config.command) != bool(config.url)
