import json

import pytest

from tests.support.editor import RpcError
from tests.support.model_server import HOLD, Refusal
from tests.support.scripts import in_turn
from tests.support.waiting import PATIENCE


def code_of(editor, method, **params):
    with pytest.raises(RpcError) as raised:
        editor.call(method, **params)
    return raised.value.code


def test_each_malformed_line_gets_its_error_and_the_server_goes_on(launch):
    editor = launch()
    lines = {
        b'{"broken': -32700,
        b'{"id": 1, "method": "\xff"}': -32700,
        b"[" * 100_000: -32700,
        b"[]": -32600,
        b"7": -32600,
        b'{"id": {}, "method": "initialize"}': -32600,
        b'{"id": "x", "method": 5}': -32600,
        b'{"id": "x", "method": "session/new", "params": []}': -32602,
    }
    unanswered = [
        b"",
        b"\r",
        b'{"method": "no/such"}',
        b'{"id": 99, "result": {}}',
        b'{"method": "session/cancel"}',
    ]
    editor.write(b"\n".join([*unanswered, *lines]) + b"\n")
    editor.call("session/list")
    assert [frame["error"]["code"] for frame in editor.frames if "error" in frame] == list(lines.values())
    assert editor.prompt() == "end_turn"


def test_bad_parameters_are_refused(launch, repo):
    editor = launch()
    mine, text = {"sessionId": editor.session}, [{"type": "text", "text": "x"}]
    wrong = [
        ("initialize", {}),
        ("session/new", {"cwd": "relative"}),
        ("session/new", {"cwd": str(repo / "missing")}),
        ("session/new", {"cwd": "/nul\0"}),
        ("session/new", {"cwd": str(repo), "additionalDirectories": ["relative"]}),
        ("session/list", {"cursor": "made up"}),
        ("session/prompt", {**mine, "prompt": []}),
        ("session/prompt", {**mine, "prompt": [{"type": "audio", "data": "", "mimeType": "audio/wav"}]}),
        (
            "session/prompt",
            {**mine, "prompt": text, "_meta": {"anvil": {"structuredOutput": {"schema": {"type": 7}}}}},
        ),
        ("session/set_mode", {**mine, "modeId": "root"}),
        ("session/set_config_option", {**mine, "configId": "colour", "value": "red"}),
        ("session/set_config_option", {**mine, "configId": "permission_mode", "value": "root"}),
        ("session/set_config_option", {**mine, "configId": "model_selection", "value": "nobody::x"}),
    ]
    assert [code_of(editor, method, **params) for method, params in wrong] == [-32602] * len(wrong)
    assert code_of(editor, "session/prompt", sessionId="unknown", prompt=text) == -32002
    assert code_of(editor, "no/such") == -32601
    assert editor.call("session/delete", sessionId="../unknown") == {}
    assert editor.prompt() == "end_turn"


def test_an_unknown_protocol_version_is_answered_with_1(launch):
    assert launch(session=False).call("initialize", protocolVersion=99)["protocolVersion"] == 1


def test_a_second_prompt_is_refused_and_the_first_is_unharmed(launch, model):
    model.script = in_turn([HOLD])
    editor = launch()
    first = editor.begin()
    with pytest.raises(RpcError, match="already running") as raised:
        editor.prompt()
    assert raised.value.code == -32602
    editor.cancel()
    assert first.result(PATIENCE)["stopReason"] == "cancelled"


def test_half_a_surrogate_pair_is_read_as_a_replacement_character(launch, model):
    assert launch().prompt("cut \ud83d, whole \U0001f642, literal \\ud83d") == "end_turn"
    assert model.requests[0].said_by("user") == ["cut \ufffd, whole \U0001f642, literal \\ud83d"]


def test_a_line_may_be_64_mib_and_a_longer_one_is_refused(launch):
    editor = launch()
    for name, size in (("fits", 64 * 2**20), ("too long", 64 * 2**20 + 1)):
        start = json.dumps({"id": name.replace(" ", "-"), "method": "session/list"}).encode()
        editor.write(start.ljust(size) + b"\n")
    assert editor.prompt() == "end_turn"
    answers = {frame.get("id"): frame for frame in editor.frames}
    assert "result" in answers["fits"]
    assert "64 MiB" in answers["too-long"]["error"]["message"]


def test_a_model_failure_is_an_error_that_names_the_cause(launch, model):
    model.script = lambda request: Refusal(401, "Incorrect key: sk-test-0123456789")
    editor = launch()
    with pytest.raises(RpcError, match=r"openai.*Incorrect key.*OPENAI_API_KEY") as raised:
        editor.prompt()
    assert "0123456789" not in str(raised.value)
    model.script = in_turn()
    assert editor.prompt() == "end_turn"


def test_a_broken_config_is_reported_to_the_client_and_can_be_mended(launch, configure):
    configure("max_turns: many")
    editor = launch(session=False)
    with pytest.raises(RpcError, match=r"config\.yaml: max_turns"):
        editor.open()
    editor.await_stderr("max_turns")
    configure("max_turns: 3")
    editor.open()
    assert editor.prompt() == "end_turn"


def test_a_broken_agent_file_is_named_once_on_stderr(launch, repo):
    (repo / ".claude/agents").mkdir(parents=True)
    (repo / ".claude/agents/broken.md").write_text("no front matter")
    editor = launch()
    assert [editor.prompt(), editor.prompt()] == ["end_turn"] * 2
    assert editor.await_stderr("broken.md").count("broken.md") == 1


@pytest.mark.parametrize(("flags", "cwd"), [((), ".."), ((), "missing"), (("--no-store",), ".")])
def test_a_load_that_fails_leaves_the_session_open(launch, repo, flags, cwd):
    editor = launch(*flags)
    assert code_of(editor, "session/load", sessionId=editor.session, cwd=str(repo / cwd)) == -32602
    assert editor.prompt() == "end_turn"


def test_requests_for_one_session_are_served_in_order_without_waiting_for_each_other(launch, repo):
    editor = launch()
    mine = {"sessionId": editor.session}
    sent = [
        editor.request("session/close", **mine),
        editor.request("session/resume", cwd=str(repo), **mine),
        editor.request("session/set_mode", modeId="readOnly", **mine),
        editor.begin(),
    ]
    assert [request.result(PATIENCE) for request in sent][-1]["stopReason"] == "end_turn"
