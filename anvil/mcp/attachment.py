"""The MCP servers of one session: its tools, its calls, and what its user is told."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

from anvil.core.cancel_token import CancelToken
from anvil.core.elicitation import ElicitationHandler
from anvil.core.tool import Arguments
from anvil.mcp.context import Caller
from anvil.mcp.names import qualified
from anvil.permissions.rules import PathPatterns

if TYPE_CHECKING:
    from anvil.mcp.bifrost import Bifrost
    from anvil.mcp.listing import Listing
    from anvil.mcp.server import Server
    from anvil.mcp.tool import McpTool


class Attachment:
    """The MCP servers that one session uses."""

    def __init__(
        self,
        named: list[Server],
        builtin: Bifrost | None,
        on_elicitation: ElicitationHandler | None,
        release: Callable[[list[Server]], None],
    ) -> None:
        self.hidden = PathPatterns()  # Set before each prompt.
        self._named = named
        self._builtin = builtin
        self._servers = [*named, builtin] if builtin else named
        self._on_elicitation = on_elicitation
        self._release = release
        self._once = threading.Lock()
        self._telling = threading.Lock()
        self._told: dict[Server, set[str]] = {}
        self._offered: list[Listing] = []
        self._changes = object()

    def note_change(self) -> None:
        """The session is about to do something that may change a file."""
        self._changes = object()

    def has_new_tools(self) -> bool:
        """Whether a server's list has changed since ``tools`` gave it. It does no I/O."""
        return any(
            server.listing is not old for server, old in zip(self._servers, self._offered, strict=False)
        )

    def tools(
        self,
        token: CancelToken,
        taken: Collection[str],
        warn: Callable[[str], object] = lambda text: None,
    ) -> list[McpTool]:
        """The tools for the next prompt, named apart from ``taken``. Waits for servers that are starting.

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
        self._offered = [server.listing for server in self._servers]

        def call(
            server: Server,
            tool: str,
            arguments: Arguments,
            token: CancelToken,
            report: Callable[[str], object],
        ) -> dict[str, Any]:
            try:
                return server.call(
                    tool,
                    arguments,
                    Caller(token, self, self._changes, self._on_elicitation, report, self.hidden),
                )
            finally:
                self._tell(warn, [server])

        named = [
            (qualified(server.name, spec.name, taken), spec, server)
            for server in self._named
            for spec in server.listing.tools
        ]
        if builtin := self._builtin:
            has_namesake = any(server.name == builtin.name for server in self._named)
            named += [(name, spec, builtin) for name, spec in builtin.named_tools(taken, has_namesake)]
        return [McpTool(name, spec, server, functools.partial(call, server)) for name, spec, server in named]

    def close(self) -> None:
        """Let go of the servers, without waiting. Those that no other session holds end."""
        if self._once.acquire(blocking=False):
            self._release(self._servers)

    def _tell(self, warn: Callable[[str], object], servers: Sequence[Server]) -> None:
        with self._telling:
            for server in servers:
                standing = set(server.warnings.copy().values())
                for text in sorted(standing - self._told.get(server, set())):
                    warn(text)
                self._told[server] = standing
