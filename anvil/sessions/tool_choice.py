"""Which tools a runtime offers, beside those of MCP servers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from anvil.catalog import tool_names
from anvil.catalog.tool_names import tool_list
from anvil.config.settings import Settings
from anvil.core.errors import UsageError
from anvil.tools.host import HostTool, adapt
from anvil.tools.registry import BUILT_IN, TASK


class ToolChoice:
    """The built-in tools that are switched on, and the host's own. A bad choice is a ``UsageError``."""

    def __init__(
        self, offered: set[str], functions: Sequence[Callable[..., Any]], inherited: Sequence[HostTool] = ()
    ) -> None:
        added: dict[str, HostTool] = {}
        for tool in map(adapt, functions):
            if (name := tool.spec.name) in offered:
                raise UsageError(
                    f"A built-in tool is named {name}. Rename yours, or leave it out of builtin_tools."
                )
            if name in added:
                raise UsageError(f"Two tools are named {name}.")
            added[name] = tool
        self.offered = offered
        self.from_host = [*(tool for tool in inherited if tool.spec.name not in added), *added.values()]
        self.host_names = [tool.spec.name for tool in self.from_host]
        self.reserved_names = {*BUILT_IN, *self.host_names}

    def with_more(self, functions: Sequence[Callable[..., Any]]) -> ToolChoice:
        """Return a session's choice. Each of its tools replaces a host tool of the same name."""
        return ToolChoice(self.offered, functions, self.from_host)


def offered_tools(wanted: Sequence[str] | None, settings: Settings, *, has_agents: bool) -> set[str]:
    """Return the names of the built-in tools that ``builtin_tools`` and the settings leave on."""
    offered = {TASK} if has_agents else set()
    for entry in BUILT_IN if wanted is None else tool_list("builtin_tools", wanted):
        names = tool_names.expand(entry) or (entry.casefold(),)
        if not set(names) <= set(BUILT_IN):
            raise UsageError(f"{entry!r} is no built-in tool. They are {', '.join(BUILT_IN)}.")
        offered.update(names)
    return offered - {"web_search", "web_fetch"} if settings.no_web else offered
