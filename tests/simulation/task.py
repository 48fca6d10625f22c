"""A ``task`` tool that is careless: it often hands a lane every tool, and always itself.

So whatever holds a lane back is the engine.
"""

from anvil.core.errors import ToolError
from anvil.core.model import ToolSpec
from anvil.core.tool import Access, Action, Label
from anvil.core.values import CheckResult, Outcome, Text, UserMessage
from anvil.engine.delegation import Attempts, Delegation, Landing
from anvil.engine.prompt_config import PromptConfig
from anvil.lanes.checks import CheckReviewer
from anvil.permissions.policy import Scope
from tests.simulation.history import NEVER, Check, Conversation, Work
from tests.simulation.model import SYSTEM, SeededModel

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
            return Attempts(
                call.attempts,
                lambda number: self._begin(call, number, token),
                lambda results, winner: self._conclude(call, results, winner),
            )
        try:
            return self._begin(call, 1, token)
        except BaseException:
            call.work.ended = self._history.note(f"{call} ends")
            raise

    def _begin(self, call, number, token):
        dice, history = self._dice, self._history
        begun = history.note(f"{call} begins attempt {number}")
        self._stage.sleep(dice.choice((0, 0, 0.5)))
        self._workshop.fail_sometimes(call)
        lane = Conversation(f"lane {call.key}/{number}", call, MODES[call.kind][1], begun=begun)
        call.lane = call.lanes[number] = lane
        if call.kind == "worktree" and dice.random() < 0.7:
            lane.checks, odds = [], dice.choice((0, 0.5, 1, 1))
        lane.timeout, lane.token_budget = dice.choice((0, 0, 1.5, 6, 6)), dice.choice((0, 0, 0, 100, 150))
        history.lanes.append(lane)
        tools = self._workshop.tools
        if dice.random() < 0.3:
            tools = {name: tool for name, tool in tools.items() if lane.scope.admits(tool.access({}))}
        config = PromptConfig(
            SeededModel(dice, history, self._stage, lane),
            SYSTEM,
            [UserMessage((Text(lane.name),))],
            {**tools, "task": self},
            max_turns=dice.choice((0, 0, 0, 2)),
            token_budget=lane.token_budget,
            reviewers=[]
            if lane.checks is None
            else [CheckReviewer(lambda own: self._check(lane.checks, odds, own))],
        )
        return Delegation(
            "agent",
            lane.name,
            "/",
            config,
            lane.scope,
            lambda end: self._finish(lane, end, token),
            lane.timeout,
        )

    def _check(self, checks, odds, token):
        checks.append(check := Check(self._history.note("a check begins")))
        self._stage.sleep(self._dice.choice((0, 0.25, 1)), token)
        if self._dice.random() < 0.5:  # Or the cancel came too late for it.
            token.raise_if_cancelled()
        check.passed = self._dice.random() < odds
        check.ended = self._history.note(f"the check {'passes' if check.passed else 'fails'}")
        return CheckResult("test", "passed" if check.passed else "failed", "")

    def _finish(self, lane, outcome, token):
        call = lane.parent
        lane.handed_back.append(outcome)
        self._stage.sleep(self._dice.choice((0, 0, 0.25)))
        moment = self._history.note(f"{lane} is finished")
        lane.passed = NEVER if outcome.failed else moment
        result = outcome
        if call.kind == "worktree" and not outcome.failed and self._dice.random() >= 0.1:
            result = Landing(
                Label(call.key, "edit"),
                lambda on_check: self._prepare_landing(call, on_check, token),
                lambda edit: Outcome(f"{edit.text} {outcome.text}", edit.failed),
            )
        return result if call.attempts > 1 else self._end(call, result)

    def _conclude(self, call, results, winner):
        call.winner, call.lane = winner, call.lanes.get(winner, call.lane)
        return self._end(call, results[winner] if winner else Outcome("No attempt passed.", failed=True))

    def _end(self, call, result):
        call.work.ended = self._history.note(f"{call} ends")
        if isinstance(result, Landing):
            call.landing = Work(call, "edit")
        else:
            call.returned = result.text
        return result

    def _prepare_landing(self, call, on_check, token):
        action = self._workshop.prepare(call.landing, token)
        if self._dice.random() < 0.2:
            call.returned = f"{call.key} conflicts"
            raise ToolError(call.returned)
        if call.lane.checks is not None:
            if self._dice.random() < 0.1:
                self._workshop.user.cancel_soon()
            on_check(check := self._check(call.merged_check, 0.75, token), 0)
            call.landing.mode = self._workshop.user.mode  # The policy judges the landing after its check.
            if check.status == "failed":
                call.returned = f"{call.key} fails as merged"
                raise ToolError(call.returned)
        return action
