"""Every call takes one path: hooks, prepare, policy, ask, record, run, hooks."""

import pytest
from msgspec.structs import replace

import anvil
from anvil.engine.prompt_config import Review, Screened, StepNotes
from anvil.permissions.policy import AskUser, Policy
from anvil.permissions.rules import Approval
from anvil.sessions.prompt_preparer import SessionPromptPreparer
from anvil.testing import Call, ScriptedModel

TASK = Call("task", subagent_type="explore", description="Look", prompt="Look.")


class Hooks:
    def before(self, card, arguments, token):
        return Screened({**arguments, **self.change.get(card.tool, {})})

    def end_step(self):
        return StepNotes()

    def after(self, card, arguments, outcome, token):
        return replace(outcome, text=f"{outcome.text} (seen)")


@pytest.fixture
def hooks(monkeypatch):
    hooks, prepare = Hooks(), SessionPromptPreparer.prepare
    monkeypatch.setattr(
        SessionPromptPreparer, "prepare", lambda *given: replace(prepare(*given), hooks=hooks)
    )
    return hooks


def test_hooks_surround_a_write_a_read_and_a_lane(open_session, hooks):
    hooks.change = {"write_file": {"content": "changed"}}
    step = [Call("read_file", file_path="a"), TASK, Call("write_file", file_path="a", content="given")]
    model = ScriptedModel([step, "done"], {"explore": ["found"]})
    open_session(model).run("go")
    assert model.requests[-1].results == ("Wrote a. (seen)", "changed (seen)", "found (seen)")


def test_a_hook_cannot_turn_a_safe_call_into_a_serial_one(open_session, hooks):
    hooks.change = {"task": {"permission_mode": "inherit"}}
    model = ScriptedModel([TASK, "done"])
    assert open_session(model).run("go").lanes[0].status == "failed"
    assert "A hook changed" in model.requests[-1].results[0]


def test_the_policy_can_ask_about_a_read_and_a_lane(open_session, repo, monkeypatch):
    seen = []
    monkeypatch.setattr(
        Policy, "judge", lambda _, check: seen.append(check.intent) or AskUser(Approval("edits"))
    )
    model = ScriptedModel([Call("read_file", file_path="a"), TASK, "done"])
    open_session(model).run("go")
    assert [(intent.paths, intent.agent) for intent in seen] == [((str(repo / "a"),), ""), ((), "explore")]
    assert all("denied" in request.results[0] for request in model.requests[1:])


def test_a_reviewer_sends_the_model_back_until_it_is_content(open_session, monkeypatch):
    class Reviewer:
        def review(self, answer, token):
            return Review(None if answer == "right" else "Try again.")

    prepare = SessionPromptPreparer.prepare
    monkeypatch.setattr(
        SessionPromptPreparer, "prepare", lambda *given: replace(prepare(*given), reviewers=[Reviewer()])
    )
    assert open_session(ScriptedModel(["wrong", "wrong", "right", "too far"])).run("go").text == "right"


def test_a_failures_cause_is_a_field(open_session):
    model = ScriptedModel([Call("read_file", file_path="absent"), "done"])
    (event,) = (event for event in open_session(model).prompt("go") if isinstance(event, anvil.CallFinished))
    assert (event.text, event.cause[:21]) == (f"Error: {event.cause}", "absent does not exist")
