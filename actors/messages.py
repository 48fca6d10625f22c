"""What actors tell each other. Commands are imperatives, and facts are in the past tense."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from actors.cancel import CancelToken
from actors.errors import UsageError
from actors.events import CallQueued, Content, Event, Result
from actors.gate import Mode, Petition, Verdict
from actors.model import ModelEvent
from actors.ports import Address, Delegation, Landing
from actors.records import Image, Outcome, Part, Resource, Text, Value
from actors.results import storable
from actors.step import Call

# From the outside to a root session. The first three are public.


class Prompt(msgspec.Struct, frozen=True):
    """Start a prompt. With ``response_schema``, the final answer must be JSON that fits that JSON Schema."""

    content: Content | Sequence[Content]
    response_schema: dict[str, Any] | None = None
    schema_name: str = "response"

    def __post_init__(self) -> None:
        if not any(not isinstance(part, Text) or part.text.strip() for part in parts_of(self)):
            raise UsageError("The prompt is empty.")


class Cancel(msgspec.Struct, frozen=True):
    """Cancel the prompt that is running or, given its id, one lane alone."""

    lane: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.lane, str | None):
            raise UsageError(f"A lane is named by its id, not by {self.lane!r:.80}.")


class Answer(msgspec.Struct, frozen=True):
    """Answer a ``PermissionRequested``. Any option but ``allow`` and ``allow_always`` denies."""

    request_id: str
    option: str

    def __post_init__(self) -> None:
        if not isinstance(self.request_id, str):
            raise UsageError(f"An answer names its request by request_id, not by {self.request_id!r:.80}.")


def parts_of(prompt: Prompt) -> tuple[Part, ...]:
    content = prompt.content if isinstance(prompt.content, list | tuple) else [prompt.content]
    return tuple(map(_part, content))


def _part(content: object) -> Part:
    match content:
        case str():
            return Text(storable(content))
        case Image(media_type=str(media_type), data=str(data)):
            return Image(storable(media_type), storable(data))
        case Resource(uri=str(uri), content=str() | None as text, name=str(name)):
            return Resource(storable(uri), text and storable(text), storable(name))
        case Image():
            raise UsageError("An Image takes its media type, and its data as base64 text.")
    raise UsageError(f"A prompt holds text, anvil.Image and anvil.Resource, not {content!r:.80}.")


class Submit(Value, frozen=True, eq=False):
    """A prompt with a listener of its own. The answer to an ``ask`` is an error, or None."""

    prompt: Prompt
    listener: Callable[[Event], object] | None = None


class Retract(Value, frozen=True):
    """Cancel this prompt, and no later one."""

    submission: Submit


class SetMode(Value, frozen=True):
    mode: Mode


class Close(Value, frozen=True):
    """Cancel, and stop once the prompt has ended."""


# To any session, as the answers that its agent loop waits for. A ticket that is not the latest is dropped.


class Interrupted(Value, frozen=True):
    """The token was signalled."""


class Saved(Value, frozen=True):
    error: str | None


class ModelSpoke(Value, frozen=True):
    ticket: object
    event: ModelEvent


class ErrandDone(Value, frozen=True):
    ticket: object
    value: object = None
    error: str | None = None


class Crashed(Value, frozen=True):
    cause: str


# Between a session, its dispatcher and the workers.


class RunStep(Value, frozen=True):
    calls: Sequence[Call]


class RunCall(Value, frozen=True):
    index: int
    call: Call
    landing: Landing | None = None


class CallReturned(Value, frozen=True):
    index: int
    outcome: Outcome | Landing
    started: float | None


class ResultSaved(Value, frozen=True):
    index: int
    outcome: Outcome


class GraceExpired(Value, frozen=True):
    """The calls that still run have had their time to heed the cancel."""


class Report(Value, frozen=True):
    """Pass this event on, towards the outside."""

    event: Event


class StepFinished(Value, frozen=True):
    """``outcomes`` are by dispatch index. A cancel leaves None for a call that never started."""

    outcomes: Sequence[Outcome | None]


# Between any worker and the gate in the root session.


class Authorize(Value, frozen=True, eq=False):
    worker: Address
    token: CancelToken
    lane: str | None
    call: CallQueued
    petition: Petition


class Decided(Value, frozen=True):
    verdict: Verdict


class Release(Value, frozen=True):
    """The call that was authorized is over."""

    call_id: str


# Between the root session, its lanes, and the workers that hold their calls.


class StartLane(Value, frozen=True):
    worker: Address
    card_id: str
    delegation: Delegation


class Begin(Value, frozen=True):
    """A lane's first message, so that its work starts on its own thread."""


class StopLane(Value, frozen=True):
    """With a ``cause`` the lane has failed, and without one it is cancelled."""

    cause: str | None = None


class LaneReported(Value, frozen=True):
    lane: str
    event: Event


class LaneEnded(Value, frozen=True):
    lane: str
    result: Result
    outcome: Outcome
