"""What ``Runtime.list_agents`` returns."""

from __future__ import annotations

from collections.abc import Iterable

import msgspec

from anvil.catalog.definitions import FoundAgent
from anvil.catalog.discovery import Catalog, check_models, check_tools
from anvil.catalog.files import Diagnostic
from anvil.catalog.tool_names import KnownTool, select
from anvil.sessions.runtime_services import RuntimeServices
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


def list_agents(runtime: RuntimeServices, catalog: Catalog) -> AgentListing:
    """Describe a catalog's agents. No server is started, so an entry that names one is taken on trust."""
    names = dict.fromkeys((*(name for name in BUILT_IN if name != TASK), *runtime.tools().host_names))
    local = [KnownTool(name) for name in names]
    agents = [found.agent for found in catalog.agents]
    entries = (entry for agent in agents for entry in (*(agent.tools or ()), *agent.disallowed_tools))
    known = local + _of_servers(entry for entry in dict.fromkeys(entries) if "(" not in entry)
    problems = (*check_tools(catalog, known), *check_models(catalog, runtime.settings.model_aliases))
    described = tuple(_describe(found, local) for found in catalog.agents)
    return AgentListing(described, (*catalog.diagnostics, *problems))


def _of_servers(entries: Iterable[str]) -> list[KnownTool]:
    return [KnownTool(entry) for entry in entries if entry.casefold().startswith("mcp__")]


def _describe(found: FoundAgent, local: list[KnownTool]) -> AgentInfo:
    agent, tools = found.agent, None
    if agent.tools is not None or agent.disallowed_tools:
        tools = tuple(select(local + _of_servers(agent.tools or ()), agent.tools, agent.disallowed_tools))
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
