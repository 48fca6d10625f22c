"""One tool of an MCP server, as the engine sees it."""

from __future__ import annotations

import json

from actors.cancel import CancelToken
from actors.model import ToolSpec
from actors.records import Outcome
from actors.tool import Action, Arguments, Effect, Label
from anvil.tools.mcp.results import outcome
from anvil.tools.mcp.server import Server

MAX_TITLE_LENGTH = 200


class McpTool:
    """``server`` and ``bare``, the server's own name for the tool, are for agents' allowlists."""

    def __init__(self, name: str, listed: ToolSpec, source: Server) -> None:
        self.spec = ToolSpec(name, listed.description, listed.parameters)
        self.effect = Effect.READ if source.is_safe(listed.name) else Effect.EXTERNAL
        self.server = source.name
        self.bare = listed.name
        self._source = source

    def label(self, arguments: Arguments) -> Label:
        title = (
            f"{self.spec.name} {json.dumps(arguments, ensure_ascii=False)}" if arguments else self.spec.name
        )
        if len(title) > MAX_TITLE_LENGTH:
            title = f"{title[: MAX_TITLE_LENGTH - 1]}…"
        return Label(title, "read" if self.effect.safe else "other")

    def prepare(self, arguments: Arguments, token: CancelToken) -> Action:
        return Action(lambda: self._run(arguments, token))

    def _run(self, arguments: Arguments, token: CancelToken) -> Outcome:
        token.raise_if_cancelled()
        return outcome(self._source.call(self.bare, arguments, token))
