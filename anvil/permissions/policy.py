"""Decides whether a call runs, is refused or needs the user's answer. A policy is an immutable value."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, Protocol

from anvil.core.results import listed
from anvil.core.tool import READ_ONLY_MODES, Access, Intent, PermissionMode
from anvil.core.values import Value
from anvil.permissions.rules import NO_RULES, Approval, Rules, RuleSet, approval_for, match_name

if TYPE_CHECKING:
    from anvil.permissions.command_judge import Disk, JudgedCommand

_UNREADABLE = "any that names a command, since Anvil cannot tell what this one would run"
_HARMLESS = (Access.READ, Access.INTERNAL, Access.PROPOSAL)


class Scope(enum.Enum):
    """How far a conversation's calls may reach, whatever the permission mode."""

    FULL = enum.auto()  # The root, or an inherit lane.
    READ_ONLY = enum.auto()
    ISOLATED = enum.auto()  # A worktree lane: it may edit its own copy.

    def admits(self, access: Access) -> bool:
        if self is Scope.FULL or access in (Access.READ, Access.INTERNAL):
            return True
        return self is Scope.ISOLATED and access in (Access.EDIT, Access.CONFINED)


class Advice(enum.Enum):
    """What a hook says of a call. Every rule and every refusal beats ``ALLOW``."""

    NONE = enum.auto()
    ALLOW = enum.auto()
    ASK = enum.auto()


class PermissionCheck(Value, frozen=True):
    """One call, as the policy judges it: the tool, and the paths, command or URL that it would touch."""

    call_id: str
    tool: str
    access: Access
    intent: Intent = Intent()
    scope: Scope = Scope.FULL
    advice: Advice = Advice.NONE


class Verdict(Value, frozen=True):
    """The call runs unless there is a ``refusal``. ``remember`` is what the user has just approved."""

    refusal: str | None = None
    remember: Approval | None = None


class AskUser(Value, frozen=True):
    """The user must decide. ``always`` and, for a command, ``exact`` are what those answers would approve."""

    always: Approval | None
    exact: Approval | None = None
    explanation: str = ""  # Why it needs an answer, and what needs none. A refusal repeats this.


class Policy(Value, frozen=True):
    """A session's permission mode, approvals and rules at one moment."""

    mode: PermissionMode = "default"
    approvals: tuple[Approval, ...] = ()
    rules: Rules = NO_RULES
    disk: Disk | None = None

    def judge(self, check: PermissionCheck) -> Verdict | AskUser:
        """Decide on a call. For a command this may look at the disk, so only workers call it."""
        if refusal := self.refusal(check):
            return Verdict(refusal)
        command = self._command(check.intent)
        if rule := _denying(self.rules.deny, check, command):
            return Verdict(denied_by(rule))
        if check.access is Access.PROPOSAL:
            return AskUser(None)
        if reason := self._reason_to_ask(check, command):
            if check.scope is Scope.FULL:
                return _question(check, f"It needs approval because of {reason}.")
            # A rule about an edit of a private copy asks when that lands.
            is_private_edit = check.scope is Scope.ISOLATED and check.access is Access.EDIT and not command
            if not is_private_edit or check.advice is Advice.ASK:
                return Verdict(f"This agent cannot ask the user, which this call needs because of {reason}.")
        if self._approves(check, command) and not check.intent.caution:
            return Verdict()
        return _question(check, check.intent.caution or self._explanation(check, command))

    def refusal(self, check: PermissionCheck) -> str | None:
        """Say why the mode or the scope refuses a call. It is quick, so the gate repeats it after answers."""
        if not check.scope.admits(check.access):
            return f"This agent may not use {check.tool}."
        if check.access is Access.PROPOSAL and self.mode != "plan":
            return f"The session is in {self.mode} mode, so it needs no plan."
        if self.mode not in READ_ONLY_MODES or check.access in _HARMLESS:
            return None
        refusal = f"The session is in {self.mode} mode, which refuses this {check.tool} call."
        if check.access is Access.CONFINED:
            refusal += " Set read_only to run it with its writes thrown away."
        if self.mode == "plan":
            refusal += " To make changes, have a plan approved with propose_plan."
        return refusal

    def _command(self, intent: Intent) -> JudgedCommand | None:
        if not intent.command:
            return None
        from anvil.permissions.command_judge import JudgedCommand

        folder, disk = (intent.paths[-1], self.disk) if intent.paths else ("", None)
        return JudgedCommand(intent.command, folder, disk)

    def _reason_to_ask(self, check: PermissionCheck, command: JudgedCommand | None) -> str | None:
        ask = self.rules.ask
        rule = next(filter(None, map(ask.tools.get, _tools(check))), None) or _matching(ask, check, command)
        if not rule and command and (command.may_match(self.rules.deny) or command.may_match(ask)):
            rule = _UNREADABLE
        if rule:
            return f"the rule {rule}"
        return "a hook" if check.advice is Advice.ASK else None

    def _approves(self, check: PermissionCheck, command: JudgedCommand | None) -> bool:
        if not check.access.mutates or check.scope is Scope.ISOLATED or self.mode == "bypassPermissions":
            return True
        if check.intent.protected:
            return False
        if check.advice is Advice.ALLOW or any(map(self._approves_tool, (check.tool, *check.intent.same_as))):
            return True
        edited = () if command else check.intent.paths
        if check.access in (Access.EDIT, Access.CONFINED) and self._may_edit(*edited):
            return True
        return command is not None and command.is_approved(self.rules.allow, self.approvals, self._may_write)

    def _explanation(self, check: PermissionCheck, command: JudgedCommand | None) -> str:
        if check.intent.protected:
            return "A change to a protected file always needs approval."
        allowed = [rule.text for rule in self.rules.written if rule.effect == "allow" and rule.widens]
        allowed = list(dict.fromkeys([*allowed, *map(str, self.approvals)]))
        if not allowed:
            return f"In {self.mode} mode this needs approval, and there is no allow rule."
        fault = command.fault(self.rules.allow, self.approvals, self._may_write) if command else ""
        return f"{fault} These need no approval: {listed([f'{each:.100}' for each in allowed], 20)}.".lstrip()

    def _approves_tool(self, name: str) -> bool:
        return name in self.rules.allow.tools or Approval("tool", name) in self.approvals

    def _may_edit(self, *paths: str) -> bool:
        if self.mode == "acceptEdits" or Approval("edits") in self.approvals:
            return True
        return bool(paths) and all(map(self.rules.allow.edits.match, paths))

    def _may_write(self, path: str) -> bool:
        return self._approves_tool("write_file") or self._may_edit(path)


class Permissions(Protocol):
    """The owner of a session's policy, which changes with the mode and with each approval."""

    @property
    def policy(self) -> Policy:
        """The policy as it is now. Any thread may read it, with no I/O."""

    def remember(self, rule: Approval) -> None:
        """Keep an approval. A worker calls this before the approved call runs."""


def denied_by(rule: str) -> str:
    return f"The rule {rule} denies this call. Do not try another way to do the same thing."


def _tools(check: PermissionCheck) -> tuple[str, ...]:
    """Name the tools that a call counts as. For a landing, those are the ones that could make its change."""
    return (check.tool,) if check.intent.command else check.intent.same_as or (check.tool,)


def _denying(rules: RuleSet, check: PermissionCheck, command: JudgedCommand | None) -> str | None:
    by_name = [rules.tools.get(name) for name in _tools(check)]
    return by_name[0] if all(by_name) else _matching(rules, check, command)


def _matching(rules: RuleSet, check: PermissionCheck, command: JudgedCommand | None) -> str | None:
    intent = check.intent
    paths = rules.edits if check.access is Access.EDIT and not command else rules.reads
    return (
        paths.match_any(intent.paths)
        or rules.match_url(intent.url)
        or match_name(rules.agents, intent.agent)
        or match_name(rules.skills, intent.skill)
        or (command.match(rules) if command else None)
    )


def _question(check: PermissionCheck, why: str) -> AskUser:
    # An approval of the command itself would hold outside the sandbox too.
    if check.access is Access.CONFINED:
        return AskUser(Approval("edits"), None, why)
    if command := check.intent.command:
        exact = Approval("command", command.strip(), check.intent.paths[-1] if check.intent.paths else "")
        return AskUser(approval_for(command), exact, why)
    always = Approval("edits") if check.access is Access.EDIT else Approval("tool", check.tool)
    return AskUser(always, None, why)
