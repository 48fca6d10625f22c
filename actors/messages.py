"""What actors tell each other. Commands are imperatives, and facts are in the past tense."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import Context

import msgspec

from anvil.actors.system import Address
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import UsageError
from anvil.core.events import CallQueued, Event, Result
from anvil.core.model import ModelEvent, Retrying
from anvil.core.prompt import Prompt
from anvil.core.records import Record, Resumed
from anvil.core.tool import Label
from anvil.core.values import Card, CheckResult, DeniedCall, Diff, Outcome, Usage, Value
from anvil.engine.conversation import Ask, Exchange
from anvil.engine.delegation import Delegation, Proposal, Trial, Worktree
from anvil.engine.lane_life import LaneLife
from anvil.engine.step import Call
from anvil.permissions.policy import AskUser, PermissionCheck, Verdict

# From the outside to a root session. ``Prompt`` and the first two here are public.


class Cancel(msgspec.Struct, frozen=True):
    """Cancel the prompt that is running or, given its id, one lane alone."""

    lane: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.lane, str | None):
            raise UsageError(f"A lane is named by its id, not by {self.lane!r:.80}.")


class Answer(msgspec.Struct, frozen=True):
    """Answer a ``PermissionRequested`` with one of its ``options``. Anything else denies.

    The model is told the ``reason`` for a denial.
    """

    request_id: str
    option: str
    reason: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.request_id, str):
            raise UsageError(f"An answer names its request by request_id, not by {self.request_id!r:.80}.")
        if not isinstance(self.reason, str | None):
            raise UsageError(f"A reason is text, not {self.reason!r:.80}.")


class Submit(Value, frozen=True, eq=False):
    """A prompt with a listener of its own, or without a prompt the order to resume the last one.

    The answer to an ``ask`` is an error, or None.
    """

    prompt: Prompt | None
    listener: Callable[[Event], object] | None = None
    reads_text: bool = True  # Whether the listener has any use for text before it is whole.
    context: Context | None = None  # The caller's context variables.


class Steer(Value, frozen=True):
    """A message for the prompt that is running. The answer to an ``ask`` is an error, or None."""

    text: str


class Retract(Value, frozen=True):
    """Cancel this prompt, and no later one."""

    submission: Submit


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


class Crashed(Value, frozen=True):
    cause: str


# Between a session, its dispatcher and the workers.


class RunStep(Value, frozen=True):
    calls: Sequence[Call]


class RunCall(Value, frozen=True):
    index: int
    call: Call


class LandChange(Value, frozen=True):
    """The change of this call has come up in the merge queue. ``behind`` are those that wait after it."""

    index: int
    call: Call
    lane: LaneRun
    behind: Sequence[Worktree]


class RunTrials(Value, frozen=True):
    """Run these trials and stop all others. The worker gets a ``TrialEnded`` for the first, if any."""

    worker: Address
    trials: Sequence[Trial]


class TrialEnded(Value, frozen=True):
    verdict: CheckResult | str
    seconds: float = 0


class CallReturned(Value, frozen=True):
    index: int
    outcome: Outcome | LaneRun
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
    """The ``outcomes`` of a step, by dispatch index. A cancel leaves None for a call that never started."""

    outcomes: Sequence[Outcome | None]


# Between any worker and the gate in the root session.


class Authorize(Value, frozen=True, eq=False):
    worker: Address
    token: CancelToken
    lane: str | None
    call: CallQueued
    check: PermissionCheck
    ask: AskUser | None
    whole_diffs: tuple[Diff, ...] = ()


class Consult(Value, frozen=True, eq=False):
    """A yes-or-no question that belongs to no call. ``then`` takes the answer, on the root's thread."""

    label: Label
    token: CancelToken
    then: Callable[[bool], object]


class Decided(Value, frozen=True):
    verdict: Verdict


class Release(Value, frozen=True):
    """The call that was authorized is over."""

    call_id: str


# Between the root session, its lanes, and the workers that hold their calls.


class LaneRun(msgspec.Struct, eq=False):
    """One lane of a ``task`` call, as it passes from one worker to the next. One thread has it at a time.

    ``name`` starts the id of each of the lane's cards. ``note`` is added to the call's result.
    """

    id: str
    name: str
    delegation: Delegation
    life: LaneLife
    attempt: int | None = None
    proposal: Proposal | None = None
    denied: tuple[DeniedCall, ...] = ()
    used: Usage = Usage()
    seconds_left: float | None = None
    note: Callable[[Outcome], str] = lambda outcome: ""


class StartLane(Value, frozen=True):
    worker: Address
    card: Card
    run: LaneRun
    opening: Sequence[Record]


class Begin(Value, frozen=True):
    """A lane's first message, so that its work starts on its own thread."""


class StopLane(Value, frozen=True):
    """Stop a lane. With a ``cause`` it has failed, and without one it is cancelled."""

    cause: str | None = None


class LaneReported(Value, frozen=True):
    lane: str
    event: Event


class LaneEnded(Value, frozen=True):
    lane: str
    result: Result
    outcome: Outcome
    seconds_left: float | None = None


# To the tracer, which also gets every event. No front end shows these.


class CallTimed(Value, frozen=True):
    """A worker is done with a call. It has no ``outcome`` yet if its change waits in the merge queue."""

    call: Call
    index: int
    outcome: Outcome | None
    queued_ms: float
    duration_ms: float


class StepTimed(Value, frozen=True):
    serial: int
    safe: int
    duration_ms: float


class LandingTimed(Value, frozen=True):
    call_id: str
    status: str
    duration_ms: float


class RaceEnded(Value, frozen=True):
    call_id: str
    winner: int | None


# A ``Prompt``, a ``Resumed``, an ``Ask`` and a ``Call`` are traced as they start.
Traced = (
    Event
    | Prompt
    | Resumed
    | Ask
    | Retrying
    | Exchange
    | Call
    | CallTimed
    | StepTimed
    | LandingTimed
    | RaceEnded
)
