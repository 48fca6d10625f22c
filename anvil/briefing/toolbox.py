"""The tools of one prompt, from every source, in a fixed order."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from actors.tool import Tool
from anvil.catalog.definitions import Skill
from anvil.catalog.toolnames import KnownTool
from anvil.tools.builtin import file_tools
from anvil.tools.mcp.tool import McpTool
from anvil.tools.skills import ActivateSkill
from anvil.tools.workspace import Workspace

BUILT_IN = (
    "read_file",
    "list_directory",
    "glob",
    "grep_search",
    "git_inspect",
    "write_file",
    "edit",
    "run_shell_command",
    "update_plan",
    "web_search",
    "web_fetch",
    "activate_skill",
    "task",
)


class Toolbox:
    """``offered`` narrows the built-in tools. ``others`` come from the host and from MCP servers."""

    def __init__(
        self,
        workspace: Workspace,
        offered: Collection[str],
        web: Sequence[Tool],
        skills: Sequence[Skill],
        others: Sequence[Tool],
    ) -> None:
        self.workspace = workspace
        self._offered, self._web, self._skills, self._others = offered, web, skills, others
        self.tools = self.moved_to(workspace)
        self.known = [
            KnownTool(name, tool.server, tool.bare) if isinstance(tool, McpTool) else KnownTool(name)
            for name, tool in self.tools.items()
        ]

    def moved_to(self, workspace: Workspace) -> dict[str, Tool]:
        """The same tools, with the built-in ones working in this workspace."""
        built_in = [*file_tools(workspace), *self._web]
        if any(skill.model_may_use for skill in self._skills):
            built_in.append(ActivateSkill(self._skills, workspace.allow_reading))
        offered = [tool for tool in built_in if tool.spec.name in self._offered]
        return {tool.spec.name: tool for tool in (*offered, *self._others)}
