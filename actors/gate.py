"""The permission gate: the mode, the open questions, and the right to mutate. It does no I/O."""

from __future__ import annotations

from typing import Literal

from actors.ports import Approvals, Scope
from actors.records import Value
from actors.rules import Rule, rule_for_command
from actors.tool import Effect, Intent

Mode = Literal["default", "acceptEdits", "readOnly", "bypassPermissions"]


class Petition(Value, frozen=True):
    """A call, as far as the gate cares."""

    call_id: str
    tool: str
    effect: Effect
    intent: Intent = Intent()
    scope: Scope = Scope.FULL


class Verdict(Value, frozen=True):
    """The call runs unless there is a ``refusal``. ``remember`` is a rule that the user has just approved."""

    refusal: str | None = None
    remember: Rule | None = None


class Question(Value, frozen=True):
    """The user must decide. ``always`` is what answering "always" would approve."""

    id: str
    petition: Petition
    always: Rule


class Gate:
    def __init__(self, mode: Mode, approvals: Approvals) -> None:
        self.mode = mode
        self._approvals = approvals
        self._questions: dict[str, Question] = {}
        # The schedule never overlaps mutations. So a holder found here was abandoned, and still runs.
        self._mutating: Petition | None = None

    def judge(self, petition: Petition) -> Verdict | Question:
        if refusal := self._refusal(petition):
            return Verdict(refusal)
        if self._approved(petition):
            return self._admit(petition)
        question = Question(f"ask-{petition.call_id}", petition, _rule_for(petition))
        self._questions[question.id] = question
        return question

    def answer(self, question_id: str, option: str) -> Verdict | None:
        """Settle a question. Returns None if it is not open."""
        question = self._questions.pop(question_id, None)
        if question is None:
            return None
        if option not in ("allow", "allow_always"):
            return Verdict("Permission was denied. Do not try another way to do the same thing.")
        if refusal := self._refusal(question.petition):  # The mode may have changed meanwhile.
            return Verdict(refusal)
        return self._admit(question.petition, question.always if option == "allow_always" else None)

    def release(self, call_id: str) -> None:
        if self._mutating and self._mutating.call_id == call_id:
            self._mutating = None

    def _admit(self, petition: Petition, remember: Rule | None = None) -> Verdict:
        if petition.effect.mutates and petition.scope is Scope.FULL:
            self._mutating = petition
        return Verdict(remember=remember)

    def _refusal(self, petition: Petition) -> str | None:
        if not petition.scope.admits(petition.effect):
            return f"This agent may not use {petition.tool}."
        if self.mode == "readOnly" and petition.effect not in (Effect.READ, Effect.INTERNAL):
            return f"The session is in readOnly mode, which refuses this {petition.tool} call."
        if self._mutating and not petition.effect.safe:
            return f"An abandoned {self._mutating.tool} call is still running. Until it ends, only reads can."
        return None

    def _approved(self, petition: Petition) -> bool:
        if (
            not petition.effect.mutates
            or petition.scope is Scope.ISOLATED
            or self.mode == "bypassPermissions"
        ):
            return True
        if petition.intent.protected:
            return False
        rules = self._approvals.rules
        if any(Rule("tool", name) in rules for name in (petition.tool, *petition.intent.same_as)):
            return True
        if petition.effect is Effect.EDIT:
            return self.mode == "acceptEdits" or Rule("edits") in rules
        command = petition.intent.command
        return petition.effect is Effect.COMMAND and any(rule.covers_command(command) for rule in rules)


def _rule_for(petition: Petition) -> Rule:
    if petition.effect is Effect.EDIT:
        return Rule("edits")
    if petition.effect is Effect.COMMAND:
        return rule_for_command(petition.intent.command)
    return Rule("tool", petition.tool)
