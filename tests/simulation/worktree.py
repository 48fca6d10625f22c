"""A lane's change in a workspace that is only a list of what has landed.

Whether a change conflicts, and whether the check passes, follow from the files alone. So the rules can work
out what a queue that goes one by one would have done.
"""

import random

from anvil.core.errors import ToolError
from anvil.core.tool import Label
from anvil.core.values import ChangeReport, CheckResult, Outcome
from anvil.engine.delegation import Clash, Landing, Proposal, Trial
from anvil.engine.lane_life import State
from tests.simulation.history import NEVER, Check, Conversation, Work

REPORT = ChangeReport("kept", ("file",), "patch")


def conflicts(history, tree):
    return random.Random(f"{history.salt} conflict {tree}").random() < 0.2


def passes(history, tree):
    return random.Random(f"{history.salt} check {tree}").random() < 0.7


class SeededWorktree:
    def __init__(self, dice, history, stage, workshop, lane, token):
        self._dice, self._history, self._stage, self._workshop = dice, history, stage, workshop
        self.lane, self._call, self._token = lane, lane.parent, token
        self.change = None
        self.model = None
        self._repairs = 0

    def propose(self, outcome):
        lane, call = self.lane, self._call
        lane.handed_back.append(outcome)
        self._stage.sleep(self._dice.choice((0, 0, 0.25)))
        moment = self._history.note(f"{lane} is finished")
        lane.passed = NEVER if outcome.failed else moment
        if not lane.earlier:
            call.work.ended = moment
        if call.kind != "worktree" or self._dice.random() < 0.1:
            return Proposal(outcome)
        self.change = f"{lane.name} after {self._repairs} repairs"
        call.queued = call.queued or not outcome.failed
        return Proposal(outcome, REPORT, self.change)

    def merge(self, behind):
        history, call = self._history, self._call
        call.lane, call.winner = self.lane, self.lane.number
        call.merged = min(call.merged, history.note(f"{call} is merged"))
        tree = (*history.landed, self.change)
        if conflicts(history, tree):
            history.clashes.append("conflict")
            return Clash("It conflicts.", f"{call.key} conflicts")
        if self.lane.checks is None:
            return ()
        if self._dice.random() < 0.1:
            self._workshop.user.cancel_soon()
        trials = [self._trial(tree)]
        for other in behind:
            if conflicts(history, tree := (*tree, other.change)):
                break
            trials += [self._trial(tree)] * (other.lane.checks is not None)
        return trials

    def _trial(self, tree):
        def run(token):
            history = self._history
            check = Check(history.note(f"a check of {tree} begins"), tree=tree, step=step)
            history.trials.append(check)
            try:
                self._stage.sleep(self._dice.choice((0, 0.25, 1)), token)
            finally:
                check.ended, check.is_abandoned = history.note(f"the check of {tree} ends"), token.cancelled
            if self._dice.random() < 0.5:  # Or the cancel came too late for it.
                token.raise_if_cancelled()
            check.passed = passes(history, tree) or token.cancelled  # What was cut short may say anything.
            return CheckResult("test", "passed" if check.passed else "failed", "")

        step = next(step for step in self._history.steps if self._call in step.calls)
        return Trial(tree, run)

    def failed(self, check):
        self._decide(is_let_in=False)
        self._history.clashes.append("check")
        return Clash("It fails.", f"{self._call.key} fails as merged", check)

    def landing(self):
        call = self._call
        self._decide(is_let_in=True)
        if self._dice.random() < 0.1:
            self._history.clashes.append("stale")
            return None
        call.landing = Work(call, "edit")
        call.landings.append(call.landing)
        self._action = self._workshop.prepare(call.landing, self._token)
        return Landing(Label(call.key, "edit"), self._action.intent, self.change)

    def _decide(self, *, is_let_in):
        if self.lane.checks is not None:
            moment = self._history.note(f"{self._call} {'passes' if is_let_in else 'fails'} as merged")
            self._history.decisions.append(
                (moment, self._call, (*self._history.landed, self.change), is_let_in)
            )

    def land(self, on_check):
        if self._dice.random() < 0.1:
            self._history.clashes.append("in place")
            self._call.landing = None
            return Clash("It fails.", f"{self._call.key} fails in place")
        outcome = self._action.run()
        self._history.landed.append(self.change)
        return outcome

    def send_back(self, clash):
        if self._dice.random() < 0.05:
            raise ToolError(clash.cause)
        self._repairs += 1
        self._call.repairs += 1
        old = self.lane
        carried = ("scope", "timeout", "token_budget", "spent", "checks", "begun", "number")
        self.lane = Conversation(
            old.name, old.parent, earlier=old, **{name: getattr(old, name) for name in carried}
        )
        self.lane.said, self._call.lane = list(old.said), self.lane
        self._history.lanes.append(self.lane)
        self.model.serve(self.lane)
        return clash.cause

    def close(self, state, outcome):
        call = self._call
        call.ends.append((self.change, state))
        if state is not State.DROPPED and not outcome.failed:
            call.winner = self.lane.number
        call.returned = "" if call.attempts > 1 else outcome.text
        if call.landing and not call.landing.ran:
            call.landing.ended = self._history.note(f"{call} does not land")
        return Outcome(outcome.text, outcome.failed)
