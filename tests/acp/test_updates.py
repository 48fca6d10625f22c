import base64
import json

import pytest

from tests.support.model_server import calls, says
from tests.support.scripts import in_turn, read, shell, task, write
from tests.support.waiting import PATIENCE, eventually


def states(editor):
    seen = {}
    for update in editor.updates("tool_call", "tool_call_update"):
        seen.setdefault(update["toolCallId"], []).append(update["status"])
    return list(seen.values())


def test_a_card_passes_through_its_states_and_a_refused_one_goes_straight_to_failed(launch, model):
    model.script = in_turn(calls(write("a"), shell("true"), read("a"), read("missing")))
    editor = launch("--permission-mode", "acceptEdits")
    editor.prompt()
    ran = ["pending", "in_progress"]
    assert states(editor) == [
        [*ran, "completed"],
        ["pending", "failed"],
        [*ran, "completed"],
        [*ran, "failed"],
    ]


def test_output_on_a_card_cannot_break_out_of_its_fence(launch, model, repo):
    (repo / "a.md").write_text("```\n![x](http://example.invalid/)\n")
    model.script = in_turn(calls(read("a.md")))
    editor = launch()
    editor.prompt()
    assert (
        editor.cards()[0]["content"][0]["content"]["text"] == "````\n```\n![x](http://example.invalid/)\n````"
    )


@pytest.mark.parametrize(
    "response",
    [
        {"error": {"code": -32603, "message": "no"}},
        {"result": {"outcome": {"outcome": "cancelled"}}},
        {"result": None},
    ],
)
def test_an_error_or_an_odd_answer_denies(launch, model, repo, response):
    model.script = in_turn(calls(write("a")))
    editor = launch()
    editor.choose = lambda params: None
    prompt = editor.begin()
    editor.send(id=eventually(lambda: editor.questions)[0]["id"], **response)
    assert prompt.result(PATIENCE)["stopReason"] == "end_turn"
    assert not (repo / "a").exists()


def test_a_silent_lanes_question_borrows_the_task_card_and_gives_it_back(launch, model):
    step = calls(task(0, permission_mode="inherit"))
    model.script = in_turn(step, lanes=lambda _, request: says("ok") if request.turn else calls(write("a")))
    editor = launch()
    editor.prompt()
    (card,), (question,) = editor.cards(), editor.questions
    asked = question["params"]["toolCall"]
    assert question["params"]["sessionId"] == editor.session
    assert (asked["toolCallId"], asked["kind"]) == (card["toolCallId"], "edit")
    assert asked["title"].startswith("general-purpose #1 - Write a")
    assert editor.updates("tool_call_update")[-1]["title"] == "general-purpose #1 - job 0"


def test_attachments_reach_the_model_and_come_back_in_a_replay(launch, model):
    blocks = [
        {"type": "text", "text": "look"},
        {"type": "resource_link", "uri": "file:///linked.py", "name": "linked.py"},
        {"type": "resource", "resource": {"uri": "file:///notes", "text": "NOTES"}},
        {"type": "image", "data": "AAAA", "mimeType": "image/png"},
    ]
    blobs = [
        {"type": "resource", "resource": {"uri": "file:///a", "blob": base64.b64encode(data).decode()}}
        for data in (b"TEXT IN A BLOB", b"\xff\xfe")
    ]
    editor = launch()
    editor.call("session/prompt", sessionId=editor.session, prompt=[*blocks, *blobs])
    for expected in (
        "file:///linked.py",
        "NOTES",
        "data:image/png;base64,AAAA",
        "TEXT IN A BLOB",
        "not readable",
    ):
        assert expected in model.requests[0].text
    editor.load(editor.session)
    assert [update["content"] for update in editor.updates("user_message_chunk")][:4] == blocks


def test_an_additional_directory_is_open_to_the_tools(launch, model, tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "more/a").write_text("MORE")
    model.script = in_turn(calls(read(str(tmp_path / "more/a")), read(str(tmp_path / "stderr-0"))))
    editor = launch(session=False)
    editor.open(additionalDirectories=[str(tmp_path / "more")])
    editor.prompt()
    inside, outside = model.requests[1].results
    assert (inside, outside[:6]) == ("MORE", "Error:")


def test_structured_output_is_in_the_responses_meta(launch, model):
    model.script = in_turn(says("null"))
    wanted = {"anvil": {"structuredOutput": {"schemaName": "nothing", "schema": {"type": "null"}}}}
    output = launch().begin(_meta=wanted).result(PATIENCE)["_meta"]["anvil"]["structuredOutput"]
    assert output == {"schema_name": "nothing", "status": "success", "validated_output": None}


def test_commands_are_announced_after_the_session_opens_and_again_at_the_first_prompt(launch):
    editor = launch()
    (update,) = eventually(lambda: editor.updates("available_commands_update"))
    names = [command["name"] for command in update["availableCommands"]]
    assert names == ["agents", "compact", "undo", "redo", "diff", "usage", "permissions"]
    editor.prompt()
    editor.prompt()
    assert editor.updates("available_commands_update") == [update, update]


def test_the_model_and_its_effort_can_be_chosen(launch, model):
    def choose(option, value):
        changed = editor.call(
            "session/set_config_option", sessionId=editor.session, configId=option, value=value
        )
        return {option["id"]: option["currentValue"] for option in changed["configOptions"]}

    editor = launch()
    assert choose("model_selection", "openai::gpt-5")["reasoning_effort"] == "default"
    assert choose("reasoning_effort", "high")["reasoning_effort"] == "high"
    editor.prompt()
    assert (model.requests[0].body["model"], model.requests[0].body["reasoning_effort"]) == ("gpt-5", "high")
    assert "reasoning_effort" not in choose("model_selection", "openai::plain")
    editor.prompt()
    assert "reasoning_effort" not in model.requests[1].body


@pytest.mark.parametrize("capabilities", [{}, {"session": {"notices": {}}}])
def test_a_warning_is_on_stderr_and_is_a_notice_only_for_a_client_that_takes_them(
    launch, model, capabilities
):
    model.script = lambda request: says("ok", input_tokens=2048)
    editor = launch(capabilities=capabilities)
    editor.prompt("word " * 20_000)
    editor.await_stderr("cut")
    assert ("cut" in json.dumps(editor.updates("notice"))) == bool(capabilities)
    assert editor.text() == "ok"


def test_without_a_store_loading_is_not_advertised(launch, home):
    editor = launch("--no-store")
    editor.prompt()
    assert not editor.hello["agentCapabilities"]["loadSession"]
    assert "list" not in editor.hello["agentCapabilities"]["sessionCapabilities"]
    assert not (home / "anvil").exists()
