"""What ``Runtime.list_agents`` returns."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import msgspec

from anvil.catalog import tool_names
from anvil.catalog.discovery import Catalog, FoundAgent, check_models, check_tools
from anvil.catalog.files import Diagnostic
from anvil.tools.registry import BUILT_IN, TASK


class AgentInfo(msgspec.Struct, frozen=True):
    """An agent in force.

    ``tools`` are resolved names, or None for all; MCP entries stay as written. ``path`` is None for an agent
    given in code, and ``overrides`` are the paths of the definitions that it shadows.
    """

    name: str
    description: str
    path: str | None
    tools: tuple[str, ...] | None
    max_turns: int | None
    disallowed_tools: tuple[str, ...]
    read_only: bool
    source: str
    overrides: tuple[str, ...]


class AgentListing(msgspec.Struct, frozen=True):
    """``diagnostics`` name each file that was skipped, or loaded with a caveat."""

    agents: tuple[AgentInfo, ...]
    diagnostics: tuple[Diagnostic, ...]


def list_agents(catalog: Catalog, host_tools: Sequence[str], aliases: Collection[str]) -> AgentListing:
    """No server is started for a listing, so an entry that names one is taken on trust."""
    written = (
        entry
        for found in catalog.agents
        for entry in (*(found.agent.tools or ()), *found.agent.disallowed_tools)
    )
    from_servers = (entry for entry in written if entry.casefold().startswith("mcp__") and "(" not in entry)
    names = dict.fromkeys((*(name for name in BUILT_IN if name != TASK), *host_tools))
    local = [tool_names.KnownTool(name) for name in names]
    known = local + [tool_names.KnownTool(entry) for entry in dict.fromkeys(from_servers)]
    agents = tuple(_describe(found, local) for found in catalog.agents)
    return AgentListing(
        agents, (*catalog.diagnostics, *check_tools(catalog, known), *check_models(catalog, aliases))
    )


def _describe(found: FoundAgent, local: Sequence[tool_names.KnownTool]) -> AgentInfo:
    agent, tools = found.agent, None
    if agent.tools is not None or agent.disallowed_tools:
        from_servers = [
            tool_names.KnownTool(e) for e in agent.tools or () if e.casefold().startswith("mcp__")
        ]
        tools = tuple(tool_names.select([*local, *from_servers], agent.tools, agent.disallowed_tools))
    return AgentInfo(
        agent.name,
        agent.description,
        found.path,
        tools,
        agent.max_turns or None,
        tuple(agent.disallowed_tools),
        agent.read_only,
        found.source,
        found.overrides,
    )
