"""The definition of a subagent, and how agents and skills are listed for a model."""

from __future__ import annotations

import re
from collections.abc import Sequence

import msgspec

from anvil.catalog.tool_names import tool_list, unscoped
from anvil.core.errors import UsageError

_SHORTEST_USEFUL = 12
MAX_NAME_LENGTH = 255


class Agent(msgspec.Struct, frozen=True):
    """A subagent that the model can delegate to with the ``task`` tool.

    Pass it in ``Runtime(agents=[...])``, where it wins over any file that defines the same name. Nothing
    here can grant more than the session has. A wrong value raises ``UsageError``.

    Attributes:
        name: What the model calls it by: one line of at most 255 characters.
        description: When to use it. This is all that the delegating model knows of it.
        instructions: Its system prompt.
        tools: The only tools that it gets, as a list or a comma string of built-in, Claude-style, MCP or
            host names. ``None``, ``"*"`` or ``"all"`` means all, and ``[]`` none. Kept as a tuple or None.
        disallowed_tools: Tools that are removed after ``tools``, in the same forms. Kept as a tuple.
        read_only: Keeps it read-only even when it is started with ``permission_mode: inherit``.
        max_turns: The most model requests that one lane may make. 0 adds no limit.
        model: A key of the ``model_aliases`` setting. Anything else means the session's model.
        timeout_secs: A deadline for each lane, if ``lane_controls`` is on. 0 adds no limit.
        token_budget: Input plus output tokens for each lane, if ``lane_controls`` is on. 0 adds no limit.
        project_instructions: Also gives it the instructions that the root has, such as ``AGENTS.md``.
    """

    name: str
    description: str
    instructions: str
    tools: Sequence[str] | None = None
    disallowed_tools: Sequence[str] = ()
    read_only: bool = False
    max_turns: int = 0
    model: str | None = None
    timeout_secs: float = 0
    token_budget: int = 0
    project_instructions: bool = False

    def __post_init__(self) -> None:
        check_heading(self.name, self.description)
        _require(isinstance(self.instructions, str), "instructions must be text")
        _require(isinstance(self.read_only, bool), "read_only must be True or False")
        _require(isinstance(self.project_instructions, bool), "project_instructions must be True or False")
        _require(isinstance(self.model, str | None), "model must be text")
        for key, count in (("max_turns", self.max_turns), ("token_budget", self.token_budget)):
            _require(type(count) is int and count >= 0, f"{key} must be a whole number, 0 or more")
        _require(
            type(self.timeout_secs) in (int, float) and 0 <= self.timeout_secs <= 1e9,
            "timeout_secs must be a number from 0 to 1e9",
        )
        allowed = ("*",) if self.tools is None else tool_list("tools", self.tools)
        denied = tool_list("disallowed_tools", self.disallowed_tools)
        for entry in denied:  # One that matched nothing would leave the agent what it was meant to lose.
            is_name = re.fullmatch(r"(?i)\*|(?!all$|true$)[^\W\d][\w.*-]*", unscoped(entry))
            _require(bool(is_name), f"the disallowed tool {entry[:60]!r} is not a tool name")
        msgspec.structs.force_setattr(self, "tools", None if means_all(allowed) else allowed)
        msgspec.structs.force_setattr(self, "disallowed_tools", denied)


def check_heading(name: object, description: object) -> None:
    """Check the name and the description of an agent or a skill."""
    _require(
        isinstance(name, str) and 0 < len(name.strip()) <= MAX_NAME_LENGTH,
        f"name must be text of 1 to {MAX_NAME_LENGTH} characters",
    )
    _require(not re.search(r"[\x00-\x1f\x7f-\x9f]", str(name)), "name must be one line of plain text")
    _require(isinstance(description, str | None), "description must be text")
    _require(bool(description and str(description).strip()), "description is required")


def means_all(entries: Sequence[str]) -> bool:
    return "*" in entries or " ".join(entries).casefold() in ("all", "all tools")


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise UsageError(message)


def describe(items: Sequence[tuple[str, str]], budget: int) -> str:
    """A ``- name: description`` line for each item, in at most ``budget`` bytes unless the names need more.

    Short descriptions stay whole, and the long ones share the rest equally.
    """
    tails = [f": {' '.join(description.split())}".encode() for _, description in items]
    room = budget - sum(len(f"- {name}\n".encode()) for name, _ in items)
    share = room
    for index, size in enumerate(sorted(map(len, tails))):
        share = room // (len(tails) - index)
        if size > share:
            break
        room -= size

    def shortened(tail: bytes) -> str:
        if len(tail) <= share:
            return tail.decode()
        cut = tail[: share - 3].rstrip() + b"..."
        return cut.decode(errors="ignore") if share >= _SHORTEST_USEFUL else ""

    return "\n".join(f"- {name}{shortened(tail)}" for (name, _), tail in zip(items, tails, strict=True))
