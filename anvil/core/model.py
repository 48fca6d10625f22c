"""The interface between the engine and a language model."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

from anvil.core.cancel_token import CancelToken, Flag
from anvil.core.records import OutputSchema
from anvil.core.values import Entry, ModelReply, Usage, Value


def legal_name(name: str) -> str:
    """A name that every model API takes, for a tool or a schema."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64] or "unnamed"


class ToolSpec(Value, frozen=True):
    """A tool as a model is told of it. ``parameters`` is the JSON Schema of an object."""

    name: str
    description: str
    parameters: dict[str, Any]


class ModelTraits(Value, frozen=True):
    """What the rest of Anvil may want to know of a model, whoever serves it."""

    family: Literal["claude", "gpt", "gemini", "deepseek", "other"] = "other"
    is_very_small: bool = False  # Under three billion parameters.
    accepts_images: bool | None = None  # None where it is not known.
    is_priced: bool = False  # Its replies say what they cost.


class ModelRequest(Value, frozen=True):
    """One request. Until a summary, ``entries`` starts with the very objects of the request before."""

    system: str
    entries: Sequence[Entry]
    tools: Sequence[ToolSpec] = ()
    allow_calls: bool = True  # False keeps the tools in the request but forbids calling them.
    schema: OutputSchema | None = None  # Use the provider's own schema mode.
    shown: bool = True  # Whether its text reaches the user, after which it must not be retried.
    dollars_left: Callable[[], float] | None = None  # No try starts once the earlier ones cost as much.
    found: Sequence[str] = ()  # The ``tools`` that ``find_tools`` added. They come last.
    cache_key: str = ""  # The same for conversations that start alike.
    rewritten: int = 0  # So many entries were there just after the latest summary.


class TextArrived(Value, frozen=True):
    text: str


class ThoughtArrived(Value, frozen=True):
    text: str


class UsageSoFar(Value, frozen=True):
    """What the provider has counted for a try that may yet break off."""

    usage: Usage


class Retrying(Value, frozen=True):
    """A try failed. What it delivered is void, and the next starts after ``delay`` seconds."""

    attempt: int
    delay: float
    cause: str


class Remark(Value, frozen=True):
    """One line for the user that is no part of the reply: a warning, or the progress of a download."""

    level: Literal["progress", "info", "warning"]
    text: str


FailureKind = Literal["overflow", "too_large", "rejected", "filtered", "stopped", "other"]


class ModelFailure(Value, frozen=True):
    """A request failed for good.

    ``overflow``: it did not fit the context window. ``rejected``: the server refused what it held, so the
    same request would be refused again. ``filtered``: the same, but by a content policy, so any request with
    that content would be. ``too_large``: it had too many bytes, which says nothing of the window.
    ``stopped``: the provider holds the conversation for review. ``other``: keys, quotas and the rest.
    """

    message: str
    kind: FailureKind = "other"
    images: tuple[str, ...] = ()  # The data of those that the provider blamed.


ModelEvent = TextArrived | ThoughtArrived | UsageSoFar | Retrying | Remark | ModelReply | ModelFailure


class Stream(Value, frozen=True):
    """Where a reply goes."""

    deliver: Callable[[ModelEvent], object]  # Never blocks; any thread may call it.
    token: CancelToken
    unpaused: Flag  # Clear while the user's client is behind: send and read nothing until it is set.
    # Stands in for ``token`` where a request is torn down. It is true as soon, but may call back later.
    teardown: CancelToken


class Model(Protocol):
    """One conversation's line to a model. No method may block."""

    @property
    def name(self) -> str:
        """The model's name, as ``provider::name``."""

    @property
    def context_window(self) -> int | None:
        """The size of the context window in tokens, where known."""

    @property
    def traits(self) -> ModelTraits: ...

    def start(self, request: ModelRequest, stream: Stream) -> None:
        """Deliver events, the last a ``ModelReply`` or a ``ModelFailure``. On a cancel, just hang up."""

    def release(self) -> None:
        """Let go of connections and caches. A later ``start`` makes new ones."""
