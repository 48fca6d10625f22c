"""The permission gate, which the root session holds for itself and all its lanes. It does no I/O."""

from __future__ import annotations

from anvil.core.tool import Access
from anvil.core.values import Value
from anvil.permissions.policy import AskUser, PermissionCheck, Permissions, Scope, Verdict
from anvil.permissions.rules import Approval

ALLOWING_ANSWERS = ("allow", "allow_always", "allow_exact")
UNATTENDED = "unattended"  # A rejection by a front end that has nobody to ask.


class Question(Value, frozen=True):
    """A call that waits for the user. ``always`` and ``exact`` are what those answers would approve."""

    id: str
    check: PermissionCheck
    always: Approval | None
    exact: Approval | None = None
    explanation: str = ""


class Gate:
    """Keeps the open questions, and lets one call at a time change the workspace."""

    def __init__(self, permissions: Permissions) -> None:
        self._permissions = permissions
        self._questions: dict[str, Question] = {}
        # The schedule never overlaps mutations. So a holder found here was abandoned, and still runs.
        self._mutating: PermissionCheck | None = None

    def enter(self, check: PermissionCheck, ask: AskUser | None) -> Verdict | Question:
        """Take a call that the policy allows or, with ``ask``, leaves to the user."""
        if refusal := self._refusal(check):
            return Verdict(refusal)
        if ask is None:
            return self._admit(check)
        question = Question(f"ask-{check.call_id}", check, ask.always, ask.exact, ask.explanation)
        self._questions[question.id] = question
        return question

    def answer(self, question_id: str, option: str, reason: str | None = None) -> Verdict | None:
        """Settle a question. Returns None if it is not open."""
        question = self._questions.pop(question_id, None)
        if question is None:
            return None
        approval = {"allow_always": question.always, "allow_exact": question.exact}.get(option)
        if option != "allow" and approval is None:
            return Verdict(_rejection(question, option, (reason or "").strip()))
        if refusal := self._refusal(question.check):  # The mode may have changed meanwhile.
            return Verdict(refusal)
        return self._admit(question.check, approval)

    def release(self, call_id: str) -> None:
        if self._mutating and self._mutating.call_id == call_id:
            self._mutating = None

    def _admit(self, check: PermissionCheck, remember: Approval | None = None) -> Verdict:
        if check.access.mutates and check.scope is Scope.FULL:
            self._mutating = check
        return Verdict(remember=remember)

    def _refusal(self, check: PermissionCheck) -> str | None:
        if refusal := self._permissions.policy.refusal(check):
            return refusal
        if self._mutating and not check.access.safe:
            return f"An abandoned {self._mutating.tool} call is still running. Until it ends, only reads can."
        return None


def _rejection(question: Question, option: str, reason: str) -> str:
    """Tell the model that the user did not approve its call."""
    if question.check.access is Access.PROPOSAL:
        if option == UNATTENDED:
            return "Nobody is there to approve the plan, so the plan is the answer."
        said = f"The user says: {reason}" if reason else "Ask the user what should change."
        return f"The plan was rejected, and the session stays in plan mode. {said}"
    if reason:
        return f"Permission was denied. The user says: {reason}"
    who, advice = "", "Do not"
    if option == UNATTENDED:
        who, advice = ", since nobody was there to ask", "Use only what is allowed, and do not"
    pieces = (f"Permission was denied{who}.", question.explanation, advice)
    return f"{' '.join(filter(None, pieces))} try another way to do the same thing."
