"""Which tools a runtime offers, beside those of MCP servers."""

from __future__ import annotations

import copy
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
        self,
        settings: Settings,
        built_in: Sequence[str] | None,
        functions: Sequence[Callable[..., Any]],
        *,
        has_agents: bool,
    ) -> None:
        self.offered = _offered(built_in, settings) | ({TASK} if has_agents else set())
        self.from_host: list[HostTool] = []
        self._add(functions)

    def with_more(self, functions: Sequence[Callable[..., Any]]) -> ToolChoice:
        """Return a session's choice. Each of its tools replaces a host tool of the same name."""
        choice = copy.copy(self)
        choice._add(functions)
        return choice

    def _add(self, functions: Sequence[Callable[..., Any]]) -> None:
        added = [adapt(function) for function in functions]
        names = _distinct_names([tool.spec.name for tool in added], self.offered)
        self.from_host = [*(tool for tool in self.from_host if tool.spec.name not in names), *added]
        self.host_names = [tool.spec.name for tool in self.from_host]
        self.reserved_names = {*BUILT_IN, *self.host_names}


def _offered(wanted: Sequence[str] | None, settings: Settings) -> set[str]:
    offered: set[str] = set()
    for entry in BUILT_IN if wanted is None else tool_list("builtin_tools", wanted):
        names = tool_names.expand(entry) or (entry.casefold(),)
        if not set(names) <= set(BUILT_IN):
            raise UsageError(f"{entry!r} is no built-in tool. They are {', '.join(BUILT_IN)}.")
        offered.update(names)
    return offered - {"web_search", "web_fetch"} if settings.no_web else offered


def _distinct_names(names: list[str], built_in: set[str]) -> list[str]:
    for position, name in enumerate(names):
        if name in built_in:
            raise UsageError(
                f"A built-in tool is named {name}. Rename yours, or leave it out of builtin_tools."
            )
        if name in names[:position]:
            raise UsageError(f"Two tools are named {name}.")
    return names
