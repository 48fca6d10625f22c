"""The values that a conversation is made of.

The store writes these values as JSON, so their tags and field names are the stored format. A new field with
a default is safe. Any other change needs a migration.
"""

from __future__ import annotations

from typing import Any, Literal

import msgspec

ToolKind = Literal["read", "search", "fetch", "edit", "execute", "think", "other"]
StopReason = Literal["end_turn", "max_tokens", "max_turn_requests", "refusal", "cancelled", "error"]
Purpose = Literal["turn", "summary", "correction"]

ERROR_PREFIX = "Error: "


class Value(msgspec.Struct, frozen=True, omit_defaults=True):
    """The base of Anvil's values. They are immutable, so that threads can share them."""


class Text(Value, frozen=True, tag="text"):
    text: str


class Hint(Value, frozen=True, tag="hint"):
    """Text that Anvil adds for the model. The user is never shown it."""

    text: str


class Image(Value, frozen=True, tag="image"):
    """An image: its media type, such as ``image/png``, and its bytes in base64."""

    media_type: str
    data: str


class Resource(Value, frozen=True, tag="resource"):
    """A document attached to a prompt, or only a link to one when ``content`` is None."""

    uri: str
    content: str | None = None
    name: str = ""

    @property
    def text(self) -> str:
        """The resource as the model reads it."""
        if self.content is None:
            return f"[{self.name or 'link'}]({self.uri})"
        return f"<attachment uri={self.uri!r}>\n{self.content}\n</attachment>"


Part = Text | Hint | Image | Resource  # All but Image have ``text``.


class Usage(Value, frozen=True):
    """Token counts, and their cost. ``input_tokens`` includes ``cached_tokens``.

    ``cost_usd`` is None if any of the tokens went to a model whose price is unknown.
    """

    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = None

    def __add__(self, other: Usage) -> Usage:
        if self.cost_usd is not None and other.cost_usd is not None:
            cost = round(self.cost_usd + other.cost_usd, 12)
        elif _NOTHING_USED in (self, other):  # So no price is missing.
            return other if self == _NOTHING_USED else self
        else:
            cost = None
        return Usage(
            self.input_tokens + other.input_tokens,
            self.cached_tokens + other.cached_tokens,
            self.output_tokens + other.output_tokens,
            cost,
        )


_NOTHING_USED = Usage()


class ToolCall(Value, frozen=True):
    """A call as the model wrote it.

    A provider may deliver any ``id`` and ``arguments``. By the time they return to it in a ``Turn``, the id
    is unique and not empty, and the arguments are the text of a JSON object.
    """

    id: str
    name: str
    arguments: str
    provider_data: Any = msgspec.field(default=None, name="sealed")


class ModelReply(Value, frozen=True):
    """One answer of a model, with its calls in the model's order.

    ``provider_data``, here and in each call, is JSON data that only ``provider`` understands and may be sent.

    With ``malformed``, the provider threw away a call that it could not accept, and ``calls`` is empty. A
    ``max_tokens`` reply that has calls was cut inside the last. ``explanation`` is what the provider said of
    a refusal or a malformed call, as one printable line.
    """

    text: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    stop: Literal["end_turn", "max_tokens", "refusal"] = "end_turn"
    usage: Usage = Usage()
    provider: str = ""
    provider_data: Any = msgspec.field(default=None, name="sealed")
    malformed: bool = False
    explanation: str = ""
    may_be_unfinished: bool = False  # It ended as if calls followed, or with no reason at all.


class Diff(Value, frozen=True):
    """A change to the file at an absolute ``path``. ``old`` is None for a new file.

    Of a large file they hold one region, which starts at ``old_line`` and at ``new_line``.
    """

    path: str
    old: str | None
    new: str
    old_line: int = 1
    new_line: int = 1


class PlanStep(Value, frozen=True):
    """One line of the model's plan."""

    step: str
    status: Literal["pending", "in_progress", "completed"]


class SkillActivated(Value, frozen=True, tag="skill"):
    """A skill came into force: a record if the user asked for it, and part of an outcome if the model did."""

    name: str
    folder: str
    instructions: str


class DeniedCall(Value, frozen=True):
    """A call that the user rejected, or that the mode, a rule or a hook refused."""

    tool: str
    title: str


class CheckResult(Value, frozen=True):
    """How the command that defines "done" ended. ``output`` holds both of its streams.

    A ``flaky`` one passed only when it was run again.
    """

    command: str
    status: Literal["passed", "failed"]
    output: str
    flaky: bool = False

    @property
    def report(self) -> str:
        """The result as a model reads it."""
        return f"The check `{self.command}` {self.status}:\n{self.output.rstrip() or '(no output)'}"


class ChangeReport(Value, frozen=True):
    """What became of a worktree lane's change. ``files`` are relative to the session's directory.

    ``patch`` is the path of a kept change's patch, and ``bundles`` are those of the lane's own commits.
    """

    status: Literal["landed", "kept"]
    files: tuple[str, ...]
    patch: str | None = None
    bundles: tuple[str, ...] = ()


class FileSeen(Value, frozen=True):
    """What a model has seen of a file whose content has this ``digest``: all but the ``unread`` bytes."""

    path: str
    digest: str
    unread: tuple[tuple[int, int], ...] = ()
    longest_read: int = 0  # The size of the longest result that showed it.
    is_own: bool = False  # The model wrote the file, and has never read it.
    was_cut: bool = False  # Something added to the result pushed part of the file out of it.


class Outcome(Value, frozen=True):
    """What came of a call: ``text`` and ``images`` for the model, ``diffs`` and ``plan`` for the user.

    ``cause`` says why it failed, where ``text`` holds more than that. ``denied`` names the call itself, if it
    was denied, and those of its lane.
    """

    text: str
    failed: bool = False
    images: tuple[Image, ...] = ()
    diffs: tuple[Diff, ...] = ()
    plan: tuple[PlanStep, ...] | None = None
    skill: SkillActivated | None = None
    cause: str | None = None
    denied: tuple[DeniedCall, ...] = ()
    check: CheckResult | None = None  # The last one that its lane was held to.
    seen: FileSeen | None = None
    change: ChangeReport | None = None

    @property
    def labelled_text(self) -> str:
        """The text as the model reads it, with a failure marked once."""
        needs_label = self.failed and not self.text.startswith(ERROR_PREFIX.rstrip())
        return ERROR_PREFIX + self.text if needs_label else self.text


class ToolResult(Value, frozen=True):
    """An outcome as the model reads it."""

    provider_call_id: str
    text: str
    failed: bool = False
    images: tuple[Image, ...] = ()


class Card(Value, frozen=True):
    """A tool call as the user sees it. ``id`` is unique in the session; ``locations`` are absolute paths.

    ``agent`` is set for a call that is meant to start or resume a lane, and so is that lane's number.
    """

    id: str
    tool: str
    title: str
    kind: ToolKind = "other"
    locations: tuple[str, ...] = ()
    agent: str | None = None
    lane_number: int | None = None


class StructuredOutput(msgspec.Struct, frozen=True):
    """How the final answer fared against the prompt's schema."""

    schema_name: str
    status: Literal["success", "validation_error"]
    validated_output: Any = None
    errors: tuple[str, ...] = ()


# The entries of a transcript: what a model is sent.


class UserMessage(Value, frozen=True, tag="user"):
    """A message to the model. One that ``steers`` is for the prompt that was running, and starts none."""

    parts: tuple[Part, ...]
    steers: bool = False

    @property
    def is_request(self) -> bool:
        """Whether it starts a prompt or a lane: a user or a parent wrote it, rather than Anvil."""
        return not self.steers and not all(isinstance(part, Hint) for part in self.parts)


class Turn(Value, frozen=True):
    """A reply and one result for each of its calls, in dispatch order. Being one value, they never part."""

    reply: ModelReply
    results: tuple[ToolResult, ...] = ()


Entry = UserMessage | Turn
