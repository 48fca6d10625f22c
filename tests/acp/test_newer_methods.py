"""Plans, forks, titles, system prompts and the status of the login, over ACP."""

import json

import pytest

from tests.support.editor import RpcError
from tests.support.model_server import calls
from tests.support.scripts import in_turn


def test_a_plan_is_shown_and_its_approval_announces_the_mode(launch, model):
    model.script = in_turn(calls(("propose_plan", {"plan": "1. Write it."})))
    editor = launch("--permission-mode", "plan")
    editor.choose = lambda params: "allow"
    editor.prompt()
    asked = editor.questions[0]["params"]["toolCall"]
    assert asked["content"][0]["content"]["text"] == "1. Write it."
    assert editor.cards()[0]["name"] == "propose_plan"
    assert [each["currentModeId"] for each in editor.updates("current_mode_update")] == ["acceptEdits"]


def test_a_fork_takes_a_system_prompt_and_a_title_of_its_own(launch, model, repo):
    editor = launch()
    editor.prompt("shared")
    first, where = editor.session, {"sessionId": editor.session, "cwd": str(repo)}
    system = {"mode": "append", "content": [{"type": "text", "text": "BE BRIEF"}]}
    for wrong in {"mode": "override"}, {"content": []}, {"content": [{"type": "image"}]}:
        with pytest.raises(RpcError, match="systemPrompt"):
            editor.call("session/fork", **where, systemPrompt=system | wrong)
    editor.session = editor.call("session/fork", **where, systemPrompt=system)["sessionId"]
    assert editor.call("session/set_title", sessionId=editor.session, title=" The fork ") == {
        "title": "The fork"
    }
    editor.prompt("more")
    assert ["BE BRIEF" in request.said_by("system")[0] for request in model.requests] == [False, True]
    assert model.requests[1].said_by("user") == ["shared", "more"]
    assert editor.updates("session_info_update")[-1]["title"] == "The fork"
    titles = {each["sessionId"]: each["title"] for each in editor.call("session/list")["sessions"]}
    assert titles == {first: "shared", editor.session: "The fork"}
    for method in "session/fork", "session/load", "session/set_title", "session/close":
        with pytest.raises(RpcError) as refusal:
            editor.call(method, sessionId="gone", cwd=str(repo), title="x")
        assert (refusal.value.code, refusal.value.data) == (-32002, {"sessionId": "gone"})


def test_logout_removes_the_saved_key_and_the_status_follows(launch, model, command, configure, monkeypatch):
    configure(
        json.dumps({"providers": {"gateway": {"base_url": f"{model.url}/v1", "api_key_env": "NO_KEY"}}})
    )
    monkeypatch.setenv("ANVIL_MODEL", "gateway::test")
    command("login", "gateway", stdin="sk-saved-0123456789")
    editor = launch()
    editor.prompt()
    status = editor.call("auth/status")
    assert status["state"] == "authenticated"
    assert [each["label"] for each in status["accounts"] if each["active"]] == ["gateway API key"]
    assert "0123456789" not in json.dumps(status)
    editor.call("logout")
    assert editor.call("auth/status")["state"] == "unauthenticated"
    with pytest.raises(RpcError, match="no API key"):
        editor.prompt()
