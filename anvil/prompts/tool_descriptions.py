"""Fits the tools to each family of models: how they are described, and how a very small model gets to edit.

A description changes only what a model is shown. Every tool takes all of its arguments from any model.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeGuard

import msgspec
from msgspec.structs import replace

from anvil.core.model import ModelTraits, ToolSpec
from anvil.core.tool import Tool
from anvil.core.values import Entry, ModelReply, ToolCall, Turn, Value
from anvil.engine.prompt_config import PromptConfig
from anvil.engine.tool_index import FIND_TOOLS, ToolIndex, definition
from anvil.mcp.tool import McpTool
from anvil.tools.base import BuiltinTool
from anvil.tools.plans import UpdatePlan
from anvil.tools.read import ReadFile
from anvil.tools.registry import TASK, FindTools
from anvil.tools.shell import BackgroundCommand
from anvil.tools.write import Edit, WriteFile

ON_DEMAND_BYTES = 20_000

# What follows a tool's own description, for a capable model.
_ADVICE = {
    "read_file": "Read a whole file unless it is long.",
    "grep_search": "Unlike grep in a shell, it needs no approval.",
    "write_file": "To change a part, use edit.",
    "run_shell_command": "cd and variables do not carry over. For files, use the other tools.",
    "update_plan": "Keep it current, with one step in_progress.",
}
_FAMILY_ADVICE = {
    "gpt": {"edit": "There is no apply_patch: use this.", "read_file": "Omit arguments you do not need."},
    "gemini": {"edit": "Give strings literally: add no backslashes."},
}

_INDEX = "more_code_tools"
_MAIN_IN_BIFROST = {"search_symbols", "get_symbol_sources", "get_summaries", "scan_usages_by_location"}


class _Simple(Value, frozen=True):
    """A tool for a very small model, which fills in every argument that it is shown.

    It sees only the required ones, unless ``arguments`` describes others, which it must then give too.
    """

    description: str = ""  # In place of the tool's own.
    arguments: Mapping[str, str] = {}
    optional: tuple[str, ...] = ()


_SIMPLE = {
    "read_file": _Simple("Read a file."),
    "list_directory": _Simple("List the files in a folder.", {"path": "Relative path"}),
    "grep_search": _Simple(
        "Find where a function, class, variable or text is in the project, and its value.",
        {"pattern": "The name to look for"},
    ),
    "git_inspect": _Simple("Read Git history: log lists the commits."),
    "write_file": _Simple("Create a new file.", {"content": "The whole content"}),
    "edit": _Simple(
        "Change a line of a file.",
        {"old_string": "The whole line as it is now", "new_string": "The whole line after the change"},
        optional=("replace_all",),
    ),
    "run_shell_command": _Simple(
        "Run a shell command. Also to delete (rm), rename (mv) or copy (cp) a file."
    ),
    "task": _Simple(
        "Have an explore agent, or another agent, find or do something. Call it once for each agent.",
        {"description": "A few words"},
    ),
}


def specs_for(traits: ModelTraits, tools: Mapping[str, Tool]) -> dict[str, ToolSpec]:
    """The tools that a model is told of, by name. Those of a host or an MCP server stay as they are."""
    specs = {}
    for name, tool in tools.items():
        if traits.is_very_small and (
            isinstance(tool, UpdatePlan | BackgroundCommand) or _is_from_bifrost(tool)
        ):
            continue  # Bifrost is attached unasked, and would more than double the request.
        if not isinstance(tool, BuiltinTool):
            specs[name] = tool.spec
        elif traits.is_very_small:
            specs[name] = _simplified(tool.spec, _SIMPLE.get(name, _Simple()))
        else:
            specs[name] = _advised(tool.spec, traits)
    return specs


def with_bifrost_index(config: PromptConfig) -> PromptConfig:
    """Describe only Bifrost's main tools in full. The rest stay in reach through an index."""
    # The tools of a user's server of that name are never bare.
    bare = {name for name, tool in config.tools.items() if _is_from_bifrost(tool) and name == tool.bare}
    listed = {spec.name: spec for spec in config.specs if spec.name in bare - _MAIN_IN_BIFROST}
    if not listed or _INDEX in config.tools:
        return config
    index = ToolIndex(_INDEX, "Run another code-intelligence tool.", listed)
    described = {spec.name: spec for spec in (*config.specs, index.spec) if spec.name not in listed}
    return replace(config, tools={**config.tools, _INDEX: index}, described=described)


def with_tools_on_demand(config: PromptConfig) -> PromptConfig:
    """Replace long definitions of host and MCP tools with their names and ``find_tools``."""
    own = {name for name, tool in config.tools.items() if isinstance(tool, BuiltinTool | ToolIndex)}
    own |= {name for name, tool in config.tools.items() if _is_from_bifrost(tool)}
    others = {spec.name: spec for spec in config.specs if spec.name not in own}
    size = sum(len(definition(spec).encode()) for spec in others.values())
    if size <= ON_DEMAND_BYTES or FIND_TOOLS in config.tools:
        return config
    finder = FindTools(others)
    described = {spec.name: spec for spec in (*config.specs, finder.spec) if spec.name not in others}
    return replace(config, tools={**config.tools, FIND_TOOLS: finder}, described=described, on_demand=others)


def _is_from_bifrost(tool: Tool) -> TypeGuard[McpTool]:
    return isinstance(tool, McpTool) and tool.server == "bifrost"


def _advised(spec: ToolSpec, traits: ModelTraits) -> ToolSpec:
    advice = (_ADVICE.get(spec.name), _FAMILY_ADVICE.get(traits.family, {}).get(spec.name))
    parameters = spec.parameters
    if spec.name == TASK:  # Without its enum, it also takes an agent that is added later.
        properties = parameters["properties"] | {"subagent_type": {"type": "string"}}
        parameters = parameters | {"properties": properties}
    return ToolSpec(spec.name, " ".join([spec.description, *filter(None, advice)]), parameters)


def _simplified(spec: ToolSpec, simple: _Simple) -> ToolSpec:
    known = spec.parameters["properties"]
    required = list(dict.fromkeys([*spec.parameters["required"], *simple.arguments]))
    properties = {name: known[name] for name in (*required, *simple.optional)}
    for name, description in simple.arguments.items():
        properties[name] = {"type": known[name]["type"], "description": description}
    if agents := properties.get("subagent_type", {}).get("enum"):
        agents = sorted(agents, key=lambda name: name != "explore")  # The model leans to the first.
        properties["subagent_type"] = {"type": "string", "enum": agents}
    parameters = {"type": "object", "properties": properties, "required": required}
    return ToolSpec(spec.name, simple.description or spec.description, parameters)


class _FileCall(msgspec.Struct):
    file_path: str


def reviser_for(
    traits: ModelTraits, tools: Collection[str]
) -> Callable[[ModelReply, Sequence[Entry]], ModelReply] | None:
    applies = traits.is_very_small and ReadFile.name in tools and Edit.name in tools
    return _read_first if applies else None


def _read_first(reply: ModelReply, history: Sequence[Entry]) -> ModelReply:
    """Take a very small model's edit of a file that it has not read as a request to read the file.

    Such a model guesses at ``old_string``, and repeats a guess that is in its history, whatever the error
    says. All of the reply's calls give way, since the later ones may count on the edit.
    """
    edited = _paths(reply.calls, Edit.name)
    if not edited or reply.stop != "end_turn":
        return reply
    earlier = [call for entry in history if isinstance(entry, Turn) for call in entry.reply.calls]
    seen = {*_paths(earlier, ReadFile.name), *_paths([*earlier, *reply.calls], WriteFile.name)}
    reads = tuple(
        ToolCall("", ReadFile.name, msgspec.json.encode(_FileCall(path)).decode())
        for path in dict.fromkeys(edited)
        if path not in seen
    )
    return msgspec.structs.replace(reply, calls=reads) if reads else reply


def _paths(calls: Sequence[ToolCall], tool: str) -> list[str]:
    paths = []
    for call in calls:
        if call.name == tool:
            # A call that cannot be read fails later, with the reason.
            with contextlib.suppress(msgspec.DecodeError, RecursionError, UnicodeError):
                paths.append(os.path.normpath(msgspec.json.decode(call.arguments, type=_FileCall).file_path))
    return paths
