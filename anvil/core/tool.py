"""The interface between the engine and a tool."""

from __future__ import annotations

import enum
import threading
from collections.abc import Callable
from typing import Any, Literal, Protocol

from anvil.core.cancel_token import CancelToken
from anvil.core.model import ToolSpec
from anvil.core.values import Diff, Outcome, ToolKind, Value

INTERVAL_SECS = 0.25
MAX_CHARACTERS = 4000

Later = Callable[[float, Callable[[], object]], Callable[[], object]]
MAX_RESULT_BYTES = 50_000

Arguments = dict[str, Any]
PermissionMode = Literal["default", "acceptEdits", "plan", "readOnly", "bypassPermissions"]
READ_ONLY_MODES: tuple[PermissionMode, ...] = ("plan", "readOnly")
RuleEffect = Literal["deny", "ask", "allow"]
RULE_EFFECTS: tuple[RuleEffect, ...] = ("deny", "ask", "allow")  # The strongest first.


class Access(enum.Enum):
    """What a call can do. It decides both when the call runs and whether the gate lets it."""

    READ = enum.auto()  # Changes nothing.
    ISOLATED = enum.auto()  # Changes only a private copy of the workspace.
    INTERNAL = enum.auto()  # Changes nothing by itself, but keeps its place in line: a plan, an inherit lane.
    PROPOSAL = enum.auto()  # Asks to leave plan mode, which only the user can allow.
    EDIT = enum.auto()
    CONFINED = enum.auto()  # A command in the sandbox, which can do no more than edits can.
    COMMAND = enum.auto()
    EXTERNAL = enum.auto()  # An MCP or host tool that nobody has vouched for.

    @property
    def safe(self) -> bool:
        """Whether the call joins the parallel batch."""
        return self in (Access.READ, Access.ISOLATED)

    @property
    def mutates(self) -> bool:
        return self in (Access.EDIT, Access.CONFINED, Access.COMMAND, Access.EXTERNAL)


class Label(Value, frozen=True):
    """How a call is shown, and how many ``lanes`` it may run side by side."""

    title: str
    kind: ToolKind = "other"
    locations: tuple[str, ...] = ()
    agent: str | None = None
    lanes: int = 1
    resumes: int | None = None  # The number of the lane that it goes on with.


# Asks the user a yes-or-no question outside any call, in every mode, and blocks until it is answered.
Confirm = Callable[[Label, CancelToken], bool]


class Intent(Value, frozen=True):
    """What a call would touch, for the policy and the user to judge.

    ``paths`` are absolute: each as it was written and, if a symlink leads elsewhere, where it really is. For
    a command they name the folder that it runs in.
    """

    command: str = ""
    paths: tuple[str, ...] = ()
    url: str = ""
    agent: str = ""
    diffs: tuple[Diff, ...] = ()
    protected: bool = False  # It edits what runs code or steers an agent, so it always asks.
    same_as: tuple[str, ...] = ()  # Other tools that could do all of it, so that their approval counts.
    whole_diffs: Callable[[], tuple[Diff, ...]] = tuple  # For a question, since ``diffs`` may be cut.
    skill: str = ""
    caution: str = ""  # Why it asks in every mode. A refusal repeats this.


class Handoff(Value, frozen=True):
    """What a call gives in place of an outcome when the engine must do the rest, as it does for a lane."""


class Action(Value, frozen=True):
    """A call that is ready to run. Minutes may pass before ``run``, which may also never be called."""

    run: Callable[[], Outcome | Handoff]
    intent: Intent = Intent()
    progress: ProgressFeed | None = None  # Where ``run`` reports how it is getting on.


class Tool(Protocol):
    """Something that a model can call. Several workers may use one tool at once.

    ``prepare`` and ``Action.run`` fail by raising ``ToolError``; the engine adds the ``Error:`` prefix. They
    may block, but must return or raise ``CancelledError`` within a second of a cancel.

    One that drops the arguments that its spec lacks has a true ``ignores_unknown_arguments``. The engine then
    mends their names where it can, and tells the model of the rest. If the tool also has a true
    ``refuses_unknown_arguments``, such a call fails instead.
    """

    @property
    def spec(self) -> ToolSpec: ...

    def access(self, arguments: Arguments) -> Access:
        """Say what the call can do. The rules for ``label`` hold here too."""

    def label(self, arguments: Arguments) -> Label:
        """Describe the call, on the session's thread and from unchecked arguments: no I/O, no exception."""

    def prepare(self, arguments: Arguments, token: CancelToken) -> Action:
        """Check the call and work out its intent, changing nothing. Top-level nulls are already removed."""


class ProgressFeed:
    """The latest state of one running call. A tool puts it in its ``Action``, and any thread may report.

    A report is shown one interval later, unless a newer one has replaced it or the call has ended. So a quick
    call shows nothing, and the last words of one that falls silent are still shown.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._watcher: tuple[Callable[[str], object], Later] | None = None
        self._latest: str | Callable[[], str] = ""
        self._shown = ""
        self._call_off: Callable[[], object] | None = None

    def report(self, latest: str | Callable[[], str]) -> None:
        """Replace what is shown. A function is called only when it is due, and must be quick."""
        with self._lock:
            self._latest = latest
            if self._watcher and not self._call_off:
                self._call_off = self._watcher[1](INTERVAL_SECS, self._show)

    def open(self, show: Callable[[str], object], later: Later) -> None:
        self._watcher = show, later

    def close(self) -> None:
        """End the feed. Once this returns, nothing more is shown."""
        with self._lock:
            self._watcher = None
            if self._call_off:
                self._call_off()

    def _show(self) -> None:
        with self._lock:
            self._call_off = None
            if self._watcher:
                text = self._latest if isinstance(self._latest, str) else self._latest()
                if text != self._shown:
                    self._shown = text
                    self._watcher[0](text)
