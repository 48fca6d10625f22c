"""A ``task`` tool that is careless: it often hands a lane every tool, and always itself.

So whatever holds a lane back is the engine.
"""

import itertools

from anvil.core.model import ToolSpec
from anvil.core.tool import Access, Action, Label
from anvil.core.values import CheckResult, Text, UserMessage
from anvil.engine.delegation import Attempts, Delegation
from anvil.engine.prompt_config import PromptConfig
from anvil.engine.transcript import Transcript
from anvil.lanes.checks import CheckReviewer
from anvil.permissions.policy import Scope
from tests.simulation.history import NEVER, Check, Conversation
from tests.simulation.model import SYSTEM, SeededModel
from tests.simulation.worktree import SeededWorktree

MODES = {
    "readOnly": (Access.READ, Scope.READ_ONLY),
    "inherit": (Access.INTERNAL, Scope.FULL),
    "worktree": (Access.ISOLATED, Scope.ISOLATED),
}


class SeededTask:
    spec = ToolSpec("task", "", {})

    def __init__(self, dice, history, stage, workshop):
        self._dice = dice
        self._history = history
        self._stage = stage
        self._workshop = workshop

    def access(self, arguments):
        return MODES[self._history.calls[arguments["key"]].kind][0]

    def label(self, arguments):
        return Label(arguments["key"], agent="agent", lanes=self._history.calls[arguments["key"]].attempts)

    def prepare(self, arguments, token):
        return Action(lambda: self._delegate(arguments, token))

    def _delegate(self, arguments, token):
        call = self._history.calls[arguments["key"]]
        call.work.runs += 1
        call.work.entered = call.work.began = self._history.note(f"{call} prepares a lane")
        if call.attempts > 1:
            numbers = itertools.count(1)
            return Attempts(call.attempts, lambda: self._begin(call, next(numbers), token))
        try:
            return self._begin(call, 1, token)
        except BaseException:
            call.work.ended = self._history.note(f"{call} ends")
            raise

    def _begin(self, call, number, token):
        dice, history = self._dice, self._history
        begun = history.note(f"{call} begins attempt {number}")
        self._stage.sleep(dice.choice((0, 0, 0.5)))
        call.work.ended = history.note(f"{call} makes a copy")
        self._workshop.fail_sometimes(call)
        call.work.ended = NEVER
        lane = Conversation(
            f"lane {call.key}/{number}", call, MODES[call.kind][1], begun=begun, number=number
        )
        call.lane = call.lanes[number] = lane
        worktree = SeededWorktree(dice, history, self._stage, self._workshop, lane, token)
        worktree.model = SeededModel(dice, history, self._stage, lane)
        if call.kind == "worktree" and dice.random() < 0.7:
            lane.checks, odds = [], dice.choice((0, 0.5, 1, 1))
        lane.timeout, lane.token_budget = dice.choice((0, 0, 1.5, 6, 6)), dice.choice((0, 0, 0, 100, 150))
        history.lanes.append(lane)
        tools = self._workshop.tools
        if dice.random() < 0.3:
            tools = {name: tool for name, tool in tools.items() if lane.scope.admits(tool.access({}))}
        config = PromptConfig(
            worktree.model,
            SYSTEM,
            [UserMessage((Text(lane.name),))],
            {**tools, "task": self},
            max_turns=dice.choice((0, 0, 0, 2)),
            token_budget=lane.token_budget,
            reviewers=[]
            if lane.checks is None
            else [CheckReviewer(SeededWork(dice, history, self._stage, lane.checks, odds))],
        )
        return Delegation(
            "agent",
            lane.name,
            "/",
            config,
            lane.scope,
            Transcript(),
            lane.timeout,
            worktree,
            history.most_repairs,
        )


class SeededWork:
    """What a lane's own check judges. It is never the same twice."""

    def __init__(self, dice, history, stage, checks, odds):
        self._dice, self._history, self._stage, self._checks, self._odds = dice, history, stage, checks, odds

    def state(self, token):
        return self._history.note("the files are compared"), 0

    def without_the_change(self, token):
        return ""

    def can_edit(self):
        return True

    def check(self, token):
        self._checks.append(check := Check(self._history.note("a check begins")))
        self._stage.sleep(self._dice.choice((0, 0.25, 1)), token)
        if self._dice.random() < 0.5:  # Or the cancel came too late for it.
            token.raise_if_cancelled()
        check.passed = self._dice.random() < self._odds
        check.ended = self._history.note(f"the check {'passes' if check.passed else 'fails'}")
        return CheckResult("test", "passed" if check.passed else "failed", "")
