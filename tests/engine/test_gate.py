from types import SimpleNamespace
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from anvil.core.tool import Access, Intent, PermissionMode
from anvil.permissions.gate import Gate
from anvil.permissions.policy import AskUser, PermissionCheck, Policy, Scope, Verdict
from anvil.permissions.rules import Approval

EDIT = PermissionCheck("1", "edit", Access.EDIT)
SHELL = PermissionCheck("2", "run_shell_command", Access.COMMAND, Intent(command="make test"))
OTHER = PermissionCheck("3", "deploy", Access.EXTERNAL)
PLAN = PermissionCheck("4", "update_plan", Access.INTERNAL)
PROTECTED = PermissionCheck("5", "edit", Access.EDIT, Intent(protected=True))
EVERY_APPROVAL = [
    Approval("edits"),
    Approval("tool", "edit"),
    Approval("prefix", "make"),
    Approval("tool", "deploy"),
]


def gate(mode="default"):
    return Gate(SimpleNamespace(policy=Policy(mode)))


def fate(check, mode, rules=()):
    decision = Policy(mode, tuple(rules)).judge(check)
    return "ask" if isinstance(decision, AskUser) else "refuse" if decision.refusal else "run"


def ask(open_gate, check):
    return open_gate.enter(check, Policy().judge(check))


@pytest.mark.parametrize(
    ("mode", "fates"),
    [
        ("default", "run ask ask ask ask"),
        ("acceptEdits", "run run ask ask ask"),
        ("readOnly", "run refuse refuse refuse refuse"),
        ("bypassPermissions", "run run run run run"),
    ],
)
def test_each_mode_decides_as_documented(mode, fates):
    assert [fate(check, mode) for check in (PLAN, EDIT, SHELL, OTHER, PROTECTED)] == fates.split()


def test_approvals_cover_all_but_a_protected_edit_and_nothing_in_read_only_mode():
    checks = (EDIT, SHELL, OTHER, PROTECTED)
    assert [fate(p, "default", EVERY_APPROVAL) for p in checks] == ["run", "run", "run", "ask"]
    assert {fate(p, "readOnly", EVERY_APPROVAL) for p in checks} == {"refuse"}


@given(st.sampled_from(get_args(PermissionMode)), st.sampled_from([EDIT, SHELL, OTHER]), st.booleans())
def test_a_read_only_lane_is_refused_whatever_the_mode_and_the_approvals(mode, check, approved):
    confined = PermissionCheck("1", check.tool, check.access, check.intent, Scope.READ_ONLY)
    assert fate(confined, mode, EVERY_APPROVAL if approved else ()) == "refuse"


@pytest.mark.parametrize("option", ["reject", "", "ALLOW", "maybe"])
def test_any_answer_but_the_two_allowing_ones_denies(option):
    asked = gate()
    assert asked.answer(ask(asked, EDIT).id, option).refusal


def test_a_question_is_answered_once():
    asked = gate()
    question = ask(asked, SHELL)
    assert asked.answer(question.id, "allow_always") == Verdict(remember=Approval("prefix", "make test"))
    assert asked.answer(question.id, "allow") is None


def test_a_switch_to_read_only_overrules_a_later_allow():
    permissions = SimpleNamespace(policy=Policy())
    asked = Gate(permissions)
    question = ask(asked, EDIT)
    permissions.policy = Policy("readOnly")
    assert "readOnly" in asked.answer(question.id, "allow").refusal


def test_no_serial_call_runs_until_the_last_mutation_is_released():
    open_gate = gate("bypassPermissions")
    assert open_gate.enter(OTHER, None) == Verdict()
    assert all("deploy" in open_gate.enter(check, None).refusal for check in (EDIT, PLAN))
    open_gate.release(EDIT.call_id)
    assert open_gate.enter(EDIT, None).refusal
    open_gate.release(OTHER.call_id)
    assert open_gate.enter(EDIT, None) == Verdict()
