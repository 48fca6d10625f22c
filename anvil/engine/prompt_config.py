"""What a prompt or a lane works with, and how the engine asks for that."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Protocol

from anvil.core.cancel_token import CancelToken
from anvil.core.events import Notice
from anvil.core.model import Model, ToolSpec
from anvil.core.prompt import Prompt
from anvil.core.records import Environment, OutputSchema, Record, Redone, Undone
from anvil.core.seen_files import SeenFiles
from anvil.core.tool import Arguments, Tool
from anvil.core.values import (
    Card,
    CheckResult,
    Entry,
    Hint,
    ModelReply,
    Outcome,
    SkillActivated,
    StopReason,
    StructuredOutput,
    Usage,
    Value,
)
from anvil.engine.progress import PromptProgress
from anvil.engine.transcript import Transcript
from anvil.permissions.policy import Advice
from anvil.permissions.rules import NO_RULES, Rules


class OutputCheck(Protocol):
    """Judges a final answer against the prompt's schema."""

    @property
    def schema(self) -> OutputSchema: ...

    def check(self, answer: str, token: CancelToken) -> StructuredOutput: ...


class Screened(Value, frozen=True):
    """The arguments that a call goes on with, and what the hooks advise the policy."""

    arguments: Arguments
    advice: Advice = Advice.NONE


class StepNotes(Value, frozen=True):
    """What hooks leave after a step: ``hints`` for a model that lacks them, and a reason to end now."""

    hints: Sequence[str] = ()
    stop: StopReason | None = None


class CallHooks(Protocol):
    """Serves one prompt or lane. ``before`` and ``after`` run on a worker, and may block or raise."""

    def before(self, card: Card, arguments: Arguments, token: CancelToken) -> Screened: ...

    def after(self, card: Card, arguments: Arguments, outcome: Outcome, token: CancelToken) -> Outcome:
        """Return the outcome that the call ends with. A call that raised does not get here."""

    def end_step(self) -> StepNotes:
        """Hand over what the step's hooks left. It runs on the session's thread, so it does no I/O."""


class Review(Value, frozen=True):
    """What a reviewer made of an answer: ``records`` to keep and, to send the model back, what to tell it."""

    send_back: str | None = None
    records: Sequence[Record] = ()
    check: CheckResult | None = None  # If it judged by one.


class AnswerReviewer(Protocol):
    """Has a say whenever the model would end its work. It runs off the session's thread, and may block.

    Each serves one prompt or lane, and itself bounds how often it sends the model back.
    """

    def review(self, answer: str, token: CancelToken) -> Review: ...


class Retooling(Value, frozen=True):
    """How a prompt takes up tools that have changed. ``is_due`` does no I/O, and ``apply`` may block."""

    is_due: Callable[[PromptConfig], bool]
    apply: Callable[[PromptConfig], PromptConfig]


class BriefingChange(Value, frozen=True):
    """The current ``text`` of a part of the briefing, and the ``heading`` of a message that tells of it."""

    heading: str
    text: str
    is_in_prefix: bool  # The system prompt or the tools say the same.


# What has happened since the last request: for the model or, as a notice, for the user. It does no I/O.
News = Callable[[], Iterable[BriefingChange | Hint | Notice]]


class PromptConfig(Value, frozen=True):
    """All that one prompt or one lane works with. Only ``retooling`` changes it, between steps.

    ``opening`` is recorded first: the request, and what comes with it.
    """

    model: Model
    system: str
    opening: Sequence[Record]
    tools: Mapping[str, Tool]
    max_turns: int = 0
    token_budget: int = 0
    output: OutputCheck | None = None
    hooks: CallHooks | None = None
    reviewers: Sequence[AnswerReviewer] = ()  # In order, up to the first that sends the model back.
    max_cost_usd: float = 0  # For a prompt with its lanes.
    described: Mapping[str, ToolSpec] | None = None  # What the model is told, if not each tool's own spec.
    rules: Rules = NO_RULES  # Only to order a step and to hide denied tools. The policy enforces them.
    max_repeats: int = 0
    environment: Environment | None = None  # The root's, to be recorded if it is new.
    revise: Callable[[ModelReply, Sequence[Entry]], ModelReply] | None = None  # Before a reply is recorded.
    attempts: Callable[[Sequence[Entry]], Tool] | None = None  # Is called in the model's place.
    retooling: Retooling | None = None
    out_of_scope: Collection[str] = ()  # The tools that a lane's mode keeps from it. A call to one is denied.
    on_demand: Mapping[str, ToolSpec] = {}  # The tools that join its requests once ``find_tools`` finds them.
    changes: Sequence[BriefingChange] = ()
    news: News = tuple
    cache_key: str = ""
    inherited_specs: Sequence[ToolSpec] | None = None  # A forked lane is told of its parent's tools.
    on_request: Callable[[PromptConfig, Transcript], object] | None = None  # It must not block.

    @property
    def specs(self) -> list[ToolSpec]:
        if self.inherited_specs is not None:
            return list(self.inherited_specs)
        shown = {name: tool.spec for name, tool in self.tools.items() if name not in self.rules.deny.tools}
        if self.described is None:
            return list(shown.values())
        return [spec for name, spec in self.described.items() if name in shown]


class SessionState(Value, frozen=True):
    """A session as it stands when a prompt begins."""

    usage: Usage
    context_tokens: int
    skills: tuple[SkillActivated, ...]
    seen: SeenFiles
    environment: Environment | None = None


class DirectAnswer(Value, frozen=True):
    """The answer to a prompt that needs no model, or that is kept from it."""

    text: str
    stop: StopReason = "end_turn"


class CompactNow(Value, frozen=True):
    """The prompt asks for a summary in place of the history."""

    model: Model
    focus: str
    config: PromptConfig | None = None  # With it, the request can extend the conversation.


class CallFirst(Value, frozen=True):
    """A command file wants a call's result in its text. ``then`` takes that, off the session's thread."""

    config: PromptConfig
    card_id: str
    tool: str
    arguments: Arguments
    then: Callable[[Outcome], Prepared]


class UndoResult(Value, frozen=True):
    """What to tell the user and, unless it was refused, its record and what is left of the history."""

    text: str
    record: Undone | Redone | None = None
    transcript: Transcript | None = None
    conflicts: tuple[str, ...] = ()


class UndoNow(Value, frozen=True):
    """The prompt asks for the last one to be taken back. ``run`` may block."""

    run: Callable[[], UndoResult]


Prepared = PromptConfig | DirectAnswer | CompactNow | UndoNow | CallFirst


class PromptPreparer(Protocol):
    """Works out what a prompt needs. It runs off the session's thread, and may block."""

    def prepare(self, prompt: Prompt, state: SessionState, token: CancelToken) -> Prepared: ...

    def resume(self, progress: PromptProgress, state: SessionState, token: CancelToken) -> PromptConfig:
        """The config for an interrupted prompt, whose request is already recorded."""
