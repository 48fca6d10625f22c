"""What the engine needs from the world, besides a model (``model``) and tools (``tool``)."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from actors.cancel import CancelToken, Flag
from actors.events import StructuredOutput
from actors.model import Model, OutputSchema, ToolSpec
from actors.records import Outcome, Record, Usage, UserMessage, Value
from actors.rules import Rule
from actors.tool import Action, Arguments, Effect, Label, Tool

if TYPE_CHECKING:
    from actors.messages import Prompt


class Address(Protocol):
    """An actor's mailbox. No method blocks, and none minds that the actor has stopped."""

    def tell(self, message: object) -> None: ...

    def stop(self) -> None:
        """Stop after the messages already sent."""

    def abandon(self) -> None:
        """Stop whenever it can, and let nobody wait for that."""


class Behavior:
    """The logic of an actor, as a plain object."""

    def receive(self, message: object) -> object:
        raise NotImplementedError

    def crashed(self, cause: str) -> None:
        """``receive`` raised. The actor lives on."""

    def stopped(self) -> None:
        """It will receive nothing more."""


class Stage(Protocol):
    """Where actors run: on threads in the product, in a seeded order in the simulation."""

    def spawn(self, make: Callable[[Address], Behavior]) -> Address: ...

    def now(self) -> float: ...

    def later(self, seconds: float, callback: Callable[[], object]) -> Callable[[], object]:
        """Call back after a delay. Returns a function that calls it off."""


class Journal(Protocol):
    def write(
        self, lane: str | None, records: Sequence[Record], then: Callable[[str | None], object] | None = None
    ) -> None:
        """Append without blocking. Once the records would survive a kill, call ``then(None)``.

        If they could not be stored, call it with the cause. Writes, and their callbacks, keep their order.
        """


class Tracer(Protocol):
    def __call__(self, kind: str, lane: str | None, /, **fields: object) -> None: ...


class Approvals(Protocol):
    @property
    def rules(self) -> Collection[Rule]:
        """Read on the session's thread, so no I/O."""

    def remember(self, rule: Rule) -> None:
        """Called on a worker, before the approved call runs."""


class OutputCheck(Protocol):
    @property
    def schema(self) -> OutputSchema: ...

    def check(self, answer: str, token: CancelToken) -> StructuredOutput: ...


class Scope(enum.Enum):
    """How far a conversation's calls may reach, whatever the permission mode."""

    FULL = enum.auto()  # The root, or an inherit lane.
    READ_ONLY = enum.auto()
    ISOLATED = enum.auto()  # A worktree lane: it may edit its own copy.

    def admits(self, effect: Effect) -> bool:
        if self is Scope.FULL or effect in (Effect.READ, Effect.INTERNAL):
            return True
        return self is Scope.ISOLATED and effect is Effect.EDIT


class Briefing(Value, frozen=True):
    """All that one prompt or one lane works with. It is fixed from start to end."""

    model: Model
    system: str
    message: UserMessage
    tools: Mapping[str, Tool]
    delegator: Delegator | None = None
    max_turns: int = 0
    token_budget: int = 0
    output: OutputCheck | None = None

    @property
    def specs(self) -> list[ToolSpec]:
        specs = [tool.spec for tool in self.tools.values()]
        return [*specs, self.delegator.spec] if self.delegator else specs


class Landing(Value, frozen=True):
    """A change that a lane made in private. It is applied after the batch, as one gated edit."""

    label: Label
    prepare: Callable[[], Action]
    conclude: Callable[[Outcome], Outcome]  # From the edit's outcome to the call's.


class Delegation(Value, frozen=True):
    """A lane that is ready to start. ``finish`` is called exactly once, on a worker, however it ends."""

    agent: str
    description: str
    cwd: str
    briefing: Briefing
    scope: Scope
    finish: Callable[[Outcome], Outcome | Landing]
    timeout: float = 0


class Delegator(Protocol):
    """The ``task`` tool. Unlike any other, its effect depends on its arguments."""

    @property
    def spec(self) -> ToolSpec: ...

    def effect(self, arguments: Arguments) -> Effect: ...

    def label(self, arguments: Arguments) -> Label: ...

    def agent(self, arguments: Arguments) -> str: ...

    def prepare(self, arguments: Arguments, token: CancelToken) -> Delegation: ...


class Tally(Value, frozen=True):
    """What a session has used so far."""

    usage: Usage
    context_tokens: int


class DirectAnswer(Value, frozen=True):
    """The answer to a prompt that needs no model."""

    text: str


class CompactNow(Value, frozen=True):
    """The prompt asks for a summary in place of the history."""

    model: Model
    focus: str


class Briefer(Protocol):
    def __call__(
        self, prompt: Prompt, tally: Tally, token: CancelToken
    ) -> Briefing | DirectAnswer | CompactNow:
        """Work out what a prompt needs. It runs off the session's thread, and may block."""


class Services(Value, frozen=True):
    """What a root session shares with its lanes, dispatchers and workers."""

    session_id: str
    stage: Stage
    journal: Journal
    trace: Tracer
    approvals: Approvals
    credit: Flag
    window: int = 6
    watch_lanes: bool = False  # Whether what happens inside a lane is reported.
    lane_text: bool = True  # Whether that includes its text and thoughts.
