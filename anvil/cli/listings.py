"""``anvil agents``, ``anvil models`` and ``anvil sessions``."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

import anvil
from anvil.cli.launch import launch
from anvil.cli.terminal import complain, inert, json_line, one_line


def show_listing(flags: Mapping[str, Any]) -> int:
    runtime, settings = launch(flags)
    data: object
    with runtime:
        match flags["command"]:
            case "agents":
                data = agents = runtime.list_agents(settings.cwd or ".")
                lines = _agents(agents)
            case "models":
                data = models = runtime.list_models()
                lines = _models(models)
                for problem in models.problems:
                    complain(problem)
            case _:
                sessions = runtime.list_sessions(flags.get("cwd"))
                data = {"sessions": list(map(_session, sessions))}
                lines = _sessions(sessions)
    if flags.get("json"):
        print(msgspec.json.format(json_line(data)))
    else:
        print(inert("\n".join(lines)), flush=True)
    return 0


def _agents(listing: anvil.AgentListing) -> Iterator[str]:
    for agent in listing.agents:
        yield f"{agent.name}  ({agent.source})"
        yield f"  {textwrap.shorten(agent.description[:1000], 160, placeholder='...')}"
        yield f"  file: {agent.path}"
        yield f"  tools: {'all' if agent.tools is None else ', '.join(agent.tools) or 'none'}"
        if agent.read_only:
            yield "  always read-only"
        if agent.max_turns:
            yield f"  max turns: {agent.max_turns}"
        yield from (f"  overrides: {path}" for path in agent.overrides)
    if not listing.agents:
        yield "No agents are defined."
    if listing.diagnostics:
        yield "\nSkipped, or loaded with a caveat:"
        yield from (f"  {problem}" for problem in listing.diagnostics)


def _models(listing: anvil.ModelListing) -> Iterator[str]:
    for model in listing.models:
        yield one_line(model.id) + (f"  ({model.context_window:,} tokens)" if model.context_window else "")
    if not listing.models:
        yield "No model was found. Set a provider's key, start Ollama, or install the `local` extra."


def _sessions(sessions: list[anvil.SessionInfo]) -> Iterator[str]:
    for info in sessions:
        when = info.updated_at.astimezone()
        yield f"{info.id}  {when:%Y-%m-%d %H:%M}  {info.cwd}  {info.title or '(no prompt)'}"
    if not sessions:
        yield "No sessions are stored."


def _session(info: anvil.SessionInfo) -> dict[str, object]:
    return {"session_id": info.id, "cwd": info.cwd, "title": info.title, "updated_at": info.updated_at}
