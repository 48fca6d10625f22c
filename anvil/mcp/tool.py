"""One tool of an MCP server, as the engine sees it.

Only those that the user lists in ``safe_tools``, and those of Bifrost that Anvil lists. What a server says of
its own tools, ``readOnlyHint`` included, is never read: nothing holds the server to it.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING, Any

from anvil.core.cancel_token import CancelToken
from anvil.core.model import ToolSpec
from anvil.core.tool import Access, Action, Arguments, Label, ProgressFeed, Tool
from anvil.core.values import Outcome
from anvil.mcp.results import outcome

if TYPE_CHECKING:
    from anvil.mcp.server import Server


MAX_TITLE_LENGTH = 200

# Takes the server's own name for a tool, the arguments, the token, and where to report progress.
Send = Callable[[str, Arguments, CancelToken, Callable[[str], object]], dict[str, Any]]


class McpTool:
    """``server`` and ``bare``, the server's own name for the tool, are for agents' allowlists."""

    def __init__(self, name: str, listed: ToolSpec, source: Server, send: Send) -> None:
        self.spec = ToolSpec(name, listed.description, listed.parameters)
        self._access = access_of(listed.name, source.safe_tools)
        self.server = source.name
        self.bare = listed.name
        self.instructions = source.listing.instructions
        self._send = send

    def access(self, arguments: Arguments) -> Access:
        return self._access

    def label(self, arguments: Arguments) -> Label:
        title = (
            f"{self.spec.name} {json.dumps(arguments, ensure_ascii=False)}" if arguments else self.spec.name
        )
        if len(title) > MAX_TITLE_LENGTH:
            title = f"{title[: MAX_TITLE_LENGTH - 1]}…"
        return Label(title, "read" if self._access.safe else "other")

    def prepare(self, arguments: Arguments, token: CancelToken) -> Action:
        feed = ProgressFeed()

        def run() -> Outcome:
            token.raise_if_cancelled()
            return outcome(self._send(self.bare, arguments, token, feed.report))

        return Action(run, progress=feed)


def with_server_instructions(system: str, tools: Iterable[Tool]) -> str:
    """A system prompt, and what the servers of these tools say about using them."""
    said = {tool.server: tool.instructions for tool in tools if isinstance(tool, McpTool)}
    notes = (f"The MCP server {name!r} says of its tools:\n{text}" for name, text in said.items() if text)
    return "\n\n".join((system, *notes))


def access_of(tool: str, vouched_for: Collection[str]) -> Access:
    return Access.READ if tool in vouched_for else Access.EXTERNAL
