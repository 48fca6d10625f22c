"""One run: the real engine in a seeded world, until nothing is left to happen."""

import random

from anvil.actors.context import SessionServices
from anvil.actors.session_actor import RootSession
from anvil.core.cancel_token import Flag
from anvil.core.prompt import parts_of
from anvil.core.records import CallEnded, StoredRecord
from anvil.core.values import UserMessage
from anvil.engine.history import restore
from anvil.engine.progress import repaired
from anvil.engine.prompt_config import CompactNow, DirectAnswer, PromptConfig
from anvil.permissions.policy import Policy
from tests.simulation.history import NEVER, History
from tests.simulation.journal import SeededJournal
from tests.simulation.model import SYSTEM, SeededModel
from tests.simulation.scenario import Scenario
from tests.simulation.stage import SeededStage
from tests.simulation.task import SeededTask
from tests.simulation.tools import Workshop
from tests.simulation.user import User

MAX_LOG = 50_000  # No run comes near it, unless the engine goes round in circles.


def simulate(seed):
    dice = random.Random(seed)
    history = History(Scenario.draw(dice), seed)
    user, committed = User(dice, history), []
    approvals = Permissions(user)
    while True:
        Process(dice, history, user, approvals, committed).live()
        if not user.pulled_the_plug:
            return history


class Permissions:
    def __init__(self, user):
        self._user, self._rules = user, set()
        self.remember = self._rules.add

    @property
    def policy(self):
        return Policy(self._user.mode, tuple(self._rules))


class Process:
    """A session, from loading its committed records to its end or a kill."""

    def __init__(self, dice, history, user, approvals, committed):
        self._dice = dice
        self._history = history
        self._user = user
        self._stage = stage = SeededStage(dice, history)
        self._journal = SeededJournal(dice, history, stage, committed)
        self._workshop = Workshop(dice, history, stage, user)
        self._session = _restore(committed)
        scenario = history.scenario
        services = SessionServices(
            "s", stage, self._journal, _no_trace, approvals, Flag(), scenario.window, scenario.watch_lanes
        )
        self._root = stage.spawn(lambda me: RootSession(me, services, self, self._session))

    def live(self):
        stage, user = self._stage, self._user
        user.attach(stage, self._root)
        try:
            while not user.pulled_the_plug and len(self._history.log) < MAX_LOG:
                ready = stage.ready()
                if not ready and not user.waiting:
                    self._see_leftovers()
                if not ready and not stage.timers:
                    break
                stage.step(ready)
                user.maybe_interrupt()
        finally:
            stage.kill()
        if user.pulled_the_plug:
            self._see_kill()
        else:
            live, loaded = self._session, _restore(self._journal.written)
            self._history.reloads.append((live.transcript.entries, loaded.transcript.entries))
            self._history.usages.append((live.meter.usage, loaded.meter.usage))

    def prepare(self, prompt, state, token):
        dice, history, stage = self._dice, self._history, self._stage
        stage.sleep(dice.choice((0, 0, 0.5, 2)), dice.choice((token, None)))
        model = SeededModel(dice, history, stage, self._user.submitted[prompt.content])
        if dice.random() < 0.05:
            return dice.choice((DirectAnswer("Here."), CompactNow(model, "")))
        task = SeededTask(dice, history, stage, self._workshop)
        message = UserMessage(parts_of(prompt))
        return PromptConfig(
            model, SYSTEM, [message], {**self._workshop.tools, "task": task}, dice.choice((0, 0, 0, 2))
        )

    def _see_leftovers(self):
        """Between prompts, only the root may be there, and those who were told to stop but are blocked."""
        stay = None if self._user.closed else self._root
        leftovers = self._history.leftovers
        leftovers.update(one.name for one in self._stage.actors if one is not stay and not one.dismissed)
        leftovers.update(f"a timer due at {timer.due}" for timer in self._stage.timers if timer.of_engine)

    def _see_kill(self):
        history, committed = self._history, self._journal.committed
        history.kills.append(history.note("the process is killed"))
        for call in history.calls.values():
            call.restored = []
        for lane in dict.fromkeys(lane for lane, _ in committed):
            for record in repaired(each for owner, each in committed if owner == lane):
                if isinstance(record, CallEnded):
                    history.cards[record.card_id].restored.append(record.outcome)
        for prompt in history.prompts:
            prompt.killed = prompt.finished == NEVER


def _restore(rows):
    return restore([StoredRecord(position, None, *row) for position, row in enumerate(rows, 1)])


def _no_trace(lane, fact):
    pass
