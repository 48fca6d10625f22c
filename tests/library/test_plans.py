"""Plan mode."""

import json

import pytest

import anvil
from anvil.testing import Call, ScriptedModel

PLAN = Call("propose_plan", plan="1. Write it.")
WRITE = Call("write_file", file_path="a", content="new")


def test_an_approved_plan_switches_to_accept_edits_and_the_prompt_goes_on(open_session, repo):
    model = ScriptedModel([WRITE, PLAN, WRITE, "done", "later"])
    session = open_session(model, permission_mode="plan")
    result = session.run("go", on_permission=lambda request: "allow")
    assert (result.text, len(result.denied), session.permission_mode) == ("done", 1, "acceptEdits")
    assert (repo / "a").read_text() == "new"
    session.run("more")
    assert ["propose_plan" in model.requests[n].tools for n in (0, -1)] == [True, False]


def test_only_the_user_approves_and_a_rejection_carries_its_reason(open_session, repo):
    verdict = json.dumps(
        {"hookSpecificOutput": {"hookEventName": "PreToolUse", "permissionDecision": "allow"}}
    )
    hooks = {"PreToolUse": [{"hooks": [{"type": "command", "command": f"echo '{verdict}'"}]}]}
    (repo / ".claude").mkdir()
    (repo / ".claude/settings.json").write_text(json.dumps({"hooks": hooks}))
    model = ScriptedModel([PLAN, WRITE, "done"])
    session = open_session(model, permission_mode="plan", allow=["propose_plan", "Edit"], trust=True)
    for event in session.prompt("go"):
        if isinstance(event, anvil.PermissionRequested):
            assert list(event.options) == ["allow", "reject"]
            session.answer(event.request_id, "reject", "Too vague.")
    assert "Too vague." in model.requests[1].results[0]
    assert (session.permission_mode, (repo / "a").exists()) == ("plan", False)


def test_with_nobody_to_ask_the_plan_is_the_answer(open_session, repo):
    model = ScriptedModel([[PLAN, WRITE]])
    result = open_session(model, permission_mode="plan").run("go")
    assert (result.text, result.stop_reason, len(model.requests)) == ("1. Write it.", "end_turn", 1)
    assert not (repo / "a").exists()


@pytest.mark.parametrize("mode", ["readOnly", "inherit"])
def test_a_lane_can_neither_propose_nor_write(open_session, repo, mode):
    task = Call("task", subagent_type="general-purpose", description="d", prompt="p", permission_mode=mode)
    model = ScriptedModel([task, "done"], {"general-purpose": [PLAN, WRITE, "ok"]})
    session = open_session(model, permission_mode="plan")
    session.run("go", on_permission=lambda request: "allow")
    assert ["propose_plan" in request.tools for request in model.requests if request.agent] == [False] * 3
    assert (session.permission_mode, (repo / "a").exists()) == ("plan", False)


def test_the_tool_comes_when_the_mode_is_chosen_during_a_prompt(open_session):
    def script(request):
        session.permission_mode = "plan"
        return PLAN if request.turn else Call("list_directory", path=".")

    session = open_session(ScriptedModel(script))
    assert session.run("go").text == "1. Write it."
