"""What a ``task`` call hands to ``actors/task_call.py``: a lane to start, and the keeper of its change."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

from anvil.core.cancel_token import CancelToken
from anvil.core.tool import Handoff, Intent, Label
from anvil.core.values import ChangeReport, CheckResult, Outcome, Value
from anvil.engine.lane_life import State
from anvil.engine.merge_queue import Key
from anvil.engine.prompt_config import PromptConfig
from anvil.engine.transcript import Transcript
from anvil.permissions.policy import Scope

OnCheck = Callable[[CheckResult], object]


class Proposal(Value, frozen=True):
    """How a lane ended and, if it left a change, that change's ``commit`` and its report as a kept one."""

    outcome: Outcome
    change: ChangeReport | None = None
    commit: str = ""


class Clash(Value, frozen=True):
    """A change conflicts with the workspace, or fails as merged. ``summary`` is one line of the ``cause``."""

    summary: str
    cause: str
    check: CheckResult | None = None


class Trial(Value, frozen=True):
    """A check of the workspace as it would be with some changes. It leaves the real one as it is."""

    key: Key
    run: Callable[[CancelToken], CheckResult]


class Landing(Value, frozen=True):
    """A merged change as one edit for the gate. ``commit`` holds it, from the files as they are now."""

    label: Label
    intent: Intent
    commit: str
    is_watched: bool = True  # By undo.


class Worktree(Protocol):
    """Keeps the change of one lane that writes in a private copy. Its methods run on a worker, and may block.

    They follow the states in ``lane_life.py``, and ``LaneWorktree`` in ``lanes/worktree.py`` implements them.
    """

    def propose(self, outcome: Outcome) -> Proposal:
        """Move the change from the copy into the store, once the lane has ended. It never raises."""

    def merge(self, behind: Sequence[Worktree]) -> Clash | Sequence[Trial]:
        """Merge the change. The first trial must pass, and the others look ahead for the changes behind."""

    def failed(self, check: CheckResult) -> Clash:
        """Explain that the first trial has failed."""

    def landing(self) -> Landing | None:
        """Prepare the edit, or return None if one of its files has changed since the merge."""

    def land(self, on_check: OnCheck) -> Outcome | Clash:
        """Apply the change. After a clash or an error, nothing of it is in the workspace."""

    def send_back(self, clash: Clash) -> str:
        """Bring the copy up to date for a repair, and return what to tell the lane."""

    def close(self, state: State, outcome: Outcome) -> Outcome:
        """Give up the copy and return the call's result. ``outcome`` is that of the last step taken."""


class Delegation(Handoff, frozen=True):
    """A lane that is ready to start, or to go on from its ``transcript`` under its old ``name``."""

    agent: str
    description: str
    cwd: str
    config: PromptConfig
    scope: Scope
    transcript: Transcript
    timeout: float = 0
    worktree: Worktree | None = None
    most_repairs: int = 0
    name: str | None = None
    is_numbered: bool = False  # Its result gives its number, by which it can be resumed.


class Attempts(Handoff, frozen=True):
    """Lanes that all do one job, of which ``begin`` makes each in turn.

    Without ``notes``, a success holds the winner's answer and nothing else.
    """

    count: int
    begin: Callable[[], Delegation]
    notes: bool = True
