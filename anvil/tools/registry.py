"""Which tools a prompt has: the one list of built-in tools, those of other sources, and their search."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from anvil.catalog.tool_names import KnownTool
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.core.model import ToolSpec
from anvil.core.tool import MAX_RESULT_BYTES, Access, Action, Arguments, Label, Tool
from anvil.core.values import Outcome
from anvil.engine.tool_index import FIND_TOOLS, definition
from anvil.mcp.tool import McpTool
from anvil.tools.base import BuiltinTool, ToolContext
from anvil.tools.git_inspect import GitInspect
from anvil.tools.plans import UpdatePlan
from anvil.tools.read import ListDirectory, ReadFile
from anvil.tools.search import FindFiles, GrepSearch
from anvil.tools.shell import BackgroundCommand, RunShellCommand
from anvil.tools.skills import ActivateSkill, best_matches
from anvil.tools.web.tools import WebFetch, WebSearch
from anvil.tools.write import Edit, WriteFile

MAX_MATCHES = 5
TOOLS: tuple[type[BuiltinTool[Any]], ...] = (  # In the order in which a model is offered them.
    ReadFile,
    ListDirectory,
    FindFiles,
    GrepSearch,
    GitInspect,
    WriteFile,
    Edit,
    RunShellCommand,
    BackgroundCommand,
    UpdatePlan,
    WebSearch,
    WebFetch,
    ActivateSkill,
)
TASK = "task"  # Only the root has it. It is in ``anvil.lanes``, since it hands the others on.
BUILT_IN = (*(tool.name for tool in TOOLS), TASK)


def built_in_tools(context: ToolContext) -> dict[str, BuiltinTool[Any]]:
    return {tool.name: tool(context) for tool in TOOLS if tool.is_offered(context)}


class Toolbox:
    """The root's tools, and the means to make a lane's.

    ``offered`` narrows the built-in ones. ``others`` come from the host and from MCP servers.
    """

    def __init__(self, context: ToolContext, offered: Collection[str], others: Sequence[Tool]) -> None:
        self.context = context
        self._offered = offered
        self._others = others
        tools = self.tools_for(context)
        self.known = [
            KnownTool(name, tool.server, tool.bare) if isinstance(tool, McpTool) else KnownTool(name)
            for name, tool in tools.items()
        ]
        # A built-in tool may be named in a rule or an agent's file even while it is switched off.
        self.nameable = [*self.known, *(KnownTool(name) for name in BUILT_IN if name not in tools)]

    def tools_for(self, context: ToolContext) -> dict[str, Tool]:
        built_in = {name: tool for name, tool in built_in_tools(context).items() if name in self._offered}
        return {**built_in, **{tool.spec.name: tool for tool in self._others}}


class FindTools:
    """Implements ``Tool``. It gives the definitions of tools of which the model is told only the names."""

    def __init__(self, listed: Mapping[str, ToolSpec]) -> None:
        self._listed = listed
        query = {
            "type": "string",
            "description": "What you want to do, in a few words, or the names of tools",
        }
        self.spec = ToolSpec(
            FIND_TOOLS,
            f"Get the definitions of further tools, which you can then call. They are: {', '.join(listed)}",
            {"type": "object", "properties": {"query": query}, "required": ["query"]},
        )

    def access(self, arguments: Arguments) -> Access:
        return Access.READ

    def label(self, arguments: Arguments) -> Label:
        return Label(f"Find tools: {' '.join(str(arguments.get('query', '')).split()):.100}", "search")

    def prepare(self, arguments: Arguments, token: CancelToken) -> Action:
        if not isinstance(query := arguments.get("query"), str) or not query.strip():
            raise ToolError("query must be text: what you want to do, or the names of tools.")
        words = dict.fromkeys(re.findall(r"[\w-]+", query))
        named = [word for word in words if word in self._listed]
        if len(named) < len(words):
            named += [spec.name for spec in best_matches(query, self._listed.values())[:MAX_MATCHES]]
        lines, room = list[str](), MAX_RESULT_BYTES - 1000
        for name in dict.fromkeys(named):
            line = definition(self._listed[name])
            if (size := len(line.encode()) + 1) <= room or not lines:
                lines.append(line)
                room -= size
        text = "\n".join(lines) or "No tool fits those words. Try others, or give a name from the list."
        return Action(lambda: Outcome(text))
