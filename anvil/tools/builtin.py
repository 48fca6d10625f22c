"""The built-in tools that need only a workspace."""

from __future__ import annotations

from actors.tool import Tool
from anvil.tools.git_inspect import GitInspect
from anvil.tools.plan import UpdatePlan
from anvil.tools.read import ListDirectory, ReadFile
from anvil.tools.search import FindFiles, GrepSearch
from anvil.tools.shell import RunShellCommand
from anvil.tools.workspace import Workspace
from anvil.tools.write import Edit, WriteFile


def file_tools(workspace: Workspace) -> list[Tool]:
    return [
        ReadFile(workspace),
        ListDirectory(workspace),
        FindFiles(workspace),
        GrepSearch(workspace),
        GitInspect(workspace),
        WriteFile(workspace),
        Edit(workspace),
        RunShellCommand(workspace),
        UpdatePlan(),
    ]
