"""Tools that take time, fail and ignore cancels, and that note when they are used."""

from anvil.core.errors import ToolError
from anvil.core.model import ToolSpec
from anvil.core.tool import Access, Action, Intent, Label
from anvil.core.values import Outcome

ACCESS = {
    "read": Access.READ,
    "plan": Access.INTERNAL,
    "edit": Access.EDIT,
    "confined": Access.CONFINED,
    "shell": Access.COMMAND,
    "external": Access.EXTERNAL,
}
FAILURES = (ToolError, ToolError, OSError, SystemExit, KeyboardInterrupt, GeneratorExit)


class Workshop:
    """Does the work of every tool and every landing."""

    def __init__(self, dice, history, stage, user):
        self.tools = {name: SeededTool(name, history, self) for name in ACCESS}
        self._dice = dice
        self._history = history
        self._stage = stage
        self.user = user

    def prepare(self, work, token):
        dice = self._dice
        work.entered = self._history.note(f"{work.call} prepares to {work.tool}")
        if work.tool != "read" and dice.random() < 0.2:
            self._labor(work, token)
        work.mode, work.protected = self.user.mode, work.tool == "edit" and dice.random() < 0.15
        intent = Intent({"shell": "make", "confined": "test"}.get(work.tool, ""), protected=work.protected)
        return Action(lambda: self._run(work, token), intent)

    def fail_sometimes(self, call):
        if self._dice.random() < self._history.scenario.tool_failures:
            call.returned = f"{call.key} failed"
            raise self._dice.choice(FAILURES)(call.returned)

    def _run(self, work, token):
        call = work.call
        work.runs += 1
        work.began = self._history.note(f"{call} begins to {work.tool}")
        try:
            self._labor(work, token)
        finally:
            work.ended = self._history.note(f"{call} ends")
        call.returned = f"{call.key} done"
        return Outcome(call.returned)

    def _labor(self, work, token):
        dice = self._dice
        if work is not work.call.landing and dice.random() < self._history.scenario.deaf_tools:
            self._stage.sleep(dice.choice((0.5, 1, 3, 30)))
        elif dice.random() < 0.8:
            self._stage.sleep(dice.choice((0, 0.25, 0.5, 1, 4)), token)
            token.raise_if_cancelled()
        self.fail_sometimes(work.call)


class SeededTool:
    def __init__(self, name, history, workshop):
        self.spec = ToolSpec(name, "", {})
        self._access = ACCESS[name]
        self._history = history
        self._workshop = workshop

    def access(self, arguments):
        return self._access

    def label(self, arguments):
        return Label(arguments.get("key", "?"))

    def prepare(self, arguments, token):
        return self._workshop.prepare(self._history.calls[arguments["key"]].work, token)
