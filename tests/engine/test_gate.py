from types import SimpleNamespace
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors.gate import Gate, Mode, Petition, Question, Verdict
from actors.ports import Scope
from actors.rules import Rule
from actors.tool import Effect, Intent

EDIT = Petition("1", "edit", Effect.EDIT)
SHELL = Petition("2", "run_shell_command", Effect.COMMAND, Intent(command="make test"))
OTHER = Petition("3", "deploy", Effect.EXTERNAL)
PLAN = Petition("4", "update_plan", Effect.INTERNAL)
PROTECTED = Petition("5", "edit", Effect.EDIT, Intent(protected=True))
EVERY_APPROVAL = [Rule("edits"), Rule("tool", "edit"), Rule("prefix", "make"), Rule("tool", "deploy")]


def gate(mode="default", rules=()):
    return Gate(mode, SimpleNamespace(rules=rules))


def fate(petition, mode, rules=()):
    decision = gate(mode, rules).judge(petition)
    return "ask" if isinstance(decision, Question) else "refuse" if decision.refusal else "run"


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
    assert [fate(petition, mode) for petition in (PLAN, EDIT, SHELL, OTHER, PROTECTED)] == fates.split()


def test_approvals_cover_all_but_a_protected_edit_and_nothing_in_read_only_mode():
    petitions = (EDIT, SHELL, OTHER, PROTECTED)
    assert [fate(p, "default", EVERY_APPROVAL) for p in petitions] == ["run", "run", "run", "ask"]
    assert {fate(p, "readOnly", EVERY_APPROVAL) for p in petitions} == {"refuse"}


@given(st.sampled_from(get_args(Mode)), st.sampled_from([EDIT, SHELL, OTHER]), st.booleans())
def test_a_read_only_lane_is_refused_whatever_the_mode_and_the_approvals(mode, petition, approved):
    confined = Petition("1", petition.tool, petition.effect, petition.intent, Scope.READ_ONLY)
    assert fate(confined, mode, EVERY_APPROVAL if approved else ()) == "refuse"


@pytest.mark.parametrize("option", ["reject", "", "ALLOW", "maybe"])
def test_any_answer_but_the_two_allowing_ones_denies(option):
    asked = gate()
    assert asked.answer(asked.judge(EDIT).id, option).refusal


def test_a_question_is_answered_once():
    asked = gate()
    question = asked.judge(SHELL)
    assert asked.answer(question.id, "allow_always") == Verdict(remember=Rule("prefix", "make test"))
    assert asked.answer(question.id, "allow") is None


def test_a_switch_to_read_only_overrules_a_later_allow():
    asked = gate()
    question = asked.judge(EDIT)
    asked.mode = "readOnly"
    assert "readOnly" in asked.answer(question.id, "allow").refusal


def test_no_serial_call_runs_until_the_last_mutation_is_released():
    open_gate = gate("bypassPermissions")
    assert open_gate.judge(OTHER) == Verdict()
    assert all("deploy" in open_gate.judge(petition).refusal for petition in (EDIT, PLAN))
    open_gate.release(EDIT.call_id)
    assert open_gate.judge(EDIT).refusal
    open_gate.release(OTHER.call_id)
    assert open_gate.judge(EDIT) == Verdict()
